"""The tile scheduler of `sm90_decode` and `sm90_mla`, and of their `combine`.

A work item is a block of one request's rows, with GQA packed, and all their keys, cut into tiles. The tiles of all
items, laid end to end, are cut into equal splits (split-KV, balanced as in Stream-K). A tile's *position* is its place
in that line. Every program works out its own split, so a captured graph stays balanced as lengths change.

A second item costs a program some 2 us. So where that lengthens a split little, each item starts one of its own, and
the positions before it stay empty.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.call import Call
from warploom.ops.attention.select import Sm90Decode
from warploom.ops.attention.sm90_common import Batch
from warploom.primitives.integers import cdiv

LOG_MAX_SPLITS = gl.constexpr(8)
_SPARE_TILES = gl.constexpr(2)  # By which splits may grow, to have one item each.
# After a cascade, a chunk's items have few keys, but each takes as long to merge as several tiles take to read. Empty
# tiles pad them to this, or one program would get many.
_LEAST_CHUNK_TILES = gl.constexpr(6)


class Splits(NamedTuple):
    quota: Any  # Positions of a split,
    total: Any  # and of all.
    alignment: Any  # Of an item's start: 1, or the quota.


class Item(NamedTuple):
    request: Any
    block: Any
    blocks: Any  # The request's.
    start: Any  # The position of its first tile.
    tiles: Any
    first_key: Any  # Of that tile.
    k_start: Any  # See `keys_of`.
    kv_len: Any


class Run(NamedTuple):
    """The tiles of one item that lie in a program's split."""

    tile: Any  # The first, among the item's.
    count: Any  # Not above 0 once the split is done.
    step: Any  # The split's tiles before these,
    left: Any  # and from these on.


class Place(NamedTuple):
    """Where an item's rows belong in q and in the output."""

    item: Any  # On their first axis.
    first_token: Any  # The request's.
    top_row: Any
    end_row: Any  # The request's.


