"""GEMMs in plain PyTorch, one group at a time."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.ops.gemm.call import NORM_PART, Gemm
from warploom.primitives.integers import cdiv
from warploom.primitives.reference import activate, narrow, normalize, scale_for, widen
from warploom.quant.formats import BLOCK, dequantize


def gemm(call: Gemm) -> None:
    spans = [(0, len(call.x))]
    if call.offsets is not None:
        sizes = call.offsets.diff() if call.counts is None else call.counts
        spans = list(zip(call.offsets[:-1].tolist(), sizes.tolist(), strict=True))
    for group, (start, size) in enumerate(spans):
        if size:
            rows = slice(start, start + size)
            result = multiply(real(call.x, call.x_scale, rows), real(call.weight, call.w_scale, group))
            if call.bias is not None:
                result = result + (call.bias if call.is_dense else call.bias[group])
            call.out[rows] = result


def fused_gemv(call: Gemm) -> None:
    fused_gemm(call if call.norm is None else call._replace(x=normalize(widen(call.x), call.norm, call.eps)))


def fused_gemm(call: Gemm) -> None:
    x, out = real(call.x, call.x_scale), call.out
    if call.squares is not None:
        x = x * (call.squares[:, :cdiv(x.shape[1], NORM_PART)].sum(1, keepdim=True) / x.shape[1] + call.eps).rsqrt()
    result = x.new_empty((len(x), call.weight.shape[1]))
    gemm(call._replace(x=x, x_scale=None, out=result))
    if call.gated:
        gate, up = result.chunk(2, dim=1)
        result = activate(gate, up, call.activation)
    if call.out_scale is not None:
        call.out_scale.copy_(torch.cat([*map(scale_for, result.split(BLOCK, 1))], 1))
        out.copy_(narrow(result, out.dtype, call.out_scale.repeat_interleave(BLOCK, 1)[:, :out.shape[1]]))
    else:
        out.copy_(out + result if call.accumulate else result)
    if call.next_norm is not None and call.next_x is not None and call.next_squares is not None:
        scaled = widen(out) * call.next_scale
        call.next_x.copy_(scaled * call.next_norm)
        parts = pad(scaled, (0, -out.shape[1] % NORM_PART)).unflatten(1, (-1, NORM_PART))
        call.next_squares[:, :parts.shape[1]] = parts.square().sum(2)


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of real values, in x's precision."""
    return x @ weight.to(x.dtype).T


def real(stored: Tensor, scale: Tensor | None, index: slice | int = slice(None)) -> Tensor:
    """The matrix that `stored[index]` stands for."""
    return dequantize(stored[index], None if scale is None else scale[index])
