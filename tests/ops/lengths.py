"""Calls every operator at many lengths and offsets, to count what is compiled after warm-up."""

import functools

import torch

import warploom
from tests.ops import cases, fp8_cases, gemm_cases
from warploom.ops.rowwise import rms_norm_fp8, silu_mul_fp8


def without_rows(skip, kwargs, *names):
    return kwargs | {name: kwargs[name][skip:] for name in names}


def call_all(t, tokens, skip):
    """`skip` drops that many leading rows, which moves the index tensors off their alignment."""
    count, sliced = tokens + skip, functools.partial(without_rows, skip)
    t(warploom.embed, **sliced(cases.embed(t, count, 64), "ids"))
    t(warploom.linear, **sliced(cases.linear(t, count, 67, 64), "x", "out"))
    t(warploom.linear, **sliced(gemm_cases.router(t, count, 32, 256), "x", "out"))
    grouped = gemm_cases.grouped_gemm(t, [0] * skip + [tokens, 0, 2 * tokens], 64, 64)
    t(warploom.grouped_gemm, **sliced(grouped, "weight", "offsets"))
    moe = gemm_cases.fused_moe(t, count, 3, 2, 64, 64)
    t(warploom.fused_moe, **sliced(moe, "x", "topk_ids", "topk_weights", "out"))
    t(warploom.rms_norm, **sliced(cases.rms_norm(t, count, 64, residual=True), "x", "residual"))
    t(warploom.silu_mul, t.randn(count, 64)[skip:])
    t(warploom.route, t.randn(count, 24, dtype=torch.float32)[skip:], 5)
    rope = cases.rope_store_kv(t, range(count), (4, 2), 64, page_size=64)
    t(warploom.rope_store_kv, **sliced(rope, "q", "k", "v", "positions", "slots"))
    t(warploom.attention, **cases.dense(t, 1 + skip, tokens, tokens, heads=(2, 1), causal=True))
    paged = cases.paged(t, tokens, [3 * tokens] * (1 + skip), heads=(2, 1), return_lse=False)
    paged["q"] = paged["q"][skip * tokens:]
    t(warploom.paged_attention, **sliced(paged, "page_table", "kv_lens"))
    halves = cases.merge_attention(t, (count,), 3, 128)
    t(warploom.merge_attention, **sliced(halves, *halves))
    sampling = {
        "logits": t.randn(count, 1001),
        "temperature": t.tensor([1] * count, torch.float32),
        "seen": t.tensor([[False] * 1001] * count, torch.bool),
        "seeds": t.tensor(range(count)),
        "offsets": t.tensor(range(count)),
    }
    t(warploom.sample, **sliced(sampling, *sampling))


def call_fp8(t, tokens, skip):
    count, sliced = tokens + skip, functools.partial(without_rows, skip)
    x, scale = t.randn(count, 128)[skip:], fp8_cases.scales(t, count, 1)[skip:]
    for granularity in ("tensor", "token", "block"):
        t(warploom.quantize_fp8, x, granularity)
    t(warploom.quantize_fp8, x, "token", scale=scale)
    t(warploom.rms_norm, x, t.randn(128), out_scale=scale[0])
    t(warploom.silu_mul, x, out_scale=scale[0])
    t(rms_norm_fp8, x, t.randn(128), residual=x.clone())
    t(silu_mul_fp8, x)
    linear = gemm_cases.linear(t, count, 64, 256, "xw", **gemm_cases.BLOCKWISE)
    t(warploom.linear, **sliced(linear, "x", "x_scale", "out"))
    moe = gemm_cases.fused_moe(t, count, 3, 2, 256, 256, True, **gemm_cases.BLOCKWISE)
    t(warploom.fused_moe, **sliced(moe, "x", "x_scale", "topk_ids", "topk_weights", "out"))
    rope = fp8_cases.rope_store_kv(t, range(count), (4, 2), 64, "slot", "head", page_size=64)
    t(warploom.rope_store_kv, **sliced(rope, "q", "k", "v", "positions", "slots"))


def count_late_compilations(target, count_compiled, fp8=True):
    def call(tokens, skip):
        call_all(target, tokens, skip)
        if fp8:
            call_fp8(target, tokens, skip)

    call(5, 0)
    warm = count_compiled()
    for tokens in (1, 2, 3, 16, 17, 32, 33, 64, 100, 256, 257, 300):
        call(tokens, tokens % 2)
    return count_compiled() - warm
