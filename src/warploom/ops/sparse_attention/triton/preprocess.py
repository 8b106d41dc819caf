"""The kernels that build `windows`' layout: `_make_keys`, a sort, `_compact` and `_list_pieces`.

For a graph that is not large, the two kernels in `chunks` stand for the first three, which saves the host's time.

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
TOTALS = 5  # Whether an edge is out of range; then each side's cuts and parts.
CLASSES = tl.constexpr(256)
LANE_BITS = tl.constexpr(4)
_PROBES = tl.constexpr(32)


@gpu_kernel("given", "edges", "totals", "shape", "count", "flips", "leading", "column_bits")
def _make_keys(
    given: tl.tuple, edges: tl.tensor | None, keys: tl.tensor, totals: tl.tensor, shape: tl.tuple, count: tl.tensor,
    flips: tl.tensor, leading: tl.tensor, column_bits: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """An int64 key is an edge's window, column and row in the window. An int32 key lacks the column.

    An edge that does not count is in no window. `edges` gets a copy of those given.
    """
    side, at = tl.program_id(1), tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pdl_sync()

    row, column, is_edge, is_stray = load_side(given, shape, at, side == flips)
    copy_edges(edges, count, at, row, column, side)
    tl.store(totals + 0 * at, 1, is_stray)
    key = side * leading + (row >> LANE_BITS)
    if keys.dtype.element_ty == tl.int64:
        key = key << column_bits | column
    key = key << LANE_BITS | (row & (WINDOW_ROWS - 1))
    tl.store(keys + side * count + at, tl.where(is_edge, key, -1).to(keys.dtype.element_ty), at < count)


@triton.jit
def load_ends(given: tl.tuple, shape: tl.tuple, edge: tl.tensor) -> tl.tuple:
    """These edges' sources and targets, whether each counts, and whether it is out of range.

    `given` is an `edge_index`, its two strides, its length, and the `loops` of a call.
    """
    is_given = edge < given[3]
    source = tl.load(given[0] + edge * given[2], is_given, other=0).to(tl.int64)
    target = tl.load(given[0] + given[1] + edge * given[2], is_given, other=0).to(tl.int64)
    is_stray = is_given & ((source < 0) | (source >= shape[1]) | (target < 0) | (target >= shape[0]))
    loop = edge - given[3]
    is_edge = tl.where(is_given, ~is_stray & ((source != target) | (0 * edge == given[4])), loop < given[4])
    return tl.where(is_given, source, loop), tl.where(is_given, target, loop), is_edge, is_stray


@triton.jit
def load_side(given: tl.tuple, shape: tl.tuple, edge: tl.tensor, is_by_target: tl.tensor) -> tl.tuple:
    """`load_ends`, with a side's rows and columns."""
    source, target, is_edge, is_stray = load_ends(given, shape, edge)
    return tl.where(is_by_target, target, source), tl.where(is_by_target, source, target), is_edge, is_stray


@triton.jit
def copy_edges(
    edges: tl.tensor | None, count: tl.tensor, at: tl.tensor, row: tl.tensor, column: tl.tensor, side: tl.tensor
) -> None:
    if edges is not None:
        if side == 0:
            tl.store(edges + at, column.to(tl.int32), at < count)
            tl.store(edges + count + at, row.to(tl.int32), at < count)


