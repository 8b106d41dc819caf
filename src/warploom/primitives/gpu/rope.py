"""RoPE on a GPU: which features are a pair, and where their angle lies in the table. Gluon calls these too.

`fused_decode` multiplies whole heads, so it loads each feature with its partner. `rope_store_kv` loads each pair once.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from warploom.primitives.gpu.arithmetic import load_wide, widen


@dataclass(frozen=True)
class Rotary:
    """What is fixed when a kernel is compiled. Features from `dim` on are paired too, and turn by no angle."""

    head_dim: int
    dim: int
    interleaved: bool
    norm_first: bool


@triton.jit
def first_of(pair: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    if ROTARY.interleaved:
        return 2 * pair
    elif ROTARY.dim == ROTARY.head_dim:
        return pair
    else:
        return tl.where(pair < ROTARY.dim // 2, pair, pair + ROTARY.dim // 2)


@triton.jit
def to_second(first: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    """The step from a pair's first feature to its second."""
    if ROTARY.interleaved:
        return 1
    elif ROTARY.dim == ROTARY.head_dim:
        return ROTARY.dim // 2
    else:
        return tl.where(first < ROTARY.dim, ROTARY.dim // 2, (ROTARY.head_dim - ROTARY.dim) // 2)


@triton.jit
def load_angles(angles: tl.tensor, pair: tl.tensor, turns: tl.tensor, ROTARY: tl.constexpr) -> tl.tuple:
    """The cosines and sines from a position's row. Pairs that do not turn get 1 and 0."""
    cos, sin = load_wide(angles + pair, turns), load_wide(angles + ROTARY.dim // 2 + pair, turns)
    return cos if ROTARY.dim == ROTARY.head_dim else tl.where(turns, cos, 1.0), sin


@triton.jit
def load_rope(angles: tl.tensor, norm: tl.tensor | None, feature: tl.tensor, ROTARY: tl.constexpr) -> tl.tuple:
    """What a feature and its partner count for, with the weights of a norm before. Those of a norm after come third."""
    HALF: tl.constexpr = ROTARY.dim // 2 if ROTARY.dim > 0 else 1
    inside = feature < ROTARY.head_dim
    pair = feature // 2 if ROTARY.interleaved else feature % HALF
    own, other = load_angles(angles, pair, feature < ROTARY.dim, ROTARY)
    other *= tl.where(feature % 2 == 0 if ROTARY.interleaved else feature < HALF, -1.0, 1.0)
    if norm is None:
        return own, other
    elif ROTARY.norm_first:
        return own * load_wide(norm + feature, inside), other * load_wide(norm + _partner(feature, ROTARY), inside)
    else:
        return own, other, load_wide(norm + feature, inside)


@triton.jit
def load_heads(rows: tl.tensor, feature: tl.tensor, ROTARY: tl.constexpr) -> tl.tuple:
    """Each feature, and its partner."""
    inside = feature < ROTARY.head_dim
    return tl.load(rows + feature, inside, 0.0), tl.load(rows + _partner(feature, ROTARY), inside, 0.0)


@triton.jit
def rotated(heads: tl.tuple, rope: tl.tuple, norm: tl.tensor | None, eps: float, ROTARY: tl.constexpr) -> tl.tensor:
    """In float32."""
    x = widen(heads[0])
    result = x * rope[0] + widen(heads[1]) * rope[1]
    if norm is not None:
        if not ROTARY.norm_first:
            x, result = result, result * rope[2]
        result *= tl.rsqrt(tl.sum(x * x, 1) / ROTARY.head_dim + eps)[:, None]
    return result


@triton.jit
def _partner(feature: tl.tensor, ROTARY: tl.constexpr) -> tl.tensor:
    """For a feature that does not turn, any will do."""
    if ROTARY.interleaved:
        return feature ^ 1
    elif ROTARY.dim == 0:
        return feature
    else:
        return (feature + ROTARY.dim // 2) % ROTARY.dim
