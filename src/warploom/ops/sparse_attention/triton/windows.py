"""A mask's layout for tensor cores.

A *window* is 16 rows. It keeps only the columns that it uses, each in a *slot* with one bit for each row. A repeated
edge starts a new slot. A program takes a *piece* of a window: all of it, or if the window is long, a *part* whose
result goes to scratch memory and is combined afterwards.

Edges are sorted by window, column and row, so a slot's edges lie together. A window's slots start where its edges do,
which leaves gaps but needs no sum over all windows.

Additive scores and edge features need a slot for each edge. That layout only sorts by window, which is quicker, so it
also serves edges that are laid out for one call.

A mask has two *sides*: itself, and its transpose, in which rows and columns swap. One build may lay out both. The
windows and slots of the second then follow those of the first.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import CALL, DOT, MASK, Call
from warploom.ops.sparse_attention.layouts import layout, remember
from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.preprocess import (
    CLASSES,
    CUT_FIELDS,
    IN_RANGE,
    PIECE_FIELDS,
    RECORD_FIELDS,
    ROWS,
    _compact,
    _list_pieces,
    _make_keys,
    _scan_edges,
)
from warploom.runtime import compat, modes
from warploom.runtime.errors import InputError
from warploom.runtime.gpu_kernel import run_config

_TOTALS = IN_RANGE.value + 1
_LISTED = 128  # Windows whose pieces one program lists.

# `(firsts, numbers)`: a slot's n-th set bit is the edge `numbers[firsts[slot] + n]`. With a slot for each edge, it is
# only `(numbers,)`.
Numbering = tuple[Tensor, ...]


class Windows(NamedTuple):
    """One side. Its tensors are int32, and its two tables may end in unused entries of zeros."""

    # Each slot's column; and its bits, of which bit r is set if the window's row r uses the slot.
    slots: tuple[Tensor, ...]
    pieces: Tensor  # Four fields each: window, first slot, ~(the slots' end), and part or -1.
    cuts: Tensor  # Three for each cut window: window, first part, number of parts.
    numbering: Numbering | None
    longest: int  # No piece is longer. All but the last of a window have over half of this.
    # These are upper bounds, unless the host has waited for the build.
    num_pieces: int
    num_cuts: int
    partials: int


def prepare(edge_index: Tensor, edges: Tensor, shape: tuple[int, int], facts: Sequence[Tensor],
            wait: bool) -> tuple[bool, list[int]]:
    """Copies `edge_index` to `edges`, and lays a new mask out.

    Gives whether all edges are in range, and the values of `facts`. Without a wait, the device asserts the first.
    """
    at_once = edges.shape[1] + sum(shape) <= tuning.ALL_AT_ONCE
    built, totals = _build(edge_index.long(), shape, (0, 1) if at_once else (0,), numbered=at_once, copy=edges)
    values = [0] * _TOTALS
    if wait:
        values = (torch.cat([totals, *facts]) if facts else totals).tolist()
        for side, windows in enumerate(built):
            cuts, partials = values[1 + 2 * side:3 + 2 * side]
            built[side] = Windows._make((*windows[:-3], -(-shape[side] // ROWS) - cuts + partials, cuts, partials))
    else:
        _assert_in_range(totals, edges, shape)
    remember(edges, {(Windows, side): windows for side, windows in enumerate(built)}, is_finished=wait)
    return values[0] == 0, values[_TOTALS:]


def windows_of(call: Call, transposed: bool, by_edge: bool = False) -> Windows:
    """A side's layout, which is built on its first use. `by_edge` asks for a slot for each edge."""
    if call.lifetime == MASK and call.score == DOT and call.edge_attr is None and not (call.loops or by_edge):
        return _with_shared_slots(call, transposed)
    sides = (0, 1) if call.lifetime == CALL else (int(transposed),)

    def build() -> list[Windows]:
        built, totals = _build(call.edges.long(), call.shape, sides, loops=call.loops, shares_slots=False)
        if call.lifetime != MASK and 0 in sides:
            _assert_in_range(totals, call.edges, call.shape)
        return built

    return layout(call, (Windows, sides, call.loops), build)[sides.index(transposed)]


def _with_shared_slots(call: Call, transposed: bool) -> Windows:
    numbered = call.bias is not None or call.seed is not None

    def build() -> Windows:
        return _build(call.edges.long(), call.shape, (int(transposed),), numbered=numbered)[0][0]

    windows = layout(call, (Windows, transposed), build)
    if numbered and windows.numbering is None:
        return windows._replace(numbering=layout(call, ("numbering", transposed), lambda: build().numbering))
    return windows


