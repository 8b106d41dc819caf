"""transformers' experts interface on `fused_moe`."""

from typing import Any

from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations.moe import _default_apply_gate

from warploom.ops.moe import fused_moe
from warploom.runtime.autograd import forward_only
from warploom.runtime.errors import InputError

_fused_moe = forward_only(fused_moe, 'experts_implementation="warploom" has no backward pass. Train with another one.')


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An id past the last expert, which transformers gives to another rank's, adds nothing."""
    if feature := _unsupported(module):
        raise InputError(
            f'experts_implementation="warploom" cannot run {type(module).__name__}, which has '
            f"{feature}. Use another one."
        )
    if top_k_weights.dtype != hidden_states.dtype:
        top_k_weights = top_k_weights.float()
    return _fused_moe(
        hidden_states.contiguous(), module.gate_up_proj, module.down_proj, top_k_index.contiguous(),
        top_k_weights.contiguous()
    )


def _unsupported(module: Any) -> str | None:
    is_silu = isinstance(getattr(module, "act_fn", None), (nn.SiLU, SiLUActivation))
    features = {
        "no gate": not module.has_gate,
        "biases": module.has_bias,
        "transposed or interleaved weights": module.is_transposed or not module.is_concatenated,
        "a norm after each expert": getattr(module, "has_post_expert_norm", False),
        "a gate of its own": type(module)._apply_gate is not _default_apply_gate,
        "an activation other than SiLU": not is_silu,
    }
    return ", ".join(name for name, present in features.items() if present) or None
