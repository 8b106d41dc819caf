"""The fast Walsh-Hadamard transform of one row."""

import math
from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from warploom.primitives.cpu.vector import LANES, VECTOR, load, multiply_add, pick, store
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import Pointer


@cpu_function
def hadamard(x: Pointer, width: int) -> None:
    """As the reference's, in place. The width is a power of two, and at least a vector."""
    for at in range(0, width, LANES):
        store(x, at, _within_vector(load(x, at) * (1 / math.sqrt(width))))
    apart = LANES
    while apart < width:
        for at in range(0, width, LANES):
            if not at & apart:
                a, b = load(x, at), load(x, at + apart)
                store(x, at, a + b)
                store(x, at + apart, a - b)
        apart *= 2


@intrinsic
def _within_vector(_context: Any, x: Any) -> Any:
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        (x,) = args
        for apart in (1 << bit for bit in range(LANES.bit_length() - 1)):
            signs = x.type([-1.0 if lane & apart else 1.0 for lane in range(LANES)])
            x = multiply_add(builder, x, signs, pick(builder, x, x, [lane ^ apart for lane in range(LANES)]))
        return x

    return VECTOR(VECTOR), emit
