"""RMSNorm, fused with the residual add that comes before it."""

import torch
from torch import Tensor

from warploom.ops.rms_norm import reference
from warploom.runtime.checks import FLOATS, as_rows, as_writable_rows, check_tensor
from warploom.runtime.operator import Operator

_operator = Operator(reference.run, writes=("residual", "out"))


def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, computed in float32.

    Args:
        x: `[..., width]`.
        weight: `[width]`, in x's dtype or float32.
        eps: Added under the root.
        residual: Like x. If given, x is added into it **in place**, and the sum, as stored
            there, is what gets normalised.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    check_tensor("weight", weight, x.shape[-1:], (x.dtype, torch.float32), x.device)
    if residual is not None:
        check_tensor("residual", residual, x.shape, x.dtype, x.device)
        residual = as_writable_rows("residual", residual)
    out = x.new_empty(x.shape)
    _operator(as_rows(x), weight, float(eps), residual, as_rows(out))
    return out
