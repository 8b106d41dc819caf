"""Step 1: plain Triton.

A program owns 128 x 128 results, and walks the depth one block of scales at a time. Each step's
product starts from zero, and is scaled and added in float32.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutorials.fp8_gemm import problem
from tutorials.running import run

BLOCK = tl.constexpr(128)  # The side of a tile, and of a block of scales.


@triton.jit
def _matmul(
    x: tl.tensor, w: tl.tensor, x_scale: tl.tensor, w_scale: tl.tensor, out: tl.tensor, rows: tl.tensor,
    depth: tl.tensor, columns: tl.tensor
) -> None:
    lane, steps = tl.arange(0, BLOCK), depth // BLOCK
    row, column = tl.program_id(0) * BLOCK + lane, tl.program_id(1) * BLOCK + lane
    x_tile = x + row[:, None] * depth + lane[None, :]
    w_tile = w + column[:, None] * depth + lane[None, :]

    sums = tl.zeros([BLOCK, BLOCK], tl.float32)
    for step in range(steps):
        product = tl.dot(tl.load(x_tile + step * BLOCK), tl.load(w_tile + step * BLOCK).T)
        of_x = tl.load(x_scale + step * rows + row)  # One a row.
        of_w = tl.load(w_scale + tl.program_id(1) * steps + step)  # One for the whole tile.
        sums += product * (of_x * of_w)[:, None]
    tl.store(out + row[:, None] * columns + column[None, :], sums.to(tl.bfloat16))


def matmul(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    rows, depth, columns = problem.sizes_of(x, w, x_scale, w_scale)
    out = x.new_empty((rows, columns), dtype=torch.bfloat16)
    _matmul[rows // BLOCK.value, columns // BLOCK.value](
        x, w, x_scale, w_scale, out, rows, depth, columns, num_warps=8, num_stages=3, enable_fp_fusion=True
    )
    return out


if __name__ == "__main__":
    run(matmul, problem)
