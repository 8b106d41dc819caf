"""Lays a mask out for tensor cores: two sorts and one kernel, none of which waits for the host.

A *window* is 16 rows. It keeps only the columns that it uses, each in a *slot* with one bit for
each row. A repeated edge starts a new slot. A program takes a *piece* of a window: all of it, or
if the window is long, a *part* whose result goes to scratch memory and is joined afterwards.

Edges are sorted by window, column and row, so a slot's edges lie together. A window's slots start
where its edges do, which leaves gaps but needs no sum over all windows.

The transposed mask is laid out in the same way, with rows and columns swapped.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.sparse_attention.layouts import layout, remember
from warploom.ops.sparse_attention.portable import tuning
from warploom.primitives.gpu.overlap import wait_for_inputs
from warploom.runtime.gpu_kernel import gpu_kernel

ROWS = 16
WINDOW_ROWS = tl.constexpr(ROWS)
_LANE_BITS = tl.constexpr(4)
PIECE_FIELDS, CUT_FIELDS = tl.constexpr(4), tl.constexpr(3)


class Windows(NamedTuple):
    """The two tables may end in unused entries, whose fields are -1."""

    columns: Tensor  # int32 [edges]: each slot's column.
    bits: Tensor  # int32 [edges]: bit r is set if the window's row r uses the slot.
    pieces: Tensor  # int32 [pieces, 4]: window, first slot, length, and part or -1.
    cuts: Tensor  # int32 [cut windows, 3]: window, first part, number of parts.
    parts: int  # At most this many.


class Numbering(NamedTuple):
    """Leads from a slot's n-th set bit to that edge's number: `numbers[firsts[slot] + n]`."""

    firsts: Tensor  # int32 [edges]
    numbers: Tensor  # int32 [edges]


def prepare(edges: Tensor, shape: tuple[int, int], facts: Sequence[Tensor]) -> list[int]:
    """Lays a new mask out, and fetches `facts` in the wait that trims its tables.

    The edges are not checked yet. Whatever they hold, nothing is touched out of range.
    """
    windows, _, _, claimed = _build(edges, shape, transposed=False)
    counts, *values = torch.cat([claimed, *facts]).tolist()
    cuts, extras = divmod(counts, 2**32)
    pieces = windows.pieces[: -(-shape[0] // ROWS) + extras]
    trimmed = windows._replace(pieces=pieces, cuts=windows.cuts[:cuts], parts=cuts + extras)
    remember(edges, (Windows, False), trimmed)
    return values


def laid_out(
    edges: Tensor, shape: tuple[int, int], transposed: bool, numbered: bool
) -> tuple[Windows, Numbering | tuple[None, None]]:
    """A mask's windows, and their numbering if it is wanted. Each is built on its first use."""
    built: list[tuple[Windows, Tensor, Tensor, Tensor]] = []

    def build() -> tuple[Windows, Tensor, Tensor, Tensor]:
        if not built:
            built.append(_build(edges, shape, transposed))
        return built[0]

    windows = layout(edges, (Windows, transposed), lambda: build()[0])
    if not numbered:
        return windows, (None, None)
    key = (Numbering, transposed)
    return windows, layout(edges, key, lambda: Numbering(build()[1], build()[2].int()))


