"""One step of a piece, as all three kernels start it: the slots, their nodes' rows, and the tile's scores."""

import triton
import triton.language as tl

from warploom.ops.sparse_attention.triton import tiles
from warploom.ops.sparse_attention.triton.preprocess import WINDOW_ROWS
from warploom.ops.sparse_attention.triton.scores import GATV2, project, score_tile
from warploom.primitives.gpu.arithmetic import load_wide, widen

# The kernels' shared arguments that must compile nothing new.
VARYING = ("slots", "pieces", "bias", "dropout", "att", "features", "nodes", "heads", "lse")


@triton.jit
def score_step(
    slots: tl.tuple, numbering: tl.tuple, start: tl.tensor, end: tl.tensor, alone: tl.tensor | None, head: tl.tensor,
    own_node: tl.tensor, is_own: tl.tensor, own: tl.tensor, own_x: tl.tuple, a: tl.tuple, b: tl.tuple | None,
    bias: tl.tuple | None, att: tl.tuple | None, features: tl.tuple | None, scale: float, TRANSPOSED: tl.constexpr,
    SCORE: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_N: tl.constexpr
) -> tl.tuple:
    """`own` holds the tile's rows of `own_x`. The slots' rows of `a` score against them. A missing `b` is `a`.

    `numbering` is None if nothing needs the edges' numbers.

    It gives each slot's node and whether it is there; the tile's edges and their numbers; the rows of a and b; the
    results of `score_tile`; and the projected features. DOT adds those to the keys and values, if it gathers them.
    What a call has no use for is a stand-in.
    """
    ROW_WISE: tl.constexpr = len(head.shape) == 1
    slot = start + tl.arange(0, BLOCK_N)
    is_slot = slot < end
    node = tl.load(slots[0] + slot, is_slot, other=0)
    if ROW_WISE:
        is_edge = is_own[:, None] & is_slot[None, :]
    else:
        rows = tl.load(slots[1] + slot, is_slot, other=0)
        if alone is not None:
            rows &= 1 << alone
            is_slot = rows != 0
        is_edge = rows[None, :] & (1 << tl.arange(0, WINDOW_ROWS)[:, None]) != 0
    a_rows = tiles.gather_rows(a, node, head, is_slot, HEAD_DIM, BLOCK_D)
    b_rows = a_rows if b is None else tiles.gather_rows(b, node, head, is_slot, VALUE_DIM, BLOCK_DV)

    if numbering is None:
        edge = node
    elif len(numbering) == 1:
        number = tl.load(numbering[0] + slot, is_slot, other=0).to(tl.int64)
        edge = number[None, :]
    else:
        edge = tiles.number_edges(numbering, slots, start, is_slot, is_edge)
    if bias is None:
        biases = None
    else:
        places = bias[0] + tiles.tile_heads(head) + edge * bias[1]
        biases = load_wide(places, is_slot[None, :] if len(numbering) == 1 else is_edge)
    projected = a_rows if features is None else project(features, number, is_slot, head, HEAD_DIM, BLOCK_D)

    if SCORE == GATV2 and ROW_WISE:
        extra = own[:, None, :]
    elif SCORE == GATV2:
        lane = (rows.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127  # Of its one bit.
        extra = widen(tiles.load_rows(own_x, tl.min(own_node, 0) + lane, head, is_slot, HEAD_DIM, BLOCK_D))
        if features is not None:
            extra += projected
    elif features is not None and TRANSPOSED:
        extra = projected
    else:
        extra = None
        if features is not None:
            a_rows, b_rows = a_rows + projected, b_rows + projected
    scores, arguments = score_tile(own, a_rows, extra, biases, att, scale, head, SCORE, HEAD_DIM)
    return node, is_slot, is_edge, edge, a_rows, b_rows, scores, arguments, projected
