"""int8 and int4 weights times bfloat16 on tensor cores, straight from registers, in Gluon.

Tiles are [warps, rows, 4, n]: warps share K, and four threads lie along a row with n values each.
Weights are the left operand, with 16 rows. x is the right one, and its 8 rows are the *columns* of
the sums. The order within K does not matter as long as both sides have the same, so no value
leaves its thread.

Converting each integer would take an SM longer than reading it. But a byte b below a zero byte is
the bfloat16 of b * 2**-133, so one mask and one multiply-add make a pair of weights. No bfloat16 is
large enough to undo that power, so the weights come out too small by `SHRINK`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

ROWS, COLUMNS = gl.constexpr(16), gl.constexpr(8)
_SHIFT = 64
SHRINK = gl.constexpr(2.0**_SHIFT)


def _twice(exponent: int, sign: int = 0) -> str:
    """2**exponent / `SHRINK` in bfloat16, as both halves of a word."""
    return hex((sign << 15 | (127 + exponent - _SHIFT) << 7) * 0x10001)


# Flipping the top bit adds 128.
_BYTES = gl.constexpr(f"""{{
    .reg .b32 even, odd, scale, offset;
    mov.b32 scale, {_twice(133)}; mov.b32 offset, {_twice(7, sign=1)};
    shr.b32 odd, $2, 8;
    lop3.b32 even, $2, 0x00FF00FF, 0x00800080, 0x6A; fma.rn.bf16x2 $0, even, scale, offset;
    lop3.b32 odd, odd, 0x00FF00FF, 0x00800080, 0x6A; fma.rn.bf16x2 $1, odd, scale, offset;
}}""")
# Four bytes ($4), and a scale and an offset ($5). High nibbles stay in place, 16 times too large.
_NIBBLES = gl.constexpr(f"""{{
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
}}""")


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Of [warps, `ROWS`, `COLUMNS`]."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.constexpr_function
def tile_layout(warps: int, values: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1, 1, values], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _axis(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, COUNT: gl.constexpr, VALUES: gl.constexpr) -> gl.tensor:
    """Counts along one axis of a tile whose threads have so many `VALUES`."""
    index = gl.arange(0, COUNT, _axis(AXIS, tile_layout(gl.num_warps(), VALUES)))
    for other in gl.static_range(4):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.jit
def unpack(loaded: gl.tuple) -> gl.tensor:
    """A tile of weights, from their bytes and, for int4, the words with their scales and offsets.

    They are in the order of K, except that each four come as 0, 2, 1, 3.
    """
    if loaded[0].dtype == gl.int8:
        return gl.inline_asm_elementwise(_BYTES, "=r,=r,r", [loaded[0]], gl.bfloat16, True, 4)
    else:
        WARPS: gl.constexpr = loaded[0].shape[0]
        PACKS: gl.constexpr = loaded[0].shape[3] // 16
        low, high = gl.inline_asm_elementwise(
            _NIBBLES, "=r,=r,=r,=r,r,r,r,r,r", [loaded[0], loaded[1]], (gl.bfloat16, gl.bfloat16),
            True, 4,
        )  # fmt: skip
        packs = gl.join(low, high).reshape([WARPS, ROWS, 4 * PACKS, 16, 2])
        return packs.permute(0, 1, 2, 4, 3).reshape([WARPS, ROWS, 4, 32 * PACKS])


@gluon.jit
def multiply(weights: gl.tensor, xs: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Adds to `sums`. The weights are in the order of `unpack`, and x in that of K."""
    fours = xs.reshape([xs.shape[0], COLUMNS, xs.shape[3], 2, 2])
    xs = fours.permute(0, 1, 2, 4, 3).reshape(xs.shape)
    left: gl.constexpr = gl.DotOperandLayout(0, sums.type.layout, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, sums.type.layout, 2)
    a = gl.convert_layout(_interleaved(weights), left, assert_trivial=True)
    b = gl.convert_layout(_interleaved(xs).permute(0, 2, 1), right, assert_trivial=True)
    return mma_v2(a, b, sums)


@gluon.jit
def _interleaved(tile: gl.tensor) -> gl.tensor:
    """[warps, rows, 4 * n], in the order of tensor cores: the threads take turns with pairs."""
    WARPS: gl.constexpr = tile.shape[0]
    VALUES: gl.constexpr = tile.shape[3]
    turns = tile.reshape([WARPS, tile.shape[1], 4, VALUES // 2, 2]).permute(0, 1, 3, 2, 4)
    return turns.reshape([WARPS, tile.shape[1], 4 * VALUES])
