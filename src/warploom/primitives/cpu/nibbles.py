"""The product of a row of int4 weights and a row of x, without putting the nibbles in order.

A *block* is the weights whose nibbles fill one register. Nibble i of every word is cut out at
once, and meets a copy of x that has been *arranged* to match. Scales and offsets then apply to a
word's sum. An arranged block is a register with the sum of each word's x, and then one for each
nibble. If it is bfloat16, it is in `pairs`, and a register serves nibbles i and i + 4.
"""

import functools
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from warploom.primitives.cpu.tiles import add_pairs
from warploom.primitives.cpu.vector import REGISTER_LANES, VECTOR, join, multiply_add, pick
from warploom.primitives.cpu.weights import PACK, scale_and_offset
from warploom.runtime.cpu.pointer import F32, I32, I64, load_as, store_as, widen

BLOCK_WEIGHTS = 8 * REGISTER_LANES

_LANES = range(REGISTER_LANES)
_FLOATS, _WORDS = ir.VectorType(F32, REGISTER_LANES), ir.VectorType(I32, REGISTER_LANES)
_BASE, _BASE_BITS = 128, 0x43004300  # In its last bits, a nibble adds itself to this bfloat16.


def arranged_size(dtype: torch.dtype) -> int:
    """The elements of an arranged block."""
    return BLOCK_WEIGHTS + REGISTER_LANES * 4 // dtype.itemsize


def _place(word: int, nibble: int) -> int:
    """Which of a block's weights it is."""
    return word // 4 * PACK + word % 4 * 4 + nibble // 2 + nibble % 2 * PACK // 2


@intrinsic
def arrange(_context: Any, x: Any, out: Any, block: Any) -> Any:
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
            registers = [builder.fmul(values[i], _FLOATS(16.0 ** -(i % 7))) for i in range(8)]
        floats = _block(builder, args[1], args[2], out.element)
        for at, register in enumerate([sums, *registers]):
            store_as(builder, floats, I64(at * REGISTER_LANES), register)
        return context.get_dummy_value()

    return types.none(x, out, types.int64), emit


def _block(
    builder: ir.IRBuilder, arranged: ir.Value, block: ir.Value, dtype: torch.dtype
) -> ir.Value:
    address = builder.gep(arranged, [builder.mul(block, I64(arranged_size(dtype)))])
    return builder.bitcast(address, F32.as_pointer())


@intrinsic
def add_block(_context: Any, sums: Any, arranged: Any, block: Any, stored: Any, packs: Any) -> Any:
    """Adds a block's products into the lanes of `sums`. `stored` and `packs` point at its first."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        floats = _block(builder, args[1], args[2], arranged.element)

        def x(register: int) -> ir.Value:
            return load_as(builder, floats, I64(register * REGISTER_LANES), _FLOATS)

        words = load_as(builder, args[3], I64(0), _WORDS)
        if arranged.element == torch.bfloat16:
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

    return VECTOR(VECTOR, arranged, types.int64, stored, packs), emit
