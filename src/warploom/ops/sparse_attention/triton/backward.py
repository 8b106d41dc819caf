"""The backward pass, in two kernels that each compute the weights again from the saved LSEs.

A score's gradient is `weight * (the weight's gradient - the row's mean of those)`. The first kernel takes the mask's
pieces, and sums over a row's edges for q. The second takes the transposed mask's, and sums over a column's edges for k
and v. Nothing is added atomically.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention.triton import tiles
from warploom.ops.sparse_attention.triton.preprocess import WINDOW_ROWS
from warploom.primitives.gpu.arithmetic import LOG2_E, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_VARYING = ("slots", "pieces", "bias", "dropout", "nodes", "heads", "lse", "delta")
_FLOAT16_TOP, _SMALLEST_UNIT = tl.constexpr(2.0**15), tl.constexpr(2.0**-100)


@gpu_kernel(*_VARYING, "bias_grad")
def _row_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, slots: tl.tuple, pieces: tl.tensor, numbering: tl.tuple | None,
    bias: tl.tuple | None, dropout: tl.tuple | None, scale: float, nodes: tl.tensor, heads: tl.tensor,
    out_grad: tl.tuple, lse: tl.tensor, delta: tl.tensor, out: tl.tuple, q_grad: tl.tensor, partials: tl.tensor,
    bias_grad: tl.tensor | None, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """Also fills `delta`. The pieces of a cut window all write the same values there."""
    pdl_sync(LAUNCH_EARLY=False)

    if tiles.find_piece(pieces, heads, None)[3] < 0:
        return
    if not tiles.is_finite(_sum_rows(pieces, None, q, k, v, slots, numbering, bias, dropout, scale, nodes, heads,
                                     out_grad, lse, delta, out, q_grad, partials, bias_grad, HEAD_DIM, VALUE_DIM,
                                     BLOCK_D, BLOCK_DV, BLOCK_N)):
        for alone in tl.range(WINDOW_ROWS, disable_licm=True):
            _sum_rows(
                pieces, alone, q, k, v, slots, numbering, bias, dropout, scale, nodes, heads, out_grad, lse, delta, out,
                q_grad, partials, bias_grad, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, 16
            )


@triton.jit
def _sum_rows(
    pieces: tl.tensor, alone: tl.tensor | None, q: tl.tuple, k: tl.tuple, v: tl.tuple, slots: tl.tuple,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, scale: float, nodes: tl.tensor,
    heads: tl.tensor, out_grad: tl.tuple, lse: tl.tensor, delta: tl.tensor, out: tl.tuple, q_grad: tl.tensor,
    partials: tl.tensor, bias_grad: tl.tensor | None, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    head, row, first, end, part = tiles.find_piece(pieces, heads, alone)
    is_row, at = tiles.own_rows(row, nodes, alone), row.to(tl.int64) * heads + head
    queries = tiles.load_rows(q, row, head, is_row, HEAD_DIM, BLOCK_D)
    upstream = tiles.load_rows(out_grad, row, head, is_row, VALUE_DIM, BLOCK_DV)
    mean = tl.sum(widen(upstream) * tiles.load_rows(out, row, head, is_row, VALUE_DIM, BLOCK_DV), 1)
    tl.store(delta + at, mean, is_row)
    log = tl.load(lse + at, is_row, other=0.0)
    acc, unit = _start_sums(BLOCK_D, queries.dtype)
    for start in range(first, end, BLOCK_N):
        _, is_slot, is_edge, keys, values = tiles.load_step(
            slots, start, end, alone, head, k, v, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        if numbering is not None:
            edge = tiles.number_edges(numbering, slots, start, is_slot, is_edge)

        scores = tiles.dots(queries, keys) * (scale * LOG2_E)
        if bias is not None:
            scores += tiles.load_bias(bias, edge, head, is_edge)
        grads = tiles.dots(upstream, values)
        if dropout is not None:
            grads *= tl.where(tiles.is_kept(dropout, edge, heads, head), dropout[2], 0.0)
        grads = tl.where(is_edge, tl.exp2(scores - log[:, None]) * (grads - mean[:, None]), 0.0)
        if bias_grad is not None:
            store_narrow(bias_grad + edge * heads + head, grads, is_edge)
        acc, unit = _accumulate(acc, unit, grads, keys)
    tiles.store_rows(acc * (unit * scale), q_grad, partials, part, row, is_row, heads, head, HEAD_DIM)
    return acc


@gpu_kernel(*_VARYING)
def _column_gradients(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, slots: tl.tuple, pieces: tl.tensor, numbering: tl.tuple | None,
    bias: tl.tuple | None, dropout: tl.tuple | None, scale: float, nodes: tl.tensor, heads: tl.tensor,
    out_grad: tl.tuple, lse: tl.tensor, delta: tl.tensor, k_grad: tl.tensor, k_parts: tl.tensor, v_grad: tl.tensor,
    v_parts: tl.tensor, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_N: tl.constexpr
) -> None:
    """Its tiles are transposed: 16 keys by a step's queries."""
    pdl_sync(LAUNCH_EARLY=False)

    if tiles.find_piece(pieces, heads, None)[3] < 0:
        return
    if not tiles.is_finite(_sum_columns(pieces, None, q, k, v, slots, numbering, bias, dropout, scale, nodes, heads,
                                        out_grad, lse, delta, k_grad, k_parts, v_grad, v_parts, HEAD_DIM, VALUE_DIM,
                                        BLOCK_D, BLOCK_DV, BLOCK_N)):
        for alone in tl.range(WINDOW_ROWS, disable_licm=True):
            _sum_columns(
                pieces, alone, q, k, v, slots, numbering, bias, dropout, scale, nodes, heads, out_grad, lse, delta,
                k_grad, k_parts, v_grad, v_parts, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, 16
            )


