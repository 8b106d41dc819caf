"""Unpacking weights in CPU kernels, a group of 32 at a time.

An int4 group's scale and offset are the two bfloat16 halves of a word.
"""

import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from warploom.primitives.cpu.tiles import add_pairs
from warploom.primitives.cpu.vector import LANES, REGISTER_LANES, VECTOR, broadcast, join, multiply_add, pick
from warploom.quant.formats import INT4_GROUP
from warploom.runtime.cpu.pointer import F32, I8, I32, I64, call_llvm, load_as, store_as, widen

# A row of weights in any format, as float32 vectors.

_HALF = INT4_GROUP // 2
_HALF_FLOATS, _HALF_WORDS = ir.VectorType(F32, _HALF), ir.VectorType(I32, _HALF)


@intrinsic
def size_in_bytes(_context: Any, row: Any, count: Any) -> Any:
    """Of `count` weights, an even number."""
    bits = 4 if row.element == torch.uint8 else 8 * row.element.itemsize

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return builder.lshr(builder.mul(args[1], I64(bits)), I64(3))

    return types.int64(row, types.int64), emit


@intrinsic
def load_weights(_context: Any, row: Any, int4_scales: Any, origin: Any, group: Any, part: Any) -> Any:
    """The `part`-th vector of a group: int4's real values, or else what is stored.

    The scales and offsets of an int4 row begin at `int4_scales[origin]`.
    """
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        first, scales, origin, group, part = args
        if row.element != torch.uint8:
            at = builder.add(builder.mul(group, I64(INT4_GROUP)), builder.mul(part, I64(LANES)))
            stored = load_as(builder, first, at, ir.VectorType(row.stored, LANES))
            return widen(builder, stored, row.element)
        stored = load_as(builder, first, builder.mul(group, I64(_HALF)), ir.VectorType(I8, _HALF))
        word = load_as(builder, scales, builder.add(origin, builder.mul(group, I64(2))), I32)
        low, high = _real_values(builder, builder.zext(stored, _HALF_WORDS), word)
        if LANES == INT4_GROUP:
            return join(builder, low, high)
        return builder.select(builder.icmp_signed("==", part, I64(0)), low, high)

    return VECTOR(row, int4_scales, *[types.int64] * 3), emit


