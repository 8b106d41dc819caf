"""Unpacking weights in CPU kernels, a chunk of 32 at a time.

A format of 4 bits comes with the type of the pointer to its scales, so a kernel is compiled for each and names none.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_model
from torch import Tensor

from warploom.primitives.cpu.tiles import HAS_PAIRS, add_pairs
from warploom.primitives.cpu.vector import LANES, REGISTER_LANES, VECTOR, broadcast, join, multiply_add, pick
from warploom.quant.formats import CHUNK, E2M1, FORMATS, MXFP4, Format
from warploom.runtime.cpu.compiler import CPU_FEATURES
from warploom.runtime.cpu.kernel import Typed
from warploom.runtime.cpu.pointer import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Pointer,
    PointerModel,
    call_llvm,
    load_as,
    store_as,
    widen,
)

_HALF = CHUNK // 2
_HAS_TABLES = REGISTER_LANES == 16  # Whether one register holds all that a nibble can stand for.
_E2M1_BITS: list[int] = torch.tensor(E2M1, dtype=torch.bfloat16, device="cpu").view(torch.uint16).tolist()

# The scales of groups.


class GroupScales(Pointer):
    def __init__(self, format: Format) -> None:
        assert format.group_size is not None
        self.format, self.group_size, self.is_e2m1 = format, format.group_size, format is MXFP4
        super().__init__(format.scale_dtype, f"scales_of_{format.group_size}")

    def __reduce__(self) -> tuple[Any, tuple]:
        return _scales_type, (FORMATS.index(self.format),)


register_model(GroupScales)(PointerModel)


@functools.cache
def _scales_type(index: int) -> GroupScales:
    return GroupScales(FORMATS[index])


def group_scales_of(format: Format | None, scale: Tensor | None) -> Typed | None:
    """The kernel's argument, if the format has 4 bits."""
    if format is None or format.bits != 4 or scale is None:
        return None
    return Typed(scale, _scales_type(FORMATS.index(format)))


def _scales_at(builder: ir.IRBuilder, kind: GroupScales, row: ir.Value, k: ir.Value) -> ir.Value:
    group = builder.lshr(k, I64(kind.group_size.bit_length() - 1))
    return builder.gep(row, [builder.mul(group, I64(2 if kind.format.has_offset else 1))])


@intrinsic
def scales_at(_context: Any, row: Any, k: Any) -> Any:
    """Points at the scale of a row's weight k."""
    return row(row, types.int64), lambda _context, builder, _signature, args: _scales_at(builder, row, *args)


class _Scales(NamedTuple):
    """A real value is `(code + shift) * scale + offset`, where the code is a nibble or its E2M1 value."""

    scale: ir.Value
    shift: ir.Value | None = None
    offset: ir.Value | None = None


