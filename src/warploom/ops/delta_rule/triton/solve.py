"""The part of chunked prefill that needs no state, for all chunks at once. A program takes one chunk of one head.

With `G` the running sum of g within a chunk, and `D[i, j] = exp(G[i] - G[j])` for `j <= i`, the errors that a chunk's
tokens write into a state `S` solve a triangular system:

    (I + A) u = beta * (v - exp(G) * k @ S),    A = beta * D * (k @ k.T) below the diagonal

This kernel inverts `I + A`, and computes the scores `D * (q @ k.T)` with which queries read those errors.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.delta_rule import call as calls
from warploom.ops.delta_rule.select import RECURRENT_TOKENS, SOLVE_WARPS, padded
from warploom.ops.delta_rule.triton.common import (
    CHUNK,
    SEARCHED,
    count_chunks,
    find_chunk,
    head_at,
    locate,
    running_sums,
    strided,
)
from warploom.primitives.gpu.arithmetic import dot, load_wide, narrow, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_LEVELS = tl.constexpr(calls.CHUNK.bit_length() - 1)


class Solved(NamedTuple):
    """Each token's row, in each head."""

    inverse: Tensor  # [tokens, heads, CHUNK]: of `I + A`, with beta in its columns.
    scores: Tensor  # Of the same shape.
    sums: Tensor  # G: float32 [tokens, heads].


def allocate(call: calls.Rule) -> Solved:
    inverse, scores = (call.q.new_empty((*call.g.shape, calls.CHUNK)) for _ in range(2))
    return Solved(inverse, scores, call.q.new_empty(call.g.shape, dtype=torch.float32))


def solve(call: calls.Rule) -> Solved:
    (tokens, heads), (key_heads, key_dim), solved = call.g.shape, call.q.shape[1:], allocate(call)
    _delta_solve(
        (count_chunks(call.sequences, tokens) * heads,), *map(strided, (call.q, call.k, call.g, call.beta)), solved,
        call.sequences, SHORT=RECURRENT_TOKENS, HEADS=heads, GROUP=heads // key_heads, KEY_DIM=key_dim,
        BLOCK_K=padded(key_dim), num_warps=SOLVE_WARPS, num_stages=1
    )
    return solved


@gpu_kernel("g", "beta", "sequences")
def _delta_solve(
    q: tl.tuple, k: tl.tuple, g: tl.tuple, beta: tl.tuple, solved: tl.tuple, sequences: tl.tuple, SHORT: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    head = tl.program_id(0) % HEADS
    pdl_sync()
    row, offset = find_chunk(sequences, tl.program_id(0) // HEADS, tl.arange(0, SEARCHED))
    _, start, end, _, _ = locate(sequences, row)
    if (end - start <= SHORT) | (start + offset >= end):
        return
    step, feature = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    token, i, j = start + offset + step, step[:, None], step[None, :]
    is_real = token < end
    is_feature = is_real[:, None] & (feature < KEY_DIM)
    queries = tl.load(head_at(q, token[:, None], head // GROUP) + feature, is_feature, other=0.0)
    keys = tl.load(head_at(k, token[:, None], head // GROUP) + feature, is_feature, other=0.0)
    sums = running_sums(load_wide(g[0] + token * g[1] + head, is_real), 0)
    rate = load_wide(beta[0] + token * beta[1] + head, is_real)

    at, zeros = token * HEADS + head, tl.zeros([CHUNK, CHUNK], tl.float32)
    tl.store(solved.sums + at, sums, is_real)
    decays = tl.exp(tl.where(j <= i, sums[:, None] - sums[None, :], -float("inf")))
    scores = dot(queries, tl.trans(keys), zeros) * decays
    store_narrow(solved.scores + at[:, None] * CHUNK + j, scores, is_real[:, None])
    inverse = _invert(dot(keys, tl.trans(keys), zeros) * decays * rate[:, None], i, j)
    store_narrow(solved.inverse + at[:, None] * CHUNK + j, inverse * rate[None, :], is_real[:, None])


@triton.jit
def _invert(a: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The inverse of I plus a's part below the diagonal, by doubling the blocks on the diagonal that are inverted.

    Two of them, P and Q, with C below P, give `-Q^-1 C P^-1` there. A series in powers of a would need as many
    products, and cancels badly where keys repeat. All values are near 1 or below, so float16 holds them.
    """
    zeros, below = tl.zeros(a.shape, tl.float32), narrow(tl.where(j < i, -a, 0.0), tl.float16)
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, below.to(tl.float32), 0.0))
    for level in tl.static_range(1, _LEVELS):
        corners, blocks = tl.where((i ^ j) >> level == 1, below, 0.0), narrow(inverse, tl.float16)
        inverse = dot(narrow(dot(blocks, corners, zeros), tl.float16), blocks, inverse)
    return inverse
