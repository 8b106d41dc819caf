"""A whole decode step of the mixer: the convolution, the norms of q and k, the gates, the rule and the gated norm.

A program holds some columns of one head's state in registers, and convolves the q, k and v that those need. With few
requests a head is cut over several programs, and the gated norm, which needs all of it, is a launch of its own.

On Hopper the same code is compiled as Gluon, and a program always has a whole head. Each warp then holds whole columns,
so that the state's sums need no barrier. With several requests the state arrives through shared memory: loads into
registers would need room in L1, of which the GEMMs on either side leave too little. One request's GEMVs need that L1.
Eight warps each repeat the work on scalars, so with many requests four take the state, in two halves.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from warploom.ops.delta_rule.call import Mixer
from warploom.ops.delta_rule.select import (
    SM90_DECODE,
    Tiles,
    decode_tiles,
    has_many_heads,
    has_sm90_states,
    padded,
    sm90_decode_programs,
    sm90_decode_tiles,
)
from warploom.ops.delta_rule.triton.common import (
    both,
    gates,
    head_at,
    inverse_norm,
    locate,
    member_at,
    normalize_and_gate,
    prefetch_state,
    strided,
    update,
)
from warploom.ops.delta_rule.triton.deferred import (
    append,
    as_argument,
    find_updates,
    load_updates,
    replay,
    replay_staged,
    stage_updates,
)
from warploom.ops.delta_rule.triton.gated_norm import gated_norm
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.layouts import UNSWIZZLED
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config
from warploom.runtime.renames import async_load, barrier

_STAGED = gl.constexpr(gl.SwizzledSharedLayout(16, 4, 2, [1, 0]))
_WARP_COLUMNS = gl.constexpr(16)


def decode(call: Mixer, sm90: bool) -> None:
    (heads, key_dim, value_dim), taps, device = call.state.shape[1:], call.conv_weight.shape[1], gpu(call.q.device)
    tensors = call.q, call.k, call.v, call.z, call.a, call.b, call.conv_weight, call.conv_state, call.state, call.out
    sm90, most = sm90 and has_sm90_states(call.state), 0 if call.updates is None else call.updates.shape[2]

    def launch(tiles: Tiles) -> None:
        programs = sm90_decode_programs(tiles)
        (_as_gluon if sm90 else _as_triton)(
            (call.batch * heads * triton.cdiv(value_dim, tiles.block),), *map(strided, tensors),
            len(call.state), call.a_log, call.dt_bias, call.norm, call.eps, call.positions, call.sequences,
            as_argument(call.deferred), MOST_PENDING=most, HEADS=heads, GROUP=call.v.shape[2], KEY_DIM=key_dim,
            VALUE_DIM=value_dim, TAPS=taps, BLOCK_K=padded(key_dim), BLOCK_V=tiles.block, SM90=sm90,
            STAGES=tiles.stages, WAVE=programs * device.multiprocessors, num_warps=tiles.warps,
            maxnreg=2048 // (programs * tiles.warps) // 8 * 8 if sm90 else None
        )
        if tiles.block < value_dim:
            gated_norm(call)

    choices = SM90_DECODE if sm90 else decode_tiles(key_dim, value_dim)
    key = decode, sm90, call.q.device, call.v.shape[1:], key_dim, taps, most, dtypes_of(
        call.q, call.slots, call.sources
    )
    chosen = sm90_decode_tiles(call.batch, heads,
                               device) if sm90 else choices[has_many_heads(call.batch * heads, device)]
    run_config(launch, chosen, choices, key)


def _delta_decode(
    q: tl.tuple, k: tl.tuple, v: tl.tuple, z: tl.tuple, a: tl.tuple, b: tl.tuple, weight: tl.tuple, rings: tl.tuple,
    states: tl.tuple, out: tl.tuple, count: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, norm: tl.tensor,
    eps: float, positions: tl.tensor, sequences: tl.tuple, deferred: tl.tuple | None, MOST_PENDING: tl.constexpr,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, SM90: tl.constexpr, STAGES: tl.constexpr, WAVE: tl.constexpr
) -> None:
    BLOCKS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    KEY_CHANNELS: tl.constexpr = HEADS // GROUP * KEY_DIM
    MAY_MOVE: tl.constexpr = sequences.sources is not None
    token = (tl.program_id(0) // (HEADS * BLOCKS)).to(tl.int64)
    head, block = tl.program_id(0) // BLOCKS % HEADS, tl.program_id(0) % BLOCKS
    PART: tl.constexpr = _WARP_COLUMNS * gl.num_warps() if SM90 else BLOCK_V  # Columns in registers at a time.
    if SM90:  # The convolution's features and columns, and the state's.
        feature = gl.arange(0, BLOCK_K, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        column = feature
        layout: tl.constexpr = gl.BlockedLayout([4, 4], [8, 4], [1, gl.num_warps()], [1, 0])
        row, own = gl.arange(0, BLOCK_K, gl.SliceLayout(1, layout)), gl.arange(0, PART, gl.SliceLayout(0, layout))
    else:
        feature, column = tl.arange(0, BLOCK_K), block * BLOCK_V + tl.arange(0, BLOCK_V)
        row, own = feature, column
    is_feature, is_column = feature < KEY_DIM, column < VALUE_DIM
    cell = row[:, None] * (VALUE_DIM if SM90 else states[3]) + own[None, :]
    is_cell = (row < KEY_DIM)[:, None] & (own < VALUE_DIM)[None, :]
    pdl_launch_dependents()
    if SM90 and tl.program_id(0) < WAVE:
        prefetch_state(states, count, sequences, tl.program_id(0), HEADS, BLOCKS, KEY_DIM * VALUE_DIM)
    pdl_wait()

    _, start, end, source, slot = locate(sequences, token)
    is_real, newest = start < end, (tl.load(positions + token) % TAPS).to(tl.int32)
    has_past = is_real & (source >= 0)
    writes = is_real
    if deferred is not None:
        first, pending = find_updates(deferred, token, source, head)
        writes &= tl.load(deferred.defers + token) == 0
        if SM90:
            loaded = load_updates(first, pending, MOST_PENDING, BLOCK_K)
    if STAGES > 1:
        staged = _stage(head_at(states, source, head), has_past, BLOCK_K, PART)
    else:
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
    if BLOCKS == 1:
        gate, gains = load_wide(member_at(z, token, head, GROUP) + column,
                                is_column), load_wide(norm + column, is_column)
    if is_real:
        _remember(v_in, ring, v_channel, is_column, source != slot, MAY_MOVE, TAPS)
        if (head % GROUP == 0) & (block == 0):
            _remember(q_in, ring, q_channel, is_feature, source != slot, MAY_MOVE, TAPS)
            _remember(k_in, ring, q_channel + KEY_CHANNELS, is_feature, source != slot, MAY_MOVE, TAPS)

    if STAGES > 1:  # For the program that will take this one's place. Any earlier, it delays this one's own loads.
        prefetch_state(states, count, sequences, tl.program_id(0) + WAVE, HEADS, BLOCKS, KEY_DIM * VALUE_DIM)
    stored_key, values = key, (value,)
    if SM90:
        if deferred is not None:
            updates, decay = stage_updates(loaded, g, BLOCK_K)
        query, key, values = _in_state_layout(query, key, value, layout, PART)
    factor = inverse_norm(key)  # The key's. It moves to v and beta, of which a thread has fewer.
    results: tl.tuple = ()
    for part in tl.static_range(len(values)):
        if STAGES > 1:
            state = _fetch(staged, part, layout)
        if deferred is None:
            state *= tl.exp(g)
        elif SM90:
            state = replay_staged(state, updates, decay, pending, part * PART)
        else:
            state = replay(state, first, pending, feature, column, KEY_DIM, VALUE_DIM) * tl.exp(g)
        state, result, error = update(state, query, key, values[part] / factor, beta * factor * factor)
        tl.store(head_at(states, slot, head) + part * PART + cell, state, both(is_cell, writes))
        if deferred is not None:
            if is_real != writes:
                append(
                    first, pending, stored_key, error, g, feature, own + part * PART, part == 0 and block == 0, KEY_DIM,
                    VALUE_DIM
                )
        results += (result,)
    result = (_by_channel(results, column) if SM90 else results[0]) * (inverse_norm(query) * KEY_DIM**-0.5)
    if BLOCKS == 1:
        result = normalize_and_gate(result, gate, gains, eps, VALUE_DIM)
    store_narrow(head_at(out, token, head) + column, tl.where(is_real, result, 0.0), is_column)


_VARYING = "a", "b", "count", "positions", "sequences", "deferred"
_as_triton, _as_gluon = (gpu_kernel(*_VARYING, language=each)(_delta_decode) for each in (triton, gluon))


@gluon.jit
def _stage(first: gl.tensor, exists: gl.tensor, DIM: gl.constexpr, PART: gl.constexpr) -> gl.tuple:
    """Starts to copy a dense state into shared memory, or else zeros."""
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [128 // PART, PART // 4], [gl.num_warps(), 1], [1, 0])
    row, column = gl.arange(0, DIM, gl.SliceLayout(1, layout)), gl.arange(0, PART, gl.SliceLayout(0, layout))
    staged: gl.tuple = ()
    for part in gl.static_range(DIM // PART):
        staged += (gl.allocate_shared_memory(gl.float32, [DIM, PART], _STAGED),)
        async_load(staged[part], first + part * PART + (row[:, None] * DIM + column[None, :]), exists)
    async_copy.commit_group()
    return staged


@gluon.jit
def _fetch(staged: gl.tuple, AT: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    if AT == 0:
        async_copy.wait_group(0)
        barrier()
    return staged[AT].load(layout)


@gluon.jit
def _in_state_layout(q: gl.tensor, k: gl.tensor, v: gl.tensor, layout: gl.constexpr, PART: gl.constexpr) -> gl.tuple:
    """With one barrier for all three. v comes in parts."""
    held = [gl.allocate_shared_memory(gl.float32, x.shape, UNSWIZZLED, x) for x in (q, k, v)]
    values: gl.tuple = ()
    for first in gl.static_range(0, v.numel, PART):
        values += (held[2].slice(first, PART).load(gl.SliceLayout(0, layout)),)
    return held[0].load(gl.SliceLayout(1, layout)), held[1].load(gl.SliceLayout(1, layout)), values


@gluon.jit
def _by_channel(parts: gl.tuple, like: gl.tensor) -> gl.tensor:
    held = gl.allocate_shared_memory(gl.float32, like.shape, UNSWIZZLED)
    for at in gl.static_range(len(parts)):
        held.slice(at * parts[0].numel, parts[0].numel).store(parts[at])
    return held.load(like.type.layout)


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
    return activate(sums, 1.0, "silu")


@triton.jit
def _remember(
    x: tl.tensor, ring: tl.tuple, channel: tl.tensor, is_channel: tl.tensor, moves: tl.tensor, MAY_MOVE: tl.constexpr,
    TAPS: tl.constexpr
) -> None:
    """Puts x into the one row of the ring that no program of this step reads. If the ring moves, the others go too."""
    old, new, stride, newest, has_past = ring
    store_narrow(new + newest * stride + channel, x, is_channel)
    if MAY_MOVE and moves:  # Gluon 3.6 fails on a branch that is never taken.
        for tap in tl.static_range(1, TAPS):
            at = (newest + tap) % TAPS * stride + channel
            tl.store(new + at, tl.load(old + at, both(is_channel, has_past), other=0.0), is_channel)
