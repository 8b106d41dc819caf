"""What comes before the rule in prefill: the causal convolution with SiLU, the L2 norm of q and k, and the gates.

A program takes a tile of one sequence's tokens, in one head of q, k or v. Only a sequence's first tile reads its ring
of earlier inputs, so that one also writes the new ring, and no program waits for another.
"""

import triton
import triton.language as tl

from warploom.ops.delta_rule.call import Mixer, Rule
from warploom.ops.delta_rule.select import CONV, padded
from warploom.ops.delta_rule.triton.common import (
    both,
    count_tiles,
    find_tile,
    gates,
    head_at,
    inverse_norm,
    locate,
    member_at,
    silu,
    strided,
)
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


def convolve(call: Mixer, rule: Rule) -> None:
    """Fills the rule's inputs."""
    (tokens, key_heads, key_dim), (heads, value_dim), taps = call.q.shape, rule.v.shape[1:], call.conv_weight.shape[1]
    tensors = call.q, call.k, call.v, call.a, call.b, call.conv_weight, call.conv_state
    _delta_conv(
        (count_tiles(call.sequences, tokens, CONV.block), 2 * key_heads + heads), *map(strided, tensors), call.a_log,
        call.dt_bias, call.positions, call.sequences, rule.q, rule.k, rule.v, rule.g, rule.beta, KEY_HEADS=key_heads,
        GROUP=heads // key_heads, KEY_DIM=key_dim, VALUE_DIM=value_dim, TAPS=taps, BLOCK_T=CONV.block,
        BLOCK_K=padded(key_dim), BLOCK_V=padded(value_dim), num_warps=CONV.warps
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
    row, offset = find_tile(sequences, tl.program_id(0), BLOCK_T)
    _, start, end, source, slot = locate(sequences, row)
    first = start + offset
    if first >= end:
        return
    kept = tl.full([], -1, tl.int64)
    if sequences.checkpoints is not None:
        kept = tl.load(sequences.checkpoints + first + BLOCK_T - 1, first + BLOCK_T <= end, other=-1).to(tl.int64)
    tile = first, start, end, tl.load(positions + start), source, slot, kept
    token, head = first + tl.arange(0, BLOCK_T)[:, None], tl.program_id(1)

    if head < 2 * KEY_HEADS:
        key_head, feature = head % KEY_HEADS, tl.arange(0, BLOCK_K)[None, :]
        if head < KEY_HEADS:
            x, stride, out = head_at(q, 0, key_head), q[1], q_out
        else:
            x, stride, out = head_at(k, 0, key_head), k[1], k_out
        keys = _convolve(x, stride, weight, rings, head * KEY_DIM, tile, TAPS, KEY_DIM, BLOCK_T, BLOCK_K)
        out += (token * KEY_HEADS + key_head) * KEY_DIM
        store_narrow(out + feature, keys * inverse_norm(keys)[:, None], (token < end) & (feature < KEY_DIM))
    else:
        value_head, column = head - 2 * KEY_HEADS, tl.arange(0, BLOCK_V)[None, :]
        channel, at = 2 * KEY_HEADS * KEY_DIM + value_head * VALUE_DIM, token * (KEY_HEADS * GROUP) + value_head
        g, beta = gates(a, b, a_log, dt_bias, token, value_head, token < end, GROUP)
        inputs = member_at(v, 0, value_head, GROUP)
        values = _convolve(inputs, v[1], weight, rings, channel, tile, TAPS, VALUE_DIM, BLOCK_T, BLOCK_V)
        store_narrow(v_out + at * VALUE_DIM + column, values, (token < end) & (column < VALUE_DIM))
        tl.store(g_out + at, g, token < end)
        tl.store(beta_out + at, beta, token < end)


@triton.jit
def _convolve(
    x: tl.tensor, stride: tl.tensor, weight: tl.tuple, rings: tl.tuple, channel: tl.tensor, tile: tl.tuple,
    TAPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_T: tl.constexpr, BLOCK_D: tl.constexpr
) -> tl.tensor:
    """SiLU of the convolution of a head, whose first channel is `channel`. Writes the rings that are this tile's."""
    first, start, end, position, source, slot, kept = tile
    step, feature = tl.arange(0, BLOCK_T)[:, None], tl.arange(0, BLOCK_D)[None, :]
    is_feature, ring = feature < WIDTH, rings[0] + channel + feature
    history = x + feature, stride, ring + source * rings[1], rings[2], start, position, source >= 0
    sums = tl.zeros([BLOCK_T, BLOCK_D], tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _inputs(history, first + step + (tap + 1 - TAPS), is_feature & (first + step < end), TAPS)
        sums += inputs * load_wide(weight[0] + (channel + feature) * weight[1] + tap, is_feature)

    is_tap = is_feature & (step < TAPS)
    if kept >= 0:
        _store_ring(history, ring + kept * rings[1], first + BLOCK_T - TAPS + step, is_tap, TAPS)
    if first == start:
        _store_ring(history, ring + slot * rings[1], end - TAPS + step, is_tap, TAPS)
    return silu(sums)


@triton.jit
def _inputs(history: tl.tuple, token: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """Those of these tokens. Before the sequence's start, they come from its ring."""
    x, stride, ring, ring_stride, start, _, has_past = history
    earlier = load_wide(ring + _place(history, token, TAPS) * ring_stride, both(mask & (token < start), has_past))
    return earlier + load_wide(x + token * stride, mask & (token >= start))


@triton.jit
def _place(history: tl.tuple, token: tl.tensor, TAPS: tl.constexpr) -> tl.tensor:
    """A token's row in a ring."""
    return (history[5] + TAPS + token - history[4]).to(tl.int32) % TAPS


@triton.jit
def _store_ring(history: tl.tuple, ring: tl.tensor, token: tl.tensor, mask: tl.tensor, TAPS: tl.constexpr) -> None:
    inputs = _inputs(history, token, mask, TAPS)
    tl.debug_barrier()  # Other warps may not yet have read the rows that this overwrites.
    store_narrow(ring + _place(history, token, TAPS) * history[3], inputs, mask)
