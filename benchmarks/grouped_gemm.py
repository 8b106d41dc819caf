"""`grouped_gemm` with 4096 columns, against torch's and a plain read of the weights. Needs a GPU.

torch has row-wise scales. Its fast mode never moves sums out of the FP8 tensor cores' narrow
accumulator. The peers, HPC-Ops and DeepGEMM, are not run: their column is a time from an H100.
"""

import functools

import torch

import warploom
from benchmarks import ceiling, timer
from benchmarks.fp8_inputs import FP8, blocks, offsets_of, real, scales, stored
from benchmarks.report import Report, check

COLUMNS = 4096
# Sizes, depth, and the best microseconds of HPC-Ops 6e2eced, DeepGEMM 2.6.1 and torch on an H100
# 80GB HBM3 in December 2026, by the method of `timer`.
CASES = {
    "8 x 8": ([8] * 8, 4096, 50.2),
    "32 x 4": ([4] * 32, 7168, 319),
    "32 x 32": ([32] * 32, 7168, 330),
    "32 x 256": ([256] * 32, 7168, 416),
    "32 x 1024": ([1024] * 32, 7168, 1373),
    "one of 900, 31 of 4": ([4] * 9 + [900] + [4] * 22, 7168, None),
    "32 of 4000 / rank": ([4000 // rank for rank in range(1, 33)], 7168, None),
    "29 of 0 to 700": ([group * 7919 % 701 for group in range(29)], 5120, None),
}


def make(sizes, depth, dtype):
    groups, rows = len(sizes), sum(sizes)
    return {
        "x": stored(rows, depth, dtype=dtype),
        "weight": stored(groups, COLUMNS, depth, dtype=dtype),
        "offsets": offsets_of(sizes),
    }


def fp8_contenders(groups, rows, depth):
    """Each is a function, and the scales of x and of the weights that it applies."""
    by_row = scales(rows, 1), scales(groups, COLUMNS, 1)
    forms = {
        "per-tensor": (scales(1), scales(groups)),
        "blockwise": (scales(rows, blocks(depth)), scales(groups, blocks(COLUMNS), blocks(depth))),
    }

    def with_torch(x, weight, offsets, fast):
        operands = (x, weight.mT, by_row[0][:, 0], by_row[1][..., 0], offsets[1:])
        return torch._scaled_grouped_mm(*operands, out_dtype=torch.bfloat16, use_fast_accum=fast)

    ours = {
        name: (functools.partial(warploom.grouped_gemm, x_scale=of_x, w_scale=of_w), of_x, of_w)
        for name, (of_x, of_w) in forms.items()
    }
    return ours | {
        "torch": (functools.partial(with_torch, fast=False), *by_row),
        "torch, fast": (functools.partial(with_torch, fast=True), *by_row),
    }


def bf16_contenders():
    def with_torch(x, weight, offsets):
        return torch._grouped_mm(x, weight.mT, offsets[1:])

    return {"warploom": (warploom.grouped_gemm, None, None), "torch": (with_torch, None, None)}


def exact(x, weight, offsets, x_scale, w_scale):
    parts = real(x, x_scale).tensor_split(offsets[1:-1].tolist())
    matrices = (real(w, None if w_scale is None else w_scale[g]) for g, w in enumerate(weight))
    return torch.cat([part @ matrix.T for part, matrix in zip(parts, matrices, strict=True)])


def measure(name, sizes, depth, dtype):
    inputs = timer.cold_inputs(functools.partial(make, sizes, depth, dtype))
    chosen = fp8_contenders(len(sizes), sum(sizes), depth) if dtype == FP8 else bf16_contenders()
    functions = {}
    for contender, (function, x_scale, w_scale) in chosen.items():
        expected = exact(**inputs[0], x_scale=x_scale, w_scale=w_scale)
        check(f"{name}: {contender}", function(**inputs[0]), expected, 0.02)
        functions[contender] = function
    functions["read"] = lambda weight, **_: ceiling.read(*weight.view(2, -1))
    return timer.microseconds(functions, inputs, "cuda")


def main():
    report = Report("grouped_gemm", __doc__)
    for name, (sizes, depth, peer) in CASES.items():
        times = measure(name, sizes, depth, FP8)
        report.add(f"fp8, {name}, K {depth}", times | ({"best peer, H100": peer} if peer else {}))
    for name in ("32 x 4", "32 x 256", "32 of 4000 / rank"):
        sizes, depth, _ = CASES[name]
        report.add(f"bf16, {name}, K {depth}", measure(name, sizes, depth, torch.bfloat16))


if __name__ == "__main__":
    main()
