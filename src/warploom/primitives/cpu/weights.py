"""Reading a row of weights in any stored format, a *pack* of 32 at a time.

In int4 a pack is 16 bytes: the low nibbles, then the high ones. Its scale and its offset are the
two bfloat16 halves of a word.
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
    multiply_add,
)
from warploom.runtime.cpu.pointer import F32, I8, I32, I64, call_llvm, load_as, widen

PACK, _HALF = 32, 16
_FLOATS, _WORDS = ir.VectorType(F32, _HALF), ir.VectorType(I32, _HALF)


@intrinsic
def size_in_bytes(_context: Any, row: Any, count: Any) -> Any:
    """Of `count` weights, an even number."""
    bits = 4 if row.element == torch.uint8 else 8 * row.element.itemsize

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return builder.lshr(builder.mul(args[1], I64(bits)), I64(3))

    return types.int64(row, types.int64), emit


@intrinsic
def load_weights(_context: Any, row: Any, packs: Any, origin: Any, pack: Any, part: Any) -> Any:
    """The `part`-th vector of a pack: int4's real values, or else what is stored.

    The scales and offsets of an int4 row begin at `packs[origin]`.
    """

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        first, scales, origin, pack, part = args
        if row.element != torch.uint8:
            at = builder.add(builder.mul(pack, I64(PACK)), builder.mul(part, I64(LANES)))
            stored = load_as(builder, first, at, ir.VectorType(row.stored, LANES))
            return widen(builder, stored, row.element)
        stored = load_as(builder, first, builder.mul(pack, I64(_HALF)), ir.VectorType(I8, _HALF))
        word = load_as(builder, scales, builder.add(origin, builder.mul(pack, I64(2))), I32)
        low, high = _real_values(builder, builder.zext(stored, _WORDS), word)
        if LANES == PACK:
            return join(builder, low, high)
        return builder.select(builder.icmp_signed("==", part, I64(0)), low, high)

    return VECTOR(row, packs, *[types.int64] * 3), emit


def scale_and_offset(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    halves = builder.shl(words, words.type(16)), builder.and_(words, words.type(0xFFFF0000))
    return [builder.bitcast(half, ir.VectorType(F32, words.type.count)) for half in halves]


def _real_values(builder: ir.IRBuilder, stored: ir.Value, word: ir.Value) -> list[ir.Value]:
    scale, offset = scale_and_offset(builder, broadcast(builder, word, _HALF))

    def real(nibbles: ir.Value) -> ir.Value:
        return multiply_add(builder, nibbles, scale, offset)

    halves = [stored, builder.lshr(stored, _WORDS(4))]
    if REGISTER_LANES < _HALF:
        return [real(builder.sitofp(builder.and_(half, _WORDS(15)), _FLOATS)) for half in halves]
    table = real(_FLOATS(list(range(16))))  # One register holds all that a nibble can stand for.
    look_up = "llvm.x86.avx512.permvar.sf.512"
    return [call_llvm(builder, look_up, _FLOATS, table, half) for half in halves]
