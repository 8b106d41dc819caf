"""Every step of the tutorials, beside Warploom's operator and torch's. Needs a Hopper GPU.

torch's FP8 product takes blockwise scales if it was built with CUDA 12.9 or later.
"""

import functools

import torch

import warploom
from benchmarks.attention_inputs import cudnn
from benchmarks.report import Report
from tutorials import load
from tutorials.mixed_gemm.problem import codes_of, dequantize
from tutorials.running import measure, prepared_by, require_hopper
from warploom.quant import QuantizedWeight
from warploom.quant.formats import pack_nibbles


def linear(x, w, x_scale, w_scale):
    return warploom.linear(x, w, x_scale=x_scale.T, w_scale=w_scale)


def cublas(x, w, x_scale, w_scale):
    return torch._scaled_mm(x, w.T, x_scale.T, w_scale.T, out_dtype=torch.bfloat16)


def in_our_format(x, w, scale):
    return {"x": x, "stored": pack_nibbles(codes_of(w)), "scale": torch.stack([scale, -8 * scale], -1)}


@prepared_by(in_our_format)
def linear_int4(x, stored, scale):
    return warploom.linear(x, QuantizedWeight(stored, scale))


@prepared_by(lambda x, w, scale: {"x": x, "w": dequantize(w, scale).bfloat16()})
def cublas_bf16(x, w):
    return x @ w.T


def race(report, topic, others):
    problem, steps = load(topic)
    for case, sizes in problem.CASES.items():
        times = measure(steps | others, problem, sizes)
        report.add(f"{topic}, {case}", times | {f"G{problem.UNIT}": problem.work(*sizes) / 1e9})


def main():
    report = Report("tutorials", __doc__)
    require_hopper()
    causal = functools.partial(warploom.attention, causal=True)
    race(report, "attention", {"warploom.attention": causal, "torch (cuDNN)": cudnn})
    has_blockwise = tuple(map(int, torch.version.cuda.split("."))) >= (12, 9)
    peers = {"torch (cuBLAS)": cublas} if has_blockwise else {}
    race(report, "fp8_gemm", {"warploom.linear": linear} | peers)
    race(report, "mixed_gemm", {"warploom.linear": linear_int4, "torch (cuBLAS), bf16 weights": cublas_bf16})


if __name__ == "__main__":
    main()
