"""Unpacking weights in GPU kernels, without the conversion instruction, which memory would outrun.

Bits that are put into the fraction of a suitable float make that float plus their value. Each kind of kernel has the
form that costs it the fewest instructions.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from warploom.primitives.gpu.arithmetic import INTERPRETED, narrow, widen
from warploom.quant.formats import CHUNK, MXFP4, Format

_CHUNK = tl.constexpr(CHUNK)


@dataclass(frozen=True)
class Nibbles:
    """What a kernel is compiled for, of a format of 4 bits."""

    chunks_a_word: int  # Of the scales.
    has_zero_point: bool
    is_e2m1: bool


def nibbles_of(format: Format | None) -> Nibbles | None:
    if format is None or format.bits != 4 or format.group_size is None:
        return None
    return Nibbles(format.group_size // CHUNK * (4 if format is MXFP4 else 1), format.has_zero_point, format is MXFP4)


# Scales. Each chunk has a word: an int4 group's, or one with the exponents of four MXFP4 groups.


@triton.jit
def scale_words(rows: tl.tensor, chunk: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Pointers to the words of these chunks, from pointers to rows of scales."""
    return rows.to(tl.pointer_type(tl.int32)) + chunk // FORMAT.chunks_a_word


@triton.jit
def scale_and_offset(word: tl.tensor, FORMAT: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """An int4 group's, as float32. Both are exact: a scale with a zero point has 20 bits."""
    if FORMAT.has_zero_point:
        scale = (word & ~15).to(tl.float32, bitcast=True)
        return scale, -scale * _zero_point(word)
    else:
        return (word << 16).to(tl.float32, bitcast=True), (word & ~0xFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _zero_point(word: tl.tensor) -> tl.tensor:
    return (word & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23


@triton.jit
def power_of_two(word: tl.tensor) -> tl.tensor:
    """Of its last byte. E8M0 is a float32's exponent, except that 0 is 2**-127, and 255 is NaN."""
    exponent = word & 255
    return (exponent << 23 | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _code(nibbles: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """What they stand for before their scale, as float32."""
    if FORMAT.is_e2m1:  # Its exponent and fraction become the last of a float32's, and the first.
        return (nibbles.to(tl.int32) << 28 >> 6 & ~0x7E3FFFFF).to(tl.float32, bitcast=True) * 2.0**126
    else:
        return nibbles.to(tl.float32)


# Tiles in the order of K, for `tl.dot`.


def _to_16_bits(kind: str, to_float: str, unit: int) -> tl.constexpr:
    """Two bytes ($4) to the values of their low ($0, $1) and high nibbles: `(f * unit + $5) * $6 + $7`.

    `to_float` makes the floats f of the last nibbles of a register's halves. The first multiply-add is exact.
    """
    return tl.constexpr(
        f"""{{
        .reg .b32 low, high, sign, unit, shift, step, offset;
        mov.b32 unit, {unit * 0x10001:#x};
        mov.b32 shift, {{$5, $5}}; mov.b32 step, {{$6, $6}}; mov.b32 offset, {{$7, $7}};
        cvt.u32.u16 low, $4; prmt.b32 low, low, 0, 0x4140; shr.b32 high, low, 4;
        {to_float.format("low")} {to_float.format("high")}
        fma.rn.{kind} low, low, unit, shift; fma.rn.{kind} low, low, step, offset;
        fma.rn.{kind} high, high, unit, shift; fma.rn.{kind} high, high, step, offset;
        mov.b32 {{$0, $1}}, low; mov.b32 {{$2, $3}}, high;
    }}"""
    )


# A nibble in the last bits of 128, or in float16 of 1024, adds itself to it.
_INT4_TO_BFLOAT16 = _to_16_bits("bf16x2", "lop3.b32 {0}, {0}, 0x000F000F, 0x43004300, 0xEA;", 0x3F80)
_INT4_TO_FLOAT16 = _to_16_bits("f16x2", "lop3.b32 {0}, {0}, 0x000F000F, 0x64006400, 0xEA;", 0x3C00)
# As in `_code`, which leaves a value too small by 2**126, or in float16 by 2**14.
_SIGN = "and.b32 {0}, {0}, 0x000F000F; shl.b32 sign, {0}, 12; "
_E2M1_TO_BFLOAT16 = _to_16_bits(
    "bf16x2", _SIGN + "shl.b32 {0}, {0}, 6; lop3.b32 {0}, {0}, sign, 0x81C081C0, 0xA8;", 0x7E80
)
_E2M1_TO_FLOAT16 = _to_16_bits(
    "f16x2", _SIGN + "shl.b32 {0}, {0}, 9; lop3.b32 {0}, {0}, sign, 0x8E008E00, 0xA8;", 0x7400
)


@triton.jit
def load_weights(
    rows: tl.tensor, scales: tl.tensor, start: tl.tensor, size_k: tl.tensor, dtype: tl.constexpr, BLOCK_K: tl.constexpr,
    FORMAT: tl.constexpr
) -> tl.tensor:
    """`[rows, BLOCK_K]` in `dtype`: int8 without its scale, or the real values of 4 bits, rounded."""
    if rows.dtype.element_ty == tl.int8:
        k = tl.arange(0, BLOCK_K)[None, :]
        stored = tl.load(rows[:, None] + k + start, k < size_k - start, other=0)
        if dtype == tl.float16:  # As with nibbles. For bfloat16, Triton does so itself on sm_90.
            bits = stored.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
            return bits.to(dtype, bitcast=True) - tl.full([], 1024 + 128, dtype)
        else:
            return narrow(stored.to(tl.float32), dtype) if INTERPRETED else stored.to(dtype)
    else:
        return _load_nibbles(rows, scales, start, size_k, dtype, BLOCK_K, FORMAT)


@triton.jit
def _load_nibbles(
    rows: tl.tensor, scales: tl.tensor, start: tl.tensor, size_k: tl.tensor, dtype: tl.constexpr, BLOCK_K: tl.constexpr,
    FORMAT: tl.constexpr
) -> tl.tensor:
    """Any format of 4 bits. Reads 16-bit words, since a thread holds two neighbours. Triton would take bytes apart."""
    N: tl.constexpr = rows.shape[0]
    CHUNKS: tl.constexpr = BLOCK_K // _CHUNK
    first, chunks_left = start // _CHUNK, (size_k - start) // _CHUNK
    word, chunk = tl.arange(0, CHUNKS * 8)[None, :], tl.arange(0, CHUNKS)[None, :]
    words = rows.to(tl.pointer_type(tl.uint16))[:, None] + word + first * 8
    words = tl.reshape(tl.load(words, word < chunks_left * 8, other=0), [N, CHUNKS, 8])
    if FORMAT.is_e2m1:
        of_chunks = _load_exponents(scales, first, chunks_left, CHUNKS, FORMAT)
    else:
        of_chunks = tl.load(scale_words(scales[:, None], first + chunk, FORMAT), chunk < chunks_left, other=0)
    zero, step, offset = _terms(of_chunks[:, :, None], dtype, FORMAT)
    if INTERPRETED or dtype == tl.float32:
        step, offset = widen(step), widen(offset)
        a = narrow((_code(words & 15, FORMAT) - zero) * step + offset, dtype)
        b = narrow((_code(words >> 8 & 15, FORMAT) - zero) * step + offset, dtype)
        c = narrow((_code(words >> 4 & 15, FORMAT) - zero) * step + offset, dtype)
        d = narrow((_code(words >> 12, FORMAT) - zero) * step + offset, dtype)
    else:
        if FORMAT.is_e2m1:
            ASM: tl.constexpr = _E2M1_TO_BFLOAT16 if dtype == tl.bfloat16 else _E2M1_TO_FLOAT16
            shift = zero
        else:
            ASM: tl.constexpr = _INT4_TO_BFLOAT16 if dtype == tl.bfloat16 else _INT4_TO_FLOAT16  # type: ignore[no-redef]
            shift = (-128.0 if dtype == tl.bfloat16 else -1024.0) - zero
        a, b, c, d = tl.inline_asm_elementwise(
            ASM, "=h,=h,=h,=h,h,h,h,h", [words, shift.to(dtype), step, offset],
            (step.dtype, step.dtype, step.dtype, step.dtype), is_pure=True, pack=1
        )
    values = tl.join(tl.join(a, b), tl.join(c, d))  # [N, chunk, word, byte, nibble]
    return tl.reshape(tl.permute(values, 0, 1, 4, 2, 3), [N, BLOCK_K])


@triton.jit
def _load_exponents(
    scales: tl.tensor, first: tl.tensor, chunks_left: tl.tensor, CHUNKS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """`[rows, CHUNKS]`, each in the last byte of a word.

    A shift by `arange` would make Triton pass the weights through shared memory again, after they are unpacked.
    """
    tl.static_assert(FORMAT.chunks_a_word >= CHUNKS)
    word = tl.load(scale_words(scales[:, None], first, FORMAT), tl.zeros([1, 1], tl.int32) < chunks_left, other=0)
    if CHUNKS < 4:
        word >>= (first & 3) * 8
    word &= (1 << 8 * tl.minimum(tl.maximum(chunks_left, 0), 4).to(tl.int64)).to(tl.int32) - 1  # Padding may be NaN.
    if CHUNKS > 2:
        word = tl.join(word, word >> 16)
    if CHUNKS > 1:
        word = tl.join(word, word >> 8)
    return tl.reshape(word, [scales.shape[0], CHUNKS])


@triton.jit
def _terms(word: tl.tensor, dtype: tl.constexpr, FORMAT: tl.constexpr) -> tl.tuple:
    """Of `(code - zero) * step + offset`. The zero is float32, and the others have `dtype`."""
    zero = tl.zeros(word.shape, tl.float32)
    if FORMAT.is_e2m1:
        return zero, narrow(power_of_two(word), dtype), narrow(zero, dtype)
    elif FORMAT.has_zero_point:  # As an offset in 16 bits, it would cost the weights near 0 all their precision.
        return _zero_point(word), narrow(scale_and_offset(word, FORMAT)[0], dtype), narrow(zero, dtype)
    else:
        return zero, _as_float(word, dtype), _as_float(word >> 16, dtype)


@triton.jit
def _as_float(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bfloat16 in the low half of each word."""
    values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values if dtype == tl.bfloat16 else values.to(tl.float32).to(dtype)


# float32, for a GEMV on the CUDA cores.

_INT4_BIAS, _E2M1_BIAS = tl.constexpr(16.0), tl.constexpr(24.0)

_INT8_TO_FLOAT32 = tl.constexpr(
    """{
    .reg .b32 u; xor.b32 u, $4, 0x80808080;
    prmt.b32 $0, u, 0x4B000000, 0x7440; prmt.b32 $1, u, 0x4B000000, 0x7441;
    prmt.b32 $2, u, 0x4B000000, 0x7442; prmt.b32 $3, u, 0x4B000000, 0x7443;
}"""
)
_INT4_TO_FLOAT32 = tl.constexpr(
    """{
    .reg .b32 a, b;
    shl.b32 a, $8, 3; lop3.b32 a, a, 0x78787878, 0x80808080, 0xEA;
    shr.u32 b, $8, 1; lop3.b32 b, b, 0x78787878, 0x80808080, 0xEA;
    prmt.b32 $0, a, 0x41000000, 0x7044; prmt.b32 $1, a, 0x41000000, 0x7144;
    prmt.b32 $2, a, 0x41000000, 0x7244; prmt.b32 $3, a, 0x41000000, 0x7344;
    prmt.b32 $4, b, 0x41000000, 0x7044; prmt.b32 $5, b, 0x41000000, 0x7144;
    prmt.b32 $6, b, 0x41000000, 0x7244; prmt.b32 $7, b, 0x41000000, 0x7344;
}"""
)
# `prmt` looks four nibbles up in a table of eighths, and gives 0 for those whose top bit is set.
_E2M1_TO_FLOAT32 = tl.constexpr(
    """{
    .reg .b32 a, b, flipped, minus;
    xor.b32 flipped, $8, 0x88888888;
    prmt.b32 a, 0x0C080400, 0x30201810, $8; prmt.b32 minus, 0x0C080400, 0x30201810, flipped;
    add.u32 a, a, 0xC0C0C0C0; sub.u32 a, a, minus;
    shr.u32 b, $8, 16; shr.u32 flipped, flipped, 16;
    prmt.b32 b, 0x0C080400, 0x30201810, b; prmt.b32 minus, 0x0C080400, 0x30201810, flipped;
    add.u32 b, b, 0xC0C0C0C0; sub.u32 b, b, minus;
    prmt.b32 $0, a, 0x41000000, 0x7044; prmt.b32 $1, a, 0x41000000, 0x7244;
    prmt.b32 $2, b, 0x41000000, 0x7044; prmt.b32 $3, b, 0x41000000, 0x7244;
    prmt.b32 $4, a, 0x41000000, 0x7144; prmt.b32 $5, a, 0x41000000, 0x7344;
    prmt.b32 $6, b, 0x41000000, 0x7144; prmt.b32 $7, b, 0x41000000, 0x7344;
}"""
)


@triton.jit
def bytes_to_floats(stored: tl.tensor) -> tl.tensor:
    """int8 or any float, exactly."""
    if stored.dtype == tl.int8 and not INTERPRETED:
        biased = tl.inline_asm_elementwise(_INT8_TO_FLOAT32, "=r,=r,=r,=r,r", [stored], tl.float32, True, 4)
        return biased - (2.0**23 + 128)
    else:
        return widen(stored)


@triton.jit
def nibbles_to_floats(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tuple:
    """The codes of the low nibbles and of the high ones, each plus a bias that `real_product` takes off."""
    if INTERPRETED:
        bias = _E2M1_BIAS if FORMAT.is_e2m1 else _INT4_BIAS
        return _code(stored & 15, FORMAT) + bias, _code(stored >> 4, FORMAT) + bias
    else:
        return tl.inline_asm_elementwise(
            _E2M1_TO_FLOAT32 if FORMAT.is_e2m1 else _INT4_TO_FLOAT32, "=r,=r,=r,=r,=r,=r,=r,=r,r", [stored],
            (tl.float32, tl.float32), True, 4
        )


@triton.jit
def real_product(
    product: tl.tensor, x_sum: tl.tensor, word: tl.tensor, chunk: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """Of a chunk's weights with x, from the product of what `nibbles_to_floats` gave."""
    if FORMAT.is_e2m1:
        return (product - x_sum * _E2M1_BIAS) * power_of_two(word >> (chunk & 3) * 8)
    else:
        scale, offset = scale_and_offset(word, FORMAT)
        return (product - x_sum * _INT4_BIAS) * scale + offset * x_sum
