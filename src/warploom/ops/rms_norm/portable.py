"""`rms_norm` in Triton. A program takes a row, and holds it in registers where it fits."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import declines_fp8, load_wide, narrow, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.runtime.gpu_kernel import gpu_kernel

_MAX_BLOCK = 8192


def declines(*arguments: Tensor) -> str | None:
    return declines_fp8(arguments[-1])


def run(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out_scale: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    rows, width = x.shape
    if width == 0:
        return
    block = min(triton.next_power_of_2(width), _MAX_BLOCK)
    _rms_norm(
        (rows,), x, x.stride(0), weight, eps,
        residual, 0 if residual is None else residual.stride(0), out_scale, out, out.stride(0),
        WIDTH=width, BLOCK=block, num_warps=min(max(block // 256, 1), 8),
    )  # fmt: skip


@gpu_kernel("out_scale")
def _rms_norm(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, eps: float, residual: tl.tensor | None,
    residual_stride: tl.tensor, out_scale: tl.tensor | None, out: tl.tensor, out_stride: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x += row * x_stride
    out += row * out_stride
    if residual is not None:
        residual += row * residual_stride
    line = tl.arange(0, (BLOCK + 31) // 32) * 32
    prefetch(weight + line, (line < WIDTH) & (row == 0))  # Many rows would queue at these lines.
    pdl_sync()

    if out_scale is not None:
        divisor = tl.load(out_scale)
    gain = load_wide(weight + column, column < WIDTH)
    head = _add_residual(x, residual, column, WIDTH)
    squares = head * head
    for start in range(BLOCK, WIDTH, BLOCK):
        rest = _add_residual(x, residual, start + column, WIDTH)
        squares += rest * rest
    scale = tl.rsqrt(tl.sum(squares, 0) / WIDTH + eps)
    if out_scale is not None:
        scale /= divisor

    store_narrow(out + column, head * scale * gain, column < WIDTH)
    if WIDTH > BLOCK:
        tl.debug_barrier()  # Another thread may have stored the sums that this one reads back.
        if residual is not None:
            x = residual
        for start in range(BLOCK, WIDTH, BLOCK):
            at = start + column
            scaled = load_wide(x + at, at < WIDTH) * scale
            store_narrow(out + at, scaled * load_wide(weight + at, at < WIDTH), at < WIDTH)


@triton.jit
def _add_residual(
    x: tl.tensor, residual: tl.tensor | None, column: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """The values to normalise: x, or the residual once x has been added into it."""
    values = load_wide(x + column, column < WIDTH)
    if residual is not None:
        stored = narrow(values + load_wide(residual + column, column < WIDTH), x.dtype.element_ty)
        tl.store(residual + column, stored, column < WIDTH)
        values = stored.to(tl.float32)
    return values
