"""An MoE's RMSNorm and its router's product, as one launch, for a few tokens."""

import torch
from torch import Tensor

from warploom.ops.moe.call import MAX_WIDTH
from warploom.ops.moe.norm_router import reference
from warploom.ops.rowwise import checked_residual
from warploom.runtime.checks import FLOATS, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator

_MOST_BYTES = 2**23  # Each token reads all of the router from L2. With more, a GEMM is faster.

_operator = Operator(reference.norm_router, writes=("stream", "normed", "logits"), is_listed=False)


def prefers_norm_router(x: Tensor, router: Tensor) -> bool:
    return x.is_cuda and x.shape[1] <= MAX_WIDTH and len(x) * router.nbytes <= _MOST_BYTES


def norm_router(
    x: Tensor, norm: Tensor, eps: float, router: Tensor, bias: Tensor | None = None, *, residual: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """`x + residual`, its `rms_norm`, and the float32 logits of that. Unlike `rms_norm`, it changes no input.

    `norm`, `router` and its `bias` are a model's constants, and are read while earlier kernels may still run.
    """
    check_tensor("x", x, ("tokens", "width"), FLOATS)
    residual = checked_residual(x, norm, residual)
    check_tensor("router", router, ("experts", x.shape[1]), (x.dtype, torch.float32), x.device)
    if bias is not None:
        check_tensor("bias", bias, router.shape[:1], (x.dtype, torch.float32), x.device)
    if x.shape[1] > MAX_WIDTH:
        raise InputError(f"x: expected at most {MAX_WIDTH} columns, got {x.shape[1]}")
    stream, normed = None if residual is None else x.new_empty(x.shape), x.new_empty(x.shape)
    logits = x.new_empty((len(x), len(router)), dtype=torch.float32)
    _operator(x, residual, norm, eps, router, bias, stream, normed, logits)
    return x if stream is None else stream, normed, logits
