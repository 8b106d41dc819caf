"""What the kernels of both passes do with a tile, in either schedule.

    Schedule        A tile                          `head`      Gathered rows
    Tensor cores    a window's 16 rows by slots     a number    [slots, D]
    Row-wise        one row's heads by its slots    [heads]     [heads, slots, D]

An input comes as `(pointer, node stride, head stride)`. Outputs and scratch are contiguous. `slots` is
as in `Windows`.

A product on tensor cores multiplies by 0 where there is no edge, and 0 x NaN is NaN. So if a window's sums are not
finite, a kernel computes each row again, `alone`: it gathers only that row's slots.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention import call
from warploom.ops.sparse_attention.triton.preprocess import PIECE_FIELDS, WINDOW_ROWS
from warploom.primitives.gpu.arithmetic import dot, narrow, store_narrow, widen
from warploom.primitives.gpu.splitmix import GOLDEN, mix

_DROPOUT_BITS = tl.constexpr(call.DROPOUT_BITS)
_COUNTED = tl.constexpr(32)  # Slots in a step of `row_bounds`.
_FLOAT16_TOP, _SMALLEST_UNIT = tl.constexpr(2.0**15), tl.constexpr(2.0**-100)


@triton.jit
def find_piece(
    pieces: tl.tensor, slots: tl.tuple, nodes: tl.tensor, heads: tl.tensor, alone: tl.tensor | None,
    BLOCK_H: tl.constexpr
) -> tl.tuple:
    """This program's first head, its window's nodes, which it computes, its first slot, its slots' end and its part.

    The end of an unused entry is -1. `BLOCK_H` is a program's heads in the row-wise schedule, and else None.
    """
    HEADS: tl.constexpr = 1 if BLOCK_H is None else BLOCK_H
    programs = tl.cdiv(heads, HEADS)
    entry = pieces + tl.program_id(0) // programs * PIECE_FIELDS
    if alone is not None:
        # Adds 0. If the compiler saw the same entry, the first pass would keep its addresses in registers for this rare
        # one, and spill.
        entry += alone // WINDOW_ROWS
    node = nodes_at(slots, tl.load(entry) * WINDOW_ROWS + tl.arange(0, WINDOW_ROWS))
    head = (tl.program_id(0) % programs * HEADS).to(tl.int64)
    return head, node, own_rows(node, nodes, alone), tl.load(entry + 1), ~tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def row_bounds(piece: tl.tuple, slots: tl.tuple) -> tl.tensor:
    """Where each row's slots end in a piece that is sorted by row."""
    _, _, _, first, end, _ = piece
    counts = tl.full([WINDOW_ROWS, _COUNTED], 0, tl.int32)
    for start in range(first, end, _COUNTED):
        slot = start + tl.arange(0, _COUNTED)[None, :]
        bit = tl.load(slots[1] + slot, slot < end, other=2**WINDOW_ROWS)
        counts += (bit >> tl.arange(0, WINDOW_ROWS)[:, None] <= 1).to(tl.int32)
    return first + tl.sum(counts, 1)


@triton.jit
def find_row(
    piece: tl.tuple, bounds: tl.tensor, lane: tl.tensor, nodes: tl.tensor, heads: tl.tensor, BLOCK_H: tl.constexpr
) -> tl.tuple:
    """One row of a piece, in the form of `find_piece`. Heads past the last repeat it, and are not stored."""
    first_head, window, _, first, _, part = piece
    head, lanes = first_head + tl.arange(0, BLOCK_H), tl.arange(0, WINDOW_ROWS)
    node = tl.full([BLOCK_H], 0, tl.int32) + (tl.min(window, 0) + lane)
    start, end = tl.max(tl.where(lanes < lane, bounds, first), 0), tl.max(tl.where(lanes == lane, bounds, first), 0)
    return tl.minimum(head, heads - 1), node, (node < nodes) & (head < heads), start, end, part


@triton.jit
def tile_heads(head: tl.tensor) -> tl.tensor:
    """The head of each of a tile's rows, in a form that broadcasts over it."""
    if len(head.shape) == 0:
        return head
    else:
        return head[:, None]


@triton.jit
def over_slots(own: tl.tensor, gathered: tl.tensor) -> tl.tensor:
    """A vector for each head, in a form that broadcasts over the gathered rows."""
    if len(gathered.shape) == 2:
        return own
    else:
        return own[:, None, :]


