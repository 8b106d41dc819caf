"""Lists the blocks of 128 queries that `prefill` has to do, in the order in which to do them.

An *entry* is a block for one KV head, and stands for a tile for each query head of that group.
Requests with more keys come first. Within a request come *sections* of as many KV heads as fit in
L2, and within a section the later, longer blocks come first, so that the last tiles are short.
Blocks of a single step are *fillers*: they come after all requests, to even out the programs' ends.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention.call import Call
from warploom.ops.attention.hopper.operands import Batch, keys_of, prefetch_indices, queries_of
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

BLOCK_ROWS = gl.constexpr(128)
FIELDS = gl.constexpr(8)

# The list's first entry is a header with these words.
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


def most_blocks(call: Call) -> int:
    blocks = -(-call.q.shape[1] // BLOCK_ROWS.value)
    return blocks * call.batch if call.cu_seqlens_q is None else blocks + call.batch - 1


def make(call: Call, batch: Batch, shortest: int) -> Tensor:
    """The list for the requests that have at least `shortest` queries."""
    _, _, kv_heads, head_dim = call.k.shape
    worklist = call.q.new_empty((1 + most_blocks(call) * kv_heads, FIELDS.value), dtype=torch.int32)
    section_keys = _SECTION_BYTES // (2 * head_dim * call.k.itemsize)
    _list_blocks((call.batch,), worklist, batch, shortest, kv_heads, section_keys, num_warps=1)
    return worklist


@gpu_kernel("batch", "shortest", "kv_heads", language=gluon)
def _list_blocks(
    worklist: gl.tensor, batch: Batch, shortest: gl.tensor, kv_heads: gl.tensor,
    section_keys: gl.tensor,
) -> None:  # fmt: skip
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
        gl.store(worklist + _ENTRIES, (total + fillers) * kv_heads)
        gl.store(worklist + _CLAIMED, 0)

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
            gl.minimum(q_len - row, BLOCK_ROWS), q_item, q_start + row, kv_len - q_len + row,
            request, k_start, kv_len,
            gl.where(past < 0, first_head + within % heads, past) * batch.group,
        )  # fmt: skip
        place = gl.where(
            past < 0, ahead * kv_heads + rank, (total + fillers_ahead) * kv_heads + past
        )
        for field in gl.static_range(FIELDS):
            gl.store(worklist + (1 + place) * FIELDS + field, tile[field], past < filler * kv_heads)


@gluon.jit
def _count_blocks(
    batch: Batch, q_len: gl.tensor, kv_len: gl.tensor, shortest: gl.tensor
) -> gl.tuple:
    """A request's blocks but its filler, and 1 if it has one. Only its first block can be."""
    blocks = gl.where(q_len >= shortest, gl.cdiv(q_len, BLOCK_ROWS), 0)
    filler = ((blocks > 0) & (kv_len <= q_len) & (batch.ahead == 0)).to(gl.int32)
    return blocks - filler, filler


@gluon.jit
def claim(worklist: gl.tensor) -> gl.tensor:
    """The number of the next tile that nobody has. Each program starts with its own number."""
    return gl.num_programs(0) + gl.atomic_add(worklist + _CLAIMED, 1, sem="relaxed")


@gluon.jit
def look_up(worklist: gl.tensor, number: gl.tensor, group: gl.tensor, room: gl.tensor) -> gl.tensor:
    """A tile's fields, as a vector. The list has room for `room` entries."""
    field = gl.arange(0, FIELDS, every_thread(gl.num_warps()))
    entry = number // group
    fields = gl.load(worklist + (1 + gl.minimum(entry, room - 1)) * FIELDS + field)
    fields += gl.where(field == FIELDS - 1, number % group, 0)
    return gl.where(entry < gl.load(worklist + _ENTRIES), fields, 0)


@gluon.jit
def unpack(fields: gl.tensor) -> Tile:
    index = gl.arange(0, FIELDS, fields.type.layout)
    return Tile(*[gl.sum(gl.where(index == at, fields, 0), 0) for at in (0, 1, 2, 3, 4, 5, 6, 7)])


@gluon.constexpr_function
def every_thread(warps: int) -> gl.BlockedLayout:
    """The layout that gives each thread all of a tile's fields."""
    return gl.BlockedLayout([FIELDS], [32], [warps], [0])
