"""The register-blocked matrix products that GEMM and attention share.

A *panel* holds the right operand for `LANES` output columns in float32, one vector for each step of the sum. A *tile*
is `TILE_ROWS` rows of those columns, summed in registers.

Where `HAS_PAIRS`, a step may be two bfloat16 values instead: then the left operand is bfloat16, and each float32 of the
panel holds the bits of such a pair. That doubles the speed.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from warploom.primitives.cpu.vector import (
    LANES,
    REGISTER_LANES,
    VECTOR,
    broadcast,
    join,
    load,
    multiply_add,
    pick,
    splat,
    store,
)
from warploom.runtime.cpu.compiler import CPU_FEATURES, cpu_function
from warploom.runtime.cpu.pointer import F32, I64, Pointer, call_llvm, load_as, store_as, widen

# Whether one instruction adds up the products of pairs of bfloat16.
# On Zen 5 it runs as often as a float32 multiply-add. Only AMD has SSE4a: Intel's is not measured.
HAS_PAIRS = "+avx512bf16" in CPU_FEATURES and "+sse4a" in CPU_FEATURES

_REGISTER = 16


class _Bfloat16(ir.Type):
    """llvmlite has no name for it."""
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat16(), 2 * _REGISTER)


def add_pairs(builder: ir.IRBuilder, sums: ir.Value, a: ir.Value, b: ir.Value) -> ir.Value:
    """Emits sums + a.low * b.low + a.high * b.high, in each lane. Subnormals count as 0."""
    if sums.type.count == _REGISTER:
        operands = [builder.bitcast(pairs, _PAIRS) for pairs in (a, b)]
        return call_llvm(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, *operands)
    halves = range(_REGISTER), range(_REGISTER, 2 * _REGISTER)
    parts = [[pick(builder, x, x, lanes) for x in (sums, a, b)] for lanes in halves]
    return join(builder, *(add_pairs(builder, *part) for part in parts))


@intrinsic
def store_steps(_context: Any, pointer: Any, at: Any, x: Any) -> Any:
    """`store` of an operand. In pairs it rounds with one instruction, for which subnormals count as 0 too."""
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        stored = args[2]
        if pointer.element == torch.bfloat16:
            high, low = (pick(builder, stored, stored, range(at, at + _REGISTER)) for at in (_REGISTER, 0))
            pairs = call_llvm(builder, "llvm.x86.avx512bf16.cvtne2ps2bf16.512", _PAIRS, high, low)
            stored = builder.bitcast(pairs, ir.VectorType(pointer.stored, LANES))
        store_as(builder, args[0], args[1], stored)
        return context.get_dummy_value()

    return types.none(pointer, types.int64, VECTOR), emit


# Six rows leave AVX2 two registers for the panel, and one for the left operand. On Zen 5, eight reach 390 GFLOP/s a
# core in pairs, against 345 with six or twelve.
TILE_ROWS = 8 if REGISTER_LANES == 16 else 6
_TILE = types.UniTuple(VECTOR, TILE_ROWS)
_SIDE = REGISTER_LANES


@cpu_function
def multiply_tile(
    a: Pointer, a_stride: int, panel: Pointer, panel_stride: int, depth: int, c: Pointer, c_stride: int,
    accumulate: bool
) -> None:
    """c[TILE_ROWS, LANES] = a[TILE_ROWS, depth] @ panel[depth, LANES], added to c if asked.

    `depth` and `a_stride` count steps.
    """
    sums = _zeros()
    for k in range(depth):
        sums = _add_step(sums, a, k, a_stride, load(panel, k * panel_stride))
    _store_tile(sums, c, c_stride, accumulate)


@intrinsic
def _zeros(_context: Any) -> Any:
    return _TILE(), lambda context, *_: context.get_constant_null(_TILE)


@intrinsic
def _add_step(_context: Any, sums: Any, a: Any, k: Any, stride: Any, b: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        sums, base, k, stride, b = args
        steps, rows = builder.bitcast(base, F32.as_pointer()), []
        for row in range(TILE_ROWS):
            at = builder.add(k, builder.mul(stride, I64(row)))
            old = builder.extract_value(sums, row)
            step = broadcast(builder, load_as(builder, steps, at, F32))
            if a.element == torch.bfloat16:
                rows.append(add_pairs(builder, old, step, b))
            else:
                rows.append(multiply_add(builder, step, b, old))
        return context.make_tuple(builder, _TILE, rows)

    return _TILE(_TILE, a, types.int64, types.int64, VECTOR), emit


@intrinsic
def _store_tile(_context: Any, sums: Any, c: Any, stride: Any, accumulate: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        sums, c, stride, accumulate = args
        for row in range(TILE_ROWS):
            at, new = builder.mul(stride, I64(row)), builder.extract_value(sums, row)
            added = builder.fadd(new, load_as(builder, c, at, new.type))
            store_as(builder, c, at, builder.select(accumulate, added, new))
        return context.get_dummy_value()

    return types.none(_TILE, c, types.int64, types.boolean), emit


@intrinsic
def as_steps(_context: Any, row: Any, a: Any) -> Any:
    """A row of the right operand, as `pack_panel` must see it: in pairs if `a` is bfloat16."""
    steps = Pointer(torch.float32) if a.element == torch.bfloat16 else row
    return steps(row, a), lambda _c, b, _s, args: b.bitcast(args[0], steps.stored.as_pointer())


@cpu_function
def pack_panel(source: Pointer, stride: int, rows: int, depth: int, panel: Pointer) -> None:
    """panel[depth, LANES] = source[rows, depth] transposed, with zeros in the other lanes."""
    whole = depth - depth % _SIDE if rows == LANES else 0
    for row in range(0, LANES, _SIDE):
        for k in range(0, whole, _SIDE):
            _transpose(source + (row * stride + k), stride, panel + (k * LANES + row))
    for k in range(whole, depth):
        store(panel, k * LANES, splat(0.0))
        for row in range(rows):
            panel[k * LANES + row] = source[row * stride + k]


@intrinsic
def _transpose(_context: Any, source: Any, stride: Any, panel: Any) -> Any:
    """Transposes a square of registers: zipping its two halves log2(side) times does that."""
    half = _SIDE // 2
    zip_low = [lane + offset for lane in range(half) for offset in (0, _SIDE)]
    zips = [[lane + by for lane in zip_low] for by in (0, half)]
    register = ir.VectorType(source.stored, _SIDE)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        starts = [builder.mul(args[1], I64(row)) for row in range(_SIDE)]
        rows = [load_as(builder, args[0], at, register) for at in starts]
        rows = [widen(builder, row, source.element) for row in rows]
        for _ in range(_SIDE.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [pick(builder, a, b, lanes) for a, b in pairs for lanes in zips]
        for k, column in enumerate(rows):
            store_as(builder, args[2], I64(k * LANES), column)
        return context.get_dummy_value()

    return types.none(source, types.int64, panel), emit
