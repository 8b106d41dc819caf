"""`silu_mul` in plain PyTorch."""

from torch import Tensor
from torch.nn.functional import silu

from warploom.primitives.reference import narrow, widen


def run(gate_up: Tensor, out_scale: Tensor | None, round_steps: bool, out: Tensor) -> None:
    gate, up = (gate_up if round_steps else widen(gate_up)).tensor_split(2, dim=-1)
    out.copy_(narrow(widen(silu(gate) * up), out.dtype, out_scale))
