"""The gated activation of a Llama MLP."""

from torch import Tensor

from warploom.ops.silu_mul import reference
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    ONE_VALUE,
    as_rows,
    as_scale,
    as_writable_rows,
    check_tensor,
    make_output,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_operator = Operator(reference.run, writes=("out",))


@forward_only
@planned
def silu_mul(
    gate_up: Tensor,
    *,
    out_scale: Tensor | float | None = None,
    round_steps: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`silu(gate) * up`, computed in float32: `[..., width]`.

    Args:
        gate_up: `[..., 2 * width]`, gate first.
        out_scale: One value. If given, the result is FP8, and holds the product divided by it.
        round_steps: Rounds `silu(gate)`, and then the product, to gate_up's dtype, as two
            separate PyTorch calls do.
        out: Filled and returned. Without `out_scale` it may also be float32.
    """
    check_tensor("gate_up", gate_up, ("...", "2 * width"), FLOATS)
    if gate_up.shape[-1] % 2:
        raise InputError(f"gate_up: expected an even last axis, got {list(gate_up.shape)}")
    if out_scale is not None:
        out_scale = as_scale("out_scale", out_scale, gate_up.device, ONE_VALUE)
    shape = (*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    out = make_output(out, shape, gate_up.dtype if out_scale is None else FP8, gate_up)
    _operator(as_rows(gate_up), out_scale, bool(round_steps), as_writable_rows("out", out))
    return out