@triton.jit
def _sum_columns(
    pieces: tl.tensor, alone: tl.tensor | None, q: tl.tuple, k: tl.tuple, v: tl.tuple, slots: tl.tuple,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, scale: float, nodes: tl.tensor,
    heads: tl.tensor, out_grad: tl.tuple, lse: tl.tensor, delta: tl.tensor, k_grad: tl.tensor, k_parts: tl.tensor,
    v_grad: tl.tensor, v_parts: tl.tensor, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    head, column, first, end, part = tiles.find_piece(pieces, heads, alone)
    is_column = tiles.own_rows(column, nodes, alone)
    keys = tiles.load_rows(k, column, head, is_column, HEAD_DIM, BLOCK_D)
    values = tiles.load_rows(v, column, head, is_column, VALUE_DIM, BLOCK_DV)
    k_sums, k_unit = _start_sums(BLOCK_D, keys.dtype)
    v_sums, v_unit = _start_sums(BLOCK_DV, keys.dtype)
    for start in range(first, end, BLOCK_N):
        row, is_slot, is_edge, queries, upstream = tiles.load_step(
            slots, start, end, alone, head, q, out_grad, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        at = row.to(tl.int64) * heads + head
        log, mean = tl.load(lse + at, is_slot, other=0.0), tl.load(delta + at, is_slot, other=0.0)
        if numbering is not None:
            edge = tiles.number_edges(numbering, slots, start, is_slot, is_edge)

        scores = tiles.dots(keys, queries) * (scale * LOG2_E)
        if bias is not None:
            scores += tiles.load_bias(bias, edge, head, is_edge)
        weights = tl.where(is_edge, tl.exp2(scores - log[None, :]), 0.0)
        kept, grads = weights, tiles.dots(values, upstream)
        if dropout is not None:
            factors = tl.where(tiles.is_kept(dropout, edge, heads, head), dropout[2], 0.0)
            kept, grads = weights * factors, grads * factors
        grads = tl.where(is_edge, weights * (grads - mean[None, :]), 0.0)
        v_sums, v_unit = _accumulate(v_sums, v_unit, kept, upstream)
        k_sums, k_unit = _accumulate(k_sums, k_unit, grads, queries)
    k_sums, v_sums = k_sums * (k_unit * scale), v_sums * v_unit
    tiles.store_rows(k_sums, k_grad, k_parts, part, column, is_column, heads, head, HEAD_DIM)
    tiles.store_rows(v_sums, v_grad, v_parts, part, column, is_column, heads, head, VALUE_DIM)
    return tl.sum(k_sums * 0, 1) + tl.sum(v_sums * 0, 1)


@triton.jit
def _start_sums(BLOCK: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Sums of 0, and the unit in which each row of them counts."""
    UNIT: tl.constexpr = _SMALLEST_UNIT if dtype == tl.float16 else 1.0
    acc = tl.full([WINDOW_ROWS, BLOCK], 0.0, tl.float32)
    return acc, tl.full([WINDOW_ROWS, 1], UNIT, tl.float32)


@triton.jit
def _accumulate(acc: tl.tensor, unit: tl.tensor, weights: tl.tensor,
                gathered: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Adds weights @ gathered. Gradients have any size, so for float16 the unit follows them."""
    if gathered.dtype == tl.float16:
        needed = tl.max(tl.abs(weights), 1, keep_dims=True) / _FLOAT16_TOP
        new_unit = tl.maximum(unit, needed)
        inverse = 1 / new_unit
        rescale = tl.where(new_unit == unit, 1.0, unit * inverse)
        return tiles.add_weighted(acc, rescale, weights * inverse, gathered, True), new_unit
    else:
        return tiles.add_weighted(acc, 1.0, weights, gathered, True), unit
