"""Step 1: plain Triton, with an online softmax.

A program owns 128 queries of one head, and walks the keys they can see, 128 at a time. The scores
never leave its registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutorials.attention import problem
from tutorials.running import run

BLOCK = tl.constexpr(128)  # Queries a program, and keys a step.
DIM = tl.constexpr(128)
SCALE = tl.constexpr(128**-0.5)


@triton.jit
def _attention(q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, length: tl.tensor, heads: tl.tensor) -> None:
    block, head, request = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    lane, stride = tl.arange(0, BLOCK), heads * DIM
    # [BLOCK, DIM]: where this head's first tokens lie, in all four tensors.
    tile = (request * length + lane[:, None]) * stride + head * DIM + tl.arange(0, DIM)[None, :]
    first = block * BLOCK
    queries = tl.load(q + tile + first * stride)

    top = tl.full([BLOCK], -float("inf"), tl.float32)  # Each row's largest score so far,
    mass = tl.zeros([BLOCK], tl.float32)  # the sum of its weights, exp(score - top),
    sums = tl.zeros([BLOCK, DIM], tl.float32)  # and the sum of its weighted values.
    for key in range(0, first + BLOCK, BLOCK):
        keys = tl.load(k + tile + key * stride)
        scores = tl.dot(queries, keys.T) * SCALE  # [queries, keys]
        scores = tl.where(first + lane[:, None] >= key + lane[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp(scores - new_top[:, None])
        decay = tl.exp(top - new_top)  # Makes the earlier weights relative to the new top.
        top, mass = new_top, mass * decay + tl.sum(weights, 1)
        values = tl.load(v + tile + key * stride)
        sums = tl.dot(weights.to(tl.bfloat16), values, sums * decay[:, None])
    tl.store(out + tile + first * stride, (sums / mass[:, None]).to(tl.bfloat16))


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, length, heads = problem.sizes_of(q, k, v)
    out = torch.empty_like(q)
    _attention[length // BLOCK.value, heads,
               batch](q, k, v, out, length, heads, num_warps=8, num_stages=3, enable_fp_fusion=True)
    return out


if __name__ == "__main__":
    run(attention, problem)
