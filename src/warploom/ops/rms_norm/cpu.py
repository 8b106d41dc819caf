"""`rms_norm` on the CPU. A unit is a row."""

from torch import Tensor

from warploom.primitives.cpu.rows import normalize
from warploom.primitives.cpu.vector import LANES, load_until, store_until
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def run(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out_scale: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    rows, width = x.shape
    residual_stride = 0 if residual is None else residual.stride(0)
    _rms_norm(
        rows, width, x, x.stride(0), weight, eps, residual, residual_stride,
        out_scale, out, out.stride(0), width,
    )  # fmt: skip


@CpuKernel
def _rms_norm(
    first: int, last: int, x: Pointer, x_stride: int, weight: Pointer, eps: float,
    residual: Pointer | None, residual_stride: int,
    out_scale: Pointer | None, out: Pointer, out_stride: int, width: int,
) -> None:  # fmt: skip
    divisor = 1.0 if out_scale is None else out_scale[0]
    for row in range(first, last):
        source = x + row * x_stride
        if residual is not None:
            stream = residual + row * residual_stride
            for at in range(0, width, LANES):
                added = load_until(stream, at, width) + load_until(source, at, width)
                store_until(stream, at, width, added)
            source = stream
        normalize(source, weight, eps, out + row * out_stride, width, divisor)
