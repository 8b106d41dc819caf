"""`silu_mul` in Triton. A program takes a piece of one row."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import declines_fp8, load_wide, narrow, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK = 1024


def declines(*arguments: Tensor) -> str | None:
    return declines_fp8(arguments[-1])


def run(gate_up: Tensor, out_scale: Tensor | None, round_steps: bool, out: Tensor) -> None:
    rows, width = out.shape
    _silu_mul(
        (rows, triton.cdiv(width, _BLOCK)), gate_up, gate_up.stride(0), out_scale,
        out, out.stride(0), width, ROUND_STEPS=round_steps, BLOCK=_BLOCK,
    )  # fmt: skip


@gpu_kernel("out_scale")
def _silu_mul(
    gate_up: tl.tensor, stride: tl.tensor, out_scale: tl.tensor | None, out: tl.tensor,
    out_stride: tl.tensor, width: tl.tensor, ROUND_STEPS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_sync()
    gate = load_wide(gate_up + row * stride + column, column < width)
    up = load_wide(gate_up + row * stride + width + column, column < width)
    silu = gate * tl.sigmoid(gate)
    if ROUND_STEPS:
        silu = widen(narrow(silu, gate_up.dtype.element_ty))
        product = widen(narrow(silu * up, gate_up.dtype.element_ty))
    else:
        product = silu * up
    if out_scale is not None:
        product /= tl.load(out_scale)
    store_narrow(out + row * out_stride + column, product, column < width)
