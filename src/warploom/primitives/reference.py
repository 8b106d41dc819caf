"""Pieces of the PyTorch references."""

import torch
from torch import Tensor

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


def rotate(x: Tensor, cos_sin: Tensor) -> Tensor:
    """RoPE of `[tokens, heads, head_dim]`, with each token's row of the table."""
    (a, b), (cos, sin) = x.chunk(2, dim=-1), cos_sin[:, None].chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
