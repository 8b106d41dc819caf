"""The tile scheduler of `sm90_decode` and its `combine`.

A work item is a block of one request's rows, with GQA packed, and all their keys, cut into tiles. The tiles of all
items, laid end to end, are cut into equal splits (split-KV, balanced as in Stream-K). A tile's *position* is its place
in that line. Every program works out its own split, so a captured graph stays balanced as lengths change.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.sm90_common import Batch


class Schedule(NamedTuple):
    longest: Any  # Requests with more queries than this have no items.
    least: Any  # Tiles of a split. Where there are few, later splits stay empty.


class Item(NamedTuple):
    request: Any
    block: Any
    blocks: Any  # The request's.
    start: Any  # The position of its first tile.
    tiles: Any
    first_key: Any  # Of that tile.
    k_start: Any  # See `keys_of`.
    kv_len: Any


class Place(NamedTuple):
    """Where an item's rows belong in q and in the output."""

    item: Any  # On their first axis.
    first_token: Any  # The request's.
    top_row: Any
    end_row: Any  # The request's.


@gluon.jit
def find(batch: Batch, schedule: Schedule, split: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    """The tiles of a split and of all, and the item that has this split's first tile, if there is one."""
    if batch.requests <= 32:  # No byte is read until this is done, so a small batch does less.
        found = _search(batch, schedule, split, CONFIG, 1)
    else:
        found = _search(batch, schedule, split, CONFIG, 8)
    quota, total, request, start = found
    first = _first_item(batch, schedule, request, start, CONFIG)
    block = 0
    if first.blocks > 1:
        block = _whole(split * quota - start, first.tiles)
    return quota, total, _later_block(first, block)


@gluon.jit
def next_item(batch: Batch, schedule: Schedule, item: Item, CONFIG: gl.constexpr) -> Item:
    """After the last, one that means nothing."""
    item = _later_block(item, 1)
    while (item.block >= item.blocks) & (item.request < batch.requests):
        item = _first_item(batch, schedule, item.request + 1, item.start, CONFIG)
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
def _later_block(item: Item, by: gl.tensor) -> Item:
    request, block, blocks, start, tiles, first_key, k_start, kv_len = item
    return Item(request, block + by, blocks, start + by * tiles, tiles, first_key, k_start, kv_len)


@gluon.jit
def _first_item(batch: Batch, schedule: Schedule, request: gl.tensor, start: gl.tensor, CONFIG: gl.constexpr) -> Item:
    """Of one or many requests. One with no key still has a tile."""
    q_len = common.queries_of(batch, request)[2]
    k_start, kv_len = common.keys_of(batch, request)
    first = _whole(gl.maximum(kv_len - q_len - batch.behind, 0), CONFIG.keys)
    tiles = gl.maximum(_whole(kv_len + (CONFIG.keys - 1), CONFIG.keys) - first, 1)
    blocks = gl.where(q_len <= schedule.longest, _whole(q_len * batch.group + (CONFIG.rows - 1), CONFIG.rows), 0)
    return Item(request, request * 0, blocks, start, tiles, first * CONFIG.keys, k_start, kv_len)


@gluon.jit
def _search(batch: Batch, schedule: Schedule, split: gl.tensor, CONFIG: gl.constexpr, EACH: gl.constexpr) -> gl.tuple:
    """The tiles of a split and of all; this split's first request, and the tiles before that."""
    # Every warp holds all the requests, `EACH` a thread, so that sums need no shared memory.
    lanes = gl.arange(0, 32 * EACH, gl.BlockedLayout([EACH], [32], [gl.num_warps()], [0]))
    costs = _costs(batch, schedule, lanes, CONFIG)
    total = gl.sum(costs, 0)
    for start in range(32 * EACH, batch.requests, 32 * EACH):
        total += gl.sum(_costs(batch, schedule, start + lanes, CONFIG), 0)
    quota = gl.maximum(_whole(total + gl.num_programs(1) - 1, gl.num_programs(1)), schedule.least)

    request, request_at = _passed(costs, split * quota)
    for start in range(32 * EACH, batch.requests, 32 * EACH):
        if request == start:
            requests, tiles = _passed(_costs(batch, schedule, start + lanes, CONFIG), split * quota - request_at)
            request, request_at = request + requests, request_at + tiles
    return quota, total, request, request_at


@gluon.jit
def _costs(batch: Batch, schedule: Schedule, requests: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    items = _first_item(batch, schedule, requests, requests, CONFIG)
    return items.tiles * items.blocks


@gluon.jit
def _passed(costs: gl.tensor, position: gl.tensor) -> gl.tuple:
    """How many of these requests end by `position`, and their tiles."""
    passed = gl.associative_scan(costs, 0, _add) <= position
    return gl.sum(passed.to(gl.int32), 0), gl.sum(gl.where(passed, costs, 0), 0)


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def _whole(count: gl.tensor, size: gl.tensor) -> gl.tensor:
    """`count // size`, in the fewer instructions that numbers without a sign take."""
    return (count.to(gl.uint32) // gl.to_tensor(size).to(gl.uint32)).to(gl.int32)
