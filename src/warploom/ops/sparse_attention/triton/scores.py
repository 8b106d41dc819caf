"""A tile's scores, and what their gradients multiply. This is all that differs between the kinds in `call`.

`own` are the tile's rows of q or k, and `gathered` the slots' rows of the other. `att` is a pair of pointers in the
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
        factors = tiles.over_slots(load_att(att[1], head, DIM, own.shape[1]), gathered)
        sums = of_own[:, None] + tiles.sum_features(widen(gathered) * factors)
        if bias is not None:
            sums += bias
        return sums * slopes(sums, scale) * LOG2_E, sums
    else:
        sums = widen(gathered) + extra
        factors = tiles.over_slots(load_att(att[0], head, DIM, own.shape[1]), gathered)
        scores = tiles.sum_features(sums * slopes(sums, scale) * factors) * LOG2_E
        return tl.broadcast_to(scores, (own.shape[0], scores.shape[1])), sums


@triton.jit
def slopes(sums: tl.tensor, negative_slope: float) -> tl.tensor:
    return tl.where(sums > 0, 1.0, negative_slope)


@triton.jit
def load_att(att: tl.tensor, head: tl.tensor, DIM: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    feature = tl.arange(0, BLOCK)[None, :]
    return tl.load(att + tiles.tile_heads(head) * DIM + feature, feature < DIM, other=0.0)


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
        totals += tl.sum(grads, 1)
        if SCORE == GATV2:
            acc, unit = tiles.accumulate(acc, unit, grads, narrow(tl.where(arguments > 0, 1.0, 0.0), gathered.dtype))
    return acc, unit, totals


@triton.jit
def finish_gradient(
    sums: tl.tuple, own: tl.tensor, att: tl.tuple, scale: float, head: tl.tensor, SCORE: tl.constexpr, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The gradient of `own`, and each of its rows' share of that of `att`. For DOT the second is a stand-in."""
    acc, unit, totals = sums
    if SCORE == DOT:
        return acc * (unit * scale), acc
    else:
        totals = tiles.over_features(totals, head)
        if SCORE == GAT:
            acc += totals
        else:
            acc = acc * (unit * (1 - scale)) + totals * scale
        share = tl.where(acc == 0, 0.0, acc * widen(own))  # A node without edges may hold anything.
        return acc * load_att(att[0], head, DIM, own.shape[1]), share


@triton.jit
def store_share(
    shares: tl.tuple | None, share: tl.tensor, piece: tl.tuple, heads: tl.tensor, DIM: tl.constexpr
) -> None:
    """Stores a piece's share of the gradient of `att`, which has a row for each of the program's heads.

    `shares` is a pointer to zeros, this side's first row there, and a length that only a window's last piece falls
    short of. With that, a piece's window and first slot give it a row of its own, the same in every run.
    """
    if shares is not None:
        first_head, node, _, first, _, _ = piece
        head, feature = first_head + tl.arange(0, share.shape[0])[:, None], tl.arange(0, share.shape[1])[None, :]
        place = shares[1].to(tl.int64) + tl.min(node, 0) // WINDOW_ROWS + first // shares[2]
        tl.store(shares[0] + (place * heads + head) * DIM + feature, share, (head < heads) & (feature < DIM))
