"""`rms_norm` in plain PyTorch."""

from torch import Tensor

from warploom.primitives.reference import narrow, normalize, widen


def run(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out_scale: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    if residual is not None:
        x = residual.add_(x)
    out.copy_(narrow(normalize(widen(x), weight, eps), out.dtype, out_scale))
