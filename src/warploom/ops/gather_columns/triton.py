"""`gather_columns` in Triton. A program writes a piece of one row, and for a norm first reads all of that row."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK, _NORM_BLOCK = 512, 4096


def gather_columns(
    x: Tensor, orders: Tensor, topk_ids: Tensor | None, first_expert: int, norm: Tensor | None, eps: float, out: Tensor
) -> None:
    rows, columns = out.shape
    ids_stride, top_k = (0, 1) if topk_ids is None else (topk_ids.stride(0), topk_ids.shape[1])
    _gather_columns(
        (rows * triton.cdiv(columns, _BLOCK),), x, x.stride(0), x.shape[1], orders, orders.stride(0), len(orders),
        topk_ids, ids_stride, top_k, first_expert, norm, eps, out, columns, BLOCK=_BLOCK, NORM_BLOCK=_NORM_BLOCK
    )


@gpu_kernel("ids", "experts", "first_expert")
def _gather_columns(
    x: tl.tensor, x_stride: tl.tensor, width: tl.tensor, orders: tl.tensor, orders_stride: tl.tensor,
    experts: tl.tensor, ids: tl.tensor | None, ids_stride: tl.tensor, top_k: tl.tensor, first_expert: tl.tensor,
    norm: tl.tensor | None, eps: float, out: tl.tensor, columns: tl.tensor, BLOCK: tl.constexpr,
    NORM_BLOCK: tl.constexpr
) -> None:
    blocks = tl.cdiv(columns, BLOCK)
    row = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    x += row // top_k * x_stride
    end = columns
    pdl_sync()

    if ids is not None:
        expert = tl.load(ids + row // top_k * ids_stride + row % top_k).to(tl.int64) - first_expert
        orders += expert * orders_stride
        end = tl.where((expert >= 0) & (expert < experts), columns, 0)
    source = tl.load(orders + column, column < end, other=-1)
    values = load_wide(x + source, source >= 0)
    if norm is not None:
        squares = tl.zeros([NORM_BLOCK], tl.float32)
        for start in range(0, width, NORM_BLOCK):
            at = start + tl.arange(0, NORM_BLOCK)
            piece = load_wide(x + at, at < width)
            squares += piece * piece
        values *= tl.rsqrt(tl.sum(squares) / width + eps) * load_wide(norm + source, source >= 0)
    store_narrow(out + row * columns + column, values, column < columns)