def count_splits(call: Call, config: Sm90Decode, sms: int) -> int:
    """Past 128, a request loses more in combining than it gains: 0.7 us at 65,536 keys (H200)."""
    items = cdiv(call.q.shape[1] * call.group, config.rows) * call.batch
    most = cdiv(items * cdiv(call.max_keys, config.keys), config.least_tiles)
    return max(1, min(sms * config.programs // call.k.shape[2], most, 2**LOG_MAX_SPLITS.value, 128 * call.batch))


@gluon.jit
def find(batch: Batch, longest: gl.tensor, split: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The `Splits`, and the item that has this one's first tile. Requests with over `longest` queries have none."""
    if batch.requests <= 32:  # No byte is read until this is done, so a small batch does less.
        found = _search_few(batch, longest, split, CONFIG)
    else:
        found = _search_many(batch, longest, split, CONFIG)
    quota, total, alignment, request, start = found
    splits, first = Splits(quota, total, alignment), _first_item(batch, longest, request, start, CONFIG)
    block, apart = 0, 0
    if first.blocks > 1:
        apart = _rounded_up(first.tiles, alignment)
        block = _whole(split * quota - start, apart)
    return splits, _later_block(first, block, apart)


@gluon.jit
def first_run(batch: Batch, longest: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """This program's first item, and its `Run`."""
    splits, item = find(batch, longest, gl.program_id(1), CONFIG)
    begin = gl.program_id(1) * splits.quota
    end = gl.minimum(splits.total, begin + splits.quota)
    count = gl.minimum(end, item.start + item.tiles) - begin
    return item, Run(begin - item.start, count, begin * 0, gl.where(splits.alignment > 1, count, end - begin))


@gluon.jit
def next_run(batch: Batch, longest: gl.tensor, item: Item, run: Run, CONFIG: gl.constexpr) -> gl.tuple:
    left = run.left - run.count
    if left > 0:
        item = next_item(batch, longest, item, CONFIG)
    return item, Run(left * 0, gl.minimum(item.tiles, left), run.step + run.count, left)


@gluon.jit
def next_item(batch: Batch, longest: gl.tensor, item: Item, CONFIG: gl.constexpr) -> Item:
    """Within a split."""
    item = _later_block(item, 1, item.tiles)
    while (item.block >= item.blocks) & (item.request < batch.requests):
        item = _first_item(batch, longest, item.request + 1, item.start, CONFIG)
    return item


@gluon.jit
def place_of(batch: Batch, item: Item, CONFIG: gl.constexpr) -> Place:
    index, token, q_len = common.queries_of(batch, item.request)
    return Place(index, token, item.block * CONFIG.rows, q_len * batch.group)


@gluon.jit
def splits_of(item: Item, quota: gl.tensor) -> gl.tuple:
    """The first split that has any of its tiles, and how many have."""
    first = _whole(item.start, quota)
    return first, _whole(item.start + item.tiles - 1, quota) - first + 1


@gluon.jit
def _later_block(item: Item, by: gl.tensor, apart: gl.tensor) -> Item:
    request, block, blocks, start, tiles, first_key, k_start, kv_len = item
    return Item(request, block + by, blocks, start + by * apart, tiles, first_key, k_start, kv_len)


@gluon.jit
def _first_item(batch: Batch, longest: gl.tensor, request: gl.tensor, start: gl.tensor, CONFIG: gl.constexpr) -> Item:
    """Of one or many requests. One with no key still has a tile."""
    q_len = common.queries_of(batch, request)[2]
    k_start, kv_len = common.keys_of(batch, request)
    first = _whole(common.from_first_key(batch, request, gl.maximum(kv_len - q_len - batch.behind, 0)), CONFIG.keys)
    tiles = gl.maximum(_whole(kv_len + (CONFIG.keys - 1), CONFIG.keys) - first, 1)
    blocks = gl.where(q_len <= longest, _whole(q_len * batch.group + (CONFIG.rows - 1), CONFIG.rows), 0)
    if batch.first_keys is not None:
        tiles = gl.maximum(tiles, gl.where(blocks > 1, _LEAST_CHUNK_TILES, 1))
    return Item(request, request * 0, blocks, start, tiles, first * CONFIG.keys, k_start, kv_len)


@gluon.jit
def _search_few(batch: Batch, longest: gl.tensor, split: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The fields of `Splits`; this split's first request, and the positions before that."""
    items = _items(batch, longest, 0, CONFIG, 1)
    costs, alignment = items.tiles * items.blocks, 1
    least = gl.maximum(_whole(gl.sum(costs, 0) + gl.num_programs(1) - 1, gl.num_programs(1)), CONFIG.least_tiles)
    if CONFIG.crowded_tiles > CONFIG.least_tiles:
        least = gl.maximum(
            least, gl.minimum(_whole(gl.sum(costs, 0) * gl.num_programs(0) + 63, 64), CONFIG.crowded_tiles)
        )
    quota = least
    if (least > 1) & (batch.requests > 1):
        for spare in gl.static_range(_SPARE_TILES, -1, -1):
            aligned = _rounded_up(items.tiles, least + spare) * items.blocks
            fits = gl.sum(aligned, 0) <= (least + spare) * gl.num_programs(1)
            costs, quota = gl.where(fits, aligned, costs), gl.where(fits, least + spare, quota)
            alignment = gl.where(fits, quota, alignment)
    request, start = _passed(costs, split * quota)
    return quota, gl.sum(costs, 0), alignment, request, start


@gluon.jit
def _search_many(batch: Batch, longest: gl.tensor, split: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    costs = _costs(batch, longest, 0, CONFIG)
    total = gl.sum(costs, 0)
    for first in range(costs.numel, batch.requests, costs.numel):
        total += gl.sum(_costs(batch, longest, first, CONFIG), 0)
    quota = gl.maximum(_whole(total + gl.num_programs(1) - 1, gl.num_programs(1)), CONFIG.least_tiles)

    request, start = _passed(costs, split * quota)
    for first in range(costs.numel, batch.requests, costs.numel):
        if request == first:
            requests, tiles = _passed(_costs(batch, longest, first, CONFIG), split * quota - start)
            request, start = request + requests, start + tiles
    return quota, total, 1, request, start


@gluon.jit
def _items(batch: Batch, longest: gl.tensor, first: gl.tensor, CONFIG: gl.constexpr, EACH: gl.constexpr) -> Item:
    """Of the requests from `first` on. Every warp holds all, `EACH` a thread, so that sums need no shared memory."""
    requests = first + gl.arange(0, 32 * EACH, gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0]))
    return _first_item(batch, longest, requests, requests, CONFIG)


@gluon.jit
def _costs(batch: Batch, longest: gl.tensor, first: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    items = _items(batch, longest, first, CONFIG, 8)
    return items.tiles * items.blocks


@gluon.jit
def _rounded_up(count: gl.tensor, unit: gl.tensor) -> gl.tensor:
    return _whole(count + unit - 1, unit) * unit


@gluon.jit
def _passed(costs: gl.tensor, position: gl.tensor) -> gl.tuple:
    """How many of these requests end by `position`, and their tiles."""
    passed = tl.cumsum(costs, 0) <= position
    return gl.sum(passed.to(gl.int32), 0), gl.sum(gl.where(passed, costs, 0), 0)


@gluon.jit
def _whole(count: gl.tensor, size: gl.tensor) -> gl.tensor:
    """`count // size`, in the fewer instructions that numbers without a sign take."""
    return (count.to(gl.uint32) // gl.to_tensor(size).to(gl.uint32)).to(gl.int32)
