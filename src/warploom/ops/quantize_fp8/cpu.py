"""`quantize_fp8` on the CPU. A unit is a row.

One scale for the whole tensor is the largest of the rows' own scales, and takes a pass of its own.
"""

import torch
from torch import Tensor

from warploom.ops.quantize_fp8.groups import group_width
from warploom.primitives.cpu.rows import scale_for, store_scaled
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def run(
    x: Tensor, granularity: str, limit: float, given: Tensor | None, computed: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    scale = given if computed is None else computed
    assert scale is not None
    (rows, width), shared = x.shape, granularity == "tensor"
    if shared and computed is not None:
        row_scales = torch.empty(rows, dtype=torch.float32, device=x.device)
        _measure(rows, width, x, x.stride(0), width, limit, row_scales)
        _measure(1, rows, row_scales, 0, rows, 1.0, computed)
    _quantize(
        rows, width, x, x.stride(0), width, group_width(granularity, width), scale.shape[1],
        computed is not None and not shared, limit, scale, (0, 0) if shared else scale.stride(),
        out, out.stride(0),
    )  # fmt: skip


@CpuKernel
def _measure(
    first: int, last: int, x: Pointer, x_stride: int, width: int, limit: float, scales: Pointer
) -> None:
    for row in range(first, last):
        scales[row] = scale_for(x + row * x_stride, width, limit)


@CpuKernel
def _quantize(
    first: int, last: int, x: Pointer, x_stride: int, width: int, group_width: int, groups: int,
    computes: bool, limit: float, scale: Pointer, scale_strides: tuple[int, int],
    out: Pointer, out_stride: int,
) -> None:  # fmt: skip
    for row in range(first, last):
        for group in range(groups):
            start = group * group_width
            values, count = x + (row * x_stride + start), min(group_width, width - start)
            at = row * scale_strides[0] + group * scale_strides[1]
            if computes:
                scale[at] = scale_for(values, count, limit)
            store_scaled(values, scale[at], out + (row * out_stride + start), count)
