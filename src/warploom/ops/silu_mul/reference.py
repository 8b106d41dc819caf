"""`silu_mul` in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import silu

from warploom.primitives.reference import widen


def run(gate_up: Tensor, out: Tensor) -> None:
    gate, up = widen(gate_up).tensor_split(2, dim=-1)
    out.copy_(silu(gate) * up)
