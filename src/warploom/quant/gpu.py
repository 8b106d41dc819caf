"""Unpacking weights in GPU kernels, without the conversion instruction, which memory would outrun.

Bits that are put into the fraction of a suitable float make that float plus their value. Each kind of kernel has the
form that costs it the fewest instructions.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.primitives.gpu.arithmetic import INTERPRETED, narrow, widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.quant.formats import INT4_GROUP
from warploom.runtime.gpu_kernel import gpu_kernel

# Tiles in the order of K, for `tl.dot`.

_GROUP = tl.constexpr(INT4_GROUP)

# Two bytes ($4), a scale and an offset, to the values of the low ($0, $1) and the high nibbles. A nibble in the last
# bits of a power of two adds itself to it: far cheaper than a conversion.
_INT4_TO_16_BITS = """{{
.reg .b32 low, high, one, base, step, offset;
mov.b32 one, {one}; mov.b32 base, {base} | 0x80008000;
mov.b32 step, {{$5, $5}}; mov.b32 offset, {{$6, $6}};
cvt.u32.u16 low, $4; prmt.b32 low, low, 0, 0x4140; shr.b32 high, low, 4;
lop3.b32 low, low, 0x000F000F, {base}, 0xEA; lop3.b32 high, high, 0x000F000F, {base}, 0xEA;
fma.rn.{kind} low, low, one, base; fma.rn.{kind} low, low, step, offset;
fma.rn.{kind} high, high, one, base; fma.rn.{kind} high, high, step, offset;
mov.b32 {{$0, $1}}, low; mov.b32 {{$2, $3}}, high;
}}"""
_TO_BFLOAT16 = tl.constexpr(_INT4_TO_16_BITS.format(kind="bf16x2", one=0x3F803F80, base=0x43004300))
_TO_FLOAT16 = tl.constexpr(_INT4_TO_16_BITS.format(kind="f16x2", one=0x3C003C00, base=0x64006400))


@triton.jit
def load_weights(
    rows: tl.tensor, scales: tl.tensor, start: tl.tensor, size_k: tl.tensor, dtype: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """`[rows, BLOCK_K]` in `dtype`: int8 without its scale, or int4's real values, rounded."""
    if rows.dtype.element_ty == tl.int8:
        k = tl.arange(0, BLOCK_K)[None, :]
        stored = tl.load(rows[:, None] + k + start, k < size_k - start, other=0)
        if dtype == tl.float16:  # As with nibbles. For bfloat16, Triton does so itself on sm_90.
            bits = stored.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
            return bits.to(dtype, bitcast=True) - tl.full([], 1024 + 128, dtype)
        else:
            return narrow(stored.to(tl.float32), dtype) if INTERPRETED else stored.to(dtype)
    else:
        return load_int4(rows, scales, start, size_k, dtype, BLOCK_K)


