"""The int4 KV cache in CPU kernels. A head is a whole number of pairs of vectors."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from warploom.primitives.cpu.hadamard import hadamard
from warploom.primitives.cpu.vector import (
    LANES,
    VECTOR,
    Vector,
    fma,
    largest,
    load,
    maximum,
    splat,
    store,
    total,
    totals,
)
from warploom.quant.kv import CENTER, CLIPS, TOP
from warploom.runtime.checks import MIN_SCALE
from warploom.runtime.cpu.compiler import cpu_function, cpu_inline
from warploom.runtime.cpu.pointer import F32, I8, I32, Pointer, load_as

_BYTES, _WORDS, _FLOATS = (ir.VectorType(element, LANES) for element in (I8, I32, F32))
_ROUNDER = 2.0**23  # A sum with it is a whole number.


@cpu_function
def store_int4(x: Pointer, width: int, target: Pointer, scales: Pointer) -> None:
    """As `quantize`. It overwrites the float32 scratch `x`."""
    hadamard(x, width)
    highs, lows = load(x, 0), 0.0 - load(x, 0)
    for at in range(LANES, width, LANES):
        highs, lows = maximum(highs, load(x, at)), maximum(lows, 0.0 - load(x, at))
    low = -largest(lows)
    span, sums = max(largest(highs) - low, MIN_SCALE), splat(0.0)
    for at in range(0, width, LANES):
        store(x, at, (load(x, at) - low) / span)
        sums += load(x, at)
    mean = total(sums) / width
    best = _fit(x, width, mean, CLIPS[0])
    for candidate in range(1, len(CLIPS)):
        own = _fit(x, width, mean, CLIPS[candidate])
        best = own if own[0] > best[0] else best
    _, scale, code_mean, clip = best
    scales[0], scales[1] = span * scale, low + span * (mean + scale * (CENTER - code_mean))
    for at in range(0, width // 2, LANES):
        both = fma(_codes(load(x, width // 2 + at), clip), 16.0, _codes(load(x, at), clip))
        store(target, at, both)


@cpu_function
def _fit(x: Pointer, width: int, mean: float, clip: tuple[float, float]) -> tuple[float, float, float, Any]:
    """How well a candidate's codes correlate with x, their scale and their mean; and `clip`."""
    variance = covariance = squares = sums = splat(0.0)
    for at in range(0, width, LANES):
        exact, codes = load(x, at) - mean, _codes(load(x, at), clip)
        variance, covariance = fma(exact, exact, variance), fma(exact, codes, covariance)
        squares, sums = fma(codes, codes, squares), sums + codes
    own, shared, square_sum, code_sum = totals(variance, covariance, squares, sums)
    fit = shared * shared / max(square_sum - code_sum * code_sum / width, MIN_SCALE)
    return fit, own / max(shared, MIN_SCALE), code_sum / width, clip


@cpu_function
def _codes(exact: Vector, clip: tuple[float, float]) -> Vector:
    steps = maximum((exact - clip[0]) * (TOP / (1 - clip[0] - clip[1])), 0.0)
    return _ROUNDER - maximum(0.0 - steps, -TOP) - _ROUNDER


@cpu_inline
def load_int4(stored: Pointer, at: int, scales: Pointer) -> tuple[Vector, Vector]:
    """Rotated features from `at` on, and those half a head later."""
    first, second = _load_codes(stored, at)
    scale = splat(scales[0])
    lowest = fma(scale, -CENTER, scales[1])
    return fma(first, scale, lowest), fma(second, scale, lowest)


@cpu_function
def read_int4(stored: Pointer, width: int, scales: Pointer, scratch: Pointer) -> None:
    """A whole head, still rotated."""
    for at in range(0, width // 2, LANES):
        first, second = load_int4(stored, at, scales)
        store(scratch, at, first)
        store(scratch, width // 2 + at, second)


@intrinsic
def _load_codes(_context: Any, pointer: Any, at: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        words = builder.zext(load_as(builder, args[0], args[1], _BYTES), _WORDS)
        codes = builder.and_(words, _WORDS([TOP] * LANES)), builder.lshr(words, _WORDS([4] * LANES))
        return context.make_tuple(builder, signature.return_type, [builder.sitofp(each, _FLOATS) for each in codes])

    return types.UniTuple(VECTOR, 2)(pointer, types.int64), emit
