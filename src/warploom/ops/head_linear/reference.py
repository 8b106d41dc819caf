"""`head_linear` in plain PyTorch."""

import torch
from torch import Tensor

from warploom.primitives.reference import widen


def head_linear(x: Tensor, weight: Tensor, transposed: bool, out: Tensor) -> None:
    out.copy_(torch.einsum("thk,hkn->thn", widen(x), widen(weight if transposed else weight.mT)))
