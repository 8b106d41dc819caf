"""Which tiles there are, from the groups' sizes on the device, and how a program hands them on.

A group is cut into *blocks* of rows, and each block into tiles: one for each range of columns and
each *split* of K. Tiles are numbered group by group. Programs take them in turn, or each claims the
next from a counter.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.grouped_gemm.hopper.operands import (
    FIELDS,
    HALF_ROWS,
    ONE_EACH,
    Groups,
    Pace,
    Sizes,
)
from warploom.primitives.gpu.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
)
from warploom.runtime.renames import barrier

# Numbers run down a band of this many blocks first, so that tiles that run together share L2 lines.
_BAND = gl.constexpr(16)
_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([FIELDS], [32], [4], [0]))


class Tile(NamedTuple):
    rows: Any  # 0 once no work is left.
    row: Any
    column: Any
    group: Any
    split: Any
    steps: Any


@gluon.jit
def index_groups(groups: Groups, sizes: Sizes, FORM: gl.constexpr) -> gl.tuple:
    """Each group's key, which orders by first block and then by group; and the count of blocks."""
    GROUPS: gl.constexpr = FORM.groups
    if groups.offsets is None:
        return 0, gl.cdiv(sizes.rows, FORM.halves * HALF_ROWS)
    else:
        group = gl.arange(0, GROUPS, gl.BlockedLayout([max(GROUPS // 128, 1)], [32], [4], [0]))
        blocks = gl.cdiv(_rows_of(groups, group)[1], FORM.halves * HALF_ROWS)
        first = gl.associative_scan(blocks, 0, _add) - blocks
        return first * GROUPS + group, gl.sum(blocks, 0)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _rows_of(groups: Groups, group: gl.tensor) -> gl.tuple:
    """The first row and the count of rows of one or many groups. None past the last group."""
    real = group < groups.count
    start = gl.load(groups.offsets + group, real, other=0).to(gl.int32)
    if groups.counts is None:
        return start, gl.load(groups.offsets + group + 1, real, other=0).to(gl.int32) - start
    else:
        return start, gl.load(groups.counts + group, real, other=0).to(gl.int32)


@gluon.jit
def tiles_a_block(sizes: Sizes, FORM: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes.width, FORM.columns) * sizes.splits


@gluon.jit
def claim(number: gl.tensor, pace: Pace) -> gl.tensor:
    """The tile to do after `number`, counted from the first that no program starts with."""
    thread = gl.arange(0, 128, ONE_EACH)
    asks = pace.claims & (thread == 0)
    taken = gl.atomic_add(pace.counter + thread * 0, thread * 0 + 1, asks, "relaxed")
    taken = gl.sum(gl.where(asks, taken, 0), 0)
    return gl.where(pace.claims, taken, number)


@gluon.jit
def look_up(
    groups: Groups, keys: gl.tensor, sizes: Sizes, number: gl.tensor, steps: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """A tile, and its first step out of the `steps` that K has."""
    BLOCK_ROWS: gl.constexpr = FORM.halves * HALF_ROWS
    across = tiles_a_block(sizes, FORM)
    if groups.offsets is None:
        group, start, rows = number * 0, 0, sizes.rows
    else:
        # An empty group shares its first block with a later one, whose key is higher.
        key = gl.max(gl.where(keys < (number // across + 1) * FORM.groups, keys, 0), 0)
        group, number = key % FORM.groups, number - key // FORM.groups * across
        start, rows = _rows_of(groups, group)
    band, within = _divmod(number, _BAND * across)
    place, block = _divmod(within, gl.minimum(gl.cdiv(rows, BLOCK_ROWS) - band * _BAND, _BAND))
    column, split = _divmod(place, sizes.splits)
    row, most = (band * _BAND + block) * BLOCK_ROWS, gl.cdiv(steps, sizes.splits)
    tile = Tile(
        gl.minimum(rows - row, BLOCK_ROWS), start + row, column * FORM.columns, group, split,
        gl.minimum(steps - split * most, most),
    )  # fmt: skip
    return tile, split * most


@gluon.jit
def origin(row: gl.tensor, sizes: Sizes, FORM: gl.constexpr) -> gl.tensor:
    """Where the half that starts at `row` is copied from. TMA is slow past the end of x."""
    return row if FORM.gathers else gl.minimum(row, gl.maximum(sizes.rows - HALF_ROWS, 0))


@gluon.jit
def _divmod(a: gl.tensor, b: gl.tensor) -> gl.tuple:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def post(pipeline: Pipeline, turn: gl.tensor, tile: Tile) -> None:
    index = gl.arange(0, FIELDS, ONE_EACH)
    fields = index * 0
    for at in gl.static_range(len(tile)):
        fields = gl.where(index == at, tile[at], fields)
    stage = producer_acquire(pipeline, turn)
    pipeline.buffer.index(stage).store(fields)
    barrier()  # The thread that signals the stage may not be the one that stored.
    producer_commit(pipeline, stage)


@gluon.jit
def receive(pipeline: Pipeline, turn: gl.tensor) -> Tile:
    stage = consumer_wait(pipeline, turn)
    index, fields = (
        gl.arange(0, FIELDS, _EVERY_THREAD),
        pipeline.buffer.index(stage).load(_EVERY_THREAD),
    )
    barrier()  # Every warp has read them.
    consumer_release(pipeline, stage)
    return Tile(*[gl.sum(gl.where(index == at, fields, 0), 0) for at in (0, 1, 2, 3, 4, 5)])
