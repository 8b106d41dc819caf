"""The combine step of split-KV: a row is the mean of its splits' partial results, weighted by their softmax sums.

After a Hopper kernel, a split has two slots: one for a work item that began in an earlier split, one for the item that
it begins. The program of each slot that was used takes 1/n of its item's result, over all n partials. So every program
has the same work, however uneven the lengths are. After the Triton kernels, all rows have the same splits.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention import split_kv
from warploom.ops.attention.select import MAX_SPLITS, Sm90Decode
from warploom.ops.attention.sm90_common import Batch, at, lse_at
from warploom.ops.attention.split_kv import Item, Place, Run
from warploom.primitives.gpu.arithmetic import FP8_MAX, LOG2_E, load_wide, magnitude, scale_for, store_narrow
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import fence_acquire, pdl_launch_dependents, pdl_sync, pdl_wait
from warploom.primitives.gpu.softmax import LOWEST, inverse
from warploom.runtime.gpu_kernel import gpu_kernel

_EACH = gl.constexpr(1024)  # Values that a warp loads at once.


class Partials(NamedTuple):
    """Scratch, by KV head and slot."""

    results: Any  # [rows, head dim] a slot.
    lses: Any  # Base-2 LSEs. The row is the first axis, so that those to be combined lie together.
    peaks: Any  # Laid out alike, for an FP8 result: each row's largest magnitude. Or None.


class ByRow(NamedTuple):
    """The outputs that have a value for each query and head. Each may be None."""

    lse: Any
    scale: Any  # Of an FP8 result.


def allocate_slots(out: Tensor, kv_heads: int, splits: int, rows: int, rounds: bool) -> Partials:
    empty, count = functools.partial(out.new_empty, dtype=torch.float32), rows * kv_heads * 2 * splits
    return Partials(empty((kv_heads, 2, splits, rows, out.shape[3])), empty(count), empty(count) if rounds else None)


def launch_sm90(partials: Partials, out: View, by_row: ByRow, batch: Batch, longest: int, config: Sm90Decode) -> None:
    kv_heads, _, splits, _, width = partials.results.shape
    warps = 2 if width <= 256 else 8
    _sm90_combine((kv_heads, splits, 2), partials, out, by_row, batch, longest, config, width, num_warps=warps)


@gluon.jit
def _slot(split: gl.tensor, begins: gl.tensor) -> gl.tensor:
    return (2 * gl.program_id(0) + begins) * gl.num_programs(1) + split


@gluon.jit
def _row_at(slot: gl.tensor, row: gl.tensor) -> gl.tensor:
    return row * (2 * gl.num_programs(0) * gl.num_programs(1)) + slot


@gluon.jit
def store(
    out: View, by_row: ByRow, partials: Partials, batch: Batch, item: Item, run: Run, results: gl.tensor,
    lses: gl.tensor, CONFIG: gl.constexpr, STORED: gl.constexpr = None
) -> None:
    """A run's results and base-2 LSEs. Final results are first moved into the layout `STORED`, if there is one."""
    place = split_kv.place_of(batch, item, CONFIG)
    if run.count == item.tiles:
        _store_rows(out, by_row, batch, place, results, lses, STORED)
    else:
        _store_partial(partials, place, run.tile == 0, results, lses)


@gluon.jit
def _store_partial(partials: Partials, place: Place, begins: gl.tensor, results: gl.tensor, lses: gl.tensor) -> None:
    ROWS: gl.constexpr = results.shape[0]
    WIDTH: gl.constexpr = results.shape[1]
    slot = _slot(gl.program_id(1), begins.to(gl.int32))
    values = partials.results + slot * (ROWS * WIDTH)
    row = gl.arange(0, ROWS, lses.type.layout)
    feature = gl.arange(0, WIDTH, gl.SliceLayout(0, results.type.layout))
    is_row = place.top_row + row < place.end_row
    gl.store(values + row[:, None] * WIDTH + feature[None, :], results, is_row[:, None])
    gl.store(partials.lses + _row_at(slot, row), lses, is_row)
    if partials.peaks is not None:
        gl.store(partials.peaks + _row_at(slot, row), gl.max(magnitude(results), 1), is_row)


