"""Choosing an FP8 scale for a row, and storing the row with it."""

from warploom.primitives.cpu.vector import LANES, largest, load_until, maximum, splat, store_until
from warploom.runtime.checks import MIN_SCALE
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import Pointer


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
