"""`fused_moe` on a layer of Qwen3-30B-A3B in each format, with a bf16 x and uniform routing. Needs a GPU.

In bf16 and blockwise FP8 it races vLLM's Triton kernel, where vLLM is installed.
"""

import functools
import statistics

import torch

import warploom
from benchmarks import fused_moe, race, vllm_kernels
from benchmarks.fp8_inputs import FP8, blocks
from benchmarks.race import Contender
from warploom.quant.formats import dequantize

EXPERTS, HIDDEN, INNER, TOP_K = 128, 2048, 768, 8
TOKENS = [1, 4, 16, 64, 256, 1024, 8192]
FORMATS = ("bf16", "fp8", "int4-128", "mxfp4")


def matrices(report, format, rows, depth):
    """Those of all experts, and their scales."""
    values = report.randn(EXPERTS, rows, depth)
    if format == "fp8":
        scale = 0.5 + torch.rand(EXPERTS, blocks(rows), blocks(depth), device=report.device)
        return values.to(FP8), scale * depth**-0.5
    values *= depth**-0.5
    if format == "bf16":
        return values, None
    name, group_size = ("int4", 128) if format == "int4-128" else (format, None)
    return warploom.quantize_weight(values, name, group_size=group_size)


def draw(report, tokens):
    """x and its routing. Each 128 values of x are FP8 times one power of two, so a kernel rounds them without loss."""
    x = (128 * report.randn(tokens, HIDDEN)).clamp(-448, 448).to(FP8).bfloat16()
    x[:, ::128] = 448
    weights, ids = torch.rand(tokens, EXPERTS, device=report.device).topk(TOP_K)
    return x / 128, ids.int(), weights


def ours(gate_up, down, gate_up_scale, down_scale):
    return lambda x, *routing: warploom.fused_moe(
        x, gate_up, down, *routing, gate_up_scale=gate_up_scale, down_scale=down_scale
    )


def layer(format, contest):
    report, is_fp8 = contest.report, format == "fp8"
    weights = matrices(report, format, 2 * INNER, HIDDEN), matrices(report, format, HIDDEN, INNER)
    tensors = [weight[at] for at in (0, 1) for weight in weights]
    expert_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None) / EXPERTS
    kernels = {"warploom": ours} | ({"vLLM": vllm_kernels.experts} if format in ("bf16", "fp8") else {})
    calls = contest.prepare(format, {name: functools.partial(kernel, *tensors) for name, kernel in kernels.items()})
    unscaled = [None] * EXPERTS

    @functools.cache
    def real():
        return [list(map(dequantize, stored, unscaled if scale is None else scale)) for stored, scale in weights]

    def exact(x, *routing):
        return fused_moe.exact(x, *real(), *routing, None, unscaled, unscaled)

    for tokens in TOKENS:
        count = contest.copies(expert_bytes * min(EXPERTS, tokens * TOP_K) / 4)  # Ample, since draws share experts.
        draws = [draw(report, tokens) for _ in range(count)]
        size = expert_bytes * statistics.mean(len(ids.unique()) for _, ids, _ in draws)
        limit = race.limit(size, 6 * tokens * TOP_K * HIDDEN * INNER, race.FP8_RATE if is_fp8 else race.BF16_RATE)
        expected = functools.cache(functools.partial(exact, *draws[0]))
        contenders = {name: Contender([call], draws, expected, limit) for name, call in calls.items()}
        span = "1 to 256 tokens" if tokens <= 256 else "over 256 tokens"
        # Rounding the activation to FP8 moves a row by about 3%.
        contest.run(f"{tokens} tokens", span, contenders, (), 0.08 if is_fp8 else 0.02)
    contest.summarize()


def main():
    parts = {format: functools.partial(layer, format) for format in FORMATS}
    race.main("moe_quantized", __doc__, parts, ["warploom", "vLLM"])


if __name__ == "__main__":
    main()
