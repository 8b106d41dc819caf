"""`rms_norm` in plain PyTorch."""

from torch import Tensor

from warploom.primitives.reference import normalize, widen


def run(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out: Tensor) -> None:
    if residual is not None:
        x = residual.add_(x)
    out.copy_(normalize(widen(x), weight, eps))
