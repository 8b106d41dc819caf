"""Pieces of the PyTorch references."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from warploom.primitives.activations import BF16_ACTIVATIONS, OAI_ALPHA, OAI_LIMIT
from warploom.runtime.checks import FP8, FP8_MAX, MIN_SCALE


def widen(x: Tensor) -> Tensor:
    """x in the precision that references compute in: float32, or float64 if it is that."""
    return x if x.dtype == torch.float64 else x.float()


def narrow(x: Tensor, dtype: torch.dtype, scale: Tensor | None = None) -> Tensor:
    """`x / scale` as it is stored in `dtype`. FP8 saturates, where torch's own cast need not."""
    x = x if scale is None else x / scale
    return (x.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else x).to(dtype)


def scale_for(x: Tensor, limit: float = FP8_MAX) -> Tensor:
    """The FP8 scale of each row, `[..., 1]`: it stores the row's largest number as `limit`."""
    sizes = torch.nn.functional.pad(x.abs().where(x == x, 0.0), (0, 1))  # A row may be empty.
    return (sizes.amax(-1, keepdim=True) / limit).clamp(min=MIN_SCALE).float()


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last axis."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def rotate(x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> Tensor:
    """RoPE of `[tokens, heads, head_dim]`, with each token's row of the table. Features past its width stay."""
    pairs = cos_sin.shape[1] // 2
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    (a, b), (cos, sin) = x[..., :2 * pairs].unflatten(-1, shape).unbind(axis), cos_sin[:, None].tensor_split(2, dim=-1)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * pairs:]], dim=-1)


def norm_and_rotate(
    x: Tensor, cos_sin: Tensor, interleaved: bool, norm: Tensor | None, norm_first: bool, eps: float
) -> Tensor:
    if norm is not None and norm_first:
        x = normalize(x, norm, eps)
    x = rotate(x, cos_sin, interleaved)
    return x if norm is None or norm_first else normalize(x, norm, eps)


def hadamard(x: Tensor) -> Tensor:
    """`x @ H / sqrt(d)` over a last axis of d, a power of two. `H[i, j]` is -1 to the count of bits in `i & j`."""
    width = x.shape[-1]
    for bit in range(width.bit_length() - 1):
        a, b = x.unflatten(-1, (width >> bit + 1, 2, 1 << bit)).unbind(-2)
        x = torch.stack([a + b, a - b], -2).flatten(-3)
    return x * width**-0.5


def activate(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """One of `MOE_ACTIVATIONS`."""
    if activation in BF16_ACTIVATIONS:
        steps = torch.bfloat16 if activation == "silu_bf16_mul" else gate.dtype
        return (silu(gate.bfloat16().to(steps)) * up.bfloat16().to(steps)).to(gate.dtype)
    if activation == "swiglu_oai":
        gate, up = gate.clamp(max=OAI_LIMIT), up.clamp(-OAI_LIMIT, OAI_LIMIT)
        return gate * torch.sigmoid(OAI_ALPHA * gate) * (up + 1)
    if activation == "gelu_tanh":
        return gelu(gate, approximate="tanh") * up
    return (silu(gate) if activation == "silu" else torch.sigmoid(gate)) * up
