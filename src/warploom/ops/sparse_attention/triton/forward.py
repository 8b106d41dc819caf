"""The forward pass. A program takes one head of one piece, with an online softmax over its steps.

A step gathers the keys and values of its slots, scores them, and sums the values on tensor cores. If `out` is wider
than q, it is meant for the backward pass, and the weights are not rounded either.

In the row-wise schedule, a program takes `BLOCK_H` heads of a piece, one row after another, without tensor cores.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention.triton import tiles
from warploom.ops.sparse_attention.triton.preprocess import WINDOW_ROWS
from warploom.ops.sparse_attention.triton.step import VARYING, score_step
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.softmax import FLOAT16_LIFT, LOWEST, online_softmax
from warploom.runtime.gpu_kernel import gpu_kernel


@gpu_kernel(*VARYING, "partial_lse", "all_scores")
def _attend_windows(
    q: tl.tuple, k: tl.tuple, v: tl.tuple | None, slots: tl.tuple, pieces: tl.tensor, numbering: tl.tuple | None,
    bias: tl.tuple | None, dropout: tl.tuple | None, att: tl.tuple | None, features: tl.tuple | None, scale: float,
    nodes: tl.tensor, heads: tl.tensor, lse: tl.tensor, out: tl.tensor, partials: tl.tensor, partial_lse: tl.tensor,
    all_scores: tl.tensor | None, copy: tl.tuple | None, SCORE: tl.constexpr, HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_H: tl.constexpr
) -> None:
    pdl_sync(LAUNCH_EARLY=False)

    piece = tiles.find_piece(pieces, slots, nodes, heads, None, BLOCK_H)
    if piece[4] < 0:
        return
    if BLOCK_H is not None:
        bounds = tiles.row_bounds(piece, slots)
        for lane in range(WINDOW_ROWS):
            _attend_rows(
                tiles.find_row(piece, bounds, lane, nodes, heads, BLOCK_H), None, q, k, v, slots, numbering, bias,
                dropout, att, features, scale, heads, lse, out, partials, partial_lse, all_scores, copy, SCORE,
                HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
            )
    else:
        result = _attend_rows(
            piece, None, q, k, v, slots, numbering, bias, dropout, att, features, scale, heads, lse, out, partials,
            partial_lse, all_scores, copy, SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        if not tiles.is_finite(result):
            for alone in tl.range(WINDOW_ROWS, disable_licm=True):
                _attend_rows(
                    tiles.find_piece(pieces, slots, nodes, heads, alone, None), alone, q, k, v, slots, numbering, bias,
                    dropout, att, features, scale, heads, lse, out, partials, partial_lse, all_scores, copy, SCORE,
                    HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, 16
                )


@triton.jit
def _attend_rows(
    piece: tl.tuple, alone: tl.tensor | None, q: tl.tuple, k: tl.tuple, v: tl.tuple | None, slots: tl.tuple,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, att: tl.tuple | None,
    features: tl.tuple | None, scale: float, heads: tl.tensor, lse: tl.tensor, out: tl.tensor, partials: tl.tensor,
    partial_lse: tl.tensor, all_scores: tl.tensor | None, copy: tl.tuple | None, SCORE: tl.constexpr,
    HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_N: tl.constexpr
) -> tl.tensor:
    PRECISE: tl.constexpr = out.dtype.element_ty == tl.float32
    LIFT: tl.constexpr = FLOAT16_LIFT if k[0].dtype.element_ty == tl.float16 else 1.0
    head, row, is_row, first, end, part = piece
    queries = tiles.load_rows(q, row, head, is_row, HEAD_DIM, BLOCK_D)
    row_max = tl.full(row.shape, LOWEST, tl.float32)
    row_sum = tl.full(row.shape, 0.0, tl.float32)
    acc = tl.full([row.shape[0], BLOCK_DV], 0.0, tl.float32)
    for start in range(first, end, BLOCK_N):
        _, _, is_edge, edge, _, values, scores, _, _ = score_step(
            slots, numbering, start, end, alone, head, row, is_row, queries, q, k, v, bias, att, features, scale, False,
            SCORE, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        if all_scores is not None:
            tiles.store_edges(all_scores, edge, heads, head, scores / LOG2_E, is_edge)
        scores = tl.where(is_edge, scores, -float("inf"))
        weights, rescale, row_max, row_sum = online_softmax(scores, row_max, row_sum)
        if dropout is not None:
            weights = tl.where(tiles.is_kept(dropout, edge, heads, head), weights, 0.0)
        acc = tiles.add_weighted(acc, tiles.over_features(rescale, head), weights * LIFT, values, PRECISE)

    is_empty = tiles.over_features(row_sum, head) == 0
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    factor = 1 / (row_sum * LIFT)
    if dropout is not None:
        factor *= dropout[2]
    result = tl.where(is_empty, 0.0, acc * tiles.over_features(factor, head))
    tiles.store_rows(result, out, partials, part, row, is_row, heads, head, VALUE_DIM)
    if part < 0:
        tl.store(lse + row.to(tl.int64) * heads + head, row_max + tl.log2(row_sum), is_row)
        if copy is not None:
            feature = tl.arange(0, BLOCK_DV)[None, :]
            is_stored = is_row[:, None] & (feature < VALUE_DIM)
            tiles.store_result(
                result, copy,
                row.to(tl.int64)[:, None], heads, tiles.tile_heads(head), feature, is_stored, VALUE_DIM
            )
    else:
        tl.store(partial_lse + tiles.part_rows(part, row, heads, head), row_max + tl.log2(row_sum), is_row)
    return result
