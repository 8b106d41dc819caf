"""`norm_router` in plain PyTorch."""

from torch import Tensor

from warploom.primitives.reference import normalize, widen


def norm_router(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, router: Tensor, bias: Tensor | None,
    stream: Tensor | None, normed: Tensor, logits: Tensor
) -> None:
    if residual is not None and stream is not None:
        x = stream.copy_(x + residual)
    normed.copy_(normalize(widen(x), norm, eps))
    logits.copy_(widen(normed) @ widen(router).T + (0 if bias is None else bias))
