"""A mask's layout for tensor cores.

A *window* is 16 rows. It keeps only the columns that it uses, each in a *slot* with one bit for each row. A repeated
edge starts a new slot. A program takes a *piece* of a window: all of it, or if the window is long, a *part* whose
result goes to scratch memory and is combined afterwards.

Edges are sorted by window, column and row, so a slot's edges lie together. A window's slots start where its edges do,
which leaves gaps but needs no sum over all windows.

A mask has two *sides*: itself, and its transpose, in which rows and columns swap. One build may lay out both. The
windows and slots of the second then follow those of the first.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.ops.sparse_attention.layouts import layout, remember
from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.preprocess import (
    CLASSES,
    CUT_FIELDS,
    PIECE_FIELDS,
    RECORD_FIELDS,
    ROWS,
    _compact,
    _list_pieces,
    _make_keys,
)

_TOTALS = 5  # Whether an edge is out of range. Then, for each side, its cuts and its parts.
_LISTED = 128  # Windows whose pieces one program lists.


class Windows(NamedTuple):
    """One side. Its tensors are int32, and its two tables may end in unused entries of zeros."""

    # Each slot's column; and its bits, of which bit r is set if the window's row r uses the slot.
    slots: tuple[Tensor, ...]
    pieces: Tensor  # Four fields each: window, first slot, ~(the slots' end), and part or -1.
    cuts: Tensor  # Three for each cut window: window, first part, number of parts.
    # These are upper bounds, unless the host has waited for the build.
    num_pieces: int
    num_cuts: int
    partials: int


# `(firsts, numbers)`. A slot's n-th set bit is the edge `numbers[firsts[slot] + n]`.
Numbering = tuple[Tensor, Tensor]


def prepare(edge_index: Tensor, edges: Tensor, shape: tuple[int, int],
            facts: Sequence[Tensor]) -> tuple[bool, list[int]]:
    """Copies `edge_index` to `edges`, and lays a new mask out, with one wait.

    Gives whether all edges are in range, and the values of `facts`.
    """
    at_once = edges.shape[1] + sum(shape) <= tuning.ALL_AT_ONCE
    sides = (False, True) if at_once else (False,)
    built, numbering, totals = _build(edge_index, edges, shape, sides, numbered=at_once)
    values = (torch.cat([totals, *facts]) if facts else totals).tolist()
    finished: dict[Hashable, Any] = {}
    for side, windows in enumerate(built):
        cuts, partials = values[1 + 2 * side:3 + 2 * side]
        pieces = -(-shape[side] // ROWS) - cuts + partials
        finished[Windows, side] = Windows(*windows[:3], pieces, cuts, partials)
        if at_once:
            finished["numbering", side] = numbering
    remember(edges, finished)
    return values[0] == 0, values[_TOTALS:]


def laid_out(edges: Tensor, shape: tuple[int, int], transposed: bool,
             numbered: bool) -> tuple[Windows, Numbering | None]:
    """A side's windows, and their numbering if it is wanted. Each is built on its first use."""
    built: list[tuple[list[Windows], Numbering, Tensor]] = []

    def build() -> tuple[list[Windows], Numbering, Tensor]:
        if not built:
            built.append(_build(edges, edges, shape, (transposed,), numbered))
        return built[0]

    windows = layout(edges, (Windows, transposed), lambda: build()[0][0])
    if not numbered:
        return windows, None
    return windows, layout(edges, ("numbering", transposed), lambda: build()[1])


def _longest_piece(edges: int) -> int:
    unit = tuning.LENGTH_UNIT
    wanted = round(tuning.PIECE_ROOTS * edges**0.5 / unit) * unit
    wanted = min(max(wanted, tuning.MIN_PIECE_COLUMNS), tuning.PIECE_COLUMNS)
    if edges > wanted * tuning.MAX_CUTS:
        wanted = -(-edges // (tuning.MAX_CUTS * unit)) * unit
    return min(wanted, max(edges, 1))


def _build(edge_index: Tensor, edges: Tensor, shape: tuple[int, int], sides: tuple[bool, ...],
           numbered: bool) -> tuple[list[Windows], Numbering, Tensor]:
    """Each side's windows, their numbering, and the totals. It does not wait for the device."""
    count, longest = edges.shape[1], _longest_piece(edges.shape[1])
    most = max(count - 1, 0) // longest  # Cut windows of a side, and pieces that its cuts add.
    counts = [-(-shape[side] // ROWS) for side in sides]
    slots, windows, leading = count * len(sides), sum(counts), counts[0]
    sizes = [(n + most) * PIECE_FIELDS.value for n in (leading, windows - leading)]
    sizes += [most * CUT_FIELDS.value] * 2
    sizes += [slots, slots, windows * RECORD_FIELDS.value, 2 * CLASSES.value, _TOTALS]
    views = edges.new_zeros(sum(sizes)).split_with_sizes(sizes)
    pieces, cuts, columns_and_bits = views[0:2], views[2:4], views[4:6]
    records, counters, totals = views[6:]
    numbering = edges.new_empty(slots * numbered), edges.new_empty(slots * numbered)

    column_bits = max(shape[not side] for side in sides).bit_length()
    keys, block = edges.new_empty(slots, dtype=torch.int64), tuning.COMPACT_EDGES
    wide = edge_index.long()  # So that one compiled kernel serves all.
    _make_keys(
        (-(-count // block), len(sides)), (wide, *wide.stride()), edges, keys, totals, shape, count, int(sides[0]),
        int(edge_index is not edges), leading, column_bits, BLOCK=block
    )
    del wide
    keys, order = keys.sort(stable=True)
    unit = tuning.LENGTH_UNIT
    cutting = (longest, unit, unit if tuning.LONGEST_FIRST else 2**31 - 1)
    _compact(
        (windows,), keys, order, columns_and_bits, numbering, records, counters, totals, cutting, count, slots,
        int(numbered), leading, column_bits, BLOCK=block, num_warps=tuning.COMPACT_WARPS
    )
    _list_pieces(
        (-(-max(counts) // _LISTED), len(sides)), records, counters, pieces, cuts, cutting, leading, windows,
        BLOCK=_LISTED
    )
    laid = [Windows(columns_and_bits, pieces[at], cuts[at], n + most, most, 2 * most) for at, n in enumerate(counts)]
    return laid, numbering, totals
