"""The gated activation of a Llama MLP."""

from torch import Tensor

from warploom.ops.silu_mul import reference
from warploom.runtime.checks import FLOATS, as_rows, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator

_operator = Operator(reference.run, writes=("out",))


def silu_mul(gate_up: Tensor) -> Tensor:
    """`silu(gate) * up`, computed in float32: `[..., 2 * width]`, gate first, to `[..., width]`."""
    check_tensor("gate_up", gate_up, ("...", "2 * width"), FLOATS)
    if gate_up.shape[-1] % 2:
        raise InputError(f"gate_up: expected an even last axis, got {list(gate_up.shape)}")
    out = gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // 2))
    _operator(as_rows(gate_up), as_rows(out))
    return out
