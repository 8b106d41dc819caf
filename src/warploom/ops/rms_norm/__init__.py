"""RMSNorm, fused with the residual add that comes before it."""

import torch
from torch import Tensor

from warploom.ops.rms_norm import reference
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    ONE_VALUE,
    as_eps,
    as_rows,
    as_scale,
    as_writable_rows,
    check_output,
    check_tensor,
    make_output,
)
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_operator = Operator(reference.run, writes=("residual", "out"))


@forward_only
@planned
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    residual: Tensor | None = None,
    out_scale: Tensor | float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, computed in float32.

    Args:
        x: `[..., width]`.
        weight: `[width]`, in x's dtype or float32.
        eps: Added under the root.
        residual: Like x. If given, x is added into it **in place**, and the sum, as stored
            there, is what gets normalised.
        out_scale: One value. If given, the result is FP8, and holds the norm divided by it.
        out: Filled and returned. Without `out_scale` it may also be float32.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    check_tensor("weight", weight, x.shape[-1:], (x.dtype, torch.float32), x.device)
    if residual is not None:
        check_output("residual", residual, x.shape, x.dtype, x.device)
        residual = as_writable_rows("residual", residual)
    if out_scale is not None:
        out_scale = as_scale("out_scale", out_scale, x.device, ONE_VALUE)
    out = make_output(out, x.shape, x.dtype if out_scale is None else FP8, x)
    _operator(as_rows(x), weight, as_eps(eps), residual, out_scale, as_writable_rows("out", out))
    return out
