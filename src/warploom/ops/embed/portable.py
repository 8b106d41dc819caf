"""`embed` in Triton. A program copies a piece of one row."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK = 1024


def run(table: Tensor, ids: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    _embed((tokens, triton.cdiv(width, _BLOCK)), table, table.stride(0), ids, out, width, _BLOCK)


@gpu_kernel("ids")
def _embed(
    table: tl.tensor,
    stride: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    # A decoder's step starts here, and its kernels count on all earlier work being done.
    pdl_sync(LAUNCH_EARLY=False)
    row = table + tl.load(ids + token).to(tl.int64) * stride
    tl.store(out + token * width + column, tl.load(row + column, column < width), column < width)
