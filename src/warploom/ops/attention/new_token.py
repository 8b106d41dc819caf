"""What `sm90_decode` does for `fused_decode`: RoPE, and the store of each request's new token into the cache.

The mainloop leaves that token out, so the cache can be read before the GEMM that makes it has finished. The program
with an item's first tile stores it, and merges it into its result as if it were one more split.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.sm90_common import Batch, Scoring, at
from warploom.ops.attention.split_kv import Item
from warploom.primitives.gpu.arithmetic import FP8_MAX, LOG2_E, divide, magnitude, scale_for
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_wait
from warploom.primitives.gpu.rope import load_heads, load_rope, rotated


class Rope(NamedTuple):
    cos_sin: Any
    stride: Any
    q_norm: Any  # Each may be None.
    k_norm: Any
    eps: Any


NO_ROPE = Rope(None, 0, None, None, 0.0)


class Ahead(NamedTuple):
    """What is loaded ahead of the PDL wait."""

    q_rope: Any
    k_rope: Any
    place: Any  # The token's page and slot.


@gluon.jit
def load_ahead(rope: Rope, batch: Batch, item: Item, feature: gl.tensor, TRAITS: gl.constexpr) -> Ahead:
    ROTARY: gl.constexpr = TRAITS.rotary
    position = gl.maximum(item.kv_len - 1, 0)
    angles = rope.cos_sin + position.to(gl.int64) * rope.stride
    return Ahead(
        load_rope(angles, rope.q_norm, feature, ROTARY), load_rope(angles, rope.k_norm, feature, ROTARY),
        common.locate(batch, item.request, 0, position, item.kv_len > 0, TRAITS)
    )


@gluon.jit
def take(
    q: View, k: View, v: View, rope: Rope, ahead: Ahead, batch: Batch, scoring: Scoring, item: Item, row: gl.tensor,
    feature: gl.tensor, is_first: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """The rotated queries [rows, features], their base-2 scores for the new key, and the new value.

    The new k and v follow q's heads. Unless this is the item's first split, the scores are -inf.
    """
    ROTARY: gl.constexpr = TRAITS.rotary
    kv_head, zero, counts = gl.program_id(0), item.request * 0, is_first & (item.kv_len > 0)
    pdl_wait()
    q_heads = load_heads(
        at(q, item.request, zero, kv_head * batch.group + gl.minimum(row, batch.group - 1)), feature, ROTARY
    )
    k_head = load_heads(at(q, item.request, zero, batch.q_heads + kv_head), feature, ROTARY)
    value = gl.load(at(q, item.request, zero, batch.q_heads + gl.num_programs(0) + kv_head) + feature)
    queries = rotated(q_heads, ahead.q_rope, rope.q_norm, rope.eps, ROTARY).to(value.dtype)
    key = _store(
        k, scoring.k_scale, rotated(k_head, ahead.k_rope, rope.k_norm, rope.eps, ROTARY), ahead, feature, counts
    )
    value = _store(v, scoring.v_scale, value.to(gl.float32), ahead, feature, counts)
    products = gl.sum(queries.to(gl.float32) * key, 1)
    products, unit = common.soft_cap(scoring, products[:, None], gl.full_like(products, 1.0) * (scoring.scale * LOG2_E))
    return queries, gl.where(counts, gl.sum(products, 1) * unit, -float("inf")), gl.where(counts, value, 0.0)


@gluon.jit
def _store(
    cache: View, scales: View | None, head: gl.tensor, ahead: Ahead, feature: gl.tensor, counts: gl.tensor
) -> gl.tensor:
    """Gives the head as later steps will read it."""
    page, slot = ahead.place
    scale = 1.0
    if scales is not None:
        scale = scale_for(gl.max(magnitude(head), 1), FP8_MAX)[:, None]
        gl.store(at(scales, page, slot, gl.program_id(0)) + feature * 0, scale, counts & (feature == 0))
        head = divide(head, scale)
    stored = head.to(cache.pointer.dtype.element_ty)
    gl.store(at(cache, page, slot, gl.program_id(0)) + feature, stored, counts)
    return stored.to(gl.float32) * scale
