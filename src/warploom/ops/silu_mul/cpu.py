"""`silu_mul` on the CPU. A unit is a row."""

from torch import Tensor

from warploom.primitives.cpu.vector import LANES, LOG2_E, exp2, load_until, store_until
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def run(gate_up: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    _silu_mul(rows, 2 * width, gate_up, gate_up.stride(0), out, width)


@CpuKernel
def _silu_mul(
    first: int, last: int, gate_up: Pointer, stride: int, out: Pointer, width: int
) -> None:
    for row in range(first, last):
        gates = gate_up + row * stride
        for at in range(0, width, LANES):
            gate, up = load_until(gates, at, width), load_until(gates + width, at, width)
            store_until(out + row * width, at, width, gate / (1.0 + exp2(gate * -LOG2_E)) * up)
