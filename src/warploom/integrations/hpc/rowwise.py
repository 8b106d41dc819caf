"""HPC-Ops' gated activation, RMSNorm and quantisation.

The masked calls define only the first `num_per_expert[e]` rows of each expert's slab. Rows are independent, so these
compute them all.
"""

import torch
from torch import Tensor

from warploom.integrations.hpc.layouts import as_vector
from warploom.ops.rowwise import quantize_fp8, rms_norm, silu_mul
from warploom.primitives.activations import SCALE_EPSILON
from warploom.runtime.checks import ONE_VALUE, as_scale, check_tensor


def act_mul_and_quant(
    gate_up: Tensor, scale: Tensor, use_bf16_mul: bool = True, output: Tensor | None = None
) -> Tensor:
    """`fp8(silu(gate) * up * scale)`: this scale multiplies."""
    divisor = as_scale("scale", as_vector(scale), gate_up.device, ONE_VALUE).reciprocal()
    return silu_mul(gate_up, out_scale=divisor, round_steps=use_bf16_mul, out=output)


def masked_act_mul_and_quant(
    gate_up: Tensor, scale: Tensor, num_per_expert: Tensor, output: Tensor | None = None
) -> Tensor:
    """`act_mul_and_quant` in float32."""
    return act_mul_and_quant(gate_up, scale, use_bf16_mul=False, output=output)


def masked_act_mul_and_blockwise_quant(
    gate_up: Tensor, num_per_expert: Tensor, output: Tensor | None = None, output_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`act_mul_and_blockwise_quant` of every row."""
    return act_mul_and_blockwise_quant(gate_up, output, output_scale)


def act_mul_and_blockwise_quant(gate_up: Tensor, output: Tensor | None = None,
                                output_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`(fp8(a / (s + 1e-8)), s)`: a is `silu(gate) * up`, and s is `amax / 448` of 128 columns."""
    shape = (*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    activation = silu_mul(gate_up, out=gate_up.new_empty(shape, dtype=torch.float32))
    _, scale = quantize_fp8(activation, "block")
    if output_scale is not None:
        check_tensor("output_scale", output_scale, scale.shape, scale.dtype, scale.device)
        scale = output_scale.copy_(scale)
    return quantize_fp8(activation, "block", scale=scale + SCALE_EPSILON, out=output)[0], scale


def scaled_fp8_quant(input: Tensor, scale: Tensor | None = None, output: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`(fp8(input / scale), scale)`. Without a scale, it is `amax / 448`."""
    stored, computed = quantize_fp8(input, scale=as_vector(scale), out=output)
    return stored, computed if scale is None else scale


def fused_rmsnorm_with_scale(a: Tensor, weight: Tensor, eps: float, scale: Tensor,
                             is_moe: bool = False) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`fp8(norm / scale[0])`. With `is_moe`: the float32 norm, that, and `fp8(norm / scale[1])`."""
    weight, scale = as_vector(weight), as_vector(scale)
    check_tensor("scale", scale, (2 if is_moe else "scales",), torch.float32, a.device)
    if not is_moe:
        return rms_norm(a, weight, eps, out_scale=scale[:1])
    norm = rms_norm(a, weight, eps, out=a.new_empty(a.shape, dtype=torch.float32))
    return norm, quantize_fp8(norm, scale=scale[:1])[0], quantize_fp8(norm, scale=scale[1:])[0]
