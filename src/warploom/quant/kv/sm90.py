"""Unpacking the int4 KV cache into the left operand of `mma.sync`, in Gluon.

Tiles are int16, since shared memory is read transposed only in 16-bit units. Each holds two bytes of a head, so four
codes, and none of them leaves its thread. That puts features in the *unpacked order*: the even ones of the head's first
half, its odd ones, and then the same of the second half. Queries are put into that order, and results out of it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# Two int16 to four pairs of `code - 8` in float16, from the lowest four bits up. Below the byte 0x64, a low code is the
# float 1024 + code, and a high one 1024 + 16 * code. The constants are -1032, 1 / 16 and -72.
_UNPACK = gl.constexpr(
    """{
    .reg .b32 odd, a, b, c, d, low, sixteenth, high;
    mov.b32 low, 0xE408E408; mov.b32 sixteenth, 0x2C002C00; mov.b32 high, 0xD480D480;
    shr.u32 odd, $4, 8;
    lop3.b32 a, $4, 0x000F000F, 0x64006400, 0xEA; lop3.b32 b, $4, 0x00F000F0, 0x64006400, 0xEA;
    lop3.b32 c, odd, 0x000F000F, 0x64006400, 0xEA; lop3.b32 d, odd, 0x00F000F0, 0x64006400, 0xEA;
    add.rn.f16x2 $0, a, low; fma.rn.f16x2 $1, b, sixteenth, high;
    add.rn.f16x2 $2, c, low; fma.rn.f16x2 $3, d, sixteenth, high;
}"""
)
# In half the instructions: a bare low code is the subnormal `code * SUBNORMAL`, and a high one 16 times that.
_MASK = gl.constexpr(
    """{
    .reg .b32 odd;
    shr.u32 odd, $4, 8;
    and.b32 $0, $4, 0x000F000F; and.b32 $1, $4, 0x00F000F0; and.b32 $2, odd, 0x000F000F; and.b32 $3, odd, 0x00F000F0;
}"""
)
SUBNORMAL = gl.constexpr(2.0**-24)


@gluon.jit
def unpack_codes(stored: gl.tensor, AXIS: gl.constexpr, AS_SUBNORMALS: gl.constexpr = False) -> gl.tensor:
    """`code - 8` in float16 and in the same layout. The features are on axis 1 or 2 of three, which grows fourfold."""
    even, later_even, odd, later_odd = gl.inline_asm_elementwise(
        _MASK if AS_SUBNORMALS else _UNPACK, "=r,=r,=r,=r,r", [stored],
        dtype=(gl.float16, gl.float16, gl.float16, gl.float16), is_pure=True, pack=2
    )
    codes = gl.join(gl.join(even, odd), gl.join(later_even, later_odd))
    if AXIS == 1:
        codes = codes.permute((0, 4, 3, 1, 2)).reshape([stored.shape[0], 4 * stored.shape[1], stored.shape[2]])
    else:
        codes = codes.permute((0, 1, 4, 3, 2)).reshape([stored.shape[0], stored.shape[1], 4 * stored.shape[2]])
    return gl.convert_layout(codes, stored.type.layout, assert_trivial=True)


@gluon.jit
def for_subnormal_codes(queries: gl.tensor) -> gl.tensor:
    """Makes up for the high codes' 16, in `[slices, features, rows]`."""
    WIDTH: gl.constexpr = queries.shape[1]
    layout: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, queries.type.layout))
    is_high = gl.arange(0, WIDTH, layout)[None, :][:, :, None] >= WIDTH // 2
    return gl.where(is_high, queries * 0.0625, queries)


@gluon.jit
def to_unpacked_order(x: gl.tensor) -> gl.tensor:
    """Of `[slices, features, rows]`."""
    return x.reshape([x.shape[0], 2, x.shape[1] // 4, 2, x.shape[2]]).permute((0, 1, 3, 2, 4)).reshape(x.shape)


@gluon.jit
def from_unpacked_order(x: gl.tensor) -> gl.tensor:
    return x.reshape([x.shape[0], 2, 2, x.shape[1] // 4, x.shape[2]]).permute((0, 1, 3, 2, 4)).reshape(x.shape)
