"""`linear` in plain PyTorch."""

from torch import Tensor

from warploom.primitives.reference import widen


def run(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    product = widen(x) @ widen(weight).T
    out.copy_(product if bias is None else product + bias)
