"""Step 2: still Triton, with fewer instructions between the products.

TMA copies the tiles, so no thread computes addresses. Only the block on the diagonal is masked.
The softmax is in base 2, which leaves one multiply-add and one `exp2` for each weight.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from tutorials.attention import problem
from tutorials.running import run

BLOCK = tl.constexpr(128)  # Queries a program, and keys a step.
DIM = tl.constexpr(128)
SCALE = tl.constexpr(128**-0.5 * math.log2(math.e))


@triton.jit
def _attention(
    q: tl.tensor_descriptor, k: tl.tensor_descriptor, v: tl.tensor_descriptor, out: tl.tensor_descriptor,
    length: tl.tensor
) -> None:
    block = tl.num_programs(0) - 1 - tl.program_id(0)  # The longest walks start first.
    start, column = tl.program_id(2) * length, tl.program_id(1) * DIM
    row = start + block * BLOCK
    queries = q.load([row, column])

    lane = tl.arange(0, BLOCK)
    top = tl.full([BLOCK], -float("inf"), tl.float32)
    mass = tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK, DIM], tl.float32)
    for key in range(start, row + BLOCK, BLOCK):
        scores = tl.dot(queries, k.load([key, column]).T)
        if key == row:  # Before the diagonal, every query sees every key.
            scores = tl.where(lane[:, None] >= lane[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1) * SCALE)
        weights = tl.exp2(scores * SCALE - new_top[:, None])
        decay = tl.exp2(top - new_top)
        top, mass = new_top, mass * decay + tl.sum(weights, 1)
        sums = tl.dot(weights.to(tl.bfloat16), v.load([key, column]), sums * decay[:, None])
    out.store([row, column], (sums * (1.0 / mass)[:, None]).to(tl.bfloat16))


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, length, heads = problem.sizes_of(q, k, v)
    out = torch.empty_like(q)
    # To TMA each tensor is a matrix with a row for each token, in which a head is 128 columns.
    matrices = (x.view(batch * length, -1) for x in (q, k, v, out))
    descriptors = (TensorDescriptor.from_tensor(x, [BLOCK.value, DIM.value]) for x in matrices)
    _attention[length // BLOCK.value, heads,
               batch](*descriptors, length, num_warps=8, num_stages=3, enable_fp_fusion=True)
    return out


if __name__ == "__main__":
    run(attention, problem)
