"""`fused_moe` in plain PyTorch, one expert at a time."""

import torch
from torch import Tensor

from warploom.ops.gemm.reference import multiply, real
from warploom.ops.moe.call import Call
from warploom.primitives.activations import BF16_ACTIVATIONS, SCALE_EPSILON
from warploom.primitives.reference import activate, narrow, normalize, scale_for, widen
from warploom.quant.formats import BLOCK
from warploom.runtime.checks import FP8


def fused_moe(call: Call) -> None:
    x, topk_ids = call.x, call.topk_ids
    inputs = real(x, call.x_scale)
    as_hpc_ops = call.activation in BF16_ACTIVATIONS
    epsilon = SCALE_EPSILON if as_hpc_ops and call.act_scale is None else 0.0
    terms = inputs.new_zeros((*topk_ids.shape, x.shape[1]))
    for expert in range(call.gate_up.shape[0]):
        tokens, slots = torch.where(topk_ids == call.first_expert + expert)
        if len(tokens):
            both = multiply(inputs[tokens], real(call.gate_up, call.gate_up_scale, expert))
            gate, up = _biased(both, call.gate_up_bias, expert).tensor_split(2, dim=1)
            activation = _rounded(activate(gate, up, call.activation), x.dtype, call.act_scale, epsilon)
            result = _biased(multiply(activation, real(call.down, call.down_scale, expert)), call.down_bias, expert)
            if as_hpc_ops:
                result = widen(result.to(call.out.dtype))
            terms[tokens, slots] = result * call.topk_weights[tokens, slots, None]
    total = terms.sum(1)
    if (shared := call.shared_output) is not None:
        total = total + (shared if call.shared_gate is None else activate(widen(call.shared_gate), shared, "sigmoid"))
    if call.residual is not None and call.norm is not None:
        total = normalize(widen(call.residual.copy_(call.residual + total)), call.norm, call.eps)
    call.out.copy_(total)


def fused_moe_norm(call: Call) -> None:
    fused_moe(call)


def _biased(product: Tensor, bias: Tensor | None, expert: int) -> Tensor:
    return product if bias is None else product + bias[expert]


def _rounded(activation: Tensor, dtype: torch.dtype, scale: Tensor | None, epsilon: float) -> Tensor:
    """What the activation stands for once it is stored in `dtype`."""
    if dtype == FP8 and scale is None:
        blocks = activation.split(BLOCK, dim=1)
        return torch.cat([_rounded(block, dtype, scale_for(block), epsilon) for block in blocks], dim=1)
    if scale is None:
        return widen(narrow(activation, dtype))
    return widen(narrow(activation, dtype, scale + epsilon)) * scale
