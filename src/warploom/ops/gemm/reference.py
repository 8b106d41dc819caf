"""GEMMs in plain PyTorch, one group at a time."""

from torch import Tensor
from torch.nn.functional import silu

from warploom.ops.gemm.call import Gemm
from warploom.primitives.reference import normalize, widen
from warploom.quant.formats import dequantize


def gemm(call: Gemm) -> None:
    spans = [(0, len(call.x))]
    if call.offsets is not None:
        sizes = call.offsets.diff() if call.counts is None else call.counts
        spans = list(zip(call.offsets[:-1].tolist(), sizes.tolist(), strict=True))
    for group, (start, size) in enumerate(spans):
        if size:
            rows = slice(start, start + size)
            result = multiply(real(call.x, call.x_scale, rows), real(call.weight, call.w_scale, group))
            call.out[rows] = result if call.bias is None else result + call.bias


def fused_gemv(call: Gemm) -> None:
    x = widen(call.x) if call.norm is None else normalize(widen(call.x), call.norm, call.eps)
    result = x.new_empty((1, call.weight.shape[1]))
    gemm(call._replace(x=x, out=result))
    if call.gated:
        gate, up = result.chunk(2, dim=1)
        result = silu(gate) * up
    call.out.copy_(call.out + result if call.accumulate else result)


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` of real values, in x's precision."""
    return x @ weight.to(x.dtype).T


def real(stored: Tensor, scale: Tensor | None, index: slice | int = slice(None)) -> Tensor:
    """The matrix that `stored[index]` stands for."""
    return dequantize(stored[index], None if scale is None else scale[index])
