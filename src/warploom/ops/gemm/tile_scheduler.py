"""The tile scheduler of Hopper's GEMMs: it finds tiles from group sizes on the device, and posts them to consumers.

A group is cut into blocks of rows, and each block into tiles: one for each range of columns. Tiles are numbered group
by group. Programs take them in turn, or each claims the next from a counter, or `stream_k` cuts them along K.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from warploom.ops.gemm import mixed_tiles, select
from warploom.ops.gemm.call import MAX_UNSORTED_TOKENS, Gemm
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
)
from warploom.primitives.integers import next_power_of_2
from warploom.runtime.renames import barrier

WGMMA_M = gl.constexpr(select.WGMMA_M)  # Of x: what one warpgroup multiplies.
FIELDS = gl.constexpr(8)
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Groups(NamedTuple):
    offsets: Any
    counts: Any
    count: Any
    sources: Any
    ids: Any
    first_id: Any
    tokens: Any  # These two are the shape of `ids`.
    top_k: Any
    shares_x: Any


def groups_of(call: Gemm) -> Groups:
    tokens, top_k = (0, 0) if call.ids is None else call.ids.shape
    return Groups(
        call.offsets, call.counts, len(call.weight), call.sources, call.ids, call.first_id, tokens, top_k, call.shares_x
    )


def count_keys(call: Gemm) -> int:
    """A power of two, and no less than the count of groups. With `ids` each pair is one."""
    if call.ids is None:
        return max(next_power_of_2(len(call.weight)), 128)
    return max(next_power_of_2(MAX_UNSORTED_TOKENS * call.ids.shape[1]), 32)


class Sizes(NamedTuple):
    size_k: Any
    rows: Any  # Of the output,
    width: Any  # as is this.


class Scheduler(NamedTuple):
    dynamic: Any  # If not, programs take tiles in turn,
    counter: Any  # and this is not touched.
    weights_ready: Any  # Whether the producer begins before the launch ahead has finished.


# Numbers run down a band of this many blocks first, so that tiles that run together share L2 lines.
_BAND = gl.constexpr(mixed_tiles.BAND)
_EARLIER = gl.constexpr(16)  # Pairs that are compared at once.
_EVERY_THREAD = gl.constexpr(gl.BlockedLayout([FIELDS], [32], [4], [0]))


class Tile(NamedTuple):
    rows: Any  # 0 once no work is left.
    row: Any
    column: Any
    group: Any
    steps: Any  # Along K,
    first: Any  # from this one on.
    peers: Any  # See `stream_k`.


@gluon.jit
def index_groups(groups: Groups, sizes: Sizes, TRAITS: gl.constexpr) -> gl.tuple:
    """Each group's key, which orders by first block and then by group; and the count of blocks."""
    GROUPS: gl.constexpr = TRAITS.groups
    if groups.ids is None and groups.offsets is None:
        return 0, gl.cdiv(sizes.rows, TRAITS.rows)
    else:
        group = gl.arange(0, GROUPS, gl.BlockedLayout([max(GROUPS // 128, 1)], [32], [4], [0]))
        if groups.ids is None:
            blocks = gl.cdiv(_rows_of(groups, group)[1], TRAITS.rows)
        else:
            blocks = _is_first_pair(groups, group).to(gl.int32)
        first = tl.cumsum(blocks, 0) - blocks
        return first * GROUPS + group, gl.sum(blocks, 0)


@gluon.jit
def _is_first_pair(groups: Groups, pair: gl.tensor) -> gl.tensor:
    """Whether each pair has a local id, which no earlier token has."""
    by_pair: gl.constexpr = gl.BlockedLayout([max(pair.shape[0] // 128, 1), _EARLIER], [32, 1], [4, 1], [1, 0])
    own = gl.convert_layout(pair, gl.SliceLayout(1, by_pair), assert_trivial=True)
    id = gl.load(groups.ids + own, own < groups.tokens * groups.top_k, other=-1)
    is_first, before = (id >= groups.first_id) & (id - groups.first_id < groups.count), own - own % groups.top_k
    for start in range(0, (groups.tokens - 1) * groups.top_k, _EARLIER):
        earlier = start + gl.arange(0, _EARLIER, gl.SliceLayout(0, by_pair))[None, :]
        ids = gl.load(groups.ids + earlier, earlier < groups.tokens * groups.top_k)
        is_first &= gl.max(((ids == id[:, None]) & (earlier < before[:, None])).to(gl.int32), 1) == 0
    return gl.convert_layout(is_first, pair.type.layout, assert_trivial=True)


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
def tiles_a_block(sizes: Sizes, TRAITS: gl.constexpr) -> gl.tensor:
    return gl.cdiv(sizes.width, TRAITS.columns)


@gluon.jit
def claim(number: gl.tensor, scheduler: Scheduler) -> gl.tensor:
    """The tile to do after `number`, counted from the first that no program starts with."""
    thread = gl.arange(0, 128, ONE_EACH)
    asks = scheduler.dynamic & (thread == 0)
    taken = gl.atomic_add(scheduler.counter + thread * 0, thread * 0 + 1, asks, "relaxed")
    taken = gl.sum(gl.where(asks, taken, 0), 0)
    return gl.where(scheduler.dynamic, taken, number)


@gluon.jit
def look_up(
    groups: Groups, keys: gl.tensor, sizes: Sizes, number: gl.tensor, steps: gl.tensor, TRAITS: gl.constexpr
) -> Tile:
    """A whole tile, of as many `steps` as K has."""
    BLOCK_ROWS: gl.constexpr = TRAITS.rows
    across = tiles_a_block(sizes, TRAITS)
    if groups.ids is None and groups.offsets is None:
        group, start, rows = number * 0, 0, sizes.rows
    else:
        # An empty group shares its first block with a later one, whose key is higher.
        key = gl.max(gl.where(keys < (number // across + 1) * TRAITS.groups, keys, 0), 0)
        group, number = key % TRAITS.groups, number - key // TRAITS.groups * across
        if groups.ids is None:
            start, rows = _rows_of(groups, group)
        else:
            start, rows = group * groups.tokens, groups.tokens
            group = (gl.load(groups.ids + group) - groups.first_id).to(gl.int32)
    band, within = unsigned_divmod(number, _BAND * across)
    column, block = unsigned_divmod(within, gl.minimum(gl.maximum(gl.cdiv(rows, BLOCK_ROWS) - band * _BAND, 1), _BAND))
    row = (band * _BAND + block) * BLOCK_ROWS
    return Tile(gl.minimum(rows - row, BLOCK_ROWS), start + row, column * TRAITS.columns, group, steps, 0, 0)


@gluon.jit
def origin(row: gl.tensor, sizes: Sizes, TRAITS: gl.constexpr) -> gl.tensor:
    """Where a consumer's x that starts at `row` is copied from. TMA is slow past the end of x."""
    return row if TRAITS.gathers else gl.minimum(row, gl.maximum(sizes.rows - WGMMA_M, 0))


@gluon.jit
def source(groups: Groups, tile: Tile, row: gl.tensor) -> gl.tensor:
    """Where a tile's rows lie in x. Those past its end repeat the last."""
    row = tile.row + gl.minimum(row, tile.rows - 1)
    if groups.ids is not None:
        row -= gl.where(groups.shares_x, tile.row, 0)
    return row if groups.sources is None else gl.load(groups.sources + row)


@gluon.jit
def unsigned_divmod(a: gl.tensor, b: gl.tensor) -> gl.tuple:
    quotient = (a.to(gl.uint32) // b.to(gl.uint32)).to(gl.int32)
    return quotient, a - quotient * b


@gluon.jit
def post(pipeline: Pipeline, taken: gl.tensor, tile: Tile) -> None:
    index = gl.arange(0, FIELDS, ONE_EACH)
    fields = index * 0
    for at in gl.static_range(len(tile)):
        fields = gl.where(index == at, tile[at], fields)
    stage = producer_acquire(pipeline, taken)
    pipeline.buffer.index(stage).store(fields)
    barrier()  # The thread that signals the stage may not be the one that stored.
    producer_commit(pipeline, stage)


@gluon.jit
def finish(pipeline: Pipeline, taken: gl.tensor) -> None:
    """Ends a producer."""
    pdl_sync(LAUNCH_EARLY=False)  # For a program that started early and had no tile.
    post(pipeline, taken, Tile(0, 0, 0, 0, 0, 0, 0))
    async_copy.commit_group()  # No copy may still be under way when the program ends.
    async_copy.wait_group(0)


@gluon.jit
def receive(pipeline: Pipeline, taken: gl.tensor) -> Tile:
    stage = consumer_wait(pipeline, taken)
    index, fields = (
        gl.arange(0, FIELDS, _EVERY_THREAD),
        pipeline.buffer.index(stage).load(_EVERY_THREAD),
    )
    barrier()  # Every warp has read them.
    consumer_release(pipeline, stage)
    return Tile(*[gl.sum(gl.where(index == at, fields, 0), 0) for at in (0, 1, 2, 3, 4, 5, 6)])