def scale_and_offset(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    halves = builder.shl(words, words.type(16)), builder.and_(words, words.type(0xFFFF0000))
    return [builder.bitcast(half, ir.VectorType(F32, words.type.count)) for half in halves]


def _real_values(builder: ir.IRBuilder, stored: ir.Value, word: ir.Value) -> list[ir.Value]:
    scale, offset = scale_and_offset(builder, broadcast(builder, word, _HALF))

    def real(nibbles: ir.Value) -> ir.Value:
        return multiply_add(builder, nibbles, scale, offset)

    halves = [stored, builder.lshr(stored, _HALF_WORDS(4))]
    if REGISTER_LANES < _HALF:
        return [real(builder.sitofp(builder.and_(half, _HALF_WORDS(15)), _HALF_FLOATS)) for half in halves]
    table = real(_HALF_FLOATS(list(range(16))))  # One register holds all that a nibble can stand for.
    look_up = "llvm.x86.avx512.permvar.sf.512"
    return [call_llvm(builder, look_up, _HALF_FLOATS, table, half) for half in halves]


# A dot product over int4, without putting the nibbles in order.
#
# A block is the weights whose nibbles fill one register. Nibble i of every word is cut out at once, and meets a copy of
# x that has been permuted to match. Scales and offsets then apply to a word's sum. A permuted block is a register with
# the sum of each word's x, and then one for each nibble. If it is bfloat16, a register serves nibbles i and i + 4.

BLOCK_WEIGHTS = 8 * REGISTER_LANES

_LANES = range(REGISTER_LANES)
_FLOATS, _WORDS = ir.VectorType(F32, REGISTER_LANES), ir.VectorType(I32, REGISTER_LANES)
_BASE, _BASE_BITS = 128, 0x43004300  # In its last bits, a nibble adds itself to this bfloat16.


def permuted_size(dtype: torch.dtype) -> int:
    """The elements of a permuted block."""
    return BLOCK_WEIGHTS + REGISTER_LANES * 4 // dtype.itemsize


def _place(word: int, nibble: int) -> int:
    """Which of a block's weights it is."""
    return word // 4 * INT4_GROUP + word % 4 * 4 + nibble // 2 + nibble % 2 * INT4_GROUP // 2


@intrinsic
def permute(_context: Any, x: Any, out: Any, block: Any) -> Any:
    """Makes a block of `out` of the values at x."""
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        stored = load_as(builder, args[0], I64(0), ir.VectorType(x.stored, BLOCK_WEIGHTS))

        def of(*nibbles: int) -> ir.Value:
            return pick(builder, stored, stored, [_place(at, i) for at in _LANES for i in nibbles])

        if out.element == torch.bfloat16:
            registers = [builder.bitcast(of(i, i + 4), _FLOATS) for i in range(4)]
            sums, ones = _FLOATS(None), builder.bitcast(_WORDS(0x3F803F80), _FLOATS)
            for register in registers:
                sums = add_pairs(builder, sums, register, ones)
        else:
            values = [widen(builder, of(i), x.element) for i in range(8)]
            sums = functools.reduce(builder.fadd, values)
            # All nibbles but the last are converted where they lie in their word.
            registers = [builder.fmul(values[i], _FLOATS(16.0**-(i % 7))) for i in range(8)]
        floats = _block(builder, args[1], args[2], out.element)
        for at, register in enumerate([sums, *registers]):
            store_as(builder, floats, I64(at * REGISTER_LANES), register)
        return context.get_dummy_value()

    return types.none(x, out, types.int64), emit


def _block(builder: ir.IRBuilder, permuted: ir.Value, block: ir.Value, dtype: torch.dtype) -> ir.Value:
    address = builder.gep(permuted, [builder.mul(block, I64(permuted_size(dtype)))])
    return builder.bitcast(address, F32.as_pointer())


@intrinsic
def add_block(_context: Any, sums: Any, permuted: Any, block: Any, stored: Any, int4_scales: Any) -> Any:
    """Adds a block's products into the lanes of `sums`. `stored` and `int4_scales` point at its first."""
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        floats = _block(builder, args[1], args[2], permuted.element)

        def x(register: int) -> ir.Value:
            return load_as(builder, floats, I64(register * REGISTER_LANES), _FLOATS)

        words = load_as(builder, args[3], I64(0), _WORDS)
        if permuted.element == torch.bfloat16:
            dots = builder.fmul(x(0), _FLOATS(-_BASE))
            for i in range(4):
                nibbles = builder.and_(builder.lshr(words, _WORDS(4 * i)), _WORDS(0x000F000F))
                dots = add_pairs(builder, dots, builder.or_(nibbles, _WORDS(_BASE_BITS)), x(1 + i))
        else:
            dots = builder.fmul(builder.sitofp(builder.lshr(words, _WORDS(28)), _FLOATS), x(8))
            for i in range(7):
                nibbles = builder.sitofp(builder.and_(words, _WORDS(15 << 4 * i)), _FLOATS)
                dots = multiply_add(builder, nibbles, x(1 + i), dots)

        pairs = load_as(builder, args[4], I64(0), ir.VectorType(I32, REGISTER_LANES // 4))
        pairs = pick(builder, pairs, pairs, [at // 4 for at in _LANES])
        scale, offset = scale_and_offset(builder, pairs)
        low = pick(builder, args[0], args[0], _LANES)
        high = pick(builder, args[0], args[0], [REGISTER_LANES + at for at in _LANES])
        low = multiply_add(builder, dots, scale, low)
        return join(builder, low, multiply_add(builder, x(0), offset, high))

    return VECTOR(VECTOR, permuted, types.int64, stored, int4_scales), emit
