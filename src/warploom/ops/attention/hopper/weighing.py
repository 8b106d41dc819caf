"""The softmax of `prefill`: from a step's products, [64 rows, keys], to its weights.

What this takes, and not the tensor cores, sets the pace. So after a tile's first steps it *hopes*
that `top` is still high enough, which saves finding the maximum and rescaling the sums. The sum of
the weights shows when that was wrong, and the step is then done again, exactly.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention.hopper import softmax
from warploom.ops.attention.hopper.operands import Batch, Scoring
from warploom.ops.attention.hopper.stages import HALF_ROWS, Stages
from warploom.ops.attention.hopper.worklist import Tile
from warploom.primitives.gpu.pipeline import consumer_wait

_LIMIT = gl.constexpr(65000.0)  # fp16 holds this.
_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class Rows(NamedTuple):
    """The softmax of a half's rows, as far as it has come."""

    factor: Any
    top: Any
    mass: Any  # [rows, 8]: each thread keeps its own part, so that adding to it needs no shuffle.
    gain: Any


@gluon.jit
def start_rows(
    batch: Batch, scoring: Scoring, tile: Tile, layout: gl.constexpr, FORM: gl.constexpr
) -> Rows:
    row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, layout))
    kv_head, is_row = tile.head // batch.group, row < tile.rows
    factor = softmax.score_factor(
        scoring, tile.q_item, tile.token + row, tile.head, kv_head, is_row, FORM
    )
    top, mass = softmax.start(scoring, tile.head + row * 0, is_row)
    mass = gl.where(gl.arange(0, 8, gl.SliceLayout(0, layout))[None, :] == 0, mass[:, None], 0.0)
    return Rows(factor, top, mass, softmax.first_gain(scoring, kv_head, top, FORM))


@gluon.jit
def weigh_exactly(
    stages: Stages, batch: Batch, scoring: Scoring, tile: Tile, rows: Rows, products: gl.tensor,
    key: gl.tensor, step: gl.tensor, FORM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The weights, the decay of the sums so far, and the new `Rows`."""
    products, factor = _score(stages, batch, scoring, tile, rows, products, key, step, FORM)
    largest = gl.max(gl.max(_by_thread(products), 1), 1)
    largest = gl.convert_layout(largest, factor.type.layout, assert_trivial=True)
    weights, decay, top = softmax.advance(products, largest, factor, rows.top)
    mass, gain = rows.mass * decay[:, None] + _thread_sums(weights), rows.gain
    if FORM.v_per_token:
        scales = _scales(stages, step, 1, products)
        weights, decay, gain = softmax.scale_values(weights, decay, gain, scales)
    return weights, decay, Rows(rows.factor, top, mass, gain)


@gluon.jit
def weigh_hopefully(
    stages: Stages, batch: Batch, scoring: Scoring, tile: Tile, rows: Rows, products: gl.tensor,
    key: gl.tensor, step: gl.tensor, FORM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The weights, what they add to the mass, and whether all of them are small enough."""
    products, factor = _score(stages, batch, scoring, tile, rows, products, key, step, FORM)
    weights = gl.exp2(products * factor[:, None] - rows.top[:, None])
    added = _thread_sums(weights)
    fits = added < _LIMIT
    if FORM.v_per_token:
        weights *= _scales(stages, step, 1, products) * (1.0 / rows.gain)[:, None]
        fits &= _thread_sums(weights) < _LIMIT
    # By warp first: a reduction across warps in one go takes two barriers.
    by_warp = gl.min(fits.to(gl.int32).reshape([4, HALF_ROWS * 2]), 1)
    return weights, added, gl.min(gl.convert_layout(by_warp, _EVERY_THREAD), 0) != 0


@gluon.jit
def each_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    """A value a row, as a column for a product of another width."""
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _score(
    stages: Stages, batch: Batch, scoring: Scoring, tile: Tile, rows: Rows, products: gl.tensor,
    key: gl.tensor, step: gl.tensor, FORM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Applies the keys' own scales, the cap and the mask. Returns products and row factors."""
    if FORM.k_per_token:
        products *= _scales(stages, step, 0, products)
    products, factor = softmax.cap(scoring, products, rows.factor)

    KEYS: gl.constexpr = products.shape[1]
    hides_late = gl.minimum(tile.own + batch.ahead, tile.kv_len - 1) - key < KEYS - 1
    hides_early = tile.own + HALF_ROWS - 1 - batch.behind > key
    if hides_late | hides_early:
        own = tile.own + gl.arange(0, HALF_ROWS, gl.SliceLayout(1, products.type.layout))[:, None]
        column = gl.arange(0, KEYS, gl.SliceLayout(0, products.type.layout))[None, :]
        # Only bits 1 and 2 of a column differ between threads. The rest then needs no register.
        column, first = column & ~6, key + (column & 6)
        highest = gl.minimum(own + batch.ahead, tile.kv_len - 1)
        products = gl.where(column <= highest - first, products, -float("inf"))
        if hides_early:
            products = gl.where(column >= own - batch.behind - first, products, -float("inf"))
    return products, factor


@gluon.jit
def _scales(stages: Stages, step: gl.tensor, OF_V: gl.constexpr, like: gl.tensor) -> gl.tensor:
    scales = stages.scales.buffer.index(2 * consumer_wait(stages.scales, step) + OF_V)
    return scales.load(gl.SliceLayout(0, like.type.layout))[None, :]


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """[rows, keys] with a middle axis that lies within a thread, in four short chains."""
    return x.reshape([HALF_ROWS, x.shape[1] // 8, 8])


@gluon.jit
def _thread_sums(x: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(_by_thread(x), 1), x.type.layout, assert_trivial=True)