def _build(
    edges: Tensor, shape: tuple[int, int], transposed: bool
) -> tuple[Windows, Tensor, Tensor, Tensor]:
    """The windows, the two halves of their numbering, and `cuts << 32 | pieces that cuts add`."""
    rows, width = shape[::-1] if transposed else shape
    count, windows, column_bits = edges.shape[1], -(-rows // ROWS), width.bit_length()
    span = ROWS << column_bits  # Of one window's keys.
    keys, order = _keys(edges, transposed, column_bits, (windows + 1) * span).sort(stable=True)
    keys = keys.long()
    limits = torch.arange(0, (windows + 1) * span, span, device=edges.device)
    bounds = torch.searchsorted(keys, limits, out_int32=True)

    units = -(-count // (tuning.MAX_CUTS * tuning.PIECE_COLUMNS))
    longest = min(max(units, 1) * tuning.PIECE_COLUMNS, max(count, 1))
    most = max(count - 1, 0) // longest  # Cut windows, and pieces that cuts add.
    columns, firsts, bits = edges.new_empty(count), edges.new_empty(count), edges.new_zeros(count)
    pieces = edges.new_full((windows + most, PIECE_FIELDS.value), -1)
    lengths = edges.new_full((windows + most,), -1, dtype=torch.int16)
    cuts, claimed = edges.new_full((most, CUT_FIELDS.value), -1), keys.new_zeros(1)
    _compact(
        (windows,), keys, bounds, column_bits, longest, columns, bits, firsts, pieces, lengths,
        cuts, claimed, UNIT=tuning.LENGTH_UNIT, BLOCK=tuning.COMPACT_EDGES,
        num_warps=tuning.COMPACT_WARPS,
    )  # fmt: skip
    if tuning.LONGEST_FIRST:
        pieces = pieces.index_select(0, lengths.argsort(descending=True, stable=True))
    return Windows(columns, bits, pieces, cuts, 2 * most), firsts, order, claimed


def _keys(edges: Tensor, transposed: bool, column_bits: int, limit: int) -> Tensor:
    """Each edge's window, column and row in the window, as one number. Narrow ones sort faster."""
    ends = (edges if limit < 2**31 else edges.long()).unbind()
    row, column = ends if transposed else ends[::-1]
    return row.add(column, alpha=ROWS).add_(row & -ROWS, alpha=2**column_bits - 1)


@gpu_kernel("column_bits", "longest")
def _compact(
    keys: tl.tensor, bounds: tl.tensor, column_bits: tl.tensor, longest: tl.tensor,
    columns: tl.tensor, bits: tl.tensor, firsts: tl.tensor, pieces: tl.tensor, lengths: tl.tensor,
    cuts: tl.tensor, claimed: tl.tensor, UNIT: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes a window: it fills its slots, and lists its pieces."""
    window = tl.program_id(0)
    wait_for_inputs()

    begin, end = tl.load(bounds + window), tl.load(bounds + window + 1)
    filled = begin
    for start in range(begin, end, BLOCK):
        at = start + tl.arange(0, BLOCK)
        is_edge = at < end
        key = tl.load(keys + at, is_edge, other=0)
        before = tl.load(keys + at - 1, is_edge & (at > begin), other=0)
        is_new = (at == begin) | (key == before) | (key >> _LANE_BITS != before >> _LANE_BITS)
        is_new &= is_edge
        slot = filled + tl.cumsum(is_new.to(tl.int32), 0) - 1
        column = (key >> _LANE_BITS).to(tl.uint32) & ((1 << column_bits) - 1).to(tl.uint32)
        tl.store(columns + slot, column.to(tl.int32), is_new)
        tl.store(firsts + slot, at, is_new)
        lane = (key & (WINDOW_ROWS - 1)).to(tl.int32)
        tl.atomic_or(bits + slot, 1 << lane, is_edge, sem="relaxed")
        filled += tl.sum(is_new.to(tl.int32), 0)

    length = filled - begin
    if length <= longest:
        _list_piece(pieces, lengths, window, window, begin, length, -1, UNIT)
    else:
        # The order of these claims moves entries and scratch, but changes no result.
        extras = (length - 1) // longest
        earlier = tl.atomic_add(claimed, extras.to(tl.int64) + 2**32, sem="relaxed")
        cut, extra = (earlier >> 32).to(tl.int32), earlier.to(tl.int32)
        tl.store(cuts + cut * CUT_FIELDS, window)
        tl.store(cuts + cut * CUT_FIELDS + 1, cut + extra)
        tl.store(cuts + cut * CUT_FIELDS + 2, extras + 1)
        for n in range(extras + 1):
            entry = tl.where(n == 0, window, tl.num_programs(0) + extra + n - 1)
            size = tl.minimum(longest, length - n * longest)
            first, part = begin + n * longest, cut + extra + n
            _list_piece(pieces, lengths, entry, window, first, size, part, UNIT)


@triton.jit
def _list_piece(
    pieces: tl.tensor, lengths: tl.tensor, entry: tl.tensor, window: tl.tensor, first: tl.tensor,
    length: tl.tensor, part: tl.tensor, UNIT: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(pieces + entry * PIECE_FIELDS, window)
    tl.store(pieces + entry * PIECE_FIELDS + 1, first)
    tl.store(pieces + entry * PIECE_FIELDS + 2, length)
    tl.store(pieces + entry * PIECE_FIELDS + 3, part)
    tl.store(lengths + entry, tl.minimum(tl.cdiv(length, UNIT), 2**15 - 1).to(tl.int16))
