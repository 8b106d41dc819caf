"""The part of chunked prefill that carries the state. A program takes some columns of one head through a sequence.

In the terms of `solve`, each chunk is five products:

    u = (I + A)^-1 @ (beta * (v - exp(G) * k @ S))
    out = scale * (exp(G) * q @ S + scores @ u)
    S = exp(G[-1]) * S + k.T @ (exp(G[-1] - G) * u)

All are computed transposed. What depends on the state is then the left operand, which stays in registers, and only what
comes from memory passes through shared memory.
"""

import triton
import triton.language as tl

from warploom.ops.delta_rule.call import Rule
from warploom.ops.delta_rule.select import RECURRENT_TOKENS, padded, scan_tiles
from warploom.ops.delta_rule.triton.common import CHUNK, both, head_at, locate, strided
from warploom.ops.delta_rule.triton.solve import Solved
from warploom.primitives.gpu.arithmetic import dot, narrow, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel


def scan(call: Rule, solved: Solved) -> None:
    heads, key_dim, value_dim = call.state.shape[1:]
    tiles = scan_tiles(key_dim, value_dim, gpu(call.q.device))
    tensors = call.q, call.k, call.v, call.state, call.out
    _delta_scan(
        (call.batch * heads * triton.cdiv(value_dim, tiles.block),), *map(strided, tensors), solved, call.scale,
        call.sequences, SHORT=RECURRENT_TOKENS, HEADS=heads, GROUP=heads // call.q.shape[1], KEY_DIM=key_dim,
        VALUE_DIM=value_dim, BLOCK_K=padded(key_dim), BLOCK_V=tiles.block, num_warps=tiles.warps,
        num_stages=tiles.stages
    )


@gpu_kernel("sequences")
def _delta_scan(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, states: tl.tuple, out: tl.tuple, solved: tl.tuple, scale: float,
    sequences: tl.tuple, SHORT: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    dtype: tl.constexpr = q[0].dtype.element_ty
    row, head = tl.program_id(0) // (HEADS * BLOCKS), tl.program_id(0) // BLOCKS % HEADS
    step, feature = tl.arange(0, CHUNK), tl.arange(0, BLOCK_K)[None, :]
    column = tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    is_column = (column < VALUE_DIM) | (VALUE_DIM % BLOCK_V == 0)  # A constant mask takes no registers.
    zeros = tl.zeros([BLOCK_V, CHUNK], tl.float32)
    pdl_sync()

    padding, start, end, source, slot = locate(sequences, row)
    if end - start <= SHORT:
        return
    for first in range(padding, start, CHUNK):
        at = head_at(out, first, head) + step[:, None] * out[1] + column[None, :]
        store_narrow(at, tl.trans(zeros), (first + step < start)[:, None] & is_column[None, :])

    cells = head_at(states, source, head) + (feature * states[3] + column[:, None])
    state = tl.load(cells, both((feature < KEY_DIM) & is_column[:, None], source >= 0), other=0.0)
    for first in tl.range(start, end, CHUNK, disable_licm=True):  # Hoisted addresses would spill.
        count = tl.minimum(end - first, CHUNK).to(tl.int32)
        is_real = step < count
        is_key, is_value = is_real[:, None] & (feature < KEY_DIM), is_real[:, None] & is_column[None, :]
        queries = tl.load(_rows(q, first, head // GROUP) + feature, is_key, other=0.0)
        keys = tl.load(_rows(k, first, head // GROUP) + feature, is_key, other=0.0)
        values = tl.load(_rows(v, first, head) + column[None, :], is_value, other=0.0)
        at, square = first * HEADS + head, step[:, None] * (HEADS * CHUNK) + step[None, :]
        inverse = tl.load(solved.inverse + at * CHUNK + square, is_real[:, None], other=0.0)
        scores = tl.load(solved.scores + at * CHUNK + square, is_real[:, None], other=0.0)
        sums = tl.load(solved.sums + at + tl.minimum(step, count - 1) * HEADS)[None, :]

        rounded, decays = narrow(state, dtype), tl.exp(sums)
        errors = widen(tl.trans(values)) - dot(rounded, tl.trans(keys), zeros) * decays
        errors = dot(narrow(errors, dtype), tl.trans(inverse), zeros)
        result = dot(rounded, tl.trans(queries), zeros) * decays
        result = dot(narrow(errors, dtype), tl.trans(scores), result)
        tl.store(_rows(out, first, head) + column[None, :], tl.trans(narrow(result * scale, dtype)), is_value)
        whole = tl.load(solved.sums + at + (count - 1) * HEADS)
        state = dot(narrow(errors * tl.exp(whole - sums), dtype), keys, state * tl.exp(whole))
        if sequences.checkpoints is not None:
            kept = tl.load(sequences.checkpoints + first + count - 1).to(tl.int64)
            if kept >= 0:
                _store_state(states, kept, head, state, KEY_DIM, VALUE_DIM)
    _store_state(states, slot, head, state, KEY_DIM, VALUE_DIM)


@triton.jit
def _store_state(
    states: tl.tuple, slot: tl.tensor, head: tl.tensor, state: tl.tensor, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr
) -> None:
    """It shares no addresses with the load, which would keep them in registers all through the loop."""
    BLOCK_V: tl.constexpr = state.shape[0]
    feature = tl.arange(0, state.shape[1])[:, None]
    column = tl.program_id(0) % ((VALUE_DIM + BLOCK_V - 1) // BLOCK_V) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    cells = head_at(states, slot, head) + feature.to(tl.int64) * states[3] + column
    tl.store(cells, tl.trans(state), (feature < KEY_DIM) & (column < VALUE_DIM))


@triton.jit
def _rows(x: tl.tuple, first: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The start of each token of a chunk, as a column."""
    return head_at(x, first, head) + tl.arange(0, CHUNK)[:, None].to(tl.int64) * x[1]
