"""`silu_mul` in Triton. A program takes a piece of one row."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.overlap import wait_for_inputs
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK = 1024


def run(gate_up: Tensor, out: Tensor) -> None:
    rows, width = out.shape
    _silu_mul((rows, triton.cdiv(width, _BLOCK)), gate_up, gate_up.stride(0), out, width, _BLOCK)


@gpu_kernel()
def _silu_mul(
    gate_up: tl.tensor, stride: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait_for_inputs()
    gate = load_wide(gate_up + row * stride + column, column < width)
    up = load_wide(gate_up + row * stride + width + column, column < width)
    store_narrow(out + row * width + column, gate * tl.sigmoid(gate) * up, column < width)
