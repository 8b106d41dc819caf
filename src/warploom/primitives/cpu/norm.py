"""RMSNorm of one row."""

import math

from warploom.primitives.cpu.vector import LANES, fma, load_until, splat, store_until, total
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import Pointer


@cpu_function
def normalize(
    x: Pointer, weight: Pointer, eps: float, out: Pointer, width: int, out_scale: float = 1.0
) -> None:
    """Stores the result divided by `out_scale`. `out` may be `x`."""
    squares = splat(0.0)
    for at in range(0, width, LANES):
        values = load_until(x, at, width)
        squares = fma(values, values, squares)
    scale = 1.0 / math.sqrt(total(squares) / width + eps) / out_scale
    for at in range(0, width, LANES):
        scaled = load_until(x, at, width) * scale
        store_until(out, at, width, scaled * load_until(weight, at, width))
