"""Every step of the tutorials, beside Warploom's operator and torch's. Needs a Hopper GPU.

torch's FP8 product takes blockwise scales if it was built with CUDA 12.9 or later.
"""

import functools

import torch

import warploom
from benchmarks.attention_inputs import cudnn
from benchmarks.report import Report
from tutorials import load
from tutorials.running import measure, require_hopper


def linear(x, w, x_scale, w_scale):
    return warploom.linear(x, w, x_scale=x_scale.T, w_scale=w_scale)


def cublas(x, w, x_scale, w_scale):
    return torch._scaled_mm(x, w.T, x_scale.T, w_scale.T, out_dtype=torch.bfloat16)


def race(report, topic, others):
    problem, steps = load(topic)
    for case, sizes in problem.CASES.items():
        times = measure(steps | others, problem, sizes)
        report.add(f"{topic}, {case}", times | {"GFLOP": problem.flops(*sizes) / 1e9})


def main():
    report = Report("tutorials", __doc__)
    require_hopper()
    causal = functools.partial(warploom.attention, causal=True)
    race(report, "attention", {"warploom.attention": causal, "torch (cuDNN)": cudnn})
    has_blockwise = tuple(map(int, torch.version.cuda.split("."))) >= (12, 9)
    peers = {"torch (cuBLAS)": cublas} if has_blockwise else {}
    race(report, "fp8_gemm", {"warploom.linear": linear} | peers)


if __name__ == "__main__":
    main()