def _load_scales(
    builder: ir.IRBuilder, kind: GroupScales, first: ir.Value, ks: Sequence[int], base: int = 0
) -> _Scales:
    """A lane for each of the weights `ks`, which count from the first of a group. Codes are too large by `base`."""
    groups = [k // kind.group_size for k in ks]
    floats, ints = ir.VectorType(F32, len(ks)), ir.VectorType(I32, len(ks))
    if kind.is_e2m1:
        return _Scales(_powers_of_two(builder, first, groups))
    stored = load_as(builder, first, I64(0), ir.VectorType(I32, max(groups) + 1))
    words = pick(builder, stored, stored, groups)
    if kind.format.has_zero_point:
        scale = builder.bitcast(builder.and_(words, ints(~15)), floats)
        if _HAS_TABLES:
            return _Scales(scale, _look_up(builder, floats([-base - zero for zero in range(16)]), words))
        return _Scales(scale, builder.fsub(floats(-float(base)), builder.sitofp(builder.and_(words, ints(15)), floats)))
    scale, offset = _split_pairs(builder, words)
    return _Scales(scale, floats(-base) if base else None, offset)


def _powers_of_two(builder: ir.IRBuilder, first: ir.Value, groups: Sequence[int]) -> ir.Value:
    """Of the E8M0 byte of each lane's group. That is a float32's exponent, except that 0 is 2**-127, and 255 is NaN."""
    floats, ints = ir.VectorType(F32, len(groups)), ir.VectorType(I32, len(groups))
    if max(groups) == 3:  # A block of AVX-512. On Zen 5, with four loads from the table it takes a third longer.
        word = broadcast(builder, load_as(builder, first, I64(0), I32), len(groups))
        turned = call_llvm(builder, "llvm.fshl.v16i32", ints, word, word, ints([(23 - 8 * at) % 32 for at in groups]))
        scales = builder.bitcast(builder.and_(turned, ints(255 << 23)), floats)
        fix_up, actions = "llvm.x86.avx512.mask.fixupimm.ps.512", ints(0x11311011)  # +inf becomes NaN, and 0 the first.
        return call_llvm(builder, fix_up, floats, floats(2.0**-127), scales, actions, I32(0), I16(-1), I32(4))
    table, scales = builder.module.globals.get("e8m0"), floats(None)
    if table is None:
        values = [*(2.0**(byte - 127) for byte in range(255)), math.nan]
        table = cgutils.global_constant(builder, "e8m0", ir.ArrayType(F32, len(values))(values))
    for group in range(max(groups) + 1):
        byte = builder.zext(load_as(builder, first, I64(group), I8), I64)
        scale = broadcast(builder, builder.load(builder.gep(table, [I64(0), byte])), len(groups))
        scales = pick(builder, scales, scale, [at + len(groups) * (of >= group) for at, of in enumerate(groups)])
    return scales


def _split_pairs(builder: ir.IRBuilder, words: ir.Value) -> list[ir.Value]:
    """The two bfloat16 of each word, as float32."""
    halves = builder.shl(words, words.type(16)), builder.and_(words, words.type(0xFFFF0000))
    return [builder.bitcast(half, ir.VectorType(F32, words.type.count)) for half in halves]


def _look_up(builder: ir.IRBuilder, table: ir.Value, words: ir.Value) -> ir.Value:
    """By the last nibble of each word."""
    return call_llvm(builder, "llvm.x86.avx512.permvar.sf.512", table.type, table, words)


def _look_up_bytes(builder: ir.IRBuilder, table: list[int], nibbles: ir.Value) -> ir.Value:
    """In a table of 16, by the nibble that each byte holds. It needs AVX2."""
    kind = nibbles.type
    name = "llvm.x86.avx2.pshuf.b" if kind.count == 32 else "llvm.x86.ssse3.pshuf.b.128"
    return call_llvm(builder, name, kind, kind(table * (kind.count // 16)), nibbles)


def _nibbles(builder: ir.IRBuilder, stored: ir.Value) -> list[ir.Value]:
    return [builder.and_(stored, stored.type(15)), builder.lshr(stored, stored.type(4))]


def _e2m1_bytes(builder: ir.IRBuilder, nibbles: ir.Value) -> list[ir.Value]:
    """The low bytes of their values in bfloat16, and the high ones. For processors without `_look_up`."""
    kind = nibbles.type
    if "+avx2" in CPU_FEATURES:
        return [_look_up_bytes(builder, [bits >> shift & 0xFF for bits in _E2M1_BITS], nibbles) for shift in (0, 8)]
    size = builder.and_(nibbles, kind(7))

    def past(least: int, value: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_signed(">", size, kind(least)), value, kind(0))

    sign = builder.shl(builder.xor(nibbles, size), kind(4))
    return [past(1, builder.shl(size, kind(6))), builder.or_(sign, builder.add(past(0, kind(0x3F)), past(3, kind(1))))]


# A row of weights in any format, as float32 vectors.

_HALF_FLOATS, _HALF_WORDS = ir.VectorType(F32, _HALF), ir.VectorType(I32, _HALF)


@intrinsic
def size_in_bytes(_context: Any, row: Any, count: Any) -> Any:
    """Of `count` weights, an even number."""
    bits = 4 if row.element == torch.uint8 else 8 * row.element.itemsize

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        return builder.lshr(builder.mul(args[1], I64(bits)), I64(3))

    return types.int64(row, types.int64), emit


@intrinsic
def load_weights(_context: Any, row: Any, group_scales: Any, origin: Any, chunk: Any, part: Any) -> Any:
    """The `part`-th vector of a chunk: real values if there are `group_scales`, or else what is stored.

    The row's scales begin at `group_scales[origin]`.
    """
    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        first, scales, origin, chunk, part = args
        k = builder.mul(chunk, I64(CHUNK))
        if row.element != torch.uint8:
            at = builder.add(k, builder.mul(part, I64(LANES)))
            return widen(builder, load_as(builder, first, at, ir.VectorType(row.stored, LANES)), row.element)
        stored = load_as(builder, first, builder.mul(chunk, I64(_HALF)), ir.VectorType(I8, _HALF))
        scales = _scales_at(builder, group_scales, builder.gep(scales, [origin]), k)
        low, high = _real_values(builder, group_scales, stored, scales)
        if LANES == CHUNK:
            return join(builder, low, high)
        return builder.select(builder.icmp_signed("==", part, I64(0)), low, high)

    return VECTOR(row, group_scales, *[types.int64] * 3), emit


def _real_values(builder: ir.IRBuilder, kind: GroupScales, stored: ir.Value, scales: ir.Value) -> list[ir.Value]:
    scale, shift, offset = _load_scales(builder, kind, scales, [0] * _HALF)

    def real(codes: ir.Value) -> ir.Value:
        codes = codes if shift is None else builder.fadd(codes, shift)
        return builder.fmul(codes, scale) if offset is None else multiply_add(builder, codes, scale, offset)

    words = builder.zext(stored, _HALF_WORDS)
    if _HAS_TABLES:
        table = real(_HALF_FLOATS(list(E2M1 if kind.is_e2m1 else range(16))))
        return [_look_up(builder, table, half) for half in (words, builder.lshr(words, _HALF_WORDS(4)))]
    if not kind.is_e2m1:
        return [real(builder.sitofp(half, _HALF_FLOATS)) for half in _nibbles(builder, words)]
    in_turn = [at + side for at in range(_HALF) for side in (0, _HALF)]
    both = [_e2m1_bytes(builder, half) for half in _nibbles(builder, stored)]
    halves = [pick(builder, low, high, in_turn) for low, high in both]
    return [real(widen(builder, builder.bitcast(half, ir.VectorType(I16, _HALF)), torch.bfloat16)) for half in halves]


# A dot product over weights of 4 bits, without putting the nibbles in order.
#
# A block is the weights whose nibbles fill one register. Nibble i of every word is cut out at once, and meets a copy of
# x that has been permuted to match. Scales and offsets then apply to a word's sum. A permuted block is a register with
# the sum of each word's x, and then one for each nibble. If it has 16 bits, a register serves nibbles i and i + 4.
#
# AVX2 multiplies pairs of int16, in half the instructions of float32. A word's eight values of x then become integers
# under one power of two, which a second register holds. That is exact for all within 2**7 of the largest, if x is
# bfloat16, and moves none by more than 2**-15 of it.

BLOCK_WEIGHTS = 8 * REGISTER_LANES

_LANES = range(REGISTER_LANES)
_FLOATS, _WORDS = ir.VectorType(F32, REGISTER_LANES), ir.VectorType(I32, REGISTER_LANES)
_SHORTS = ir.VectorType(I16, 2 * REGISTER_LANES)
_HAS_INTEGER_PAIRS = "+avx2" in CPU_FEATURES and REGISTER_LANES == 8
_E2M1_FACTOR = 512  # Doubled, its values are integers, which a look-up leaves in the high byte.
_BASE, _BASE_BITS = 128, 0x43004300  # In its last bits, a nibble adds itself to this bfloat16.


def permuted_dtype(x: torch.dtype) -> torch.dtype:
    if HAS_PAIRS and x == torch.bfloat16:
        return x
    return torch.int16 if _HAS_INTEGER_PAIRS and x != torch.float32 else torch.float32


def permuted_size(dtype: torch.dtype) -> int:
    """The elements of a permuted block."""
    return BLOCK_WEIGHTS + (1 if dtype.is_floating_point else 2) * REGISTER_LANES * 4 // dtype.itemsize


def _place(kind: GroupScales, dtype: torch.dtype, lane: int, i: int) -> int:
    """Which of a block's weights this lane has as its nibble i."""
    chunk, word = divmod(lane, 4)
    if kind.is_e2m1 and dtype == torch.float32 and not _HAS_TABLES:  # `_e2m1_values` moves them within their chunk.
        return chunk * CHUNK + i // 2 * 8 + word * 2 + i % 2
    return chunk * CHUNK + word * 4 + i // 2 + i % 2 * _HALF


@intrinsic
def permute(_context: Any, x: Any, out: Any, block: Any, group_scales: Any) -> Any:
    """Makes a block of `out` of the values at x, for weights with such scales."""
    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        stored = load_as(builder, args[0], I64(0), ir.VectorType(x.stored, BLOCK_WEIGHTS))

        def of(*nibbles: int) -> ir.Value:
            places = [_place(group_scales, out.element, at, i) for at in _LANES for i in nibbles]
            return pick(builder, stored, stored, places)

        if out.element == torch.bfloat16:
            registers = [builder.bitcast(of(i, i + 4), _FLOATS) for i in range(4)]
            sums, ones = _FLOATS(None), builder.bitcast(_WORDS(0x3F803F80), _FLOATS)
            for register in registers:
                sums = add_pairs(builder, sums, register, ones)
        elif out.element == torch.int16:
            sums, *registers = _as_integers(builder, [widen(builder, of(i), x.element) for i in range(8)])
            if group_scales.is_e2m1:
                registers[0] = builder.fmul(registers[0], _FLOATS(1 / _E2M1_FACTOR))
        else:
            values = [widen(builder, of(i), x.element) for i in range(8)]
            sums, registers = functools.reduce(builder.fadd, values), values
            if not group_scales.is_e2m1:  # All nibbles but the last are converted where they lie in their word.
                registers = [builder.fmul(values[i], _FLOATS(16.0**-(i % 7))) for i in range(8)]
        floats = _block(builder, args[1], args[2], out.element)
        for at, register in enumerate([sums, *registers]):
            store_as(builder, floats, I64(at * REGISTER_LANES), register)
        return context.get_dummy_value()

    return types.none(x, out, types.int64, group_scales), emit


def _as_integers(builder: ir.IRBuilder, values: list[ir.Value]) -> list[ir.Value]:
    """A block's registers. With a value that is not finite, a lane's power of two is infinite, and its sum NaN."""
    exponent = _WORDS(24 << 23)  # At least, so that no power is subnormal.
    for each in values:
        own = builder.and_(builder.bitcast(each, _WORDS), _WORDS(255 << 23))
        exponent = call_llvm(builder, "llvm.smax.v8i32", _WORDS, exponent, own)
    power = builder.fmul(builder.bitcast(exponent, _FLOATS), _FLOATS(2.0**-14))
    inverse, convert = builder.fdiv(_FLOATS(1.0), power), "llvm.x86.avx.cvt.ps2dq.256"
    words = [call_llvm(builder, convert, _WORDS, builder.fmul(each, inverse)) for each in values]
    sums = builder.fmul(builder.sitofp(functools.reduce(builder.add, words), _FLOATS), power)
    lows = [builder.and_(each, _WORDS(0xFFFF)) for each in words[:4]]
    highs = [builder.shl(each, _WORDS(16)) for each in words[4:]]
    return [sums, power, *map(builder.or_, lows, highs)]


def _block(builder: ir.IRBuilder, permuted: ir.Value, block: ir.Value, dtype: torch.dtype) -> ir.Value:
    address = builder.gep(permuted, [builder.mul(block, I64(permuted_size(dtype)))])
    return builder.bitcast(address, F32.as_pointer())


def _int4_values(builder: ir.IRBuilder, words: ir.Value, in_pairs: bool) -> Iterator[ir.Value]:
    """What meets each register of a permuted block. Made all at once, they would spill AVX2's registers."""
    for i in range(4 if in_pairs else 8):
        if in_pairs:
            yield builder.or_(builder.and_(builder.lshr(words, _WORDS(4 * i)), _WORDS(0x000F000F)), _WORDS(_BASE_BITS))
        else:
            nibbles = builder.and_(words, _WORDS(15 << 4 * i)) if i < 7 else builder.lshr(words, _WORDS(28))
            yield builder.sitofp(nibbles, _FLOATS)


def _e2m1_values(builder: ir.IRBuilder, words: ir.Value, in_pairs: bool) -> Iterator[ir.Value]:
    if in_pairs:
        table, look_up = _SHORTS(_E2M1_BITS * 2), "llvm.x86.avx512.permvar.hi.512"  # It reads a fifth bit.
        for i in range(4):
            pairs = builder.bitcast(builder.lshr(words, _WORDS(4 * i)), _SHORTS)
            yield builder.bitcast(call_llvm(builder, look_up, _SHORTS, table, pairs), _WORDS)
    elif _HAS_TABLES:
        for i in range(8):
            yield _look_up(builder, _FLOATS(list(E2M1)), builder.lshr(words, _WORDS(4 * i)))
    else:
        size = 4 * REGISTER_LANES
        for nibbles in _nibbles(builder, builder.bitcast(words, ir.VectorType(I8, size))):
            low, high = _e2m1_bytes(builder, nibbles)
            for half in (0, 1):  # Of each chunk's bytes, as one instruction interleaves them.
                in_turn = [at + side for at in range(size) if at // 8 % 2 == half for side in (0, size)]
                yield from _split_pairs(builder, builder.bitcast(pick(builder, low, high, in_turn), _WORDS))


def _integer_values(builder: ir.IRBuilder, words: ir.Value, is_e2m1: bool) -> Iterator[ir.Value]:
    shorts, bytes_ = builder.bitcast(words, _SHORTS), ir.VectorType(I8, 4 * REGISTER_LANES)
    for i in range(4):
        if is_e2m1:
            moved = builder.shl(shorts, _SHORTS(8 - 4 * i)) if i < 3 else builder.lshr(shorts, _SHORTS(4))
            nibbles = builder.bitcast(builder.and_(moved, _SHORTS(0x0F00)), bytes_)
            yield builder.bitcast(_look_up_bytes(builder, [int(2 * value) for value in E2M1], nibbles), _SHORTS)
        else:
            yield builder.and_(builder.lshr(shorts, _SHORTS(4 * i)), _SHORTS(15))


@intrinsic
def add_block(_context: Any, sums: Any, permuted: Any, block: Any, stored: Any, group_scales: Any) -> Any:
    """Adds a block's products into the lanes of `sums`. `stored` and `group_scales` point at its first."""
    in_pairs, is_e2m1 = permuted.element == torch.bfloat16, group_scales.is_e2m1

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        floats = _block(builder, args[1], args[2], permuted.element)

        def x(register: int) -> ir.Value:
            return load_as(builder, floats, I64(register * REGISTER_LANES), _FLOATS)

        base = _BASE if in_pairs and not is_e2m1 else 0
        scale, shift, offset = _load_scales(builder, group_scales, args[4], [8 * lane for lane in _LANES], base)
        words = load_as(builder, args[3], I64(0), _WORDS)
        codes = (_e2m1_values if is_e2m1 else _int4_values)(builder, words, in_pairs)
        low = pick(builder, args[0], args[0], _LANES)
        high = pick(builder, args[0], args[0], [REGISTER_LANES + at for at in _LANES])
        if in_pairs:
            dots = _FLOATS(None) if shift is None else builder.fmul(x(0), shift)
            for i, pairs in enumerate(codes, 1):
                dots = add_pairs(builder, dots, pairs, x(i))
        elif permuted.element == torch.int16:
            products = [
                call_llvm(builder, "llvm.x86.avx2.pmadd.wd", _WORDS, pairs, builder.bitcast(x(i), _SHORTS))
                for i, pairs in enumerate(_integer_values(builder, words, is_e2m1), 2)
            ]
            dots = builder.fmul(builder.sitofp(functools.reduce(builder.add, products), _FLOATS), x(1))
            if shift is not None:
                dots = multiply_add(builder, x(0), shift, dots)
        else:
            dots = builder.fmul(next(codes), x(1))
            for i, values in enumerate(codes, 2):
                dots = multiply_add(builder, values, x(i), dots)
            if shift is not None:
                high = multiply_add(builder, x(0), builder.fmul(shift, scale), high)
        if offset is not None and _HAS_TABLES:
            high = multiply_add(builder, x(0), offset, high)
        elif offset is not None:  # With AVX2 on Zen 5, a second sum spills, and takes at least a tenth longer.
            low = multiply_add(builder, x(0), offset, low)
        return join(builder, multiply_add(builder, dots, scale, low), high)

    return VECTOR(VECTOR, permuted, types.int64, stored, group_scales), emit
