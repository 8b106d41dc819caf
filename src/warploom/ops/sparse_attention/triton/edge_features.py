"""The gradients of the edge features and of their weight, from what `_row_gradients` left for each edge.

A program takes a run of edges in the caller's order and a block of the features, one head after another. It sums the
weight's gradient over its edges, and the host adds up those sums. So no result depends on the order of the programs.
"""

import triton.language as tl

from warploom.ops.sparse_attention.triton import tiles
from warploom.ops.sparse_attention.triton.preprocess import load_ends
from warploom.ops.sparse_attention.triton.scores import BLOCK_F, DOT, load_att, load_features, project, slopes
from warploom.primitives.gpu.arithmetic import widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


@gpu_kernel("edges", "shape", "att", "features", "heads", "run", "score_grads", "weights", "sums", "attr_grad")
def _feature_gradients(
    q: tl.tuple, other: tl.tuple, edges: tl.tuple, shape: tl.tuple, att: tl.tensor | None, features: tl.tuple,
    scale: float, heads: tl.tensor, run: tl.tensor, score_grads: tl.tensor, weights: tl.tensor | None, sums: tl.tensor,
    attr_grad: tl.tensor | None, SCORE: tl.constexpr, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """`other` is the result's gradient for DOT, and k for GATV2. `sums` is `[programs, H * D, F]`."""
    program, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_F
    column, feature = first + tl.arange(0, BLOCK_F)[None, :], tl.arange(0, BLOCK_D)[:, None]
    is_column = column < features[2]
    pdl_sync()

    for each in range(heads):
        head = tl.cast(each, tl.int64)
        acc = tl.full([BLOCK_D, BLOCK_F], 0.0, tl.float32)
        for start in range(0, run, BLOCK_N):
            edge = program * run + start + tl.arange(0, BLOCK_N)
            source, target, is_edge, _ = load_ends(edges, shape, edge)
            queries = widen(tiles.load_rows(q, target, head, is_edge, DIM, BLOCK_D))
            grads = tl.load(score_grads + edge * heads + head, is_edge, other=0.0)[:, None]
            attr, weight = load_features(features, first, edge, is_edge, head, DIM, BLOCK_D)
            if SCORE == DOT:
                kept = tl.load(weights + edge * heads + head, is_edge, other=0.0)[:, None]
                terms = queries * (grads * scale) + tiles.load_rows(other, target, head, is_edge, DIM, BLOCK_D) * kept
            else:
                keys = widen(tiles.load_rows(other, source, head, is_edge, DIM, BLOCK_D))
                terms = grads * slopes(keys + (queries + project(features, edge, is_edge, head, DIM, BLOCK_D)), scale)
            acc += tl.dot(tl.trans(terms), attr, input_precision="tf32x3")
            if attr_grad is not None:
                if SCORE != DOT:
                    terms *= load_att(att, head, DIM, BLOCK_D)
                # Only this thread adds here, head after head.
                added = tl.dot(terms, weight, input_precision="tf32x3")
                places = attr_grad + edge[:, None] * features[2] + column
                tl.atomic_add(places, added, is_edge[:, None] & is_column, sem="relaxed")
        tl.store(
            sums + ((program * heads + head) * DIM + feature) * features[2] + column, acc, (feature < DIM) & is_column
        )
