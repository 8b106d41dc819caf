"""`linear` of one row, with the steps that stand before and after it in a decoder's layer."""

import torch
from torch import Tensor

from warploom.ops.grouped_gemm.dtypes import make_result, result_dtypes
from warploom.ops.grouped_gemm.weights import checked_scale, checked_weight
from warploom.ops.linear.matvec import reference
from warploom.runtime.checks import FLOATS, FP8, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator

_operator = Operator(reference.run, writes=("out",), is_listed=False)


def matvec(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    w_scale: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    gated: bool = False,
    adds: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """One launch for a decoder's step at batch 1. Sums are float32 until `out` is written.

    All but x and `out` are a model's constants, and are read while earlier kernels may still run.
    Whatever wrote them must have finished. The Hopper kernel rounds x, after the norm's weights.

    Args:
        x: `[1, in_features]`, a float.
        weight: As in `linear`, like `bias` and `w_scale`.
        norm: `[in_features]`, the weight of an `rms_norm` that x passes first.
        eps: Its epsilon.
        gated: Whether the product is gate and up, and passes `silu_mul`.
        adds: Whether the result is added to what `out` holds.
        out: `[1, out_features]`, half as wide if `gated`, in x's dtype or float32. It must not
            overlap an input.
    """
    check_tensor("x", x, (1, "in_features"), FLOATS)
    depth, dtypes = x.shape[1], (x.dtype, torch.float32, FP8)
    height = checked_weight("weight", weight, ("out_features",), depth, dtypes, x).shape[0]
    if gated and height % 2:
        raise InputError(f"weight: expected as many gate rows as up rows, got {height} in all")
    if bias is not None:
        check_tensor("bias", bias, (height,), result_dtypes(x.dtype), x.device)
    if norm is not None:
        check_tensor("norm", norm, (depth,), (x.dtype, torch.float32), x.device)
    if adds and out is None:
        raise InputError("out: expected a tensor to add to, got None")
    w_scale = checked_scale("w_scale", w_scale, "weight", weight)
    out = make_result(out, (1, height // 2 if gated else height), x.dtype, x)
    _operator(x, weight, bias, w_scale, norm, eps, gated, adds, out)
    return out