def given_edges(edge_index: Tensor, loops: int) -> tuple[Any, ...]:
    """As `load_ends` takes them."""
    return edge_index, *edge_index.stride(), edge_index.shape[1], loops


def _assert_in_range(totals: Tensor, edges: Tensor, shape: tuple[int, int]) -> None:
    if edges.shape[1] and not all(shape):
        raise InputError(f"edge_index: expected no edges, with {shape[1]} sources and {shape[0]} targets")
    if edges.shape[1] and modes.compiled_only.get() is None:
        compat.assert_async(totals[-1], "edge_index: an index is out of range")


def _longest_piece(edges: int) -> int:
    unit = tuning.LENGTH_UNIT
    wanted = round(tuning.PIECE_ROOTS * edges**0.5 / unit) * unit
    wanted = min(max(wanted, tuning.MIN_PIECE_COLUMNS), tuning.PIECE_COLUMNS)
    if edges > wanted * tuning.MAX_CUTS:
        wanted = -(-edges // (tuning.MAX_CUTS * unit)) * unit
    return min(wanted, max(edges, 1))


def _build(
    edge_index: Tensor, shape: tuple[int, int], sides: tuple[int, ...], *, loops: int = 0, shares_slots: bool = True,
    numbered: bool = True, copy: Tensor | None = None
) -> tuple[list[Windows], Tensor]:
    """Each side's windows, and the totals. It does not wait for the device."""
    count = edge_index.shape[1] + loops
    if len(sides) * count >= 2**31:  # The slots of one build count in 32 bits.
        (rows, totals), (columns,
                         _) = (_build(edge_index, shape, (n,), loops=loops, shares_slots=False) for n in sides)
        return rows + columns, totals
    longest = _longest_piece(count)
    most = max(count - 1, 0) // longest  # Cut windows of a side, and pieces that its cuts add.
    counts = [-(-shape[side] // ROWS) for side in sides]
    slots, windows, leading = count * len(sides), sum(counts), counts[0]
    sizes = [(n + most) * PIECE_FIELDS.value for n in (leading, windows - leading)]
    sizes += [most * CUT_FIELDS.value] * 2
    sizes += [slots, slots, windows * RECORD_FIELDS.value, 2 * CLASSES.value, _TOTALS]
    views = edge_index.new_zeros(sum(sizes), dtype=torch.int32).split_with_sizes(sizes)
    pieces, cuts, columns_and_bits = views[0:2], views[2:4], views[4:6]
    records, counters, totals = views[6:]
    numbering = tuple(totals.new_empty(slots * numbered) for _ in range(1 + shares_slots))

    given, unit = given_edges(edge_index, loops), tuning.LENGTH_UNIT
    cutting = (longest, unit, unit if tuning.LONGEST_FIRST else 2**31 - 1)
    shared = (given, shape, columns_and_bits, numbering, records, counters, totals, cutting, count)
    signature: Hashable = (shares_slots, copy is None) if max(given[1:3]) < 2**31 else None

    def fill(scans: bool) -> None:
        if scans:
            _scan_edges((windows,), *shared, sides[0], leading, BLOCK=tuning.SCAN_EDGES, signature=signature)
            return
        keys, block = totals.new_empty(slots, dtype=torch.int64 if shares_slots else torch.int32), tuning.COMPACT_EDGES
        key_fields = (sides[0], leading, max(shape[not side] for side in sides).bit_length())
        _make_keys(
            (-(-count // block), len(sides)), given, copy, keys, totals, shape, count, *key_fields, BLOCK=block,
            signature=signature
        )
        _compact(
            (windows,), *keys.sort(stable=True), *shared, slots, int(numbered), *key_fields, BLOCK=block,
            num_warps=tuning.COMPACT_WARPS, signature=signature
        )

    if shares_slots:
        fill(False)
    else:
        is_small = count <= tuning.MOST_SCANNED_EDGES and count * windows <= tuning.MOST_SCANNED
        run_config(fill, is_small, (False, True), (__name__, totals.device))
    _list_pieces(
        (-(-max(counts) // _LISTED), len(sides)), records, counters, totals, pieces, cuts, cutting, leading, windows,
        BLOCK=_LISTED, signature=()
    )
    kept = numbering if numbered else None
    return [
        Windows(columns_and_bits, pieces[at], cuts[at], kept, longest, n + most, most, 2 * most)
        for at, n in enumerate(counts)
    ], totals
