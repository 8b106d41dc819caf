"""`linear` in bf16 against torch: cuBLAS on a GPU, oneDNN on the CPU."""

import functools
import math

import torch

import warploom
from benchmarks.linear_quantized import ODD_ROWS, OTHERS
from benchmarks.report import Report

# Columns and depth: Llama-3.1-8B's four products, and SmolLM2's gate-up and down.
SHAPES = {
    "cuda": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "cpu": [(3072, 576), (576, 1536)],
}
ROWS = {"cuda": [1, 8, 32, 64, 128, 200, 512, 777, 2048, 3000, 8192], "cpu": [1, 4, 35, 256]}


def race(report, shapes, row_counts):
    def make(rows, columns, depth):
        return {"x": report.randn(rows, depth), "weight": report.randn(columns, depth)}

    contenders = {"warploom": warploom.linear, "torch": lambda x, weight: torch.mm(x, weight.T)}
    speedups = []
    for columns, depth in shapes:
        for rows in row_counts:
            maker = functools.partial(make, rows, columns, depth)
            times = report.race(f"{rows} x {depth} -> {columns}", maker, contenders)
            speedups.append(times["torch"] / times["warploom"])
    mean = math.prod(speedups)**(1 / len(speedups))
    report.add("torch's time over ours", {"geometric mean": mean, "lowest": min(speedups)})


def main():
    report = Report("linear", __doc__)
    race(report, SHAPES[report.device], ROWS[report.device])
    if report.device == "cuda":
        race(Report("linear_others", __doc__), [shape[::-1] for shape in OTHERS], ODD_ROWS)


if __name__ == "__main__":
    main()
