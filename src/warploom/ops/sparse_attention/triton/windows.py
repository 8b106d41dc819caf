"""A mask's layout for tensor cores.

A *window* is 16 rows. It keeps only the columns that it uses, each in a *slot* with one bit for each row. A repeated
edge starts a new slot. A program takes a *piece* of a window: all of it, or if the window is long, a *part* whose
result goes to scratch memory and is combined afterwards.

Edges are sorted by window, column and row, so a slot's edges lie together. A window's slots start where its edges do,
which leaves gaps but needs no sum over all windows.

Additive scores and edge features need a slot for each edge. That layout only sorts by window, and by row within a
piece, which is quicker, so it also serves edges that are laid out for one call.

A mask has two *sides*: itself, and its transpose, in which rows and columns swap. One build may lay out both. The
windows and slots of the second then follow those of the first.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import CALL, DOT, MASK, Call
from warploom.ops.sparse_attention.layouts import layout, of_call, remember
from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.chunks import _join_runs, _sort_chunks
from warploom.ops.sparse_attention.triton.preprocess import (
    CLASSES,
    CUT_FIELDS,
    PIECE_FIELDS,
    RECORD_FIELDS,
    ROWS,
    TOTALS,
    _compact,
    _list_pieces,
    _make_keys,
)
from warploom.runtime import compat, modes
from warploom.runtime.errors import InputError
from warploom.runtime.gpu_kernel import run_config

_CLASSES, _CUT_FIELDS, _PIECE_FIELDS, _RECORD_FIELDS = (
    x.value for x in (CLASSES, CUT_FIELDS, PIECE_FIELDS, RECORD_FIELDS)
)
_LISTED = 128  # Windows whose pieces one program lists.

# `(firsts, numbers)`: a slot's n-th set bit is the edge `numbers[firsts[slot] + n]`. With a slot for each edge, it is
# only `(numbers,)`.
Numbering = tuple[Tensor, ...]


class Windows(NamedTuple):
    """One side. Its tensors are int32, and its two tables may end in unused entries of zeros."""

    # Each slot's column; and its bits, of which bit r is set if the window's row r uses the slot. If the nodes
    # are renumbered, a third tensor has each window's nodes.
    slots: tuple[Tensor, ...]
    pieces: Tensor  # Four fields each: window, first slot, ~(the slots' end), and part or -1.
    cuts: Tensor  # Three for each cut window: window, first part, number of parts.
    numbering: Numbering | None
    longest: int  # No piece is longer. All but the last of a window have over half of this.
    # These are upper bounds, unless the host has waited for the build.
    num_pieces: int
    num_cuts: int
    partials: int

    @property
    def is_by_row(self) -> bool:
        """Whether each edge has a slot, and each piece is sorted by row."""
        return self.numbering is not None and len(self.numbering) == 1


def prepare(edge_index: Tensor, edges: Tensor, shape: tuple[int, int], facts: Sequence[Tensor],
            wait: bool) -> tuple[bool, list[int]]:
    """Copies `edge_index` to `edges`, and lays a new mask out.

    Gives whether all edges are known to be in range, and the values of `facts`. Without a wait, the device asserts the
    first.
    """
    at_once = edges.shape[1] + sum(shape) <= tuning.ALL_AT_ONCE
    sides = (0, 1) if at_once else (0,)
    built, totals = _build(edge_index, shape, sides, numbered=at_once, copy=edges, asserts=not wait)
    if not wait:
        remember(edges, {(Windows, side): built[side] for side in sides}, is_finished=False)
        return True, []
    values = (torch.cat([totals, *facts]) if facts else totals).tolist()
    trimmed = {(Windows, side): _trimmed(built[side], shape[side], values[1 + 2 * side:]) for side in sides}
    remember(edges, trimmed, is_finished=True)
    return values[0] == 0 and 0 not in shape, values[TOTALS:]


def prepare_in_order(edges: Tensor, shape: tuple[int, int], orders: Sequence[Tensor]) -> None:
    """Lays a new mask's checked edges out. A side's nodes take the given order if that saves enough slots."""
    layouts: dict[Hashable, Windows] = {}
    for side, order in enumerate(orders):
        given, renumbered = edges.long(), edges.long()
        renumbered[1 - side] = order.argsort()[given[1 - side]]
        before, after = (len((x[1 - side] // ROWS * shape[1 - side] + x[side]).unique()) for x in (given, renumbered))
        pays = after < tuning.RENUMBERED_SLOTS * before
        (windows,), totals = _build(renumbered if pays else given, shape, (side,), used=after if pays else before)
        if pays:
            nodes = torch.nn.functional.pad(order.int(), (0, -shape[side] % ROWS), value=shape[side])
            windows = windows._replace(slots=(*windows.slots, nodes))
        layouts[Windows, side] = _trimmed(windows, shape[side], totals.tolist()[1:])
    remember(edges, layouts, is_finished=True)


def _trimmed(windows: Windows, nodes: int, totals: list[int]) -> Windows:
    """With its true counts. `totals` start with its cuts and parts."""
    cuts, partials = totals[:2]
    return Windows(*windows[:-3], -(-nodes // ROWS) - cuts + partials, cuts, partials)


def windows_of(call: Call, transposed: bool, by_edge: bool = False) -> Windows:
    """A side's layout, which is built on its first use. `by_edge` asks for a slot for each edge."""
    lifetime, loops = call.lifetime, call.loops
    if lifetime != MASK or call.score != DOT or call.edge_attr is not None or loops or by_edge:
        sides = (0, 1) if lifetime == CALL else (int(transposed),)
        return layout(call, (Windows, sides, loops), _build_by_edge, call, sides)[sides.index(transposed)]
    numbered = call.bias is not None or call.seed is not None
    windows = layout(call, (Windows, transposed), _build_shared, call, transposed, numbered)
    if numbered and windows.numbering is None:
        numbering = layout(call, ("numbering", transposed), lambda: _build_shared(call, transposed, True).numbering)
        return windows._replace(numbering=numbering)
    return windows


