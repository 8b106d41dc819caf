"""A whole decode step of the mixer: the convolution, the norms of q and k, the gates, the rule and the gated norm.

A program holds some columns of one head's state in registers, and convolves the q, k and v that those need. With few
requests a head is cut over several programs, and the gated norm, which needs all of it, is a launch of its own.
"""

import triton
import triton.language as tl

from warploom.ops.delta_rule.call import Mixer
from warploom.ops.delta_rule.select import Tiles, decode_tiles, has_many_heads, padded
from warploom.ops.delta_rule.triton.common import (
    both,
    gates,
    head_at,
    inverse_norm,
    locate,
    member_at,
    normalize_and_gate,
    silu,
    strided,
    update,
)
from warploom.ops.delta_rule.triton.gated_norm import gated_norm
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config


def decode(call: Mixer) -> None:
    (heads, key_dim, value_dim), taps = call.state.shape[1:], call.conv_weight.shape[1]
    tensors = call.q, call.k, call.v, call.z, call.a, call.b, call.conv_weight, call.conv_state, call.state, call.out

    def launch(tiles: Tiles) -> None:
        _delta_decode(
            (call.batch * heads * triton.cdiv(value_dim, tiles.block),), *map(strided, tensors), call.a_log,
            call.dt_bias, call.norm, call.eps, call.positions, call.sequences, HEADS=heads, GROUP=call.v.shape[2],
            KEY_DIM=key_dim, VALUE_DIM=value_dim, TAPS=taps, BLOCK_K=padded(key_dim), BLOCK_V=tiles.block,
            num_warps=tiles.warps
        )
        if tiles.block < value_dim:
            gated_norm(call)

    choices = decode_tiles(key_dim, value_dim)
    key = decode, call.q.device, call.v.shape[1:], key_dim, taps, dtypes_of(call.q, call.slots, call.sources)
    run_config(launch, choices[has_many_heads(call.batch * heads, gpu(call.q.device))], choices, key)


@gpu_kernel("a", "b", "positions", "sequences")
def _delta_decode(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, z: tl.tuple, a: tl.tuple, b: tl.tuple, weight: tl.tuple, rings: tl.tuple,
    states: tl.tuple, out: tl.tuple, a_log: tl.tensor, dt_bias: tl.tensor, norm: tl.tensor, eps: float,
    positions: tl.tensor, sequences: tl.tuple, HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, TAPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    KEY_CHANNELS: tl.constexpr = HEADS // GROUP * KEY_DIM
    token = (tl.program_id(0) // (HEADS * BLOCKS)).to(tl.int64)
    head, block = tl.program_id(0) // BLOCKS % HEADS, tl.program_id(0) % BLOCKS
    feature, column = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
    is_feature, is_column = feature < KEY_DIM, column < VALUE_DIM
    cell, is_cell = feature[:, None] * states[3] + column[None, :], is_feature[:, None] & is_column[None, :]
    pdl_sync()

    _, start, end, source, slot = locate(sequences, token)
    is_real, newest = start < end, (tl.load(positions + token) % TAPS).to(tl.int32)
    has_past = is_real & (source >= 0)
    state = tl.load(head_at(states, source, head) + cell, both(is_cell, has_past), other=0.0)
    q_in = load_wide(head_at(q, token, head // GROUP) + feature, is_feature)
    k_in = load_wide(head_at(k, token, head // GROUP) + feature, is_feature)
    v_in = load_wide(member_at(v, token, head, GROUP) + column, is_column)
    q_channel, v_channel = head // GROUP * KEY_DIM + feature, 2 * KEY_CHANNELS + head * VALUE_DIM + column
    ring = rings[0] + source * rings[1], rings[0] + slot * rings[1], rings[2], newest, has_past
    query = _convolve(q_in, weight, ring, q_channel, is_feature, TAPS)
    key = _convolve(k_in, weight, ring, q_channel + KEY_CHANNELS, is_feature, TAPS)
    value = _convolve(v_in, weight, ring, v_channel, is_column, TAPS)
    g, beta = gates(a, b, a_log, dt_bias, token, head, is_real, GROUP)
    if is_real:
        _remember(v_in, ring, v_channel, is_column, source != slot, TAPS)
        if (head % GROUP == 0) & (block == 0):
            _remember(q_in, ring, q_channel, is_feature, source != slot, TAPS)
            _remember(k_in, ring, q_channel + KEY_CHANNELS, is_feature, source != slot, TAPS)

    state, result = update(state, query, key * inverse_norm(key), value, g, beta)
    tl.store(head_at(states, slot, head) + cell, state, both(is_cell, is_real))
    result *= inverse_norm(query) * KEY_DIM**-0.5
    if BLOCKS == 1:
        gate = load_wide(member_at(z, token, head, GROUP) + column, is_column)
        result = normalize_and_gate(result, gate, load_wide(norm + column, is_column), eps, VALUE_DIM)
    store_narrow(head_at(out, token, head) + column, tl.where(is_real, result, 0.0), is_column)


@triton.jit
def _convolve(
    x: tl.tensor, weight: tl.tuple, ring: tl.tuple, channel: tl.tensor, is_channel: tl.tensor, TAPS: tl.constexpr
) -> tl.tensor:
    """SiLU of these channels' convolution, where x is their new input."""
    old, _, stride, newest, has_past = ring
    taps = weight[0] + channel * weight[1]
    sums = x * load_wide(taps + TAPS - 1, is_channel)
    for tap in tl.static_range(TAPS - 1):
        earlier = load_wide(old + (newest + 1 + tap) % TAPS * stride + channel, both(is_channel, has_past))
        sums += earlier * load_wide(taps + tap, is_channel)
    return silu(sums)


@triton.jit
def _remember(
    x: tl.tensor, ring: tl.tuple, channel: tl.tensor, is_channel: tl.tensor, moves: tl.tensor, TAPS: tl.constexpr
) -> None:
    """Puts x into the one row of the ring that no program of this step reads. If the ring moves, the others go too."""
    old, new, stride, newest, has_past = ring
    store_narrow(new + newest * stride + channel, x, is_channel)
    if moves:
        for tap in tl.static_range(1, TAPS):
            at = (newest + tap) % TAPS * stride + channel
            tl.store(new + at, tl.load(old + at, both(is_channel, has_past), other=0.0), is_channel)