@triton.jit
def load_int4(
    rows: tl.tensor, scales: tl.tensor, start: tl.tensor, size_k: tl.tensor, dtype: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Reads 16-bit words, since a thread holds two neighbours. Triton would take bytes apart."""
    N: tl.constexpr = rows.shape[0]
    GROUPS: tl.constexpr = BLOCK_K // _GROUP
    groups_left = (size_k - start) // _GROUP
    word, group = tl.arange(0, GROUPS * 8)[None, :], tl.arange(0, GROUPS)[None, :]
    words = rows.to(tl.pointer_type(tl.uint16))[:, None] + word + start // _GROUP * 8
    words = tl.reshape(tl.load(words, word < groups_left * 8, other=0), [N, GROUPS, 8])
    pairs = scales.to(tl.pointer_type(tl.int32))[:, None] + group + start // _GROUP
    pairs = tl.load(pairs, group < groups_left, other=0)[:, :, None]
    step, offset = _as_float(pairs, dtype), _as_float(pairs >> 16, dtype)
    if INTERPRETED or dtype == tl.float32:
        step, offset = step.to(tl.float32), offset.to(tl.float32)
        a = narrow((words & 15).to(tl.float32) * step + offset, dtype)
        b = narrow((words >> 8 & 15).to(tl.float32) * step + offset, dtype)
        c = narrow((words >> 4 & 15).to(tl.float32) * step + offset, dtype)
        d = narrow((words >> 12).to(tl.float32) * step + offset, dtype)
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            _TO_BFLOAT16 if dtype == tl.bfloat16 else _TO_FLOAT16, "=h,=h,=h,=h,h,h,h", [words, step, offset],
            (step.dtype, step.dtype, step.dtype, step.dtype), is_pure=True, pack=1
        )
    values = tl.join(tl.join(a, b), tl.join(c, d))  # [N, group, word, byte, nibble]
    return tl.reshape(tl.permute(values, 0, 1, 4, 2, 3), [N, BLOCK_K])


@triton.jit
def _as_float(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bfloat16 in the low half of each word."""
    values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values if dtype == tl.bfloat16 else values.to(tl.float32).to(dtype)


# float32, for a GEMV on the CUDA cores.

NIBBLE_BIAS = tl.constexpr(16.0)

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


@triton.jit
def bytes_to_floats(stored: tl.tensor) -> tl.tensor:
    """int8 or any float, exactly."""
    if stored.dtype == tl.int8 and not INTERPRETED:
        biased = tl.inline_asm_elementwise(_INT8_TO_FLOAT32, "=r,=r,=r,=r,r", [stored], tl.float32, True, 4)
        return biased - (2.0**23 + 128)
    else:
        return widen(stored)


@triton.jit
def nibbles_to_floats(stored: tl.tensor) -> tl.tuple:
    """The low nibbles and the high ones, each plus `NIBBLE_BIAS`."""
    if INTERPRETED:
        return widen(stored & 15) + NIBBLE_BIAS, widen(stored >> 4) + NIBBLE_BIAS
    else:
        return tl.inline_asm_elementwise(
            _INT4_TO_FLOAT32, "=r,=r,=r,=r,=r,=r,=r,=r,r", [stored], (tl.float32, tl.float32), True, 4
        )


@triton.jit
def scale_and_offset(word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """An int4 group's, as float32."""
    return (word << 16).to(tl.float32, bitcast=True), (word & ~0xFFFF).to(tl.float32, bitcast=True)


# bfloat16 fragments for `mma.sync`, in Gluon. A byte b below a zero byte is the bfloat16 of b * 2**-133, so one mask
# and one multiply-add make a pair of weights. No bfloat16 is large enough to undo that power, so the weights come out
# too small by `SHRINK`.

_SHIFT = 64

SHRINK = gl.constexpr(2.0**_SHIFT)


def _twice(exponent: int, sign: int = 0) -> str:
    """2**exponent / `SHRINK` in bfloat16, as both halves of a word."""
    return hex((sign << 15 | (127 + exponent - _SHIFT) << 7) * 0x10001)


# Flipping the top bit adds 128.
_INT8_TO_FRAGMENT = gl.constexpr(
    f"""{{
    .reg .b32 even, odd, scale, offset;
    mov.b32 scale, {_twice(133)}; mov.b32 offset, {_twice(7, sign=1)};
    shr.b32 odd, $2, 8;
    lop3.b32 even, $2, 0x00FF00FF, 0x00800080, 0x6A; fma.rn.bf16x2 $0, even, scale, offset;
    lop3.b32 odd, odd, 0x00FF00FF, 0x00800080, 0x6A; fma.rn.bf16x2 $1, odd, scale, offset;
}}"""
)

# Four bytes ($4), and a scale and an offset ($5). High nibbles stay in place, 16 times too large.
_INT4_TO_FRAGMENT = gl.constexpr(
    f"""{{
    .reg .b32 odd, pair, low, high, offset; .reg .b16 a, b;
    mov.b32 {{a, b}}, $5; mov.b32 low, {{a, a}}; mov.b32 offset, {{b, b}};
    mov.b32 pair, {_twice(129)}; mul.bf16x2 high, low, pair;
    mov.b32 pair, {_twice(133)}; mul.bf16x2 low, low, pair;
    mov.b32 pair, {_twice(0)}; mul.bf16x2 offset, offset, pair;
    shr.b32 odd, $4, 8;
    and.b32 pair, $4, 0x000F000F; fma.rn.bf16x2 $0, pair, low, offset;
    and.b32 pair, odd, 0x000F000F; fma.rn.bf16x2 $1, pair, low, offset;
    and.b32 pair, $4, 0x00F000F0; fma.rn.bf16x2 $2, pair, high, offset;
    and.b32 pair, odd, 0x00F000F0; fma.rn.bf16x2 $3, pair, high, offset;
}}"""
)


@gluon.jit
def unpack_fragment(loaded: gl.tuple) -> gl.tensor:
    """A tile of weights, from their bytes and, for int4, the words with their scales and offsets.

    They are in the order of K, except that each four come as 0, 2, 1, 3.
    """
    if loaded[0].dtype == gl.int8:
        return gl.inline_asm_elementwise(_INT8_TO_FRAGMENT, "=r,=r,r", [loaded[0]], gl.bfloat16, True, 4)
    else:
        WARPS: gl.constexpr = loaded[0].shape[0]
        GROUPS: gl.constexpr = loaded[0].shape[3] // 16
        low, high = gl.inline_asm_elementwise(
            _INT4_TO_FRAGMENT, "=r,=r,=r,=r,r,r,r,r,r", [loaded[0], loaded[1]], (gl.bfloat16, gl.bfloat16), True, 4
        )
        groups = gl.join(low, high).reshape([WARPS, loaded[0].shape[1], 4 * GROUPS, 16, 2])
        return groups.permute(0, 1, 2, 4, 3).reshape([WARPS, loaded[0].shape[1], 4, 32 * GROUPS])


# A whole matrix.

_ROWS, _COLUMNS = tl.constexpr(2), tl.constexpr(1024)


def dequantize_into(stored: Tensor, int4_scale: Tensor | None, out: Tensor) -> None:
    """Fills a contiguous bfloat16 matrix: with int4's real values, or with other weights without their scale."""
    height, size_k = out.shape
    _dequantize(
        (triton.cdiv(height, _ROWS.value) * triton.cdiv(size_k, _COLUMNS.value),), stored, stored.stride(0), int4_scale,
        0 if int4_scale is None else int4_scale.stride(0), out, height, size_k
    )


@gpu_kernel("height")
def _dequantize(
    stored: tl.tensor, stride: tl.tensor, int4_scale: tl.tensor | None, int4_scale_stride: tl.tensor, out: tl.tensor,
    height: tl.tensor, size_k: tl.tensor
) -> None:
    across = tl.cdiv(size_k, _COLUMNS)
    top, start = tl.program_id(0) // across * _ROWS, tl.program_id(0) % across * _COLUMNS
    row = tl.minimum(top + tl.arange(0, _ROWS), height - 1).to(tl.int64)
    k = start + tl.arange(0, _COLUMNS)[None, :]
    stored += row * stride
    pdl_sync(LAUNCH_EARLY=False)
    if int4_scale is None:
        values = tl.load(stored[:, None] + k, k < size_k).to(tl.bfloat16)
    else:
        values = load_int4(stored, int4_scale + row * int4_scale_stride, start, size_k, tl.bfloat16, _COLUMNS)
    tl.store(out + row[:, None] * size_k + k, values, k < size_k)
