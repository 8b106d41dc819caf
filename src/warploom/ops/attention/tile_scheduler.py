"""The tile scheduler of `sm90_prefill`: a queue of blocks of 128 queries, made on the device, longest first.

An entry is a block for one KV head, and stands for a tile for each query head of that GQA group. Requests with more
keys come first. Within a request come sections of as many KV heads as fit in L2, and within a section the later, longer
blocks come first, so that the last tiles are short. Blocks of a single step are fillers: they come after all requests,
to even out the programs' ends.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention.call import MASK_BLOCK, PREFILL_ROWS, Call, most_blocks
from warploom.ops.attention.sm90_common import Batch, keys_of, prefetch_indices, queries_of
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

BLOCK_ROWS = gl.constexpr(PREFILL_ROWS)
FIELDS = gl.constexpr(8)

# The queue's first entry is a header with these words.
_ENTRIES, _CLAIMED = gl.constexpr(0), gl.constexpr(1)
_SCAN = gl.constexpr(256)
_SECTION_BYTES = 16 * 2**20  # Each half of the 50 MB L2 keeps its own copy of what its SMs read.


class Tile(NamedTuple):
    """A block of queries, for one head."""

    rows: Any  # 0 once no work is left.
    q_item: Any
    token: Any  # The first row's, in q,
    own: Any  # and its position among the request's keys.
    request: Any
    k_start: Any
    kv_len: Any
    head: Any


def make_queue(call: Call, batch: Batch, shortest: int) -> Tensor:
    """The queue for the requests that have at least `shortest` queries."""
    _, _, kv_heads, head_dim = call.k.shape
    queue = call.q.new_empty((1 + most_blocks(call) * kv_heads, FIELDS.value), dtype=torch.int32)
    section_keys = _SECTION_BYTES // ((head_dim + call.v.shape[3]) * call.k.itemsize)
    _schedule_tiles((call.batch,), queue, batch, shortest, kv_heads, section_keys, num_warps=1)
    return queue


@gpu_kernel("batch", "shortest", "kv_heads", language=gluon)
def _schedule_tiles(
    queue: gl.tensor, batch: Batch, shortest: gl.tensor, kv_heads: gl.tensor, section_keys: gl.tensor
) -> None:
    """A program lists one request's blocks, after those of the requests that rank ahead of it."""
    request = gl.program_id(0)
    prefetch_indices(batch)
    pdl_sync()
    q_item, q_start, q_len = queries_of(batch, request)
    k_start, kv_len = keys_of(batch, request)
    ahead, total, fillers_ahead, fillers = 0, 0, 0, 0
    for start in range(0, batch.requests, _SCAN):
        other = start + gl.arange(0, _SCAN, gl.BlockedLayout([1], [32], [1], [0]))
        length = keys_of(batch, other)[1]
        blocks, fills = _count_blocks(batch, queries_of(batch, other)[2], length, shortest)
        is_ahead = (length > kv_len) | ((length == kv_len) & (other < request))
        ahead, total = ahead + gl.sum(gl.where(is_ahead, blocks, 0), 0), total + gl.sum(blocks, 0)
        fillers_ahead += gl.sum(gl.where(is_ahead, fills, 0), 0)
        fillers += gl.sum(fills, 0)
    if request == 0:
        gl.store(queue + _ENTRIES, (total + fillers) * kv_heads)
        gl.store(queue + _CLAIMED, 0)

    count, filler = _count_blocks(batch, q_len, kv_len, shortest)
    fitting = gl.maximum(section_keys // gl.maximum(kv_len, 1), 1)
    section_heads = gl.cdiv(kv_heads, gl.cdiv(kv_heads, fitting))
    for start in range(0, (count + filler) * kv_heads, 32):
        rank = start + gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
        past = rank - count * kv_heads  # From 0 on, the filler's head.
        first_head = rank // gl.maximum(count * section_heads, 1) * section_heads
        within, heads = rank - first_head * count, gl.minimum(section_heads, kv_heads - first_head)
        heads = gl.maximum(heads, 1)
        row = gl.where(past < 0, filler + count - 1 - within // heads, 0) * BLOCK_ROWS
        tile = Tile(
            gl.minimum(q_len - row, BLOCK_ROWS), q_item, q_start + row, kv_len - q_len + row, request, k_start, kv_len,
            gl.where(past < 0, first_head + within % heads, past) * batch.group
        )
        place = gl.where(past < 0, ahead * kv_heads + rank, (total + fillers_ahead) * kv_heads + past)
        for field in gl.static_range(FIELDS):
            gl.store(queue + (1 + place) * FIELDS + field, tile[field], past < filler * kv_heads)


@gluon.jit
def _count_blocks(batch: Batch, q_len: gl.tensor, kv_len: gl.tensor, shortest: gl.tensor) -> gl.tuple:
    """A request's blocks but its filler, and 1 if it has one. Only its first block can be."""
    blocks = gl.where(q_len >= shortest, gl.cdiv(q_len, BLOCK_ROWS), 0)
    filler = ((blocks > 0) & (kv_len <= q_len) & (batch.ahead == 0)).to(gl.int32)
    return blocks - filler, filler


@gluon.jit
def claim(queue: gl.tensor) -> gl.tensor:
    """The number of the next tile that nobody has. Each program starts with its own number."""
    return gl.num_programs(0) + gl.atomic_add(queue + _CLAIMED, 1, sem="relaxed")


@gluon.jit
def look_up(queue: gl.tensor, number: gl.tensor, group: gl.tensor, room: gl.tensor) -> gl.tensor:
    """A tile's fields, as a vector. The queue has room for `room` entries."""
    field = gl.arange(0, FIELDS, every_thread(gl.num_warps()))
    entry = number // group
    fields = gl.load(queue + (1 + gl.minimum(entry, room - 1)) * FIELDS + field)
    fields += gl.where(field == FIELDS - 1, number % group, 0)
    return gl.where(entry < gl.load(queue + _ENTRIES), fields, 0)


@gluon.jit
def unpack(fields: gl.tensor) -> Tile:
    index = gl.arange(0, FIELDS, fields.type.layout)
    return Tile(*[gl.sum(gl.where(index == at, fields, 0), 0) for at in (0, 1, 2, 3, 4, 5, 6, 7)])


@gluon.constexpr_function
def every_thread(warps: int) -> gl.BlockedLayout:
    """The layout that gives each thread all of a tile's fields."""
    return gl.BlockedLayout([FIELDS], [32], [warps], [0])


# A tile's steps of keys, from the last to the first.
#
# Without a block mask they follow each other. With one, a kernel first writes a linked list for each tile: the count of
# its steps, its first step, and for each step the next lower one that is kept. A tile that keeps none gets one step
# past its keys, where all is hidden.

_COUNT, _FIRST, _NEXT = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
_MASK_BLOCK = gl.constexpr(MASK_BLOCK)
_MASK_SCAN = gl.constexpr(128)


class KeySteps(NamedTuple):
    key: Any  # The first of the first step.
    steps: Any  # At least one.
    links: Any  # The tile's row, if there is a mask.


def with_links(call: Call, batch: Batch, tiles: Tensor, keys: int) -> Batch:
    """The batch, with links for the tiles of this queue, in steps of `keys`."""
    mask, room = call.block_mask, tiles.shape[0] - 1
    if mask is None:
        return batch
    blocks = call.q.shape[0] * -(-call.q.shape[1] // BLOCK_ROWS.value)
    blocks += 0 if call.cu_seqlens_q is None else call.batch
    steps = max(-(-min(call.max_keys, mask.shape[3] * MASK_BLOCK) // keys), 1)
    links = tiles.new_empty((blocks * call.q.shape[2], _NEXT.value + steps))
    batch = batch._replace(links=View(links, (links.stride(0),)))
    entries = View(mask.view(torch.uint8), mask.stride())
    _link_blocks((room * call.group,), tiles, room, batch, entries, mask.shape[2:], keys, num_warps=1)
    return batch


@gpu_kernel("room", "batch", "mask", "extent", language=gluon)
def _link_blocks(
    tiles: gl.tensor, room: gl.tensor, batch: Batch, mask: View, extent: gl.tuple, KEYS: gl.constexpr
) -> None:
    pdl_sync()
    tile = unpack(look_up(tiles, gl.program_id(0), batch.group, room))
    if tile.rows > 0:
        block = (tile.token - queries_of(batch, tile.request)[1]) // BLOCK_ROWS
        entries = mask.pointer + tile.request.to(gl.int64) * mask.strides[0]
        entries += tile.head.to(gl.int64) * mask.strides[1] + block.to(gl.int64) * mask.strides[2]
        links = _links_of(tile, batch)
        lowest, highest = _in_sight(tile, batch, KEYS)
        end = gl.minimum(highest + 1, extent[1] * (_MASK_BLOCK // KEYS))
        count, top = 0, -1
        for start in range(lowest, gl.where(block < extent[0], end, 0), _MASK_SCAN):
            step = start + gl.arange(0, _MASK_SCAN, gl.BlockedLayout([4], [32], [1], [0]))
            at = (step // (_MASK_BLOCK // KEYS)).to(gl.int64) * mask.strides[3]
            kept = gl.load(entries + at, step < end, other=0) != 0
            up_to = gl.maximum(gl.associative_scan(gl.where(kept, step, -1), 0, _higher), top)
            gl.store(links + _NEXT + step + 1, up_to, step + 1 < end)
            count, top = count + gl.sum(kept.to(gl.int32), 0), gl.max(up_to, 0)
        gl.store(links + _COUNT, gl.maximum(count, 1))
        gl.store(links + _FIRST, gl.where(count > 0, top, gl.cdiv(tile.kv_len, KEYS)))


@gluon.jit
def _higher(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return gl.maximum(a, b)


@gluon.jit
def _in_sight(tile: Tile, batch: Batch, KEYS: gl.constexpr) -> gl.tuple:
    """The lowest and the highest step that causality and the window leave to a tile."""
    highest = gl.minimum(tile.own + tile.rows - 1 + batch.ahead, tile.kv_len - 1)
    return gl.maximum(tile.own - batch.behind, 0) // KEYS, gl.maximum(highest, 0) // KEYS


@gluon.jit
def _links_of(tile: Tile, batch: Batch) -> gl.tensor:
    """Packed requests start anywhere, so each skips one number: no two blocks then share a row."""
    block = tile.token // BLOCK_ROWS
    if batch.cu_seqlens_q is None:
        block += tile.request * gl.cdiv(batch.q_length, BLOCK_ROWS)
    else:
        block += tile.request
    row = block.to(gl.int64) * batch.q_heads + tile.head
    return batch.links.pointer + row * batch.links.strides[0]


@gluon.jit
def key_steps(tile: Tile, batch: Batch, KEYS: gl.constexpr) -> KeySteps:
    if batch.links is None:
        lowest, highest = _in_sight(tile, batch, KEYS)
        return KeySteps(highest * KEYS, highest - lowest + 1, ())
    else:
        links, real = _links_of(tile, batch), tile.rows > 0
        first = gl.load(links + _FIRST, real, other=0)
        return KeySteps(first * KEYS, gl.load(links + _COUNT, real, other=1), links)


@gluon.jit
def next_key(
    key: gl.tensor, links: gl.base_value, batch: Batch, KEYS: gl.constexpr, exists: gl.tensor = True
) -> gl.tensor:
    """The first key of the step that follows the one at `key`, if such a step `exists`."""
    if batch.links is None:
        return key - KEYS
    else:
        return gl.load(links + _NEXT + key // KEYS, exists, other=0) * KEYS
