"""The sums of the portable product over int8 and int4 weights.

The weights are the left operand, which tensor cores take from registers. So they pass through
shared memory as they are stored, and become floats only on their way into the product.
"""

import triton
import triton.language as tl

from warploom.ops.grouped_gemm import weights
from warploom.primitives.gpu.arithmetic import INTERPRETED, dot, narrow, pinned

_PACK = tl.constexpr(weights.PACK)

# Two bytes ($4), a scale and an offset, to the values of the low ($0, $1) and the high nibbles. A
# nibble in the last bits of a power of two adds itself to it: far cheaper than a conversion.
_NIBBLES = """{{
.reg .b32 low, high, one, base, step, offset;
mov.b32 one, {one}; mov.b32 base, {base} | 0x80008000;
mov.b32 step, {{$5, $5}}; mov.b32 offset, {{$6, $6}};
cvt.u32.u16 low, $4; prmt.b32 low, low, 0, 0x4140; shr.b32 high, low, 4;
lop3.b32 low, low, 0x000F000F, {base}, 0xEA; lop3.b32 high, high, 0x000F000F, {base}, 0xEA;
fma.rn.{kind} low, low, one, base; fma.rn.{kind} low, low, step, offset;
fma.rn.{kind} high, high, one, base; fma.rn.{kind} high, high, step, offset;
mov.b32 {{$0, $1}}, low; mov.b32 {{$2, $3}}, high;
}}"""
_TO_BFLOAT16 = tl.constexpr(_NIBBLES.format(kind="bf16x2", one=0x3F803F80, base=0x43004300))
_TO_FLOAT16 = tl.constexpr(_NIBBLES.format(kind="f16x2", one=0x3C003C00, base=0x64006400))


@triton.jit
def integer_sums(
    x_rows: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor, scale: tl.tensor,
    scale_stride: tl.tensor, w_row: tl.tensor, up_row: tl.tensor, depth: tl.tensor,
    GATED: tl.constexpr, BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """`[x rows, weight rows]` at `w_row` and `up_row`. The grid's second axis shares the depth."""
    share = tl.cdiv(tl.cdiv(depth, BLOCK_K), tl.num_programs(1)) * BLOCK_K
    first = tl.program_id(1) * share
    k = tl.arange(0, BLOCK_K)[:, None]
    w_rows, up_rows = weight + w_row * weight_stride, weight + up_row * weight_stride
    w_scales, up_scales = scale + w_row * scale_stride, scale + up_row * scale_stride

    sums = tl.zeros([w_row.shape[0], x_rows.shape[0]], tl.float32)
    ups = tl.zeros_like(sums)
    # Even an empty share takes a step. A way round the loop would make ptxas serialise `wgmma`.
    end = tl.maximum(tl.minimum(first + share, depth), first + 1)
    tl.assume(end > first)
    for start in range(first, end, BLOCK_K):
        start = tl.multiple_of(start, BLOCK_K)
        xs = tl.load(x_rows[None, :] + k + start, k < depth - start, other=0.0)
        sums = dot(_load(w_rows, w_scales, start, depth, xs.dtype, BLOCK_K), xs, sums)
        if GATED:
            ups = pinned(dot(_load(up_rows, up_scales, start, depth, xs.dtype, BLOCK_K), xs, ups))
        # Left under way, `wgmma` reads registers that the next step reuses (Triton's issue 9433).
        sums = pinned(sums)

    if weight.dtype.element_ty == tl.int8:
        sums *= tl.load(w_scales)[:, None]
        if GATED:
            ups *= tl.load(up_scales)[:, None]
    return tl.trans(sums), tl.trans(ups)


@triton.jit
def _load(
    rows: tl.tensor, scales: tl.tensor, start: tl.tensor, depth: tl.tensor, dtype: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`[rows, BLOCK_K]` in `dtype`: int8 without its scale, or int4's real values, rounded."""
    if rows.dtype.element_ty == tl.int8:
        k = tl.arange(0, BLOCK_K)[None, :]
        stored = tl.load(rows[:, None] + k + start, k < depth - start, other=0)
        if dtype == tl.float16:  # As with nibbles. For bfloat16, Triton does so itself on sm_90.
            bits = stored.to(tl.uint8, bitcast=True).to(tl.uint16) ^ 0x6480
            return bits.to(dtype, bitcast=True) - tl.full([], 1024 + 128, dtype)
        else:
            return narrow(stored.to(tl.float32), dtype) if INTERPRETED else stored.to(dtype)
    else:
        return load_int4(rows, scales, start, depth, dtype, BLOCK_K)


@triton.jit
def load_int4(
    rows: tl.tensor, scales: tl.tensor, start: tl.tensor, depth: tl.tensor, dtype: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Reads 16-bit words, since a thread holds two neighbours. Triton would take bytes apart."""
    N: tl.constexpr = rows.shape[0]
    PACKS: tl.constexpr = BLOCK_K // _PACK
    packs_left = (depth - start) // _PACK
    word, pack = tl.arange(0, PACKS * 8)[None, :], tl.arange(0, PACKS)[None, :]
    words = rows.to(tl.pointer_type(tl.uint16))[:, None] + word + start // _PACK * 8
    words = tl.reshape(tl.load(words, word < packs_left * 8, other=0), [N, PACKS, 8])
    pairs = scales.to(tl.pointer_type(tl.int32))[:, None] + pack + start // _PACK
    pairs = tl.load(pairs, pack < packs_left, other=0)[:, :, None]
    step, offset = _as_float(pairs, dtype), _as_float(pairs >> 16, dtype)
    if INTERPRETED or dtype == tl.float32:
        step, offset = step.to(tl.float32), offset.to(tl.float32)
        a = narrow((words & 15).to(tl.float32) * step + offset, dtype)
        b = narrow((words >> 8 & 15).to(tl.float32) * step + offset, dtype)
        c = narrow((words >> 4 & 15).to(tl.float32) * step + offset, dtype)
        d = narrow((words >> 12).to(tl.float32) * step + offset, dtype)
    else:
        a, b, c, d = tl.inline_asm_elementwise(
            _TO_BFLOAT16 if dtype == tl.bfloat16 else _TO_FLOAT16, "=h,=h,=h,=h,h,h,h",
            [words, step, offset], (step.dtype, step.dtype, step.dtype, step.dtype),
            is_pure=True, pack=1,
        )  # fmt: skip
    values = tl.join(tl.join(a, b), tl.join(c, d))  # [N, pack, word, byte, nibble]
    return tl.reshape(tl.permute(values, 0, 1, 4, 2, 3), [N, BLOCK_K])


@triton.jit
def _as_float(bits: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The bfloat16 in the low half of each word."""
    values = bits.to(tl.int16).to(tl.bfloat16, bitcast=True)
    return values if dtype == tl.bfloat16 else values.to(tl.float32).to(dtype)
