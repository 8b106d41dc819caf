"""Finishes the items that `decode` cut between shares.

A share has two *slots*: one for a piece of an item that began in an earlier share, one for the
piece that begins an item. The program of each slot that was used takes 1/n of its item's result,
over all n pieces. So every program has the same work, however uneven the lengths are.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention.hopper.operands import Batch, at, lse_at
from warploom.ops.attention.hopper.softmax import LOWEST, inverse
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

RECORD = gl.constexpr(8)
_LOG_MAX_PIECES = gl.constexpr(8)
MAX_PIECES = 2**_LOG_MAX_PIECES.value
_WARPS = gl.constexpr(2)
_TILE = gl.constexpr(2048)  # Values that a program loads at once.


class Pieces(NamedTuple):
    """Scratch, by KV head and slot."""

    results: Any  # [rows, head dim] a slot.
    logs: Any  # Base-2 LSEs. The row is the first axis, so that those to be merged lie together.
    records: Any  # The item's piece count (0 in an unused slot), first share, and `Place`.


class Place(NamedTuple):
    """Where a block of rows belongs in the output."""

    item: Any
    first_token: Any  # The request's.
    top_row: Any
    end_row: Any  # The request's.


def allocate_pieces(q: Tensor, kv_heads: int, shares: int, rows: int) -> Pieces:
    return Pieces(
        q.new_empty((kv_heads, 2, shares, rows, q.shape[3]), dtype=torch.float32),
        q.new_empty(rows * kv_heads * 2 * shares, dtype=torch.float32),
        q.new_empty((kv_heads, 2, shares, RECORD.value), dtype=torch.int32),
    )


def run(pieces: Pieces, out: View, lse: Tensor | None, batch: Batch) -> None:
    kv_heads, _, shares, rows, width = pieces.results.shape
    _merge_pieces(
        (kv_heads, shares, 2), pieces, out, lse, batch, rows, width, num_warps=_WARPS.value
    )


@gluon.jit
def _slot(share: gl.tensor, begins: gl.tensor) -> gl.tensor:
    return (2 * gl.program_id(0) + begins) * gl.num_programs(1) + share


@gluon.jit
def _log_at(pieces: Pieces, slot: gl.tensor, row: gl.tensor) -> gl.tensor:
    return pieces.logs + row * (2 * gl.num_programs(0) * gl.num_programs(1)) + slot


@gluon.jit
def forget(pieces: Pieces) -> None:
    """Marks both slots of this program of `decode` as unused."""
    for begins in gl.static_range(2):
        gl.store(pieces.records + _slot(gl.program_id(1), begins) * RECORD, 0)


@gluon.jit
def store_piece(
    pieces: Pieces, place: Place, first_share: gl.tensor, count: gl.tensor, results: gl.tensor,
    logs: gl.tensor,
) -> None:  # fmt: skip
    ROWS: gl.constexpr = results.shape[0]
    WIDTH: gl.constexpr = results.shape[1]
    share = gl.program_id(1)
    slot = _slot(share, (share == first_share).to(gl.int32))
    record = (count, first_share, place.item, place.first_token, place.top_row, place.end_row)
    for field in gl.static_range(len(record)):
        gl.store(pieces.records + slot * RECORD + field, record[field])

    values = pieces.results + slot * (ROWS * WIDTH)
    row = gl.arange(0, ROWS, logs.type.layout)
    feature = gl.arange(0, WIDTH, gl.SliceLayout(0, results.type.layout))
    is_row = place.top_row + row < place.end_row
    gl.store(values + row[:, None] * WIDTH + feature[None, :], results, is_row[:, None])
    gl.store(_log_at(pieces, slot, row), logs, is_row)


@gluon.jit
def store_rows(
    out: View, lse: gl.tensor | None, batch: Batch, place: Place, results: gl.tensor,
    logs: gl.tensor,
) -> None:  # fmt: skip
    """Stores a block whose item needs no merging."""
    row = place.top_row + gl.arange(0, results.shape[0], logs.type.layout)
    feature = gl.arange(0, results.shape[1], gl.SliceLayout(0, results.type.layout))
    token, head = token_and_head(batch, place, row)
    pointers = at(out, place.item, token, head)[:, None] + feature[None, :]
    gl.store(pointers, results.to(pointers.dtype.element_ty), (row < place.end_row)[:, None])
    if lse is not None:
        gl.store(lse_at(lse, batch, place.item, token, head), logs / LOG2_E, row < place.end_row)


@gluon.jit
def token_and_head(batch: Batch, place: Place, row: gl.tensor) -> gl.tuple:
    token = (row.to(gl.uint32) // batch.group.to(gl.uint32)).to(gl.int32)
    return place.first_token + token, (gl.program_id(0) - token) * batch.group + row


@gpu_kernel("lse", "batch", language=gluon)
def _merge_pieces(
    pieces: Pieces, out: View, lse: gl.tensor | None, batch: Batch, ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    pdl_sync()
    record = pieces.records + _slot(gl.program_id(1), gl.program_id(2)) * RECORD
    count, first_share = gl.load(record), gl.load(record + 1)
    place = Place(
        gl.load(record + 2), gl.load(record + 3), gl.load(record + 4), gl.load(record + 5)
    )
    for log in gl.static_range(_LOG_MAX_PIECES):  # The more pieces, the narrower the tile.
        if (count > 1 << log) & (count <= 2 << log):
            _merge_part(pieces, out, lse, batch, place, first_share, count, 2 << log, ROWS, WIDTH)


@gluon.jit
def _merge_part(
    pieces: Pieces, out: View, lse: gl.tensor | None, batch: Batch, place: Place,
    first_share: gl.tensor, count: gl.tensor, PIECES: gl.constexpr, ROWS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """Takes every `count`-th run of the item's elements, as [pieces, quads, 4 features]."""
    QUADS: gl.constexpr = max(2, min(_TILE // PIECES // 4, ROWS * WIDTH // 8))
    LANES: gl.constexpr = min(32, max(2, QUADS // _WARPS))
    WARPS: gl.constexpr = min(_WARPS, QUADS // LANES)
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 4], [32 // LANES, LANES, 1], [_WARPS // WARPS, WARPS, 1], [2, 1, 0]
    )
    piece = gl.arange(0, PIECES, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None]
    quad = gl.arange(0, QUADS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    four = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    slot = _slot(first_share + piece, (piece == 0).to(gl.int32))
    values = pieces.results + slot * (ROWS * WIDTH)
    quads = gl.minimum(ROWS, place.end_row - place.top_row) * (WIDTH // 4)

    for start in range((gl.program_id(1) - first_share) * QUADS, quads, count * QUADS):
        inside = start + quad < quads
        row, feature = (start + quad) // (WIDTH // 4), (start + quad) % (WIDTH // 4) * 4
        real = inside & (piece < count)
        logs = gl.load(_log_at(pieces, slot, row), real, other=-float("inf"))
        sources = (values + (start + quad) * 4)[:, :, None] + four
        results = gl.load(sources, real[:, :, None], other=0.0, cache_modifier=".cg")
        peak = gl.maximum(gl.max(logs, 0), LOWEST)[None, :]
        weights = gl.exp2(logs - peak)
        mass = gl.sum(weights, 0)[None, :]
        merged = gl.sum(results * weights[:, :, None], 0)[None, :, :] * inverse(mass)[:, :, None]

        token, head = token_and_head(batch, place, place.top_row + row)
        pointers = (at(out, place.item, token, head) + feature)[:, :, None] + four
        gl.store(pointers, merged.to(pointers.dtype.element_ty), inside[:, :, None])
        if lse is not None:
            log = (peak + gl.log2(mass)) / LOG2_E
            gl.store(lse_at(lse, batch, place.item, token, head), log, inside & (feature == 0))
