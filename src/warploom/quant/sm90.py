"""Unpacking weights from shared memory into the left operand of `wgmma`, in Gluon.

Of every 8 weights along K, thread t of a quad needs weights 2t and 2t + 1. So it reads two words of each 16 bytes, and
keeps a half of each. Tiles are [rows, 4 threads, a word for each 16 bytes], and arithmetic works on pairs of floats.

A byte b below a zero byte is the bfloat16 of b * 2**-133, so one mask and one multiply-add make a pair of weights. No
bfloat16 is large enough to undo that power, so weights come out too small by `shrinkage`. In float16, a byte below
0x64 is 1024 + b.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.quant.formats import BLOCK, CHUNK

_BLOCK, _CHUNK, _SHIFT = gl.constexpr(BLOCK), gl.constexpr(CHUNK), gl.constexpr(64)
_TILE = gl.constexpr(gl.BlockedLayout([1, 1, 1], [8, 4, 1], [4, 1, 1], [1, 0, 2]))
_BY_HALF = gl.constexpr(gl.BlockedLayout([1, 1, 1, 1], [8, 2, 2, 1], [4, 1, 1, 1], [2, 1, 0, 3]))


@gluon.constexpr_function
def shrinkage(element: str | None, dtype: gl.dtype) -> float:
    return 2.0**_SHIFT.value if element in ("int8", "int4", "mxfp4") and dtype == gl.bfloat16 else 1.0


@gluon.constexpr_function
def _log2(value: int) -> int:
    return value.bit_length() - 1


@gluon.constexpr_function
def _words_layout(rows: int, words: int, sharing: int) -> gl.DistributedLinearLayout:
    """Rows are dealt out as in `wgmma`. So many of a quad's threads read the same words."""
    columns = [[0, 0]] * _log2(sharing) + [[0, 1 << bit] for bit in range(_log2(words))]
    registers = [*columns[2:], [8, 0], *([1 << bit, 0] for bit in range(6, _log2(rows)))]
    lanes = [*columns[:2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [rows, words])


@gluon.jit
def _read(stored: gl.shared_memory_descriptor, SHARING: gl.constexpr) -> gl.tensor:
    """The first 8 of every 16 rows come first. That moves no value, and makes the layout a blocked one."""
    ROWS: gl.constexpr = stored.shape[0]
    WORDS: gl.constexpr = stored.shape[1]
    words = stored.load(_words_layout(ROWS, WORDS, SHARING))
    return words.reshape([ROWS // 16, 2, 8, WORDS]).permute(1, 0, 2, 3).reshape([ROWS, WORDS])


@gluon.jit
def in_row_order(tile: gl.tensor) -> gl.tensor:
    """A tile as a matrix, with its rows as they are stored."""
    ROWS: gl.constexpr = tile.shape[0]
    WIDTH: gl.constexpr = tile.numel // ROWS
    return tile.reshape([2, ROWS // 16, 8, WIDTH]).permute(1, 0, 2, 3).reshape([ROWS, WIDTH])


@gluon.jit
def read_words(stored: gl.shared_memory_descriptor, ELEMENT: gl.constexpr) -> gl.tensor:
    """A tile, from int32 `[rows, words]`."""
    ROWS: gl.constexpr = stored.shape[0]
    COUNT: gl.constexpr = stored.shape[1] // 4
    first, second = _read(stored, 2).reshape([ROWS, COUNT, 2, 2]).permute(0, 3, 1, 2).split()
    first = gl.convert_layout(first, gl.SliceLayout(2, _BY_HALF), assert_trivial=True)[:, :, None, :]
    second = gl.convert_layout(second, gl.SliceLayout(2, _BY_HALF), assert_trivial=True)[:, :, None, :]
    half = gl.arange(0, 2, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, _BY_HALF))))
    # FP8 is converted by neighbouring bytes, and all else by the bytes at one place in both halves of a word.
    places = (0x5410 if ELEMENT == "fp8" else 0x5140) + 0x2222 * half[None, None, :, None]
    words = _asm("prmt.b32 $0, $1, $2, $3;", (first, second, places)).reshape([ROWS, 4, COUNT])
    return gl.convert_layout(words, _TILE, assert_trivial=True)


@gluon.jit
def read_scales(
    stored: gl.shared_memory_descriptor, step: gl.tensor, size_k: gl.tensor, BLOCK_K: gl.constexpr, BITS: gl.constexpr,
    ELEMENT: gl.constexpr
) -> gl.tensor:
    """From a step's int32 `[rows, words]`, a tile with the scale of each chunk of 4 bits, or block of 8 bits."""
    COUNT: gl.constexpr = BLOCK_K // (_CHUNK if BITS == 4 else _BLOCK)
    words = gl.convert_layout(_read(stored, 4), gl.SliceLayout(1, _TILE), assert_trivial=True)
    if ELEMENT == "mxfp4":  # The padding of a row may be NaN.
        word = step * COUNT // 4 + gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))[None, :]
        words &= ~_asm("shl.b32 $0, -1, $1;", (gl.maximum(size_k // 4 - 32 * word, 0),))
    for _ in gl.static_range(_log2(COUNT // stored.shape[1])):
        words = gl.join(words, words).reshape([words.shape[0], 2 * words.shape[1]])
    words = gl.convert_layout(words, gl.SliceLayout(1, _TILE), assert_trivial=True)
    if ELEMENT == "mxfp4":
        byte = (
            gl.arange(0, COUNT, gl.SliceLayout(0, gl.SliceLayout(1, _TILE))) + (step * COUNT if COUNT < 4 else 0)
        ) & 3
        words = _asm("prmt.b32 $0, $1, 0, $2;", (words, 0x4040 + 0x0101 * byte[None, :]))
    return words[:, None, :]


@gluon.jit
def block_scales(scales: gl.tensor, ELEMENT: gl.constexpr) -> gl.tensor:
    """The float32 `[rows]` of a tile that covers one block, which weights have not got in `unpack`."""
    words = split_tile(scales, scales.shape[2])[0] & ~15 if ELEMENT == "int4" else scales
    return _as_float32(in_row_order(words).reshape([words.shape[0]]))


@gluon.jit
def split_tile(tile: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """Equal parts along K."""
    if COUNT == 1:
        return (gl.convert_layout(tile, _TILE, assert_trivial=True),)
    else:
        halves = tile.reshape([tile.shape[0], tile.shape[1], 2, tile.shape[2] // 2]).permute(0, 1, 3, 2).split()
        return split_tile(halves[0], COUNT // 2) + split_tile(halves[1], COUNT // 2)


@gluon.jit
def unpack(
    words: gl.tensor, scales: gl.tensor, dtype: gl.constexpr, ELEMENT: gl.constexpr, ZERO_POINTS: gl.constexpr,
    SCALED: gl.constexpr
) -> gl.tensor:
    """`[rows, K]`. Only 4-bit weights get their `scales` here. Unless `SCALED`, int4 gets just its zero points."""
    ROWS: gl.constexpr = words.shape[0]
    if ELEMENT == "fp8":
        values = gl.join(_fp8(words, dtype), _fp8(words >> 16, dtype))
    elif ELEMENT == "int8":
        values = gl.join(_int8(words, dtype), _int8(words >> 8, dtype))
    else:
        if ELEMENT == "mxfp4":
            low, high = _mxfp4(words, scales, dtype)
            later_low, later_high = _mxfp4(words >> 8, scales, dtype)
        elif not SCALED:
            low, high = _less_zero_point(words, scales & 15, dtype)
            later_low, later_high = _less_zero_point(words >> 8, scales & 15, dtype)
        else:
            low, high = _int4(words, scales, dtype, ZERO_POINTS)
            later_low, later_high = _int4(words >> 8, scales, dtype, ZERO_POINTS)
        values = gl.join(gl.join(low, high), gl.join(later_low, later_high))
    floats = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [gl.join(values, values)], dtype.value, True, 2)
    return in_row_order(floats.reshape([ROWS, 4, values.numel // (4 * ROWS), 2]).permute(0, 2, 1, 3))


@gluon.jit
def _int4(words: gl.tensor, scales: gl.tensor, dtype: gl.constexpr, ZERO_POINTS: gl.constexpr) -> gl.tuple:
    """From bytes 0 and 2, the pair of low nibbles and that of high ones, which stay in place, 16 times too large."""
    if ZERO_POINTS:
        low, high = _less_zero_point(words, scales & 15, dtype)
        both = _pack(_as_float32(scales & ~15), _as_float32(scales & ~15), dtype)
        return _multiply(low, both, dtype), _multiply(high, both, dtype)
    elif dtype == gl.bfloat16:
        for_low = _multiply(scales, _pair(2.0**(133 - _SHIFT), 2.0**-_SHIFT, dtype), dtype)
        for_high = _multiply(scales, _pair(2.0**(129 - _SHIFT), 2.0**-_SHIFT, dtype), dtype)
        return _affine(words & 0x000F000F, for_low, dtype), _affine(words & 0x00F000F0, for_high, dtype)
    else:
        low, high = _less_zero_point(words, 0, dtype)
        both = _pack(_as_float32(scales << 16), _as_float32(scales & ~0xFFFF), dtype)
        return _affine(low, both, dtype), _affine(high, both, dtype)


@gluon.jit
def _less_zero_point(words: gl.tensor, zero: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """The exact differences of the same two pairs."""
    if dtype == gl.bfloat16:
        shift = _multiply(zero * 0x10001, _twice(-2.0**(133 - _SHIFT), dtype), dtype)
        low = _fma(words & 0x000F000F, _twice(2.0**(133 - _SHIFT), dtype), shift, dtype)
        return low, _fma(words & 0x00F000F0, _twice(2.0**(129 - _SHIFT), dtype), shift, dtype)
    else:
        low, high = _and_or(words, 0x000F000F, 0x64006400), _and_or(words, 0x00F000F0, 0x64006400)
        low = _fma(low, _twice(1.0, dtype), zero * 0x10001 + _twice(-1024.0, dtype), dtype)
        return low, _fma(high, _twice(1 / 16, dtype), zero * 0x100010 + _twice(-64.0, dtype), dtype)


@gluon.jit
def _mxfp4(words: gl.tensor, exponents: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """One multiplication moves a nibble's sign to the top, and the rest to where the float's exponent ends."""
    if dtype == gl.bfloat16:  # That is its value times 2**-126.
        scale = _multiply(exponents << 7, _twice(2.0**(126 - _SHIFT), dtype), dtype)
        low, high = (words & 0x000F000F) * 0x1040, (words & 0x00F000F0) * 0x104
        return _multiply(low & ~0x7E3F7E3F, scale, dtype), _multiply(high & ~0x7E3F7E3F, scale, dtype)
    else:  # Times 2**-14. The two would overlap, so the sign moves alone.
        scale = _pack(_as_float32(exponents << 23), _as_float32(exponents << 23), dtype)
        low = _and_or(words << 12, ~0x7FFF7FFF, words << 9 & 0x0E000E00)
        high = _and_or(words << 8, ~0x7FFF7FFF, words << 5 & 0x0E000E00)
        low, high = _multiply(low, _twice(2.0**14, dtype), dtype), _multiply(high, _twice(2.0**14, dtype), dtype)
        return _multiply(low, scale, dtype), _multiply(high, scale, dtype)


@gluon.jit
def _int8(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Of bytes 0 and 2, without their scale. Flipping the top bit adds 128."""
    if dtype == gl.bfloat16:
        biased = _asm("lop3.b32 $0, $1, 0x00FF00FF, 0x00800080, 0x6A;", (words,))
        return _fma(biased, _twice(2.0**(133 - _SHIFT), dtype), _twice(-2.0**(7 - _SHIFT), dtype), dtype)
    else:
        biased = _asm("lop3.b32 $0, $1, 0x00FF00FF, 0x64806480, 0x6A;", (words,))
        return _fma(biased, _twice(1.0, dtype), _twice(-1152.0, dtype), dtype)


@gluon.jit
def _fp8(words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Of bytes 0 and 1, without their scale. Moving bits would be cheaper for bfloat16, but would lose NaN."""
    halves = _asm("{.reg .b16 a; cvt.u16.u32 a, $1; cvt.rn.f16x2.e4m3x2 $0, a;}", (words,))
    if dtype == gl.float16:
        return halves
    else:
        return _asm(
            "{.reg .b16 a, b; .reg .f32 c, d; mov.b32 {a, b}, $1; cvt.f32.f16 c, a; cvt.f32.f16 d, b;"
            "cvt.rn.bf16x2.f32 $0, d, c;}", (halves,)
        )


# Arithmetic on pairs.


@gluon.jit
def _asm(TEXT: gl.constexpr, words: gl.tuple) -> gl.tensor:
    return gl.inline_asm_elementwise(TEXT, "=r" + ",r" * len(words), words, gl.int32, True, 1)


@gluon.constexpr_function
def _typed(text: str, dtype: gl.dtype) -> str:
    return text.replace("PAIR", "bf16x2" if dtype == gl.bfloat16 else "f16x2")


@gluon.constexpr_function
def _pair(low: float, high: float, dtype: gl.dtype) -> int:
    """The word of two normal floats, or zeros."""
    def bits(value: float) -> int:
        fraction, exponent = math.frexp(abs(value))
        size = int((exponent + dtype.exponent_bias - 2 + 2 * fraction) * 2**dtype.fp_mantissa_width) if value else 0
        return size - 0x8000 * (math.copysign(1, value) < 0)

    return bits(high) << 16 | bits(low) & 0xFFFF


@gluon.constexpr_function
def _twice(value: float, dtype: gl.dtype) -> int:
    return _pair(value, value, dtype)


@gluon.jit
def _as_float32(words: gl.tensor) -> gl.tensor:
    return words.to(gl.float32, bitcast=True)


@gluon.jit
def _pack(low: gl.tensor, high: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _asm(_typed("cvt.rn.PAIR.f32 $0, $2, $1;", dtype), (low, high))


@gluon.jit
def _and_or(words: gl.tensor, mask: gl.tensor, bits: gl.tensor) -> gl.tensor:
    return _asm("lop3.b32 $0, $1, $2, $3, 0xEA;", (words, mask, bits))


@gluon.jit
def _multiply(a: gl.tensor, b: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _asm(_typed("mul.rn.PAIR $0, $1, $2;", dtype), (a, b))


@gluon.jit
def _fma(a: gl.tensor, b: gl.tensor, c: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    return _asm(_typed("fma.rn.PAIR $0, $1, $2, $3;", dtype), (a, b, c))


@gluon.jit
def _affine(a: gl.tensor, scale_and_offset: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """One instruction: it can take either half of a register twice."""
    TEXT: gl.constexpr = (
        "{.reg .b16 a, b; .reg .b32 c, d; mov.b32 {a, b}, $2; mov.b32 c, {a, a}; mov.b32 d, {b, b};"
        "fma.rn.PAIR $0, $1, c, d;}"
    )
    return _asm(_typed(TEXT, dtype), (a, scale_and_offset))