@gluon.jit
def _store_rows(
    out: View, by_row: ByRow, batch: Batch, place: Place, results: gl.tensor, lses: gl.tensor, STORED: gl.constexpr
) -> None:
    """Stores a block whose item needs no combining."""
    row = place.top_row + gl.arange(0, results.shape[0], lses.type.layout)
    token, head = token_and_head(batch, place, row)
    lse, scale = by_row
    if scale is not None:
        own = scale_for(gl.max(magnitude(results), 1), FP8_MAX)
        gl.store(lse_at(scale, batch, place.item, token, head), own, row < place.end_row)
        results *= (1 / own)[:, None]
    layout: gl.constexpr = results.type.layout if STORED is None else STORED
    rows, is_row = [
        gl.convert_layout(x, gl.SliceLayout(1, layout), True)
        for x in (at(out, place.item, token, head), row < place.end_row)
    ]
    pointers = rows[:, None] + gl.arange(0, results.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(pointers, gl.convert_layout(results.to(pointers.dtype.element_ty), layout), is_row[:, None])
    if lse is not None:
        gl.store(lse_at(lse, batch, place.item, token, head), lses / LOG2_E, row < place.end_row)


@gluon.jit
def token_and_head(batch: Batch, place: Place, row: gl.tensor) -> gl.tuple:
    token = (row.to(gl.uint32) // batch.group.to(gl.uint32)).to(gl.int32)
    return place.first_token + token, (gl.program_id(0) - token) * batch.group + row


@gpu_kernel("by_row", "batch", "longest", language=gluon)
def _sm90_combine(
    partials: Partials, out: View, by_row: ByRow, batch: Batch, longest: gl.tensor, CONFIG: gl.constexpr,
    WIDTH: gl.constexpr
) -> None:
    """`sm90_decode` lets it start once the lengths are final. A program with an unused slot does not wait."""
    pdl_launch_dependents()
    fence_acquire()
    split, begins = gl.program_id(1), gl.program_id(2)
    splits, item = split_kv.find(batch, longest, split + begins, CONFIG)
    border, place = (split + begins) * splits.quota, split_kv.place_of(batch, item, CONFIG)
    first_split, count = split_kv.splits_of(item, splits.quota)
    if (item.start < border) & (border < splits.total) & ((begins == 0) | (first_split == split)):
        for log in gl.static_range(split_kv.LOG_MAX_SPLITS):  # The more splits, the narrower the tile.
            if (count > 1 << log) & (count <= 2 << log):
                _combine_part(partials, out, by_row, batch, place, first_split, count, 2 << log, CONFIG.rows, WIDTH)
    elif gl.program_id(0) + split + begins == 0:  # The next kernel counts on this one to end after `sm90_decode`.
        pdl_wait()


@gluon.jit
def _combine_part(
    partials: Partials, out: View, by_row: ByRow, batch: Batch, place: Place, first_split: gl.tensor, count: gl.tensor,
    SPLITS: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> None:
    """Takes every `count`-th run of the item's elements, as [splits, quads, 4 features]."""
    ALL: gl.constexpr = gl.num_warps()
    QUADS: gl.constexpr = max(2, min(ALL * _EACH // SPLITS // 4, ROWS * WIDTH // 8))
    LANES: gl.constexpr = min(32, max(2, QUADS // ALL))
    WARPS: gl.constexpr = min(ALL, QUADS // LANES)
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [32 // LANES, LANES, 1], [ALL // WARPS, WARPS, 1], [2, 1, 0])
    split = gl.arange(0, SPLITS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None]
    quad = gl.arange(0, QUADS, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    four = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    slot = _slot(first_split + split, (split == 0).to(gl.int32))
    values = partials.results + slot * (ROWS * WIDTH)
    quads = gl.minimum(ROWS, place.end_row - place.top_row) * (WIDTH // 4)
    lse, scale = by_row
    pdl_wait()

    for start in range((gl.program_id(1) - first_split) * QUADS, quads, count * QUADS):
        inside = start + quad < quads
        row, feature = (start + quad) // (WIDTH // 4), (start + quad) % (WIDTH // 4) * 4
        real = inside & (split < count)
        lses = gl.load(partials.lses + _row_at(slot, row), real, other=-float("inf"))
        sources = (values + (start + quad) * 4)[:, :, None] + four
        results = gl.load(sources, real[:, :, None], other=0.0, cache_modifier=".cg")
        if scale is not None:
            peaks = gl.load(partials.peaks + _row_at(slot, row), real, other=0.0)
        max_lse = gl.maximum(gl.max(lses, 0), LOWEST)[None, :]
        weights = gl.exp2(lses - max_lse)
        row_sum = gl.sum(weights, 0)[None, :]
        combined = gl.sum(results * weights[:, :, None], 0)[None, :, :] * inverse(row_sum)[:, :, None]

        token, head = token_and_head(batch, place, place.top_row + row)
        if scale is not None:  # Other programs have the rest of the row, none of which exceeds the peaks' mean.
            own = scale_for(magnitude(gl.sum(peaks * weights, 0)[None, :] * inverse(row_sum)), FP8_MAX)
            gl.store(lse_at(scale, batch, place.item, token, head), own, inside & (feature == 0))
            combined *= (1 / own)[:, :, None]
        pointers = (at(out, place.item, token, head) + feature)[:, :, None] + four
        gl.store(pointers, combined.to(pointers.dtype.element_ty), inside[:, :, None])
        if lse is not None:
            log = (max_lse + gl.log2(row_sum)) / LOG2_E
            gl.store(lse_at(lse, batch, place.item, token, head), log, inside & (feature == 0))


# After the Triton kernels.

_FEATURES = 16  # Features of a combining program. It is one warp, which needs no barriers.


def launch(results: Tensor, lses: Tensor | None, out: Tensor, lse: Tensor | None) -> None:
    """The first two are from `allocate_partials`."""
    _, q_length, q_heads, value_dim = out.shape
    _triton_combine(
        (out.numel() // value_dim, triton.cdiv(value_dim, _FEATURES)), results, lses, len(results), out, out.stride(),
        lse, q_length, Q_HEADS=q_heads, VALUE_DIM=value_dim, BLOCK_SPLITS=MAX_SPLITS, BLOCK_DV=_FEATURES, num_warps=1
    )


@gpu_kernel("splits", "q_length")
def _triton_combine(
    results: tl.tensor, lses: tl.tensor, splits: tl.tensor, out: tl.tensor, out_strides: tl.tuple,
    lse: tl.tensor | None, q_length: tl.tensor, Q_HEADS: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_DV: tl.constexpr
) -> None:
    row, split = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_SPLITS)[:, None]
    feature = tl.program_id(1) * BLOCK_DV + tl.arange(0, BLOCK_DV)[None, :]
    partial, token = split.to(tl.int64) * tl.num_programs(0) + row, row // Q_HEADS
    out += token // q_length * out_strides[0] + token % q_length * out_strides[1]
    out += row % Q_HEADS * out_strides[2]
    pdl_sync()

    log = tl.load(lses + partial, split < splits, other=-float("inf"))
    partials = load_wide(results + partial * VALUE_DIM + feature, (split < splits) & (feature < VALUE_DIM))
    max_lse = tl.maximum(tl.max(log), LOWEST)
    weights = tl.exp(log - max_lse)
    row_sum = tl.sum(weights)
    combined = tl.sum(partials * weights, 0, keep_dims=True) / tl.where(row_sum == 0, 1.0, row_sum)
    store_narrow(out + feature, combined, feature < VALUE_DIM)
    if lse is not None:
        tl.store(lse + row, max_lse + tl.log(row_sum), tl.program_id(1) == 0)
