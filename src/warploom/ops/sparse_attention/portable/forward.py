"""The forward pass. A program takes one head of one piece, with an online softmax over its steps.

A step gathers the keys and values of its slots, and both products run on tensor cores. If `out`
is wider than q, it is meant for the backward pass, and the weights are not rounded either.
"""

import triton
import triton.language as tl

from warploom.ops.sparse_attention.portable import tiles
from warploom.ops.sparse_attention.portable.building import WINDOW_ROWS
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

# Weights are at most 1, and float16 drops those under 2 ** -25, of which a hub has enough to
# matter. This moves them to the top of its range.
_FLOAT16_LIFT = tl.constexpr(2.0**15)


@gpu_kernel("slots", "pieces", "bias", "dropout", "nodes", "heads", "logs", "part_logs")
def _attend_windows(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, slots: tl.tuple, pieces: tl.tensor,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, scale: float,
    nodes: tl.tensor, heads: tl.tensor, out: tl.tensor, logs: tl.tensor, parts: tl.tensor,
    part_logs: tl.tensor, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(LAUNCH_EARLY=False)

    if tiles.find_piece(pieces, heads, None)[3] < 0:
        return
    if not tiles.is_finite(
        _attend_rows(
            pieces,
            None,
            q,
            k,
            v,
            slots,
            numbering,
            bias,
            dropout,
            scale,
            nodes,
            heads,
            out,
            logs,
            parts,
            part_logs,
            HEAD_DIM,
            VALUE_DIM,
            BLOCK_D,
            BLOCK_DV,
            BLOCK_N,
        )
    ):
        for alone in tl.range(WINDOW_ROWS, disable_licm=True):
            _attend_rows(
                pieces,
                alone,
                q,
                k,
                v,
                slots,
                numbering,
                bias,
                dropout,
                scale,
                nodes,
                heads,
                out,
                logs,
                parts,
                part_logs,
                HEAD_DIM,
                VALUE_DIM,
                BLOCK_D,
                BLOCK_DV,
                16,
            )


@triton.jit
def _attend_rows(
    pieces: tl.tensor, alone: tl.tensor | None,
    q: tl.tuple, k: tl.tuple, v: tl.tuple, slots: tl.tuple,
    numbering: tl.tuple | None, bias: tl.tuple | None, dropout: tl.tuple | None, scale: float,
    nodes: tl.tensor, heads: tl.tensor, out: tl.tensor, logs: tl.tensor, parts: tl.tensor,
    part_logs: tl.tensor, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    PRECISE: tl.constexpr = out.dtype.element_ty == tl.float32
    LIFT: tl.constexpr = _FLOAT16_LIFT if v[0].dtype.element_ty == tl.float16 else 1.0
    head, row, first, end, part = tiles.find_piece(pieces, heads, alone)
    is_row = tiles.own_rows(row, nodes, alone)
    queries = tiles.load_rows(q, row, head, is_row, HEAD_DIM, BLOCK_D)
    top = tl.full([WINDOW_ROWS], -1e38, tl.float32)  # Finite, so that an empty row makes no NaN.
    mass = tl.full([WINDOW_ROWS], 0.0, tl.float32)
    sums = tl.full([WINDOW_ROWS, BLOCK_DV], 0.0, tl.float32)
    for start in range(first, end, BLOCK_N):
        _, is_slot, is_edge, keys, values = tiles.load_step(
            slots, start, end, alone, head, k, v, HEAD_DIM, VALUE_DIM, BLOCK_D, BLOCK_DV, BLOCK_N
        )
        if numbering is not None:
            edge = tiles.number_edges(numbering, slots, start, is_slot, is_edge)

        scores = tiles.dots(queries, keys) * (scale * LOG2_E)
        if bias is not None:
            scores += tiles.load_bias(bias, edge, head, is_edge)
        scores = tl.where(is_edge, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        top, mass = new_top, mass * decay + tl.sum(weights, 1)
        if dropout is not None:
            weights = tl.where(tiles.is_kept(dropout, edge, heads, head), weights, 0.0)
        sums = tiles.add_weighted(sums, decay[:, None], weights * LIFT, values, PRECISE)

    is_empty = mass == 0
    mass = tl.where(is_empty, 1.0, mass)
    factor = 1 / (mass * LIFT)
    if dropout is not None:
        factor *= dropout[2]
    result = tl.where(is_empty[:, None], 0.0, sums * factor[:, None])
    tiles.store_rows(result, out, parts, part, row, is_row, heads, head, VALUE_DIM)
    if part < 0:
        tl.store(logs + row.to(tl.int64) * heads + head, top + tl.log2(mass), is_row)
    else:
        tl.store(part_logs + tiles.part_rows(part, heads, head), top + tl.log2(mass), is_row)
    return result