def buffer_of(lse: Tensor, loops: int) -> Tensor | None:
    """The tensor that holds the layout of the call with these LSEs, if one does."""
    rows, columns = (compat.base_of(side.pieces) for side in of_call(lse)[Windows, (0, 1), loops][0])
    return rows if rows is columns else None


def restore(buffer: Tensor, lse: Tensor, edges: Tensor, shape: tuple[int, int], loops: int) -> None:
    """Gives a call the layout in its buffer, which a plan may have filled, or a hook on saved tensors moved."""
    layouts, key = of_call(lse), (Windows, (0, 1), loops)
    if key not in layouts or layouts[key][0][0].numbering[0].data_ptr() != buffer.data_ptr():
        extents = _measure(edges.shape[1] + loops, shape, (0, 1), False, None)
        views = buffer.split_with_sizes(extents.sizes)
        layouts[key] = _sides_of(views, extents, views[:1]), None


def _build_by_edge(call: Call, sides: tuple[int, ...]) -> list[Windows]:
    return _build(call.edges, call.shape, sides, loops=call.loops, shares_slots=False, asserts=call.lifetime != MASK)[0]


def _build_shared(call: Call, transposed: bool, numbered: bool) -> Windows:
    return _build(call.edges, call.shape, (int(transposed),), numbered=numbered)[0][0]


def given_edges(edge_index: Tensor, loops: int) -> tuple[Any, ...]:
    """As `load_ends` takes them."""
    return edge_index, *edge_index.stride(), edge_index.shape[1], loops


