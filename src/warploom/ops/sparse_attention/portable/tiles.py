"""What the kernels of both passes do with a tile: a window's 16 rows by a step's slots.

An input comes as `(pointer, node stride, head stride)`. Outputs and scratch are contiguous.
"""

import math

import triton
import triton.language as tl

from warploom.ops.sparse_attention import call
from warploom.ops.sparse_attention.portable.windows import PIECE_FIELDS, WINDOW_ROWS
from warploom.primitives.gpu.arithmetic import dot, load_wide, narrow, store_narrow, widen
from warploom.primitives.gpu.splitmix import GOLDEN, mix

LOG2_E = tl.constexpr(math.log2(math.e))
_DROPOUT_BITS = tl.constexpr(call.DROPOUT_BITS)


@triton.jit
def find_piece(pieces: tl.tensor, heads: tl.tensor) -> tl.tuple:
    """This program's head, its window's nodes, its first slot, its length and its part."""
    entry = pieces + tl.program_id(0) // heads * PIECE_FIELDS
    node = tl.load(entry) * WINDOW_ROWS + tl.arange(0, WINDOW_ROWS)
    head = (tl.program_id(0) % heads).to(tl.int64)
    return head, node, tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def load_slots(
    columns: tl.tensor, bits: tl.tensor, slot: tl.tensor, is_slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each slot's node, and which entries of the tile are edges."""
    rows = tl.load(bits + slot, is_slot, other=0)
    is_edge = (rows[None, :] >> tl.arange(0, WINDOW_ROWS)[:, None]) & 1 != 0
    return tl.load(columns + slot, is_slot, other=0), is_edge


@triton.jit
def number_edges(
    numbering: tl.tuple, bits: tl.tensor, slot: tl.tensor, is_slot: tl.tensor, is_edge: tl.tensor
) -> tl.tensor:
    """Each edge's place in the caller's order."""
    rows = tl.load(bits + slot, is_slot, other=0)
    above = rows[None, :] & ((1 << tl.arange(0, WINDOW_ROWS)[:, None]) - 1)
    above -= (above >> 1) & 0x5555  # These lines count its bits.
    above = (above & 0x3333) + ((above >> 2) & 0x3333)
    above = (above + (above >> 4)) & 0x0F0F
    above = (above + (above >> 8)) & 0x1F
    place = tl.load(numbering[0] + slot, is_slot, other=0)[None, :] + above
    return tl.load(numbering[1] + place, is_edge, other=0).to(tl.int64)


@triton.jit
def load_bias(bias: tl.tuple, edge: tl.tensor, head: tl.tensor, is_edge: tl.tensor) -> tl.tensor:
    """As a log to base 2."""
    return load_wide(bias[0] + head + edge * bias[1], is_edge) * LOG2_E


@triton.jit
def is_kept(dropout: tl.tuple, edge: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`dropout` is `(seed, threshold, gain)`."""
    word = mix(tl.load(dropout[0]).to(tl.uint64) + (edge * heads + head).to(tl.uint64) * GOLDEN)
    return (word >> (64 - _DROPOUT_BITS)).to(tl.int32) >= dropout[1]


@triton.jit
def load_rows(
    x: tl.tuple, node: tl.tensor, head: tl.tensor, is_node: tl.tensor, DIM: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    feature = tl.arange(0, BLOCK)[None, :]
    rows = x[0] + head * x[2] + node.to(tl.int64) * x[1]
    return tl.load(rows[:, None] + feature, is_node[:, None] & (feature < DIM), other=0.0)


@triton.jit
def store_rows(
    x: tl.tensor, out: tl.tensor, parts: tl.tensor, part: tl.tensor, node: tl.tensor,
    is_node: tl.tensor, heads: tl.tensor, head: tl.tensor, DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Stores a whole window's rows in `out`, and those of a part in `parts`."""
    feature = tl.arange(0, x.shape[1])[None, :]
    mask = is_node[:, None] & (feature < DIM)
    if part < 0:
        store_narrow(out + (node.to(tl.int64) * heads + head)[:, None] * DIM + feature, x, mask)
    else:
        tl.store(parts + part_rows(part, heads, head)[:, None] * DIM + feature, x, mask)


@triton.jit
def part_rows(part: tl.tensor, heads: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Scratch is `[parts * 16, heads, ...]`. These count along its first two axes."""
    return (part.to(tl.int64) * WINDOW_ROWS + tl.arange(0, WINDOW_ROWS)) * heads + head


@triton.jit
def dots(own: tl.tensor, gathered: tl.tensor) -> tl.tensor:
    """own @ gathered.T. Three tf32 products stand for one in float32."""
    if own.dtype == tl.float32:
        return tl.dot(own, tl.trans(gathered), input_precision="tf32x3")
    else:
        return dot(own, tl.trans(gathered), None)


@triton.jit
def add_weighted(
    sums: tl.tensor, decay: tl.tensor, weights: tl.tensor, gathered: tl.tensor,
    PRECISE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """sums * decay + weights @ gathered. If `PRECISE`, weights enter as two 16-bit numbers."""
    if gathered.dtype == tl.float32:
        # Tensor cores truncate as they add, which over a long window would show in float32.
        return tl.fma(sums, decay, tl.dot(weights, gathered, input_precision="tf32x3"))
    else:
        rounded = narrow(weights, gathered.dtype)
        sums *= decay
        if PRECISE:
            sums = dot(narrow(weights - widen(rounded), gathered.dtype), gathered, sums)
        return dot(rounded, gathered, sums)
