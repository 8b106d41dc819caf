"""The steps of keys that a tile of `prefill` walks, from the last to the first.

Without a block mask they follow each other. With one, a kernel first writes a row of *links* for
each tile: the count of its steps, its first step, and for each step the next lower one that is
kept. A tile that keeps none gets one step past its keys, where all is hidden.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention.call import MASK_BLOCK, Call
from warploom.ops.attention.hopper import worklist
from warploom.ops.attention.hopper.operands import Batch, queries_of
from warploom.ops.attention.hopper.worklist import BLOCK_ROWS, Tile
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_COUNT, _FIRST, _NEXT = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
_MASK_BLOCK = gl.constexpr(MASK_BLOCK)
_SCAN = gl.constexpr(128)


class Walk(NamedTuple):
    key: Any  # The first of the first step.
    steps: Any  # At least one.
    links: Any  # The tile's row, if there is a mask.


def with_links(call: Call, batch: Batch, tiles: Tensor, keys: int) -> Batch:
    """The batch, with links for the tiles of this worklist, in steps of `keys`."""
    mask, room = call.block_mask, tiles.shape[0] - 1
    if mask is None:
        return batch
    blocks = call.q.shape[0] * -(-call.q.shape[1] // BLOCK_ROWS.value)
    blocks += 0 if call.cu_seqlens_q is None else call.batch
    steps = max(-(-min(call.max_keys, mask.shape[3] * MASK_BLOCK) // keys), 1)
    links = tiles.new_empty((blocks * call.q.shape[2], _NEXT.value + steps))
    batch = batch._replace(links=View(links, (links.stride(0),)))
    entries = View(mask.view(torch.uint8), mask.stride())
    _link((room * call.group,), tiles, room, batch, entries, mask.shape[2:], keys, num_warps=1)
    return batch


@gpu_kernel("room", "batch", "mask", "extent", language=gluon)
def _link(
    tiles: gl.tensor, room: gl.tensor, batch: Batch, mask: View, extent: gl.tuple,
    KEYS: gl.constexpr,
) -> None:  # fmt: skip
    pdl_sync()
    tile = worklist.unpack(worklist.look_up(tiles, gl.program_id(0), batch.group, room))
    if tile.rows > 0:
        block = (tile.token - queries_of(batch, tile.request)[1]) // BLOCK_ROWS
        entries = mask.pointer + tile.request.to(gl.int64) * mask.strides[0]
        entries += tile.head.to(gl.int64) * mask.strides[1] + block.to(gl.int64) * mask.strides[2]
        links = _links_of(tile, batch)
        lowest, highest = _in_sight(tile, batch, KEYS)
        end = gl.minimum(highest + 1, extent[1] * (_MASK_BLOCK // KEYS))
        count, top = 0, -1
        for start in range(lowest, gl.where(block < extent[0], end, 0), _SCAN):
            step = start + gl.arange(0, _SCAN, gl.BlockedLayout([4], [32], [1], [0]))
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
def start(tile: Tile, batch: Batch, KEYS: gl.constexpr) -> Walk:
    if batch.links is None:
        lowest, highest = _in_sight(tile, batch, KEYS)
        return Walk(highest * KEYS, highest - lowest + 1, ())
    else:
        links, real = _links_of(tile, batch), tile.rows > 0
        first = gl.load(links + _FIRST, real, other=0)
        return Walk(first * KEYS, gl.load(links + _COUNT, real, other=1), links)


@gluon.jit
def after(
    key: gl.tensor, links: gl.base_value, batch: Batch, KEYS: gl.constexpr, exists: gl.tensor = True
) -> gl.tensor:
    """The first key of the step that follows the one at `key`, if such a step `exists`."""
    if batch.links is None:
        return key - KEYS
    else:
        return gl.load(links + _NEXT + key // KEYS, exists, other=0) * KEYS
