"""How a step is dealt out to threads, and how they hand it to tensor cores.

A *unit* is 16 bytes of a weight row. A warp takes 8 units of each of a block's rows. Its threads
form 8 *quads*: quad q has rows q and q + 8, and each of its threads a word of every unit.

Tensor cores multiply by 8 columns, and there is one row of x. So quad q loads only the x for unit
q, and a column holds zeros wherever another unit's weights pass.

Tiles are [warps, 8 quads, 4 threads, n], and a thread holds the last axis. Units come in four
*pairs*, and there that axis is the two of a pair.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.linear import pairs

UNIT_BYTES = gl.constexpr(16)


class Weights(NamedTuple):
    upper: Any  # For each pair, the words of a quad's first row,
    lower: Any  # and of its second.
    words: Any  # For each of the two rows, int4's scales and offsets. Thread t has pair t's.


@gluon.jit
def along(AXIS: gl.constexpr, COUNT: gl.constexpr) -> gl.tensor:
    return pairs.along(AXIS, COUNT, 4)


@gluon.jit
def as_tile(values: gl.tensor) -> gl.tensor:
    return gl.convert_layout(values, pairs.tile_layout(gl.num_warps(), 4), assert_trivial=True)


@gluon.jit
def quarters(values: gl.tensor) -> gl.tuple:
    """Four tiles, which take turns with a thread's values."""
    EACH: gl.constexpr = values.numel // (4 * 32 * gl.num_warps())
    evens, odds = values.reshape([gl.num_warps(), 8, 4, EACH, 2, 2]).split()
    first, third = evens.split()
    second, fourth = odds.split()
    return as_tile(first), as_tile(second), as_tile(third), as_tile(fourth)


@gluon.jit
def load_x(x: gl.tensor, first: gl.tensor, depth: gl.tensor, BITS: gl.constexpr) -> gl.tuple:
    """What each thread's word of weights meets, from x[first] on: for int4, a tile a nibble."""
    EACH: gl.constexpr = 2 if BITS == 16 else 4
    start = first + (along(0, gl.num_warps()) * 8 + along(1, 8)) * (8 * UNIT_BYTES // BITS)
    tiles: gl.tuple = ()
    for nibble in gl.static_range(2 if BITS == 4 else 1):
        k = start + (nibble * 4 + along(2, 4)) * EACH + along(3, EACH)
        tiles += (gl.load(x + k, start < depth, 0.0),)
    return tiles


@gluon.constexpr_function
def _as_ldmatrix_gives(warps: int) -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], [0, 8], [0, 4], [0, 16]],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[0, 32 << bit] for bit in range(warps.bit_length() - 1)],
        block_bases=[],
        shape=[16, 32 * warps],
    )


@gluon.jit
def read(stored: gl.shared_memory_descriptor, words: gl.shared_memory_descriptor | None) -> Weights:
    """Both are int32, with 16 rows."""
    WARPS: gl.constexpr = gl.num_warps()
    loaded = stored.load(_as_ldmatrix_gives(WARPS)).reshape([2, 8, WARPS, 4, 2, 4])
    upper, lower = loaded.permute(2, 1, 5, 4, 3, 0).split()
    of_rows: gl.tuple = ()
    if words is not None:
        loaded = words.load(gl.BlockedLayout([1, 2], [8, 4], [1, WARPS], [1, 0]))
        both = loaded.reshape([2, 8, WARPS, 4, 2]).permute(2, 1, 3, 4, 0).split()
        of_rows = (as_tile(both[0]), as_tile(both[1]))
    return Weights(quarters(upper), quarters(lower), of_rows)


@gluon.jit
def multiply(
    INSTRUCTION: gl.constexpr, weights: Weights, MASK: gl.constexpr, columns: gl.tuple,
    sums: gl.tuple,
) -> gl.tuple:  # fmt: skip
    """Adds the weights' masked words times each pair's `columns`, of which quad q has column q.

    Thread t has four sums: columns 2t and 2t + 1 of the upper row, and then of the lower one.
    """
    for at in gl.static_range(0, 4, 2):
        words = (weights.upper[at], weights.lower[at], weights.upper[at + 1], weights.lower[at + 1])
        sums = gl.inline_asm_elementwise(
            INSTRUCTION + " {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};",
            "=r,=r,=r,=r" + ",r" * 10,
            [word & MASK for word in words] + columns[at : at + 2] + sums,
            (gl.int32, gl.int32, gl.int32, gl.int32), False, 1,
        )  # fmt: skip
    return sums


@gluon.jit
def by_quad(upper: gl.tensor, lower: gl.tensor) -> gl.tensor:
    """[warps, 8, 1, 2]: each quad's totals for its two rows."""
    return gl.where(along(3, 2) == 0, quad_sum(upper), quad_sum(lower))


@gluon.jit
def quad_sum(values: gl.tensor) -> gl.tensor:
    return gl.sum(gl.sum(values, 3, keep_dims=True), 2, keep_dims=True)
