"""`linear` of a 16-bit x and float32 weights, in Triton: the GEMM of an MoE's router.

Tensor cores take the weights in narrow pieces that add up to them. A tile is weight rows by rows of x, since the left
operand can stay in the registers where it is cut. A router has few weight rows, so unless x is long, K is split.
"""

import triton
import triton.language as tl

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.select import TritonRouter
from warploom.primitives.gpu.arithmetic import dot_in_pieces, load_wide
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


def launch(call: Gemm, config: TritonRouter) -> None:
    x, weight, out = call.x, call.weight[0], call.out if config.splits else call.out[None]
    (splits, rows, columns), size_k = out.shape, x.shape[1]
    _triton_router(
        (triton.cdiv(rows, config.block_m) * triton.cdiv(columns, config.block_n), splits), x, x.stride(0), weight,
        weight.stride(0), call.bias, out,
        out.stride()[:2], rows, columns, size_k, triton.cdiv(size_k, config.block_k * splits), BLOCK_M=config.block_m,
        BLOCK_N=config.block_n, BLOCK_K=config.block_k, num_stages=3
    )


@gpu_kernel("out", "out_strides", "rows", "steps")
def _triton_router(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor, bias: tl.tensor | None,
    out: tl.tensor, out_strides: tl.tuple, rows: tl.tensor, columns: tl.tensor, size_k: tl.tensor, steps: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """`out` is [splits, rows, columns]."""
    tile, split, column_tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(columns, BLOCK_N)
    row = (tile // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    w_tile = weight + tl.minimum(column, columns - 1).to(tl.int64)[:, None] * weight_stride
    w_tile += k[None, :]
    x_tile = x + tl.minimum(row, rows - 1)[None, :] * x_stride + k[:, None]
    pdl_sync()

    acc = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(size_k, BLOCK_K))):
        start = step * BLOCK_K
        ws = tl.load(w_tile + start, k[None, :] < size_k - start, other=0.0)
        xs = tl.load(x_tile + start, k[:, None] < size_k - start, other=0.0)
        acc += dot_in_pieces(ws, xs)  # Added here, since tensor cores truncate their sums.
    if bias is not None:
        acc += load_wide(bias + column, column < columns)[:, None]
    out += split.to(tl.int64) * out_strides[0] + row[None, :] * out_strides[1] + column[:, None]
    tl.store(out, acc, (row < rows)[None, :] & (column < columns)[:, None])