@triton.jit
def over_features(x: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`x[:, None]`, for a number that comes from each of a tile's rows."""
    if len(head.shape) == 0:
        return x[:, None]
    else:
        # This has the layout of a sum over slots. In that of the tile, each thread would hold all of a head's features.
        return tl.sum(x[:, None, None], 1)


@triton.jit
def sum_features(gathered: tl.tensor) -> tl.tensor:
    """Each slot's sum, in a form that broadcasts over the tile."""
    if len(gathered.shape) == 2:
        return tl.sum(gathered, 1)[None, :]
    else:
        return tl.sum(gathered, 2)


@triton.jit
def nodes_at(slots: tl.tuple, place: tl.tensor) -> tl.tensor:
    """The nodes at these places among all windows' rows."""
    if len(slots) == 3:
        return tl.load(slots[2] + place).to(place.dtype)
    else:
        return place


@triton.jit
def own_rows(node: tl.tensor, nodes: tl.tensor, alone: tl.tensor | None) -> tl.tensor:
    """Which of a window's rows are being computed."""
    if alone is None:
        return node < nodes
    else:
        return (node < nodes) & (tl.arange(0, WINDOW_ROWS) == alone)


@triton.jit
def is_finite(acc: tl.tensor) -> tl.tensor:
    return tl.sum(acc * 0) == 0


@triton.jit
def number_edges(
    numbering: tl.tuple, slots: tl.tuple, start: tl.tensor, is_slot: tl.tensor, is_edge: tl.tensor
) -> tl.tensor:
    """Each edge's place in the caller's order."""
    slot = start + tl.arange(0, is_slot.shape[0])
    rows = tl.load(slots[1] + slot, is_slot, other=0)
    above = rows[None, :] & ((1 << tl.arange(0, WINDOW_ROWS)[:, None]) - 1)
    above -= (above >> 1) & 0x5555  # These lines count its bits.
    above = (above & 0x3333) + ((above >> 2) & 0x3333)
    above = (above + (above >> 4)) & 0x0F0F
    above = (above + (above >> 8)) & 0x1F
    place = tl.load(numbering[0] + slot, is_slot, other=0)[None, :] + above
    return tl.load(numbering[1] + place, is_edge, other=0).to(tl.int64)


@triton.jit
def store_edges(
    out: tl.tensor, edge: tl.tensor, heads: tl.tensor, head: tl.tensor, tile: tl.tensor, is_edge: tl.tensor
) -> None:
    """Stores each edge's entry of a tile in an `[edges, heads]`."""
    store_narrow(out + tl.broadcast_to(edge * heads + tile_heads(head), tile.shape), tile, is_edge)


@triton.jit
def is_kept(dropout: tl.tuple, edge: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`dropout` is `(seed, threshold, gain)`."""
    word = mix(tl.load(dropout[0]).to(tl.uint64) + (edge * heads + tile_heads(head)).to(tl.uint64) * GOLDEN)
    return (word >> (64 - _DROPOUT_BITS)).to(tl.int32) >= dropout[1]


@triton.jit
def load_rows(
    x: tl.tuple, node: tl.tensor, head: tl.tensor, is_node: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    feature = tl.arange(0, BLOCK)[None, :]
    start = x[0] + head * x[2]
    if start.dtype.element_ty.primitive_bitwidth == 16 and (node + x[1]).dtype == tl.int32:
        # An offset in bytes is then a product of two 32-bit numbers, which is one instruction.
        offset = node.to(tl.uint32).to(tl.int64) * (tl.cast(x[1], tl.uint32) * 2).to(tl.int64)
        rows = (start.to(tl.pointer_type(tl.int8)) + offset).to(start.dtype)
    else:
        rows = start + node.to(tl.int64) * x[1]
    return tl.load(rows[:, None] + feature, is_node[:, None] & (feature < DIM), other=0.0)


@triton.jit
def gather_rows(
    x: tl.tuple, node: tl.tensor, head: tl.tensor, is_slot: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    if len(head.shape) == 0:
        return load_rows(x, node, head, is_slot, DIM, BLOCK)
    else:
        # Loaded as [slots, width], so that a warp's threads lie along the width, and sums over slots stay in a thread.
        HEADS: tl.constexpr = head.shape[0]
        place = tl.arange(0, HEADS * BLOCK)
        offset = tl.minimum(tl.min(head, 0) + place // BLOCK, tl.max(head, 0)) * x[2] + place % BLOCK
        is_feature = place % BLOCK < DIM
        rows = x[0] + node.to(tl.int64) * x[1]
        tile = tl.load(rows[:, None] + offset[None, :], is_slot[:, None] & is_feature[None, :], other=0.0)
        return tl.permute(tl.reshape(tile, [node.shape[0], HEADS, BLOCK]), (1, 0, 2))


@triton.jit
def gather_numbers(x: tl.tensor, node: tl.tensor, heads: tl.tensor, head: tl.tensor, is_slot: tl.tensor) -> tl.tensor:
    """The slots' entries of a `[nodes, heads]`, in a form that broadcasts over the tile."""
    at = node.to(tl.int64) * heads
    if len(head.shape) == 0:
        return tl.load(x + (at + head), is_slot, other=0.0)[None, :]
    else:
        return tl.load(x + (at[None, :] + head[:, None]), is_slot[None, :], other=0.0)


@triton.jit
def store_rows(
    x: tl.tensor, out: tl.tensor, partials: tl.tensor, part: tl.tensor, node: tl.tensor, is_node: tl.tensor,
    heads: tl.tensor, head: tl.tensor, DIM: tl.constexpr
) -> None:
    """Stores a whole window's rows in `out`, and those of a part in `partials`."""
    feature = tl.arange(0, x.shape[1])[None, :]
    mask = is_node[:, None] & (feature < DIM)
    if part < 0:
        store_narrow(out + (node.to(tl.int64) * heads + head)[:, None] * DIM + feature, x, mask)
    else:
        tl.store(partials + part_rows(part, node, heads, head)[:, None] * DIM + feature, x, mask)


@triton.jit
def store_result(
    x: tl.tensor, result: tl.tuple, node: tl.tensor, heads: tl.tensor, head: tl.tensor, feature: tl.tensor,
    mask: tl.tensor, DIM: tl.constexpr
) -> None:
    """`result` is a pointer, and may go on with an addend and its node stride. `node` is int64."""
    if len(result) > 1:
        x += tl.load(result[1] + node * result[2] + head * DIM + feature, mask, other=0.0)
    store_narrow(result[0] + (node * heads + head) * DIM + feature, x, mask)


@triton.jit
def part_rows(part: tl.tensor, node: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Scratch is `[partials * 16, heads, ...]`. These count along its first two axes."""
    lane = tl.arange(0, WINDOW_ROWS) if len(head.shape) == 0 else node % WINDOW_ROWS
    return (part.to(tl.int64) * WINDOW_ROWS + lane) * heads + head


@triton.jit
def dots(own: tl.tensor, gathered: tl.tensor) -> tl.tensor:
    """own @ gathered.T. On tensor cores, three tf32 products stand for one in float32."""
    if len(gathered.shape) == 3:
        return tl.sum(own[:, None, :] * gathered, 2)
    elif own.dtype == tl.float32:
        return tl.dot(own, tl.trans(gathered), input_precision="tf32x3")
    else:
        return dot(own, tl.trans(gathered), None)


@triton.jit
def add_weighted(
    acc: tl.tensor, rescale: tl.tensor, weights: tl.tensor, gathered: tl.tensor, PRECISE: tl.constexpr
) -> tl.tensor:
    """sums * decay + weights @ gathered. If `PRECISE`, weights enter as two 16-bit numbers."""
    if len(gathered.shape) == 3:
        return tl.fma(acc, rescale, tl.sum(weights[:, :, None] * gathered, 1))
    elif gathered.dtype == tl.float32:
        # Tensor cores truncate as they add, which over a long window would show in float32.
        return tl.fma(acc, rescale, tl.dot(weights, gathered, input_precision="tf32x3"))
    else:
        rounded = narrow(weights, gathered.dtype)
        acc *= rescale
        if PRECISE:
            acc = dot(narrow(weights - widen(rounded), gathered.dtype), gathered, acc)
        return dot(rounded, gathered, acc)


@triton.jit
def start_sums(own: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Sums of 0 in the shape of `own`, and the unit in which each row of them counts."""
    UNIT: tl.constexpr = _SMALLEST_UNIT if own.dtype == tl.float16 else 1.0
    return tl.full(own.shape, 0.0, tl.float32), tl.full([own.shape[0], 1], UNIT, tl.float32)


@triton.jit
def accumulate(acc: tl.tensor, unit: tl.tensor, weights: tl.tensor, gathered: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds weights @ gathered. Gradients have any size, so for float16 the unit follows them."""
    if gathered.dtype == tl.float16:
        needed = tl.max(tl.abs(weights), 1, keep_dims=True) / _FLOAT16_TOP
        new_unit = tl.maximum(unit, needed)
        inverse = 1 / new_unit
        rescale = tl.where(new_unit == unit, 1.0, unit * inverse)
        return add_weighted(acc, rescale, weights * inverse, gathered, True), new_unit
    else:
        return add_weighted(acc, 1.0, weights, gathered, True), unit
