"""The three kernels that build `windows`' layout. The keys are sorted after the first.

All that they count or set bits in starts as zeros. `leading` is the first side's number of windows. Pieces are ordered
by counting: a window claims places in the *class* of its pieces' length, and once all have, the classes' sizes tell
where each starts. The order of claims moves entries and scratch, but changes no result.
"""

import triton
import triton.language as tl

from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

ROWS = 16
WINDOW_ROWS = tl.constexpr(ROWS)
PIECE_FIELDS, CUT_FIELDS = tl.constexpr(4), tl.constexpr(3)
# Of a window: its first slot, its length, its place in its class, its cut and its first part.
RECORD_FIELDS = tl.constexpr(5)
CLASSES = tl.constexpr(256)
_LANE_BITS = tl.constexpr(4)
_PROBES = tl.constexpr(32)


@gpu_kernel("given", "edges", "totals", "shape", "count", "flips", "copies", "leading", "column_bits")
def _make_keys(
    given: tl.tuple, edges: tl.tensor, keys: tl.tensor, totals: tl.tensor, shape: tl.tuple, count: tl.tensor,
    flips: tl.tensor, copies: tl.tensor, leading: tl.tensor, column_bits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A key is an edge's window, column and row in the window. One out of range is in no window."""
    side, at = tl.program_id(1), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_edge = at < count
    pdl_sync()

    source = tl.load(given[0] + at * given[2], is_edge, other=0)
    target = tl.load(given[0] + given[1] + at * given[2], is_edge, other=0)
    if (copies != 0) & (side == 0):
        tl.store(edges + at, source.to(tl.int32), is_edge)
        tl.store(edges + count + at, target.to(tl.int32), is_edge)
    is_stray = (source < 0) | (source >= shape[1]) | (target < 0) | (target >= shape[0])
    tl.store(totals + 0 * at, 1, is_edge & is_stray)
    row, column = tl.where(side == flips, target, source), tl.where(side == flips, source, target)
    window = side * leading + (row >> _LANE_BITS)
    key = ((window << column_bits | column) << _LANE_BITS) | (row & (WINDOW_ROWS - 1))
    tl.store(keys + side * count + at, tl.where(is_stray, -1, key), is_edge)


@gpu_kernel(
    "slots", "records", "counters", "totals", "cutting", "count", "num_keys", "is_numbered", "leading", "column_bits"
)
def _compact(
    keys: tl.tensor, order: tl.tensor, slots: tl.tuple, numbering: tl.tuple, records: tl.tensor, counters: tl.tensor,
    totals: tl.tensor, cutting: tl.tuple, count: tl.tensor, num_keys: tl.tensor, is_numbered: tl.tensor,
    leading: tl.tensor, column_bits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program takes a window: it fills its slots, and claims places for its pieces."""
    window = tl.program_id(0).to(tl.int64)
    side = (window >= leading).to(tl.int32)
    pdl_sync()

    begin = _count_below(keys, num_keys, window << (column_bits + _LANE_BITS))
    end = _count_below(keys, num_keys, (window + 1) << (column_bits + _LANE_BITS))
    filled = begin
    for start in range(begin, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_edge = at < end
        key = tl.load(keys + at, is_edge, other=0)
        before = tl.load(keys + at - 1, is_edge & (at > begin), other=0)
        is_new = (at == begin) | (key == before) | (key >> _LANE_BITS != before >> _LANE_BITS)
        is_new &= is_edge
        slot = filled + tl.cumsum(is_new.to(tl.int32), 0) - 1
        column = (key >> _LANE_BITS) - (window << column_bits)
        tl.store(slots[0] + slot, column.to(tl.int32), is_new)
        lane = (key & (WINDOW_ROWS - 1)).to(tl.int32)
        tl.atomic_or(slots[1] + slot, 1 << lane, is_edge, sem="relaxed")
        if is_numbered != 0:
            tl.store(numbering[0] + slot, at, is_new)
            number = tl.load(order + at, is_edge, other=0).to(tl.int32) - side * count
            tl.store(numbering[1] + at, number, is_edge)
        filled += tl.sum(is_new.to(tl.int32), 0)

    record, length = records + window * RECORD_FIELDS, filled - begin
    pieces, _, kind = _cut(length, cutting)
    tl.store(record, begin)
    tl.store(record + 1, length)
    tl.store(record + 2, tl.atomic_add(counters + side * CLASSES + kind, pieces, sem="relaxed"))
    if pieces > 1:
        tl.store(record + 3, tl.atomic_add(totals + 1 + 2 * side, 1, sem="relaxed"))
        tl.store(record + 4, tl.atomic_add(totals + 2 + 2 * side, pieces, sem="relaxed"))


@gpu_kernel("records", "counters", "pieces", "cuts", "cutting", "leading", "windows")
def _list_pieces(
    records: tl.tensor, counters: tl.tensor, pieces: tl.tuple, cuts: tl.tuple, cutting: tl.tuple, leading: tl.tensor,
    windows: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program takes some windows of one side, and fills their entries in its two tables."""
    side, window = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_window = window < tl.where(side == 0, leading, windows - leading)
    piece_table, cut_table = pieces[0], cuts[0]
    if side != 0:
        piece_table, cut_table = pieces[1], cuts[1]
    pdl_sync()

    record = records + (side * leading + window) * RECORD_FIELDS
    first, length = tl.load(record, is_window, other=0), tl.load(record + 1, is_window, other=0)
    count, size, kind = _cut(length, cutting)
    sizes = tl.load(counters + side * CLASSES + tl.arange(0, CLASSES))
    longer = tl.sum(sizes, 0) - tl.cumsum(sizes, 0)
    place = tl.gather(longer, kind, 0) + tl.load(record + 2, is_window, other=0)
    is_cut = count > 1
    cut = cut_table + tl.load(record + 3, is_cut, other=0) * CUT_FIELDS
    part = tl.load(record + 4, is_cut, other=-1)
    tl.store(cut, window, is_cut)
    tl.store(cut + 1, part, is_cut)
    tl.store(cut + 2, count, is_cut)
    for n in range(tl.max(count, 0)):
        entry, is_piece = piece_table + (place + n) * PIECE_FIELDS, is_window & (n < count)
        start = first + n * size
        tl.store(entry, window, is_piece)
        tl.store(entry + 1, start, is_piece)
        tl.store(entry + 2, ~(start + tl.minimum(size, length - n * size)), is_piece)
        tl.store(entry + 3, part + n, is_piece)


@triton.jit
def _count_below(keys: tl.tensor, count: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """How many of the sorted keys are below `limit`. A round reads the last key of 32 stretches."""
    low, width = 0, count
    while width > 0:
        stretch = tl.cdiv(width, _PROBES)
        probe = tl.arange(1, _PROBES + 1) * stretch - 1
        is_below = tl.load(keys + low + probe, probe < width, other=limit) < limit
        passed = tl.sum(is_below.to(tl.int32), 0) * stretch
        low, width = low + passed, tl.minimum(stretch - 1, width - passed)
    return low


@triton.jit
def _cut(length: tl.tensor, cutting: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A window's number of pieces, the length of all but the last, and their class.

    `cutting` holds the longest piece, the unit of pieces, and that of classes.
    """
    last = tl.maximum(length - 1, 0)
    count = last // cutting[0] + 1
    size = tl.minimum((last // count // cutting[1] + 1) * cutting[1], cutting[0])
    # A float's exponent and next three bits: exact up to 16 units, and then in eighths.
    units = ((size - 1) // cutting[2] + 1).to(tl.float32)
    return count, size, (units.to(tl.int32, bitcast=True) >> 20) - (127 << 3)
