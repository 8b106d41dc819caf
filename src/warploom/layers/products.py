"""Products by a model's matrices: which operator runs each, and what rides in it."""

import functools

import torch
from torch import Tensor

from warploom.layers import activation
from warploom.layers.activation import Activation, DeferredNorm, QuantizedActivation
from warploom.layers.parameter import Parameter
from warploom.ops.gather_columns import gather_columns
from warploom.ops.gemm import accumulating_gemm, fused_gemm, fused_gemv, gated_gemm_fp8, has_fused_gemm, model_linear
from warploom.ops.gemm.select import MAX_DEFERRED_ROWS
from warploom.ops.rowwise import quantize_fp8, silu_mul, silu_mul_fp8
from warploom.quant.formats import E4M3


def takes_fp8(matrix: Parameter, rows: int, dtype: torch.dtype) -> bool:
    """Whether `dense` multiplies such an x in FP8. The kernel that makes x had then best quantise it."""
    return matrix.format is E4M3 and activation.prefers_fp8(rows, dtype, matrix.value.device)


def defers_norm(matrix: Parameter, stream: Tensor) -> bool:
    """Whether its GEMM may start a norm of the stream, or end one."""
    rows, dtype = len(stream), stream.dtype
    return rows <= MAX_DEFERRED_ROWS and not takes_fp8(matrix, rows, dtype) and has_fused_gemm(matrix.value, dtype)


def dense(matrix: Parameter, x: Activation, bias: Tensor | None, act: str | None = None) -> Tensor:
    """The product in attention or an MLP, which may round x. With `act`, it is gate and up, and passes that."""
    fused = functools.partial(fused_gemm, gated=act is not None, activation=act or "silu")
    if isinstance(x, DeferredNorm):
        if x.squares is None:
            return gemv(matrix, x.x, bias, norm=x.weight, eps=x.eps, act=act)
        return fused(_in_order(matrix, x.x), matrix.value, bias, w_scale=matrix.scale, squares=x.squares, eps=x.eps)
    product = fused if act else model_linear
    if isinstance(x, Tensor):
        if not takes_fp8(matrix, len(x), x.dtype):
            return product(_in_order(matrix, x), matrix.value, bias, w_scale=matrix.scale)
        x = QuantizedActivation(*quantize_fp8(x, "block"), x.dtype)
    out = x.stored.new_empty((len(x.stored), matrix.shape[0] // (2 if act else 1)), dtype=x.dtype)
    return product(x.stored, matrix.value, bias, x_scale=x.scale, w_scale=matrix.scale, out=out)


def gated(matrix: Parameter, x: Activation, bias: Tensor | None, act: str, down: Parameter) -> Activation:
    """The activation of `dense`, for `down`. If that takes FP8, the kernel that makes it rounds it."""
    if isinstance(x, DeferredNorm):
        return dense(matrix, x, bias, act)
    if isinstance(x, Tensor) and activation.runs_as_gemv(x):
        return gemv(matrix, x, bias, act=act)
    to_fp8 = takes_fp8(down, len(x if isinstance(x, Tensor) else x.stored), x.dtype)
    if not has_fused_gemm(matrix.value, x.dtype):
        gate_up = dense(matrix, x, bias)
        if to_fp8:
            return QuantizedActivation(*silu_mul_fp8(gate_up, act), x.dtype)
        return silu_mul(gate_up, activation=act)
    if to_fp8 and isinstance(x, QuantizedActivation):
        rounded = gated_gemm_fp8(x.stored, matrix.value, bias, x_scale=x.scale, w_scale=matrix.scale, activation=act)
        return QuantizedActivation(*rounded, x.dtype)
    return dense(matrix, x, bias, act)


def accumulate(
    matrix: Parameter, x: Tensor, bias: Tensor | None, stream: Tensor, norm: Parameter, eps: float
) -> DeferredNorm:
    """Adds the product to the residual stream, and starts the norm that reads it."""
    scale = norm.inverse_peak
    next_x, squares = accumulating_gemm(
        _in_order(matrix, x), matrix.value, bias, w_scale=matrix.scale, stream=stream, norm=norm.value, scale=scale
    )
    return DeferredNorm(next_x, None, squares, eps * scale**2)


def linear(matrix: Parameter, x: Tensor, bias: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """It never rounds x."""
    return model_linear(_in_order(matrix, x), matrix.value, bias, w_scale=matrix.scale, out=out)


def gemv(
    matrix: Parameter, x: Tensor, bias: Tensor | None = None, *, norm: Tensor | None = None, eps: float = 0.0,
    act: str | None = None, accumulate: bool = False, out: Tensor | None = None
) -> Tensor:
    if matrix.orders is not None:
        x, norm = gather_columns(x, matrix.orders, norm=norm, eps=eps), None
    return fused_gemv(
        x, matrix.value, bias, w_scale=matrix.scale, norm=norm, eps=eps, gated=act is not None, activation=act
        or "silu", accumulate=accumulate, out=out
    )


def _in_order(matrix: Parameter, x: Tensor) -> Tensor:
    return x if matrix.orders is None else gather_columns(x, matrix.orders)
