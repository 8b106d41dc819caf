"""`silu_mul` on the CPU. A unit is a row."""

from torch import Tensor

from warploom.primitives.cpu.vector import LANES, LOG2_E, exp2, load_until, round_like, store_until
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def run(gate_up: Tensor, out_scale: Tensor | None, round_steps: bool, out: Tensor) -> None:
    rows, width = out.shape
    _silu_mul(
        rows, 2 * width, gate_up, gate_up.stride(0), out_scale, round_steps,
        out, out.stride(0), width,
    )  # fmt: skip


@CpuKernel
def _silu_mul(
    first: int, last: int, gate_up: Pointer, stride: int, out_scale: Pointer | None,
    round_steps: bool, out: Pointer, out_stride: int, width: int,
) -> None:  # fmt: skip
    for row in range(first, last):
        gates = gate_up + row * stride
        for at in range(0, width, LANES):
            gate, up = load_until(gates, at, width), load_until(gates + width, at, width)
            silu = gate / (1.0 + exp2(gate * -LOG2_E))
            product = round_like(gates, round_like(gates, silu) * up) if round_steps else silu * up
            if out_scale is not None:
                product /= out_scale[0]
            store_until(out + row * out_stride, at, width, product)
