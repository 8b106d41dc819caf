"""`gather_columns` on the CPU."""

import math

from torch import Tensor

from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def gather_columns(
    x: Tensor, orders: Tensor, topk_ids: Tensor | None, first_expert: int, norm: Tensor | None, eps: float, out: Tensor
) -> None:
    """A unit is a row of the result."""
    rows, columns = out.shape
    ids_stride, top_k = (0, 1) if topk_ids is None else (topk_ids.stride(0), topk_ids.shape[1])
    _gather_columns(
        rows, columns, x, x.stride(0), x.shape[1], orders, orders.stride(0), len(orders), topk_ids, ids_stride, top_k,
        first_expert, norm, eps, out, columns
    )


@CpuKernel
def _gather_columns(
    first: int, last: int, x: Pointer, x_stride: int, width: int, orders: Pointer, orders_stride: int, experts: int,
    ids: Pointer | None, ids_stride: int, top_k: int, first_expert: int, norm: Pointer | None, eps: float, out: Pointer,
    columns: int
) -> None:
    for row in range(first, last):
        values, expert, gain = x + row // top_k * x_stride, 0, 1.0
        if ids is not None:
            expert = ids[row // top_k * ids_stride + row % top_k] - first_expert
        if norm is not None:
            squares = 0.0
            for at in range(width):
                squares += values[at] * values[at]
            gain = 1 / math.sqrt(squares / width + eps)
        for at in range(columns):
            source, value = orders[expert * orders_stride + at] if 0 <= expert < experts else -1, 0.0
            if source >= 0:
                value = values[source]
                if norm is not None:
                    value *= gain * norm[source]
            out[row * columns + at] = value
