"""The backward pass, in two kernels that each compute the weights again from the saved LSEs.

A score's gradient is `weight * (the weight's gradient - the row's mean of those)`. The first kernel takes the mask's
pieces, and sums over a row's edges for q. The second takes the transposed mask's, and sums over a column's edges for k
and v. Nothing is added atomically.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention.triton import tiles
from warploom.ops.sparse_attention.triton.preprocess import WINDOW_ROWS
from warploom.ops.sparse_attention.triton.scores import DOT, GAT, add_gradients, finish_gradient, slopes, store_share
from warploom.ops.sparse_attention.triton.step import VARYING, score_step
from warploom.primitives.gpu.arithmetic import load_wide, widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_VARYING = (*VARYING, "delta", "scores_grad", "shares")


@gpu_kernel(*_VARYING, "bias_grad", "all_weights")
def _row_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple | None, slots: tl.tuple, pieces: tl.tensor, numbering: tl.tuple | None,
    bias: tl.tuple | None, dropout: tl.tuple | None, att: tl.tuple | None, features: tl.tuple | None, scale: float,
    nodes: tl.tensor, heads: tl.tensor, lse: tl.tensor, out_grad: tl.tuple, delta: tl.tensor,
    scores_grad: tl.tensor | None, shares: tl.tuple | None, out: tl.tuple, q_grad: tl.tensor, partials: tl.tensor,
    bias_grad: tl.tensor | None, all_weights: tl.tensor | None, SCORE: tl.constexpr, HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_H: tl.constexpr
) -> None:
    """Also fills `delta`, for which the pieces of a cut window all write the same, and the weights after dropout."""
    pdl_sync(LAUNCH_EARLY=False)

    piece = tiles.find_piece(pieces, slots, nodes, heads, None, BLOCK_H)
    if piece[4] < 0:
        return
    if BLOCK_H is not None:
        bounds, share = tiles.row_bounds(piece, slots), tl.full([BLOCK_H, BLOCK_D], 0.0, tl.float32)
        for lane in range(WINDOW_ROWS):
            share += _sum_rows(
                tiles.find_row(piece, bounds, lane, nodes, heads, BLOCK_H), None, q, k, v, slots, numbering, bias,
                dropout, att, features, scale, heads, lse, out_grad, delta, scores_grad, out, q_grad, partials,
                bias_grad, all_weights, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
            )[1]
        store_share(shares, share, piece, heads, HEAD_DIM)
    else:
        result, share = _sum_rows(
            piece, None, q, k, v, slots, numbering, bias, dropout, att, features, scale, heads, lse, out_grad, delta,
            scores_grad, out, q_grad, partials, bias_grad, all_weights, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV,
            BLOCK_N
        )
        store_share(shares, tl.sum(share, 0, keep_dims=True), piece, heads, HEAD_DIM)
        if SCORE == DOT:  # The others' sums multiply no NaN by 0.
            if not tiles.is_finite(result):
                for alone in tl.range(WINDOW_ROWS, disable_licm=True):
                    _sum_rows(
                        tiles.find_piece(pieces, slots, nodes, heads, alone, None), alone, q, k, v, slots, numbering,
                        bias, dropout, att, features, scale, heads, lse, out_grad, delta, scores_grad, out, q_grad,
                        partials, bias_grad, all_weights, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, 16
                    )


@triton.jit
def _sum_rows(
    piece: tl.tuple, alone: tl.tensor | None, q: tl.tuple, k: tl.tuple, v: tl.tuple | None, slots: tl.tuple,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, att: tl.tuple | None,
    features: tl.tuple | None, scale: float, heads: tl.tensor, lse: tl.tensor, out_grad: tl.tuple, delta: tl.tensor,
    scores_grad: tl.tensor | None, out: tl.tuple, q_grad: tl.tensor, partials: tl.tensor, bias_grad: tl.tensor | None,
    all_weights: tl.tensor | None, SCORE: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives sums that show a NaN, and the rows' shares of the gradient of `att`."""
    head, row, is_row, first, end, part = piece
    at = row.to(tl.int64) * heads + head
    queries = tiles.load_rows(q, row, head, is_row, HEAD_DIM, BLOCK_D)
    upstream = tiles.load_rows(out_grad, row, head, is_row, VALUE_DIM, BLOCK_DV)
    mean = tl.sum(widen(upstream) * tiles.load_rows(out, row, head, is_row, VALUE_DIM, BLOCK_DV), 1)
    tl.store(delta + at, mean, is_row)
    log = tl.load(lse + at, is_row, other=0.0)
    acc, unit = tiles.start_sums(queries)
    totals = tl.full(row.shape, 0.0, tl.float32)
    for start in range(first, end, BLOCK_N):
        _, _, is_edge, edge, keys, values, scores, arguments, _ = score_step(
            slots, numbering, start, end, alone, head, row, is_row, queries, q, k, v, bias, att, features, scale, False,
            SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        kept, grads = _score_gradients(
            tl.exp2(scores - log[:, None]), tiles.dots(upstream, values), mean[:, None], arguments, is_edge, edge,
            dropout, scores_grad, scale, heads, head, SCORE
        )
        if bias_grad is not None:
            tiles.store_edges(bias_grad, edge, heads, head, grads, is_edge)
        if all_weights is not None:
            tiles.store_edges(all_weights, edge, heads, head, kept, is_edge)
        acc, unit, totals = add_gradients((acc, unit, totals), grads, keys, arguments, SCORE)
    result, share = finish_gradient((acc, unit, totals), queries, att, scale, head, SCORE, HEAD_DIM)
    tiles.store_rows(result, q_grad, partials, part, row, is_row, heads, head, HEAD_DIM)
    return acc, share


@gpu_kernel(*_VARYING)
def _column_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple | None, slots: tl.tuple, pieces: tl.tensor, numbering: tl.tuple | None,
    bias: tl.tuple | None, dropout: tl.tuple | None, att: tl.tuple | None, features: tl.tuple | None, scale: float,
    nodes: tl.tensor, heads: tl.tensor, lse: tl.tensor, out_grad: tl.tuple, delta: tl.tensor,
    scores_grad: tl.tensor | None, shares: tl.tuple | None, k_grad: tl.tensor, k_parts: tl.tensor,
    v_grad: tl.tensor | None, v_parts: tl.tensor | None, SCORE: tl.constexpr, HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_H: tl.constexpr
) -> None:
    """Its tiles are transposed: keys by a step's queries."""
    pdl_sync(LAUNCH_EARLY=False)

    piece = tiles.find_piece(pieces, slots, nodes, heads, None, BLOCK_H)
    if piece[4] < 0:
        return
    if BLOCK_H is not None:
        bounds, share = tiles.row_bounds(piece, slots), tl.full([BLOCK_H, BLOCK_D], 0.0, tl.float32)
        for lane in range(WINDOW_ROWS):
            share += _sum_columns(
                tiles.find_row(piece, bounds, lane, nodes, heads, BLOCK_H), None, q, k, v, slots, numbering, bias,
                dropout, att, features, scale, heads, lse, out_grad, delta, scores_grad, k_grad, k_parts, v_grad,
                v_parts, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
            )[1]
        store_share(shares, share, piece, heads, HEAD_DIM)
    else:
        result, share = _sum_columns(
            piece, None, q, k, v, slots, numbering, bias, dropout, att, features, scale, heads, lse, out_grad, delta,
            scores_grad, k_grad, k_parts, v_grad, v_parts, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        store_share(shares, tl.sum(share, 0, keep_dims=True), piece, heads, HEAD_DIM)  # It multiplies no NaN by 0.
        if not tiles.is_finite(result):
            for alone in tl.range(WINDOW_ROWS, disable_licm=True):
                _sum_columns(
                    tiles.find_piece(pieces, slots, nodes, heads, alone, None), alone, q, k, v, slots, numbering, bias,
                    dropout, att, features, scale, heads, lse, out_grad, delta, scores_grad, k_grad, k_parts, v_grad,
                    v_parts, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, 16
                )


@triton.jit
def _sum_columns(
    piece: tl.tuple, alone: tl.tensor | None, q: tl.tuple, k: tl.tuple, v: tl.tuple | None, slots: tl.tuple,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, att: tl.tuple | None,
    features: tl.tuple | None, scale: float, heads: tl.tensor, lse: tl.tensor, out_grad: tl.tuple, delta: tl.tensor,
    scores_grad: tl.tensor | None, k_grad: tl.tensor, k_parts: tl.tensor, v_grad: tl.tensor | None,
    v_parts: tl.tensor | None, SCORE: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Gives what `_sum_rows` does."""
    head, column, is_column, first, end, part = piece
    keys = tiles.load_rows(k, column, head, is_column, HEAD_DIM, BLOCK_D)
    values = keys if v is None else tiles.load_rows(v, column, head, is_column, VALUE_DIM, BLOCK_DV)
    k_sums, k_unit = tiles.start_sums(keys)
    v_sums, v_unit = tiles.start_sums(values)
    totals = tl.full(column.shape, 0.0, tl.float32)
    for start in range(first, end, BLOCK_N):
        row, is_slot, is_edge, edge, queries, upstream, scores, arguments, projected = score_step(
            slots, numbering, start, end, alone, head, column, is_column, keys, k, q, out_grad, bias, att, features,
            scale, True, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        log = tiles.gather_numbers(lse, row, heads, head, is_slot)
        mean = tiles.gather_numbers(delta, row, heads, head, is_slot)
        dots = tiles.dots(values, upstream)
        if SCORE == DOT and features is not None:
            dots += tl.sum(projected * upstream, 1)[None, :]
        kept, grads = _score_gradients(
            tl.exp2(scores - log), dots, mean, arguments, is_edge, edge, dropout, scores_grad, scale, heads, head, SCORE
        )
        v_sums, v_unit = tiles.accumulate(v_sums, v_unit, kept, upstream)
        k_sums, k_unit, totals = add_gradients((k_sums, k_unit, totals), grads, queries, arguments, SCORE)
    k_sums, share = finish_gradient((k_sums, k_unit, totals), keys, att, scale, head, SCORE, HEAD_DIM)
    v_sums *= v_unit
    if v is None:
        k_sums += v_sums
    else:
        tiles.store_rows(v_sums, v_grad, v_parts, part, column, is_column, heads, head, VALUE_DIM)
    tiles.store_rows(k_sums, k_grad, k_parts, part, column, is_column, heads, head, HEAD_DIM)
    return tl.sum(k_sums * 0, 1) + tl.sum(v_sums * 0, 1), share


@triton.jit
def _score_gradients(
    weights: tl.tensor, dots: tl.tensor, mean: tl.tensor, arguments: tl.tensor, is_edge: tl.tensor, edge: tl.tensor,
    dropout: tl.tuple | None, scores_grad: tl.tensor | None, scale: float, heads: tl.tensor, head: tl.tensor,
    SCORE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The weights after dropout, and the scores' gradients. GAT's are those of LeakyReLU's arguments."""
    kept = weights
    if dropout is not None:
        factors = tl.where(tiles.is_kept(dropout, edge, heads, head), dropout[2], 0.0)
        kept, dots = weights * factors, dots * factors
    grads = weights * (dots - mean)
    if scores_grad is not None:
        grads += load_wide(scores_grad + tl.broadcast_to(edge * heads + tiles.tile_heads(head), is_edge.shape), is_edge)
    if SCORE == GAT:
        grads *= slopes(arguments, scale)
    return tl.where(is_edge, kept, 0.0), tl.where(is_edge, grads, 0.0)
