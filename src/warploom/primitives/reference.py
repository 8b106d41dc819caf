"""Pieces of the PyTorch references."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """x in the precision that references compute in: float32, or float64 if it is that."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def normalize(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """RMSNorm over the last axis."""
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight
