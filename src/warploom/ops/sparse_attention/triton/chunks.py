"""Orders a graph's edges by window in two launches, where a general sort takes a dozen.

`_sort_chunks` sorts each *chunk* of the edges by itself, and notes where each window's run starts in it. Then
`_join_runs` lets each window collect its runs, chunk after chunk, so no result depends on the order of the programs.

Edges share a slot only within one step of that. Few windows of a sparse graph take more than one. With a slot for each
edge, a step takes whole pieces, and sorts them by row.

`scratch` holds each side's sorted chunks, and then the runs' starts: by side, window and chunk, with one window more.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention.triton.preprocess import (
    LANE_BITS,
    WINDOW_ROWS,
    claim,
    copy_edges,
    cut_window,
    fill_slots,
    load_side,
    share_slots,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_LARGEST = tl.constexpr(2**31 - 1)
_EDGE_BITS, _EDGE_MASK = tl.constexpr(27), tl.constexpr(
    2**27 - 1
)  # What a column and a row in the window leave of a key.


@gpu_kernel("given", "edges", "zeroed", "shape", "count", "flips", "leading", "windows")
def _sort_chunks(
    given: tl.tuple, edges: tl.tensor | None, scratch: tl.tensor, zeroed: tl.tuple, shape: tl.tuple, count: tl.tensor,
    flips: tl.tensor, leading: tl.tensor, windows: tl.tensor, CHUNK_BITS: tl.constexpr
) -> None:
    """A key is an edge's window and its place in the chunk. Edges out of range come first, and those left out last.

    It also clears `zeroed`, a pointer and a length, for the kernels after it. `edges` gets a copy of those given.
    """
    CHUNK: tl.constexpr = 1 << CHUNK_BITS
    chunk, chunks, side, lanes = tl.program_id(0), tl.num_programs(0), tl.program_id(1), tl.arange(0, CHUNK)
    at, all_keys = chunk.to(tl.int64) * CHUNK + lanes, tl.num_programs(1) * chunks * CHUNK
    keys = scratch + (side * chunks + chunk) * CHUNK
    pdl_sync()

    row, column, is_edge, is_stray = load_side(given, shape, at, side == flips)
    copy_edges(edges, count, at, row, column, side)
    key = (row >> LANE_BITS).to(tl.int32) << CHUNK_BITS | lanes
    tl.store(keys + lanes, tl.sort(tl.where(is_edge, key, tl.where(is_stray, -1, _LARGEST))))
    for start in range((side * chunks + chunk) * CHUNK, zeroed[1], all_keys):
        tl.store(zeroed[0] + start + lanes, 0, start + lanes < zeroed[1])
    tl.debug_barrier()

    own = tl.where(side == 0, leading, windows - leading)
    for start in range(0, own + 1, CHUNK):
        window, below = start + lanes, tl.full([CHUNK], 0, tl.int32)
        for bit in tl.static_range(CHUNK_BITS + 1):
            step = max(CHUNK >> (bit + 1), 1)
            below += tl.where(tl.load(keys + below + (step - 1)) >> CHUNK_BITS < window, step, 0)
        tl.store(scratch + all_keys + (side * (leading + 1) + window) * chunks + chunk, below, window <= own)


@gpu_kernel(
    "given", "shape", "slots", "records", "counters", "totals", "cutting", "count", "chunks", "sides", "is_numbered",
    "flips", "leading"
)
def _join_runs(
    scratch: tl.tensor, given: tl.tuple, shape: tl.tuple, slots: tl.tuple, numbering: tl.tuple, records: tl.tensor,
    counters: tl.tensor, totals: tl.tensor, cutting: tl.tuple, count: tl.tensor, chunks: tl.tensor, sides: tl.tensor,
    is_numbered: tl.tensor, flips: tl.tensor, leading: tl.tensor, CHUNK_BITS: tl.constexpr, COUNT_BITS: tl.constexpr,
    BLOCK: tl.constexpr
) -> None:
    """A program takes a window: it fills its slots, and claims places for its pieces.

    There are at most `2**COUNT_BITS` chunks.
    """
    window, chunk = tl.program_id(0), tl.arange(0, 1 << COUNT_BITS)
    side = (window >= leading).to(tl.int32)
    starts = scratch + (sides * chunks << CHUNK_BITS) + (window + side) * chunks + chunk
    pdl_sync()

    firsts, lasts = tl.load(starts, chunk < chunks, other=0), tl.load(starts + chunks, chunk < chunks, other=0)
    earlier, length, ends = tl.sum(firsts, 0), tl.sum(lasts - firsts, 0), tl.cumsum(lasts - firsts, 0)
    tl.store(totals, 1, (window == 0) & (earlier > 0))
    runs = (scratch + (side * chunks << CHUNK_BITS), ends, (chunk << CHUNK_BITS) + lasts - ends)
    begin = side * count + earlier
    filled = begin
    if length <= BLOCK // 4:
        filled = _fill_step(
            runs, given, shape, slots, numbering, begin, 0, length, filled, is_numbered, side == flips, CHUNK_BITS,
            COUNT_BITS, BLOCK // 4
        )
    else:
        step = BLOCK - BLOCK % cut_window(length, cutting)[1] if len(numbering) == 1 else BLOCK
        for start in range(0, length, step):
            filled = _fill_step(
                runs, given, shape, slots, numbering, begin, start, tl.minimum(start + step, length), filled,
                is_numbered, side == flips, CHUNK_BITS, COUNT_BITS, BLOCK
            )
    claim(records, counters, totals, cutting, window, side, begin, filled - begin)


@triton.jit
def _fill_step(
    runs: tl.tuple, given: tl.tuple, shape: tl.tuple, slots: tl.tuple, numbering: tl.tuple, begin: tl.tensor,
    start: tl.tensor, end: tl.tensor, filled: tl.tensor, is_numbered: tl.tensor, is_by_target: tl.tensor,
    CHUNK_BITS: tl.constexpr, COUNT_BITS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Gives slots to a window's edges from `start` to `end`, and returns the end of its slots.

    `runs` holds the keys; where each chunk's run ends among the window's edges; and how far its keys lie from there.
    """
    lanes, chunk = tl.arange(0, BLOCK), tl.full([BLOCK], 0, tl.int32)
    at = start + lanes
    for bit in tl.static_range(COUNT_BITS):
        step = 1 << (COUNT_BITS - 1 - bit)
        chunk += tl.where(tl.gather(runs[1], chunk + (step - 1), 0) <= at, step, 0)
    is_edge = at < end
    place = tl.load(runs[0] + tl.gather(runs[2], chunk, 0) + at, is_edge, other=0) & ((1 << CHUNK_BITS) - 1)
    edge = tl.where(is_edge, chunk << CHUNK_BITS | place, 0).to(tl.int64)
    row, column, _, _ = load_side(given, shape, edge, is_by_target)
    if len(numbering) == 1:
        key = ((row & (WINDOW_ROWS - 1)) << _EDGE_BITS | edge).to(tl.int32)
        edge = tl.where(is_edge, tl.sort(tl.where(is_edge, key, _LARGEST)) & _EDGE_MASK, 0).to(tl.int64)
        row, column, _, _ = load_side(given, shape, edge, is_by_target)
        fill_slots(slots, numbering, begin + at, edge, row, column, is_edge)
        return begin + end
    else:
        key = (column << LANE_BITS | row & (WINDOW_ROWS - 1)) << _EDGE_BITS | edge
        key = tl.sort(tl.where(is_edge, key, 2**63 - 1))
        edge, key = key & _EDGE_MASK, key >> _EDGE_BITS
        before = tl.gather(key, tl.maximum(lanes - 1, 0), 0)
        return share_slots(slots, numbering, filled, begin + at, key, before, edge, is_edge, is_numbered)
