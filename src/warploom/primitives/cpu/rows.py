"""Where a tensor's rows lie, and their way through float32 scratch of whole vectors."""

from warploom.primitives.cpu.vector import LANES, load, load_until, splat, store, store_until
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
