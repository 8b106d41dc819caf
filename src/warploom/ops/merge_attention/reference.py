"""`merge_attention` in plain PyTorch."""

import torch
from torch import Tensor

from warploom.primitives.reference import widen


def run(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    # Shares come from the difference: an LSE far from zero has few bits left for them.
    def share(half: Tensor, own: Tensor, other: Tensor) -> Tensor:
        own, other = own[..., None], other[..., None]
        return torch.where(own == -torch.inf, 0.0, widen(half) * torch.sigmoid(own - other))

    out.copy_(share(out_a, lse_a, lse_b) + share(out_b, lse_b, lse_a))
    lse.copy_(torch.logaddexp(lse_a, lse_b))
