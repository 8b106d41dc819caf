"""A tile's scores, and what their gradients multiply. This is all that differs between the kinds in `call`.

`own` are the window's rows of q or k, and `gathered` the slots' rows of the other. `att` is a pair of pointers in the
same order, or None for DOT.
`features` is `(edge_attr, edge_weight, F)`. All but plain DOT needs a slot for each edge.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention import call
from warploom.ops.sparse_attention.triton import tiles
from warploom.ops.sparse_attention.triton.preprocess import WINDOW_ROWS
from warploom.primitives.gpu.arithmetic import LOG2_E, narrow, widen

DOT, GAT, GATV2 = tl.constexpr(call.DOT), tl.constexpr(call.GAT), tl.constexpr(call.GATV2)
BLOCK_F = tl.constexpr(16)


@triton.jit
def score_tile(
    own: tl.tensor, gathered: tl.tensor, extra: tl.tensor | None, bias: tl.tensor | None, att: tl.tuple, scale: float,
    head: tl.tensor, SCORE: tl.constexpr, DIM: tl.constexpr
) -> tl.tuple:
    """The scores as logs to base 2, and LeakyReLU's arguments: a tile for GAT, and a row for each slot for GATV2.

    `extra` has a row for each slot: for DOT its projected features, and for GATV2 all that adds to `gathered`.
    """
    if SCORE == DOT:
        scores = tiles.dots(own, gathered) * (scale * LOG2_E)
        if extra is not None:
            scores += tl.sum(extra * gathered, 1)[None, :] * (scale * LOG2_E)
        if bias is not None:
            scores += bias * LOG2_E
        return scores, scores
    elif SCORE == GAT:
        of_own = tl.sum(widen(own) * load_att(att[0], head, DIM, own.shape[1]), 1)
        of_slots = tl.sum(widen(gathered) * load_att(att[1], head, DIM, own.shape[1]), 1)
        sums = of_own[:, None] + of_slots[None, :]
        if bias is not None:
            sums += bias
        return sums * slopes(sums, scale) * LOG2_E, sums
    else:
        sums = widen(gathered) + extra
        scores = tl.sum(sums * slopes(sums, scale) * load_att(att[0], head, DIM, own.shape[1]), 1) * LOG2_E
        return tl.broadcast_to(scores[None, :], (WINDOW_ROWS, gathered.shape[0])), sums


@triton.jit
def slopes(sums: tl.tensor, negative_slope: float) -> tl.tensor:
    return tl.where(sums > 0, 1.0, negative_slope)


@triton.jit
def load_att(att: tl.tensor, head: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, BLOCK)[None, :]
    return tl.load(att + head * DIM + feature, feature < DIM, other=0.0)


@triton.jit
def project(
    features: tl.tuple, edge: tl.tensor, is_edge: tl.tensor, head: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """One head of `edge_weight @ edge_attr` for each of these edges."""
    projected = tl.full([edge.shape[0], BLOCK], 0.0, tl.float32)
    for first in tl.range(0, features[2], BLOCK_F, num_stages=1):
        attr, weight = load_features(features, first, edge, is_edge, head, DIM, BLOCK)
        projected += tiles.dots(attr, weight)
    return projected


@triton.jit
def load_features(
    features: tl.tuple, first: tl.tensor, edge: tl.tensor, is_edge: tl.tensor, head: tl.tensor, DIM: tl.constexpr,
    BLOCK: tl.constexpr
) -> tl.tuple:
    """Some columns of the edges' rows of `edge_attr`, and of a head's rows of `edge_weight`."""
    column, row = first + tl.arange(0, BLOCK_F)[None, :], tl.arange(0, BLOCK)[:, None]
    is_column = column < features[2]
    attr = tl.load(features[0] + edge[:, None] * features[2] + column, is_edge[:, None] & is_column, other=0.0)
    return attr, tl.load(features[1] + (head * DIM + row) * features[2] + column, (row < DIM) & is_column, other=0.0)


@triton.jit
def add_gradients(
    sums: tl.tuple, grads: tl.tensor, gathered: tl.tensor, arguments: tl.tensor, SCORE: tl.constexpr
) -> tl.tuple:
    """Adds a tile of score gradients to `(acc, unit, totals)`, which `finish_gradient` reads.

    GATV2's product is with 1 where LeakyReLU's argument is positive, and else 0. That is exact in any dtype.
    """
    acc, unit, totals = sums
    if SCORE == DOT:
        acc, unit = tiles.accumulate(acc, unit, grads, gathered)
    else:
        totals += tl.sum(grads, 1, keep_dims=True)
        if SCORE == GATV2:
            acc, unit = tiles.accumulate(acc, unit, grads, narrow(tl.where(arguments > 0, 1.0, 0.0), gathered.dtype))
    return acc, unit, totals


@triton.jit
def finish_gradient(
    sums: tl.tuple, own: tl.tensor, att: tl.tuple, shares: tl.tuple, node: tl.tensor, first: tl.tensor, scale: float,
    heads: tl.tensor, head: tl.tensor, alone: tl.tensor | None, SCORE: tl.constexpr, DIM: tl.constexpr
) -> tl.tensor:
    """The gradient of `own`. It stores the piece's share of that of `att`.

    `shares` is a pointer to zeros, this side's first row there, and a length that only a window's last piece falls
    short of. With that, a piece's window and first slot give it a row of its own, the same in every run.
    """
    acc, unit, totals = sums
    if SCORE == DOT:
        return acc * (unit * scale)
    else:
        if SCORE == GAT:
            acc += totals
        else:
            acc = acc * (unit * (1 - scale)) + totals * scale
        if alone is None:  # These sums multiply no NaN by 0, so the first attempt has them right.
            feature = tl.arange(0, own.shape[1])
            share = tl.sum(tl.where(acc == 0, 0.0, acc * widen(own)), 0)  # A node without edges may hold anything.
            place = shares[1].to(tl.int64) + tl.min(node, 0) // WINDOW_ROWS + first // shares[2]
            tl.store(shares[0] + (place * heads + head) * DIM + feature, share, feature < DIM)
        return acc * load_att(att[0], head, DIM, own.shape[1])
