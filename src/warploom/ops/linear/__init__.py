"""The product of activations and a weight matrix."""

import torch
from torch import Tensor

from warploom.ops.linear import reference
from warploom.runtime.checks import FLOATS, as_rows, as_writable_rows, check_tensor, make_output
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_operator = Operator(reference.run, writes=("out",))


@planned
def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once.

    Args:
        x: `[..., in_features]`.
        weight: `[out_features, in_features]`, in x's dtype.
        bias: `[out_features]`, in x's dtype or float32.
        out: `[..., out_features]`, filled and returned. It may be float32, which skips the
            rounding. It must not overlap an input.
    """
    check_tensor("x", x, ("...", "in_features"), FLOATS)
    check_tensor("weight", weight, ("out_features", x.shape[-1]), x.dtype, x.device)
    shape = (*x.shape[:-1], weight.shape[0])
    if bias is not None:
        check_tensor("bias", bias, shape[-1:], (x.dtype, torch.float32), x.device)
    out = make_output(out, shape, x.dtype, x)
    if out is x or out is weight:
        raise InputError("out: expected a tensor of its own, got one of the inputs")
    _operator(as_rows(x), weight, bias, as_writable_rows("out", out))
    return out
