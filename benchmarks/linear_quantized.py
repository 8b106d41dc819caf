"""`linear` of a bf16 x over each format of weights, at the size of Llama-3.1-8B's gate and up."""

import functools

import warploom
from benchmarks import timer
from benchmarks.report import Report, check

COLUMNS, DEPTH = 28672, 4096
ROWS = [1, 8, 32, 128, 256, 512, 2048]
FORMATS = ("int8", "int4", "fp8")


def product(name, x, **weights):
    return warploom.linear(x, weights[name])


def main():
    report = Report("linear_quantized", __doc__)

    def in_every_format(weight):
        return {"bf16": weight} | {x: warploom.quantize_weight(weight, x) for x in FORMATS}

    sets = [in_every_format(report.randn(COLUMNS, DEPTH)) for _ in range(3)]  # 220 MB in int4.
    contenders = {name: functools.partial(product, name) for name in sets[0]}
    for rows in ROWS:
        inputs = [weights | {"x": report.randn(rows, DEPTH)} for weights in sets]
        for name, function in contenders.items():
            with warploom.backend("reference"):
                expected = function(**inputs[0])
            check(f"{rows} rows: {name}", function(**inputs[0]), expected, 0.01)
        report.add(str(rows), timer.microseconds(contenders, inputs, report.device))


if __name__ == "__main__":
    main()