@gpu_kernel(
    "given", "shape", "slots", "records", "counters", "totals", "cutting", "count", "num_keys", "is_numbered", "flips",
    "leading", "column_bits"
)
def _compact(
    keys: tl.tensor, order: tl.tensor, given: tl.tuple, shape: tl.tuple, slots: tl.tuple, numbering: tl.tuple,
    records: tl.tensor, counters: tl.tensor, totals: tl.tensor, cutting: tl.tuple, count: tl.tensor,
    num_keys: tl.tensor, is_numbered: tl.tensor, flips: tl.tensor, leading: tl.tensor, column_bits: tl.tensor,
    BLOCK: tl.constexpr
) -> None:
    """A program takes a window: it fills its slots, and claims places for its pieces."""
    SHARES_SLOTS: tl.constexpr = keys.dtype.element_ty == tl.int64
    window = tl.program_id(0).to(tl.int64)
    side, shift = (window >= leading).to(tl.int32), column_bits + LANE_BITS if SHARES_SLOTS else LANE_BITS
    pdl_sync()

    begin, end = _count_below(keys, num_keys, window << shift), _count_below(keys, num_keys, (window + 1) << shift)
    filled = begin
    for start in range(begin, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_edge = at < end
        edge = tl.load(order + at, at < end * is_numbered, other=side * count) - side * count
        if SHARES_SLOTS:
            key = tl.load(keys + at, is_edge, other=0) - (window << shift)
            before = tl.load(keys + tl.maximum(at - 1, begin), is_edge, other=0) - (window << shift)
            filled = share_slots(slots, numbering, filled, at, key, before, edge, is_edge, is_numbered)
        else:
            row, column, _, _ = load_side(given, shape, edge, side == flips)
            fill_slots(slots, numbering, at, edge, row, column, is_edge)
    claim(records, counters, totals, cutting, window, side, begin, (filled if SHARES_SLOTS else end) - begin)


@triton.jit
def share_slots(
    slots: tl.tuple, numbering: tl.tuple, filled: tl.tensor, at: tl.tensor, key: tl.tensor, before: tl.tensor,
    edge: tl.tensor, is_edge: tl.tensor, is_numbered: tl.tensor
) -> tl.tensor:
    """Gives sorted edges the slots from `filled` on, and returns the end of those.

    `key` is an edge's column and row in the window. `before` is that of the edge before, or its own for a first edge.
    """
    is_new = is_edge & ((key == before) | (key >> LANE_BITS != before >> LANE_BITS))
    slot = filled + tl.cumsum(is_new.to(tl.int32), 0) - 1
    tl.store(slots[0] + slot, (key >> LANE_BITS).to(tl.int32), is_new)
    tl.atomic_or(slots[1] + slot, 1 << (key & (WINDOW_ROWS - 1)).to(tl.int32), is_edge, sem="relaxed")
    if is_numbered != 0:
        tl.store(numbering[0] + slot, at, is_new)
        tl.store(numbering[1] + at, edge.to(tl.int32), is_edge)
    return filled + tl.sum(is_new.to(tl.int32), 0)


@triton.jit
def fill_slots(
    slots: tl.tuple, numbering: tl.tuple, slot: tl.tensor, edge: tl.tensor, row: tl.tensor, column: tl.tensor,
    is_slot: tl.tensor
) -> None:
    """Gives each edge a slot of its own."""
    tl.store(slots[0] + slot, column.to(tl.int32), is_slot)
    tl.store(slots[1] + slot, 1 << (row & (WINDOW_ROWS - 1)).to(tl.int32), is_slot)
    tl.store(numbering[0] + slot, edge.to(tl.int32), is_slot)


@triton.jit
def claim(
    records: tl.tensor, counters: tl.tensor, totals: tl.tensor, cutting: tl.tuple, window: tl.tensor, side: tl.tensor,
    begin: tl.tensor, length: tl.tensor
) -> None:
    """Records a window, with places for its pieces."""
    record = records + window * RECORD_FIELDS
    pieces, _, kind = cut_window(length, cutting)
    tl.store(record, begin)
    tl.store(record + 1, length)
    tl.store(record + 2, tl.atomic_add(counters + side * CLASSES + kind, pieces, sem="relaxed"))
    if pieces > 1:
        tl.store(record + 3, tl.atomic_add(totals + 1 + 2 * side, 1, sem="relaxed"))
        tl.store(record + 4, tl.atomic_add(totals + 2 + 2 * side, pieces, sem="relaxed"))


@gpu_kernel("records", "counters", "totals", "pieces", "cuts", "cutting", "leading", "windows", "asserts")
def _list_pieces(
    records: tl.tensor, counters: tl.tensor, totals: tl.tensor, pieces: tl.tuple, cuts: tl.tuple, cutting: tl.tuple,
    leading: tl.tensor, windows: tl.tensor, asserts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A program takes some windows of one side, and fills their entries in its two tables.

    Triton compiles the assertion only with `debug=True`.
    """
    side, window = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    is_window = window < tl.where(side == 0, leading, windows - leading)
    piece_table, cut_table = pieces[0], cuts[0]
    if side != 0:
        piece_table, cut_table = pieces[1], cuts[1]
    pdl_sync()

    assert tl.load(totals) * asserts == 0, "edge_index: an index is out of range"
    record = records + (side * leading + window) * RECORD_FIELDS
    first, length = tl.load(record, is_window, other=0), tl.load(record + 1, is_window, other=0)
    count, size, kind = cut_window(length, cutting)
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
        is_below = tl.load(keys + low + probe, probe < width, other=limit.to(keys.dtype.element_ty)) < limit
        passed = tl.sum(is_below.to(tl.int32), 0) * stretch
        low, width = low + passed, tl.minimum(stretch - 1, width - passed)
    return low


@triton.jit
def cut_window(length: tl.tensor, cutting: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A window's number of pieces, the length of all but the last, and their class.

    `cutting` holds the longest piece, the unit of pieces, and that of classes.
    """
    last = tl.maximum(length - 1, 0)
    count = last // cutting[0] + 1
    size = tl.minimum((last // count // cutting[1] + 1) * cutting[1], cutting[0])
    # A float's exponent and next three bits: exact up to 16 units, and then in eighths.
    units = ((size - 1) // cutting[2] + 1).to(tl.float32)
    return count, size, (units.to(tl.int32, bitcast=True) >> 20) - (127 << 3)
