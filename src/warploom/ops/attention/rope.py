"""RoPE, with a head's RMSNorm before it, inside the kernels of `fused_decode`. Gluon calls these too."""

import triton
import triton.language as tl

from warploom.primitives.gpu.arithmetic import load_wide, widen


@triton.jit
def load_rope(angles: tl.tensor, norm: tl.tensor | None, feature: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """What a feature and its partner in the other half count for, with the norm's weights."""
    HALF: tl.constexpr = HEAD_DIM // 2
    inside = feature < HEAD_DIM
    own = load_wide(angles + feature % HALF, inside)
    other = load_wide(angles + HALF + feature % HALF, inside) * tl.where(feature < HALF, -1.0, 1.0)
    if norm is not None:
        own *= load_wide(norm + feature, inside)
        other *= load_wide(norm + _partner(feature, HEAD_DIM), inside)
    return own, other


@triton.jit
def load_heads(rows: tl.tensor, feature: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """Each feature, and its partner."""
    inside = feature < HEAD_DIM
    return tl.load(rows + feature, inside, 0.0), tl.load(rows + _partner(feature, HEAD_DIM), inside, 0.0)


@triton.jit
def rotated(heads: tl.tuple, rope: tl.tuple, norm: tl.tensor | None, eps: float, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """In float32."""
    x = widen(heads[0])
    result = x * rope[0] + widen(heads[1]) * rope[1]
    if norm is not None:
        result *= tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
    return result


@triton.jit
def _partner(feature: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    return (feature + HEAD_DIM // 2) % HEAD_DIM
