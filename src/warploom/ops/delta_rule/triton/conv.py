"""What comes before the rule in prefill: the causal convolution with SiLU, the L2 norm of q and k, and the gates.

A program takes a chunk of one sequence's tokens, in one head of q, k or v. Each row of its tile takes a run of tokens,
so that an input is loaded once for all the taps. Only a sequence's first chunk reads its ring of earlier inputs, so
that one also writes the new ring, and no program waits for another.
"""

import triton
import triton.language as tl

from warploom.ops.delta_rule.call import Mixer, Rule
from warploom.ops.delta_rule.select import CONV, padded
from warploom.ops.delta_rule.triton.common import (
    CHUNK,
    SEARCHED,
    both,
    count_chunks,
    find_chunk,
    gates,
    head_at,
    inverse_norm,
    locate,
    member_at,
    strided,
)
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


def convolve(call: Mixer, rule: Rule) -> None:
    """Fills the rule's inputs."""
    (tokens, key_heads, key_dim), (heads, value_dim), taps = call.q.shape, rule.v.shape[1:], call.conv_weight.shape[1]
    tensors = call.q, call.k, call.v, call.a, call.b, call.conv_weight, call.conv_state
    _delta_conv(
        (count_chunks(call.sequences, tokens), 2 * key_heads + heads), *map(strided, tensors), call.a_log, call.dt_bias,
        call.positions, call.sequences, rule.q, rule.k, rule.v, rule.g, rule.beta, KEY_HEADS=key_heads,
        GROUP=heads // key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, TAPS=taps, BLOCK_T=CONV.block,
        BLOCK_K=padded(key_dim), BLOCK_V=padded(value_dim), num_warps=CONV.warps, num_stages=CONV.stages
    )


@gpu_kernel("a", "b", "positions", "sequences")
def _delta_conv(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, a: tl.tuple, b: tl.tuple, weight: tl.tuple, rings: tl.tuple,
    a_log: tl.tensor, dt_bias: tl.tensor, positions: tl.tensor, sequences: tl.tuple, q_out: tl.tensor, k_out: tl.tensor,
    v_out: tl.tensor, g_out: tl.tensor, beta_out: tl.tensor, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr
) -> None:
    pdl_sync()
    row, offset = find_chunk(sequences, tl.program_id(0), tl.arange(0, SEARCHED))
    _, start, end, source, slot = locate(sequences, row)
    first, head = start + offset, tl.program_id(1)
    if first >= end:
        return
    kept = tl.full([], -1, tl.int64)
    if sequences.checkpoints is not None:
        kept = tl.load(sequences.checkpoints + first + CHUNK - 1, first + CHUNK <= end, other=-1).to(tl.int64)
    if sequences.sources is not None and sequences.slots is None:
        slot = slot * 0 - 1
    chunk = first, start, end, tl.load(positions + start), source, slot, kept

    if head < 2 * KEY_HEADS:
        key_head = head % KEY_HEADS
        if head < KEY_HEADS:
            x, stride, out = head_at(q, 0, key_head), q[1], q_out
        else:
            x, stride, out = head_at(k, 0, key_head), k[1], k_out
        keys = x, stride, out + key_head * KEY_DIM, head * KEY_DIM
        _convolve(keys, weight, rings, chunk, True, KEY_HEADS, KEY_DIM, TAPS, BLOCK_T, BLOCK_K)
    else:
        value_head, token = head - 2 * KEY_HEADS, first + tl.arange(0, CHUNK)
        g, beta = gates(a, b, a_log, dt_bias, token, value_head, token < end, GROUP)
        tl.store(g_out + token * (KEY_HEADS * GROUP) + value_head, g, token < end)
        tl.store(beta_out + token * (KEY_HEADS * GROUP) + value_head, beta, token < end)
        channel = 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM
        values = member_at(v, 0, value_head, GROUP), v[1], v_out + value_head * VALUE_DIM, channel
        _convolve(values, weight, rings, chunk, False, KEY_HEADS * GROUP, VALUE_DIM, TAPS, BLOCK_T, BLOCK_V)


@triton.jit
def _convolve(
    head: tl.tuple, weight: tl.tuple, rings: tl.tuple, chunk: tl.tuple, NORMALIZES: tl.constexpr, HEADS: tl.constexpr,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    """Stores SiLU of a head's convolution, and the rings that are this chunk's to write."""
    x, stride, out, channel = head
    first, start, end, position, source, slot, kept = chunk
    step, features = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_D)
    # Vectors: Triton would move each tile into the layout of a matrix.
    weights: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        weights += (load_wide(weight[0] + (channel + features) * weight[1] + tap, features < WIDTH),)
    feature = features[None, :]
    is_feature, ring = feature < WIDTH, rings[0] + channel + feature
    inputs = x + feature, stride, start
    past = ring + source * rings[1], rings[2], position + TAPS - start, source >= 0

    RUN: tl.constexpr = CHUNK // BLOCK_T
    token = first + step * RUN
    window: tl.tuple = ()
    for at in tl.static_range(1 - TAPS, RUN):
        window += (_given(inputs, token + at, is_feature & (token + at < end)),)
    if first == start:
        earlier: tl.tuple = ()
        for at in tl.static_range(TAPS - 1):
            earlier += (window[at] + _earlier(past, token + (at + 1 - TAPS), start, is_feature, TAPS),)
        window = earlier + window[TAPS - 1:]
    for at in tl.static_range(RUN):
        sums = window[at] * weights[0][None, :]
        for tap in tl.static_range(1, TAPS):
            sums += window[at + tap] * weights[tap][None, :]
        sums = activate(sums, 1.0, "silu")
        if NORMALIZES:
            sums *= inverse_norm(sums)[:, None]
        store_narrow(out + (token + at) * (HEADS * WIDTH) + feature, sums, is_feature & (token + at < end))

    is_tap = is_feature & (step < TAPS)
    if kept >= 0:
        _store_ring(inputs, past, ring + kept * rings[1], first + CHUNK - TAPS + step, is_tap, TAPS)
    if (first == start) & (slot >= 0):
        _store_ring(inputs, past, ring + slot * rings[1], end - TAPS + step, is_tap, TAPS)


@triton.jit
def _given(inputs: tl.tuple, token: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """These tokens' inputs, with zeros before the sequence's start."""
    x, stride, start = inputs
    return load_wide(x + token * stride, mask & (token >= start))


@triton.jit
def _earlier(past: tl.tuple, token: tl.tensor, start: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """The inputs of those before its start, from its ring."""
    ring, _, _, has_past = past
    return load_wide(ring + _row_of(past, token, TAPS), both(mask & (token < start), has_past))


@triton.jit
def _row_of(past: tl.tuple, token: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Where a token lies in a ring."""
    _, stride, to_position, _ = past
    return (token + to_position).to(tl.int32) % TAPS * stride


@triton.jit
def _store_ring(
    inputs: tl.tuple, past: tl.tuple, ring: tl.tensor, token: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr
) -> None:
    rows = _given(inputs, token, mask) + _earlier(past, token, inputs[2], mask, TAPS)
    tl.debug_barrier()  # Other warps may not yet have read the rows that this overwrites.
    store_narrow(ring + _row_of(past, token, TAPS), rows, mask)
