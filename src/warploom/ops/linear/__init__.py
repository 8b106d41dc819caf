"""The product of activations and a weight matrix."""

import torch
from torch import Tensor

from warploom.ops.grouped_gemm.dtypes import HALVES, OPERANDS, make_result, result_dtypes
from warploom.ops.grouped_gemm.scales import Scale, scale_of_rows
from warploom.ops.grouped_gemm.weights import Weight, checked_scale, checked_weight, unpacks
from warploom.ops.linear import reference
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FP8, as_rows, as_writable_rows, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_operator = Operator(reference.run, writes=("out",))


@unpacks(weight="w_scale")
@forward_only
@planned
def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    x_scale: Scale = None,
    w_scale: Scale = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once.

    Args:
        x: `[..., in_features]`, a float or FP8. The result has its dtype, or is bfloat16 if x is
            FP8.
        weight: `[out_features, in_features]`, in x's dtype or FP8, or from `quantize_weight`. A
            float x is not quantised, and int8 and int4 need one. Under a 16-bit x it may also be
            float32, as a router's is: it then keeps its precision, and the result is float32.
        bias: `[out_features]`, in x's dtype or float32; if x is FP8, in any dtype that `out` takes.
        x_scale: Of an FP8 x: one value, `[..., 1]`, or `[..., in_features / 128]`.
        w_scale: Of FP8 weights: one value, `[out_features, 1]`, `[out_features / 128,
            in_features / 128]` or `[out_features, in_features / 128]`. Block counts round up. For
            either scale, None stands for 1.
        out: `[..., out_features]`, filled and returned. It may be float32, which skips the
            rounding, or float16 if x is FP8. It must not overlap an input.
    """
    check_tensor("x", x, ("...", "in_features"), OPERANDS)
    dtypes = (x.dtype, torch.float32, FP8) if x.dtype in HALVES else (x.dtype, FP8)
    weight = checked_weight("weight", weight, ("out_features",), x.shape[-1], dtypes, x)
    shape = (*x.shape[:-1], weight.shape[0])
    if bias is not None:
        check_tensor("bias", bias, shape[-1:], result_dtypes(x.dtype), x.device)
    x_scale = scale_of_rows(x_scale, x)
    w_scale = checked_scale("w_scale", w_scale, "weight", weight)
    out = make_result(out, shape, x.dtype if weight.itemsize == 1 else weight.dtype, x)
    if out is x or out is weight:
        raise InputError("out: expected a tensor of its own, got one of the inputs")
    _operator(as_rows(x), weight, bias, x_scale, w_scale, as_writable_rows("out", out))
    return out
