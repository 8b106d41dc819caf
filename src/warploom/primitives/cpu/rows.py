"""Work on one row: finding it, its way through float32 scratch of whole vectors, RMSNorm, and FP8 scales."""

import math

from warploom.primitives.cpu.vector import (
    LANES,
    fma,
    largest,
    load,
    load_until,
    maximum,
    splat,
    store,
    store_until,
    total,
)
from warploom.runtime.checks import MIN_SCALE
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import Pointer

Strides = tuple[int, ...]


@cpu_function
def offset(strides: Strides, item: int, token: int, head: int) -> int:
    return item * strides[0] + token * strides[1] + head * strides[2]


@cpu_function
def read_row(source: Pointer, count: int, factor: float, scratch: Pointer) -> None:
    """scratch = source[:count] * factor, and zeros up to the end of its last vector."""
    for at in range(0, count, LANES):
        store(scratch, at, load_until(source, at, count) * factor)


@cpu_function
def write_row(scratch: Pointer, count: int, factor: float, target: Pointer) -> None:
    """target[:count] = scratch * factor"""
    for at in range(0, count, LANES):
        store_until(target, at, count, load(scratch, at) * factor)


@cpu_function
def clear(scratch: Pointer, count: int) -> None:
    for at in range(0, count, LANES):
        store(scratch, at, splat(0.0))


@cpu_function
def root_mean_square(x: Pointer, eps: float, width: int) -> float:
    squares = splat(0.0)
    for at in range(0, width, LANES):
        values = load_until(x, at, width)
        squares = fma(values, values, squares)
    return math.sqrt(total(squares) / width + eps)


@cpu_function
def normalize(x: Pointer, weight: Pointer, eps: float, out: Pointer, width: int, out_scale: float = 1.0) -> None:
    """RMSNorm. Stores the result divided by `out_scale`. `out` may be `x`."""
    scale = 1.0 / root_mean_square(x, eps, width) / out_scale
    for at in range(0, width, LANES):
        scaled = load_until(x, at, width) * scale
        store_until(out, at, width, scaled * load_until(weight, at, width))


@cpu_function
def scale_for(x: Pointer, width: int, limit: float) -> float:
    """The scale that stores the largest of `width` values as `limit`. NaN does not count."""
    sizes = splat(0.0)
    for at in range(0, width, LANES):
        values = load_until(x, at, width)
        sizes = maximum(maximum(sizes, values), 0.0 - values)
    return max(largest(sizes) / limit, MIN_SCALE)


@cpu_function
def store_scaled(x: Pointer, scale: float, out: Pointer, width: int) -> None:
    """out = x / scale"""
    for at in range(0, width, LANES):
        store_until(out, at, width, load_until(x, at, width) / scale)
