"""`linear` in plain PyTorch."""

from torch import Tensor

from warploom.ops.grouped_gemm.reference import multiply, real


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    product = multiply(real(x, x_scale), real(weight, w_scale))
    out.copy_(product if bias is None else product + bias)
