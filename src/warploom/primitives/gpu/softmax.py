"""Online softmax in base 2, over axis 1. Every other axis counts as rows.

A row keeps `row_max`, which follows its largest score, and `row_sum`, the sum of `2 ** (score - row_max)`.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

LOWEST = tl.constexpr(-1e38)  # The first `row_max`. It is finite, so that a row with no key makes no NaN.

# Weights are at most 1, and float16 drops those under 2 ** -25, of which a long row has enough to matter. This moves
# them to the top of its range.
FLOAT16_LIFT = tl.constexpr(2.0**15)

# The Hopper kernels keep `row_max` this far below the largest score instead. Weights then reach 2 ** 8 and not 1, and
# can still grow 2 ** 8 times before they overflow fp16.
HEADROOM = gl.constexpr(8.0)


@triton.jit
def online_softmax(scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """These keys' weights, the factor for all that came before, and the new `row_max` and `row_sum`."""
    KEEP_DIMS: tl.constexpr = len(row_max.shape) == len(scores.shape)
    new_max = tl.maximum(row_max, tl.max(scores, 1, keep_dims=KEEP_DIMS))
    weights, rescale = tl.exp2(scores - (new_max if KEEP_DIMS else new_max[:, None])), tl.exp2(row_max - new_max)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1, keep_dims=KEEP_DIMS)


@triton.jit
def merge(results: tl.tensor, lses: tl.tensor, others: tl.tensor, other_lses: tl.tensor) -> tl.tuple:
    """Two partial results, as [rows, features], and their base-2 LSEs."""
    top = tl.maximum(tl.maximum(lses, other_lses), LOWEST)
    own, other = tl.exp2(lses - top), tl.exp2(other_lses - top)
    share = inverse(own + other)
    return results * (own * share)[:, None] + others * (other * share)[:, None], top + tl.log2(own + other)


@gluon.jit
def online_softmax_fused(products: gl.tensor, largest: gl.tensor, factor: gl.tensor, row_max: gl.tensor) -> gl.tuple:
    """The same with `HEADROOM`, and without the sum. A score is a product times its row's factor."""
    new_max = gl.maximum(row_max, largest * factor - HEADROOM)
    weights = gl.exp2(products * gl.expand_dims(factor, 1) - gl.expand_dims(new_max, 1))
    return weights, gl.exp2(row_max - new_max), new_max


@gluon.jit
def _by_thread(x: gl.tensor) -> gl.tensor:
    """A warpgroup's [rows, keys] with a middle axis that lies within a thread, in four short chains."""
    return x.reshape([x.shape[0], x.shape[1] // 8, 8])


@gluon.jit
def row_maxima(x: gl.tensor) -> gl.tensor:
    by_row: gl.constexpr = gl.SliceLayout(1, x.type.layout)
    return gl.convert_layout(gl.max(gl.max(_by_thread(x), 1), 1), by_row, assert_trivial=True)


@gluon.jit
def thread_sums(x: gl.tensor) -> gl.tensor:
    """[rows, 8]: each thread keeps its own part of a row's sum, so that adding to it needs no shuffle."""
    return gl.convert_layout(gl.sum(_by_thread(x), 1), x.type.layout, assert_trivial=True)


@gluon.jit
def scale_values(weights: gl.tensor, rescale: gl.tensor, descale: gl.tensor, scales: gl.tensor) -> gl.tuple:
    """Puts per-token scales into the weights. `descale` follows the largest, so that fp16 copes."""
    scales = gl.broadcast(scales, weights)[0]
    new_descale = gl.maximum(descale, gl.max(scales, 1))
    shrink = 1.0 / new_descale
    rescale = gl.where(descale < new_descale, rescale * descale * shrink, rescale)
    return weights * (scales * gl.expand_dims(shrink, 1)), rescale, new_descale


@triton.jit
def inverse(row_sum: tl.tensor) -> tl.tensor:
    return tl.where(row_sum == 0, 0.0, 1.0 / row_sum)
