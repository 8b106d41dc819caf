"""The delta rule a token at a time, for decode and other short sequences.

A program holds some columns of one head's state in registers, so it reads and writes them once. On Hopper, states
are first brought into L2 in the order of memory, which suits DRAM better than columns do.
"""

import triton
import triton.language as tl

from warploom.ops.delta_rule.call import Deferred, Rule
from warploom.ops.delta_rule.select import has_sm90_states, padded, recurrent_tiles
from warploom.ops.delta_rule.triton.common import both, head_at, locate, prefetch_state, strided, update
from warploom.ops.delta_rule.triton.deferred import as_argument, find_updates, replay
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow, widen
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.runtime.gpu_kernel import gpu_kernel

# Heads whose states are prefetched before the PDL wait, and how far ahead later programs prefetch: 8 and 4 MiB.
_EARLY, _AHEAD = tl.constexpr(132), tl.constexpr(66)


def recur(call: Rule, longest: int, sm90: bool, deferred: Deferred | None) -> None:
    """Runs the sequences of at most `longest` real tokens."""
    heads, key_dim, value_dim = call.state.shape[1:]
    tiles = recurrent_tiles(key_dim, value_dim)
    tensors = call.q, call.k, call.v, call.g, call.beta, call.state, call.out
    _delta_recurrent(
        (call.batch * heads * triton.cdiv(value_dim, tiles.block),), *map(strided, tensors), len(call.state),
        call.scale, call.sequences, as_argument(deferred), longest, HEADS=heads, GROUP=heads // call.q.shape[1],
        KEY_DIM=key_dim, VALUE_DIM=value_dim, BLOCK_K=padded(key_dim), BLOCK_V=tiles.block, PREFETCHES=sm90
        and call.cu_seqlens is None and has_sm90_states(call.state), num_warps=tiles.warps, num_stages=tiles.stages
    )


@gpu_kernel("g", "beta", "count", "sequences", "deferred", "longest")
def _delta_recurrent(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, g: tl.tuple, beta: tl.tuple, states: tl.tuple, out: tl.tuple,
    count: tl.tensor, scale: float, sequences: tl.tuple, deferred: tl.tuple | None, longest: tl.tensor,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr, PREFETCHES: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V  # Neighbouring programs read neighbouring memory.
    row, head = tl.program_id(0) // (HEADS * BLOCKS), tl.program_id(0) // BLOCKS % HEADS
    feature, column = tl.arange(0, BLOCK_K), tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    is_feature, is_column = feature < KEY_DIM, column < VALUE_DIM
    cell, is_cell = feature[:, None] * states[3] + column[None, :], is_feature[:, None] & is_column[None, :]
    pdl_launch_dependents()
    if PREFETCHES and tl.program_id(0) < _EARLY * BLOCKS:
        prefetch_state(states, count, sequences, tl.program_id(0), HEADS, BLOCKS, KEY_DIM * VALUE_DIM)
    pdl_wait()
    if PREFETCHES and tl.program_id(0) >= (_EARLY - _AHEAD) * BLOCKS:
        prefetch_state(states, count, sequences, tl.program_id(0) + _AHEAD * BLOCKS, HEADS, BLOCKS, KEY_DIM * VALUE_DIM)

    padding, start, end, source, slot = locate(sequences, row)
    if end - start > longest:
        return
    for token in range(padding, start):
        store_narrow(head_at(out, token, head) + column, tl.zeros([BLOCK_V], tl.float32), is_column)
    if start == end:
        return
    state = tl.load(head_at(states, source, head) + cell, both(is_cell, source >= 0), other=0.0)
    # Ahead of the loop, these loads are under way together with the state's.
    inputs = _load_token(q, k, v, g, beta, start, head, feature, column, is_feature, is_column, GROUP)
    if deferred is not None:
        first, pending = find_updates(deferred, row, source, head)
        state = replay(state, first, pending, feature, column, KEY_DIM, VALUE_DIM)
    for token in range(start, end):
        if token > start:
            inputs = _load_token(q, k, v, g, beta, token, head, feature, column, is_feature, is_column, GROUP)
        query, key, value, log_decay, rate = inputs
        state, result, _error = update(state * tl.exp(log_decay), query, key, value, rate)
        store_narrow(head_at(out, token, head) + column, result * scale, is_column)
        if sequences.checkpoints is not None:
            kept = tl.load(sequences.checkpoints + token).to(tl.int64)
            if kept >= 0:
                tl.store(head_at(states, kept, head) + cell, state, is_cell)
    if sequences.sources is None or sequences.slots is not None:
        tl.store(head_at(states, slot, head) + cell, state, is_cell)


@triton.jit
def _load_token(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, g: tl.tuple, beta: tl.tuple, token: tl.tensor, head: tl.tensor,
    feature: tl.tensor, column: tl.tensor, is_feature: tl.tensor, is_column: tl.tensor, GROUP: tl.constexpr
) -> tl.tuple:
    query = load_wide(head_at(q, token, head // GROUP) + feature, is_feature)
    key = load_wide(head_at(k, token, head // GROUP) + feature, is_feature)
    value = load_wide(head_at(v, token, head) + column, is_column)
    log_decay, rate = tl.load(g[0] + token * g[1] + head), tl.load(beta[0] + token * beta[1] + head)
    return query, key, value, widen(log_decay), widen(rate)
