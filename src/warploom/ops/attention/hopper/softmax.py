"""Online softmax in base 2, over axis 1. Every other axis counts as rows.

A row keeps `top`, which follows its largest score, and `mass`, the sum of `2 ** (score - top)`.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.extra import libdevice

from warploom.ops.attention.hopper.operands import Scoring, at
from warploom.primitives.gpu.arithmetic import LOG2_E

LOWEST = gl.constexpr(-1e38)  # Finite, so that a row with no key makes no NaN.
_TINY = gl.constexpr(1e-36)

# `top` stays this far below the largest score. Weights then reach 2 ** 8 and not 1, so the small
# weights of a long row do not vanish in fp16, and they can still grow 2 ** 8 times before overflow.
_HEADROOM = gl.constexpr(8.0)


@gluon.jit
def start(scoring: Scoring, head: gl.tensor, has_sink: gl.tensor) -> gl.tuple:
    """`top` and `mass` before any key. A sink is a first key whose value is zero."""
    top = gl.full(head.shape, LOWEST, gl.float32, head.type.layout)
    if scoring.sinks is None:
        return top, gl.zeros_like(top)
    else:
        sink = gl.load(scoring.sinks + head, has_sink, other=-float("inf")).to(gl.float32) * LOG2_E
        top = gl.maximum(top, sink - _HEADROOM)
        return top, gl.exp2(sink - top)


@gluon.jit
def score_factor(
    scoring: Scoring, item: gl.tensor, token: gl.tensor, head: gl.tensor, kv_head: gl.tensor,
    is_row: gl.tensor, FORM: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """For each row, the product of all scales that its keys share, in base 2."""
    factor = gl.full(is_row.shape, 1.0, gl.float32, is_row.type.layout) * (scoring.scale * LOG2_E)
    if scoring.q_scale is not None:
        factor *= gl.load(at(scoring.q_scale, item, token, head), is_row, other=1.0)
    if scoring.k_scale is not None and not FORM.k_per_token:
        factor *= gl.load(scoring.k_scale.pointer + kv_head * scoring.k_scale.strides[2])
    return gl.where(factor == 0, _TINY, factor)  # A hidden key's -inf times 0 is NaN.


@gluon.jit
def first_gain(
    scoring: Scoring, kv_head: gl.tensor, like: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """Each row's *gain*: what its weighted sum is multiplied by in the end."""
    gain = gl.full(like.shape, _TINY if FORM.v_per_token else 1.0, gl.float32, like.type.layout)
    if scoring.v_scale is not None and not FORM.v_per_token:
        gain *= gl.load(scoring.v_scale.pointer + kv_head * scoring.v_scale.strides[2])
    return gain


@gluon.jit
def scale_values(
    weights: gl.tensor, decay: gl.tensor, gain: gl.tensor, scales: gl.tensor
) -> gl.tuple:
    """Puts per-token scales into the weights. The gain follows the largest, so that fp16 copes."""
    scales = gl.broadcast(scales, weights)[0]
    new_gain = gl.maximum(gain, gl.max(scales, 1))
    shrink = 1.0 / new_gain
    decay = gl.where(gain < new_gain, decay * gain * shrink, decay)
    return weights * (scales * _each_row(shrink)), decay, new_gain


@gluon.jit
def cap(scoring: Scoring, products: gl.tensor, factor: gl.tensor) -> gl.tuple:
    """Applies the soft cap, if any. A score is a product times its row's factor, here and after."""
    if scoring.softcap is not None:
        products = libdevice.tanh(products * _each_row(factor / (scoring.softcap * LOG2_E)))
        factor = gl.zeros_like(factor) + scoring.softcap * LOG2_E
    return products, factor


@gluon.jit
def advance(products: gl.tensor, largest: gl.tensor, factor: gl.tensor, top: gl.tensor) -> gl.tuple:
    """These keys' weights, the decay of all that came before, and the new `top`."""
    new_top = gl.maximum(top, largest * factor - _HEADROOM)
    weights = gl.exp2(products * _each_row(factor) - _each_row(new_top))
    return weights, gl.exp2(top - new_top), new_top


@gluon.jit
def inverse(mass: gl.tensor) -> gl.tensor:
    return gl.where(mass == 0, 0.0, 1.0 / mass)


@gluon.jit
def _each_row(x: gl.tensor) -> gl.tensor:
    return gl.expand_dims(x, 1)
