"""Norm, activation, RoPE and FP8 quantisation at Llama-8B's sizes in bf16, against eager torch."""

import functools

import torch
from torch.nn import functional

import warploom
from benchmarks.report import Report


def rms_norm(report, tokens):
    return {"x": report.randn(tokens, 4096), "weight": report.randn(4096), "eps": 1e-6}


def torch_rms_norm(x, weight, eps):
    return functional.rms_norm(x, weight.shape, weight, eps)


def silu_mul(report, tokens):
    return {"gate_up": report.randn(tokens, 2 * 14336)}


def torch_silu_mul(gate_up):
    gate, up = gate_up.chunk(2, dim=-1)
    return functional.silu(gate) * up


def rope_store_kv(report, tokens):
    q, k, v = report.randn(tokens, 48, 128).split([32, 8, 8], dim=1)
    k_cache, v_cache = report.randn(2, -(-tokens // 64), 64, 8, 128)
    index = torch.arange(tokens, device=report.device)
    return {
        "q": q, "k": k, "v": v, "cos_sin": report.randn(tokens, 128).float(), "positions": index, "k_cache": k_cache,
        "v_cache": v_cache, "slots": index
    }


def torch_rope_store_kv(q, k, v, cos_sin, positions, k_cache, v_cache, slots):
    cos, sin = cos_sin[positions, None].to(q.dtype).chunk(2, dim=-1)

    def rotate(x):
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)

    k_cache.flatten(0, 1)[slots] = rotate(k)
    v_cache.flatten(0, 1)[slots] = v
    return rotate(q)


def quantize_fp8(report, tokens, granularity):
    return {"x": report.randn(tokens, 4096), "granularity": granularity}


def warploom_quantize_fp8(x, granularity):
    return warploom.quantize_fp8(x, granularity)[0]


def torch_quantize_fp8(x, granularity):
    shared = {"tensor": x.numel(), "token": x.shape[-1], "block": 128}[granularity]
    groups = x.view(-1, shared).float()
    scale = groups.abs().amax(1, keepdim=True) / 448
    return (groups / scale).to(torch.float8_e4m3fn).view(x.shape)


PEERS = {rms_norm: torch_rms_norm, silu_mul: torch_silu_mul, rope_store_kv: torch_rope_store_kv}


def main():
    report = Report("rowwise", __doc__)
    sizes = (1, 4096 if report.device == "cuda" else 256)
    for make, peer in PEERS.items():
        contenders = {"warploom": getattr(warploom, make.__name__), "torch": peer}
        for tokens in sizes:
            maker = functools.partial(make, report, tokens)
            report.race(f"{make.__name__}, {tokens} tokens", maker, contenders)

    contenders = {"warploom": warploom_quantize_fp8, "torch": torch_quantize_fp8}
    for granularity in ("tensor", "token", "block"):
        for tokens in sizes:
            maker = functools.partial(quantize_fp8, report, tokens, granularity)
            report.race(f"quantize_fp8 by {granularity}, {tokens} tokens", maker, contenders)


if __name__ == "__main__":
    main()
