"""HPC-Ops' RMSNorm with FP8 results."""

import torch
from torch import Tensor

from warploom.ops.rowwise import quantize_fp8, rms_norm
from warploom.runtime.checks import check_tensor


def fused_rmsnorm_with_scale(a: Tensor, weight: Tensor, eps: float, scale: Tensor,
                             is_moe: bool = False) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """`fp8(norm / scale[0])`. With `is_moe`: the float32 norm, that, and `fp8(norm / scale[1])`."""
    check_tensor("scale", scale, (2 if is_moe else "scales",), torch.float32, a.device)
    if not is_moe:
        return rms_norm(a, weight, eps, out_scale=scale[:1])
    norm = rms_norm(a, weight, eps, out=a.new_empty(a.shape, dtype=torch.float32))
    return norm, quantize_fp8(norm, scale=scale[:1])[0], quantize_fp8(norm, scale=scale[1:])[0]
