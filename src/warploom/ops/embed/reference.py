"""`embed` in plain PyTorch."""

from torch import Tensor


def run(table: Tensor, ids: Tensor, out: Tensor) -> None:
    out.copy_(table[ids])