def _longest_piece(edges: int, slots: int | None) -> int:
    unit, wanted = tuning.LENGTH_UNIT, tuning.PIECE_COLUMNS
    if slots is not None:
        wanted = min(max(round(tuning.PIECE_ROOTS * slots**0.5 / unit) * unit, tuning.MIN_PIECE_COLUMNS), wanted)
    if edges > wanted * tuning.MAX_CUTS:
        wanted = -(-edges // (tuning.MAX_CUTS * unit)) * unit
    return min(wanted, max(edges, 1))


def _build(
    edge_index: Tensor, shape: tuple[int, int], sides: tuple[int, ...], *, loops: int = 0, shares_slots: bool = True,
    numbered: bool = True, copy: Tensor | None = None, asserts: bool = False, used: int | None = None
) -> tuple[list[Windows], Tensor]:
    """Each side's windows, and the totals. It does not wait for the device.

    With `asserts`, an edge out of range fails an assertion there. `used` is the number of slots, where the caller
    has counted them: all are then shared, however long that takes.
    """
    edge_index = edge_index if edge_index.dtype == torch.int64 else edge_index.long()
    given, unit = given_edges(edge_index, loops), tuning.LENGTH_UNIT
    count = given[3] + loops
    if asserts and given[3] and 0 in shape:
        raise InputError(f"edge_index: expected no edges, with {shape[1]} sources and {shape[0]} targets")
    if not shares_slots and len(sides) * max(count, max(shape) + ROWS) >= 2**31:  # Slots and keys have 32 bits.
        (rows, totals
         ), (columns,
             _) = (_build(edge_index, shape, (n,), loops=loops, shares_slots=False, asserts=asserts) for n in sides)
        return rows + columns, totals
    extents = _measure(count, shape, sides, shares_slots, used)
    longest, _, leading, trailing, sizes = extents
    slots, windows = count * len(sides), leading + trailing
    chunks = max(-(-count >> tuning.CHUNK_BITS), 1)
    runs = chunks * (windows + 2)
    is_sparse = count <= max(tuning.FEW_EDGES, tuning.LOW_DEGREE * min(shape))
    is_chunked = (
        used is None and chunks <= 1 << tuning.CHUNK_COUNT_BITS and windows <= tuning.MOST_CHUNKED_WINDOWS
        and runs <= tuning.MOST_RUNS and (is_sparse if shares_slots else longest <= tuning.COMPACT_EDGES)
    )

    is_cleared = is_chunked and modes.compiled_only.get() is None  # By the first kernel.
    whole = (edge_index.new_empty if is_cleared else edge_index.new_zeros)(sum(sizes), dtype=torch.int32)
    views = whole.split_with_sizes(sizes)
    numbering, pieces, cuts, columns_and_bits = views[:1], views[3:5], views[5:7], views[7:9]
    totals, counters, records = views[1], views[2], views[9]
    if shares_slots:
        numbering = (whole.new_empty(slots * numbered), whole.new_empty(slots * numbered))

    cutting = (longest, unit, unit if tuning.LONGEST_FIRST else 2**31 - 1)
    shared = (given, shape, columns_and_bits, numbering, records, counters, totals, cutting, count)
    signature: Hashable = (shares_slots, copy is None) if max(given[1:3]) < 2**31 else None

    def fill(in_chunks: bool) -> None:
        bits, block, warps = tuning.CHUNK_BITS, tuning.COMPACT_EDGES, tuning.COMPACT_WARPS
        if in_chunks:
            # A launch that only compiles needs no room.
            scratch = whole.new_empty((len(sides) * chunks << bits) + runs if is_chunked else 0)
            zeroed = (totals, sum(sizes[1:9 if shares_slots else 7]) if is_chunked else 0)
            _sort_chunks(
                (chunks, len(sides)), given, copy, scratch, zeroed, shape, count, sides[0], leading, windows,
                CHUNK_BITS=bits, num_warps=tuning.CHUNK_WARPS, signature=signature
            )
            _join_runs(
                (windows,), scratch, *shared, chunks, len(sides), int(numbered), sides[0], leading, CHUNK_BITS=bits,
                COUNT_BITS=tuning.CHUNK_COUNT_BITS, BLOCK=block, num_warps=warps, signature=signature
            )
            return
        keys = whole.new_empty(slots, dtype=torch.int64 if shares_slots else torch.int32)
        key_fields = (sides[0], leading, max(shape[not side] for side in sides).bit_length())
        _make_keys(
            (-(-count // block), len(sides)), given, copy, keys, totals, shape, count, *key_fields, BLOCK=block,
            signature=signature
        )
        _compact(
            (windows,), *keys.sort(stable=True), *shared, slots, int(numbered), *key_fields, BLOCK=block,
            num_warps=warps, signature=signature
        )

    run_config(fill, is_chunked, (False, True), (__name__, whole.get_device(), shares_slots, copy is None))
    _list_pieces(
        (-(-max(leading, trailing) // _LISTED), len(sides)), records, counters, totals, pieces, cuts, cutting, leading,
        windows, int(asserts), BLOCK=_LISTED, debug=True, sanitize_overflow=False, signature=()
    )
    return _sides_of(views, extents, numbering if numbered else None)[:len(sides)], totals


class _Extents(NamedTuple):
    longest: int  # Of the pieces.
    most: int  # Cut windows of a side, and pieces that its cuts add.
    leading: int  # Windows of the first side,
    trailing: int  # and of the second.
    # The parts of a build's buffer: the edges' numbers if each has a slot, totals, counters, each side's pieces, each
    # side's cuts, the slots' columns and bits, and records.
    sizes: tuple[int, ...]


def _measure(
    count: int, shape: tuple[int, int], sides: tuple[int, ...], shares_slots: bool, used: int | None
) -> _Extents:
    longest, slots = _longest_piece(count, used if shares_slots else count), count * len(sides)
    most = max(count - 1, 0) // longest
    leading, trailing = -(-shape[sides[0]] // ROWS), -(-shape[1] // ROWS) if len(sides) == 2 else 0
    sizes = (
        0 if shares_slots else slots, TOTALS, 2 * _CLASSES, (leading + most) * _PIECE_FIELDS,
        (trailing + most) * _PIECE_FIELDS, most * _CUT_FIELDS, most * _CUT_FIELDS, slots, slots,
        (leading + trailing) * _RECORD_FIELDS
    )
    return _Extents(longest, most, leading, trailing, sizes)


def _sides_of(views: tuple[Tensor, ...], extents: _Extents, numbering: Numbering | None) -> list[Windows]:
    longest, most, leading, trailing, _ = extents
    return [
        Windows(views[7:9], views[3 + side], views[5 + side], numbering, longest, windows + most, most, 2 * most)
        for side, windows in enumerate((leading, trailing))
    ]
