"""Step 1: plain Triton, on the weights as a checkpoint stores them.

A program owns 32 columns of the result, and walks the depth one group at a time. It shifts each code out of its word,
converts it and scales it.
"""

import triton
import triton.language as tl
from torch import Tensor

from tutorials.mixed_gemm import problem
from tutorials.running import run

ROWS, GROUP = tl.constexpr(problem.ROWS), tl.constexpr(problem.GROUP)
TILE, STAGES = 32, 4


@triton.jit
def _matmul(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, out: tl.tensor, depth: tl.tensor, columns: tl.tensor,
    TILE: tl.constexpr
) -> None:
    row, column = tl.arange(0, ROWS), tl.program_id(0) * TILE + tl.arange(0, TILE)
    groups = depth // GROUP
    x_tile = x + row[:, None] * depth + tl.arange(0, GROUP)[None, :]
    w_tile = w + column[:, None] * groups * 16 + tl.arange(0, 16)[None, :]  # A group is 16 words.
    shifts = 4 * tl.arange(0, 8)

    sums = tl.zeros([ROWS, TILE], tl.float32)
    for group in range(groups):
        words = tl.load(w_tile + group * 16)
        codes = (words[:, :, None] >> shifts[None, None, :] & 15).reshape(TILE, GROUP)
        scales = tl.load(scale + column * groups + group).to(tl.float32)
        weights = ((codes - 8).to(tl.float32) * scales[:, None]).to(tl.bfloat16)
        sums = tl.dot(tl.load(x_tile + group * GROUP), weights.T, sums)
    tl.store(out + row[:, None] * columns + column[None, :], sums.to(tl.bfloat16))


def matmul(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    depth, columns = problem.sizes_of(x, w, scale)
    out = x.new_empty((problem.ROWS, columns))
    _matmul[(columns //
             TILE,)](x, w, scale, out, depth, columns, TILE, enable_fp_fusion=True, num_warps=4, num_stages=STAGES)
    return out


if __name__ == "__main__":
    run(matmul, problem)
