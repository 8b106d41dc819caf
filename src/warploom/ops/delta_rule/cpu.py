"""The delta rule on the CPU, a token at a time in float32. A unit is one head of one sequence."""

import math

from torch import Tensor

from warploom.ops.delta_rule.call import L2_EPS, MAX_TAPS, Mixer, Rule
from warploom.primitives.cpu.rows import Strides, clear, normalize, offset, read_row, write_row
from warploom.primitives.cpu.vector import (
    LANES,
    LOG2_E,
    Vector,
    copy,
    exp2,
    fma,
    load,
    load_until,
    prefetch_bytes,
    splat,
    store,
    store_until,
    total,
)
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

_BLOCK_FLOATS, _TAP_FLOATS = MAX_HEAD_DIM * LANES, MAX_TAPS * MAX_HEAD_DIM
_LINE = 64  # Bytes.


def gated_delta_rule(call: Rule) -> None:
    q, k, v, g, beta, state, scale, out = call[:8]
    heads, key_dim, value_dim = state.shape[1:]
    _gated_delta_rule(
        call.batch * heads, key_dim * value_dim * _mean_length(call), *_with_strides(q, k, v, g, beta, state, out),
        scale, heads, heads // q.shape[1], key_dim, value_dim, *call.sequences[1:]
    )


def delta_mixer(call: Mixer) -> None:
    assert call.deferred is None
    rule, (tokens, heads, value_dim), key_heads = call.rule(), call.out.shape, call.q.shape[1]
    weights = call.conv_weight.split([each.shape[1:].numel() for each in (call.q, call.k, call.v)])
    rings = call.conv_state.split([len(each) for each in weights], 2)
    inputs = call.q[:, :, None], call.k[:, :, None], call.v
    for x, weight, ring, out in zip(inputs, weights, rings, (rule.q, rule.k, rule.v), strict=True):
        _convolve(
            call.batch * out.shape[1], 8 * x.shape[3] * _mean_length(call), *_with_strides(x, weight, ring, out),
            call.positions, out is not rule.v, out.shape[1], *x.shape[2:], weight.shape[1], *call.sequences[1:]
        )
    group = heads // key_heads
    _gates(
        tokens, 32 * heads, *_with_strides(call.a, call.b), call.a_log, call.dt_bias, rule.g, rule.beta, heads, group
    )
    gated_delta_rule(rule)
    _gated_norm(
        tokens * heads, 4 * value_dim, call.out, *_with_strides(call.z), call.norm, call.eps, heads, group, value_dim
    )


def _with_strides(*tensors: Tensor) -> list[Tensor | Strides]:
    return [each for tensor in tensors for each in (tensor, tensor.stride())]


def _mean_length(call: Rule | Mixer) -> int:
    return len(call.q) // max(call.batch, 1)


@cpu_function
def _locate(
    row: int, length: int, cu_seqlens: Pointer | None, counts: Pointer | None, slots: Pointer | None,
    sources: Pointer | None
) -> tuple[int, int, int, int, int]:
    """Where a sequence's padding starts, where its real tokens start and end, its source and its slot."""
    padding, end, slot = row * length, (row + 1) * length, row
    if cu_seqlens is not None:
        padding, end = cu_seqlens[row], cu_seqlens[row + 1]
    if slots is not None:
        slot = slots[row]
    start, source = padding, slot
    if counts is not None:
        start = end - counts[row]
    if sources is not None:
        source = sources[row]
    return padding, start if slot >= 0 else end, end, source, slot


@CpuKernel
def _gated_delta_rule(
    first: int, last: int, q: Pointer, q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer,
    v_strides: Strides, g: Pointer, g_strides: Strides, beta: Pointer, beta_strides: Strides, state: Pointer,
    state_strides: Strides, out: Pointer, out_strides: Strides, scale: float, heads: int, group: int, key_dim: int,
    value_dim: int, length: int, cu_seqlens: Pointer | None, counts: Pointer | None, slots: Pointer | None,
    sources: Pointer | None, checkpoints: Pointer | None
) -> None:
    """The state's columns are independent. A vector of them stays in L1 while all the tokens pass."""
    block, query, key = stack_floats(_BLOCK_FLOATS), stack_floats(MAX_HEAD_DIM), stack_floats(MAX_HEAD_DIM)
    for unit in range(first, last):
        row, head = divmod(unit, heads)
        padding, start, end, source, slot = _locate(row, length, cu_seqlens, counts, slots, sources)
        for token in range(padding, start):
            for at in range(0, value_dim, LANES):
                store_until(out + (token * out_strides[0] + head * out_strides[1]), at, value_dim, splat(0.0))
        if start == end:
            continue
        before = state + offset(state_strides, max(source, 0), head, 0)
        for at in range(0, 4 * key_dim * value_dim, _LINE):  # The processor would not foresee a walk down columns.
            prefetch_bytes(before, at)
        for at in range(0, value_dim, LANES):
            for feature in range(key_dim):
                values = load_until(before + feature * state_strides[2], at, value_dim) if source >= 0 else splat(0.0)
                store(block, feature * LANES, values)
            for token in range(start, end):
                read_row(q + (token * q_strides[0] + head // group * q_strides[1]), key_dim, scale, query)
                read_row(k + (token * k_strides[0] + head // group * k_strides[1]), key_dim, 1.0, key)
                value = load_until(v + (token * v_strides[0] + head * v_strides[1]), at, value_dim)
                decay, rate = math.exp(g[token * g_strides[0] + head]), beta[token * beta_strides[0] + head]
                result = _update(block, query, key, value, decay, rate, key_dim)
                store_until(out + (token * out_strides[0] + head * out_strides[1]), at, value_dim, result)
                if checkpoints is not None and checkpoints[token] >= 0:
                    kept = state + offset(state_strides, checkpoints[token], head, 0)
                    _store_block(block, kept, state_strides[2], at, key_dim, value_dim)
            if sources is None or slots is not None:
                _store_block(
                    block, state + offset(state_strides, slot, head, 0), state_strides[2], at, key_dim, value_dim
                )


@cpu_function
def _update(
    block: Pointer, query: Pointer, key: Pointer, value: Vector, decay: float, beta: float, key_dim: int
) -> Vector:
    """One token's step on `[key_dim, LANES]` of a state. Returns its output."""
    recalled, result = splat(0.0), splat(0.0)
    for feature in range(key_dim):
        recalled = fma(load(block, feature * LANES), key[feature], recalled)
    error = (value - recalled * decay) * beta
    for feature in range(key_dim):
        updated = fma(error, key[feature], load(block, feature * LANES) * decay)
        store(block, feature * LANES, updated)
        result = fma(updated, query[feature], result)
    return result


@cpu_function
def _store_block(block: Pointer, state: Pointer, stride: int, at: int, key_dim: int, value_dim: int) -> None:
    for feature in range(key_dim):
        store_until(state + feature * stride, at, value_dim, load(block, feature * LANES))


@cpu_function
def _silu(x: Vector) -> Vector:
    return x / (1.0 + exp2(x * -LOG2_E))


@CpuKernel
def _convolve(
    first: int, last: int, x: Pointer, x_strides: Strides, weight: Pointer, weight_strides: Strides, rings: Pointer,
    ring_strides: Strides, out: Pointer, out_strides: Strides, positions: Pointer, normalizes: bool, heads: int,
    group: int, width: int, taps: int, length: int, cu_seqlens: Pointer | None, counts: Pointer | None,
    slots: Pointer | None, sources: Pointer | None, checkpoints: Pointer | None
) -> None:
    """Of q, k or v, with SiLU, and an L2 norm if it `normalizes`."""
    weights, ring, mixed = stack_floats(_TAP_FLOATS), stack_floats(_TAP_FLOATS), stack_floats(MAX_HEAD_DIM)
    for unit in range(first, last):
        row, head = divmod(unit, heads)
        _, start, end, source, slot = _locate(row, length, cu_seqlens, counts, slots, sources)
        if start == end:
            continue
        own = rings + head * width
        for tap in range(taps):
            clear(weights + tap * MAX_HEAD_DIM, width)
            for channel in range(width):
                weights[tap * MAX_HEAD_DIM + channel] = weight[(head * width + channel) * weight_strides[0] + tap]
            if source >= 0:
                read_row(own + offset(ring_strides, source, tap, 0), width, 1.0, ring + tap * MAX_HEAD_DIM)
            else:
                clear(ring + tap * MAX_HEAD_DIM, width)
        for token in range(start, end):
            newest, squares = positions[token] % taps, splat(0.0)
            read_row(
                x + offset(x_strides, token, head // group, head % group), width, 1.0, ring + newest * MAX_HEAD_DIM
            )
            for at in range(0, width, LANES):
                sums, place = splat(0.0), newest
                for tap in range(taps):
                    place = place + 1 if place + 1 < taps else 0
                    sums = fma(load(ring, place * MAX_HEAD_DIM + at), load(weights, tap * MAX_HEAD_DIM + at), sums)
                sums = _silu(sums)
                store(mixed, at, sums)
                squares = fma(sums, sums, squares)
            factor = 1.0 / math.sqrt(total(squares) + L2_EPS) if normalizes else 1.0
            write_row(mixed, width, factor, out + (token * out_strides[0] + head * out_strides[1]))
            if checkpoints is not None and checkpoints[token] >= 0:
                _store_ring(ring, own + checkpoints[token] * ring_strides[0], ring_strides[1], taps, width)
        if sources is None or slots is not None:
            _store_ring(ring, own + slot * ring_strides[0], ring_strides[1], taps, width)


@cpu_function
def _store_ring(ring: Pointer, target: Pointer, stride: int, taps: int, width: int) -> None:
    for tap in range(taps):
        copy(ring + tap * MAX_HEAD_DIM, target + tap * stride, width)


@CpuKernel
def _gates(
    first: int, last: int, a: Pointer, a_strides: Strides, b: Pointer, b_strides: Strides, a_log: Pointer,
    dt_bias: Pointer, g: Pointer, beta: Pointer, heads: int, group: int
) -> None:
    """A unit is a token."""
    for token in range(first, last):
        for head in range(heads):
            step = a[offset(a_strides, token, head // group, head % group)] + dt_bias[head]
            softplus = max(step, 0.0) + math.log1p(math.exp(-abs(step)))
            g[token * heads + head] = -math.exp(a_log[head]) * softplus
            beta[token * heads + head] = 1 / (1 + math.exp(-b[offset(b_strides, token, head // group, head % group)]))


@CpuKernel
def _gated_norm(
    first: int, last: int, x: Pointer, z: Pointer, z_strides: Strides, weight: Pointer, eps: float, heads: int,
    group: int, width: int
) -> None:
    """In place. A unit is one head of one token."""
    normed = stack_floats(MAX_HEAD_DIM)
    for unit in range(first, last):
        token, head = divmod(unit, heads)
        gate = z + offset(z_strides, token, head // group, head % group)
        normalize(x + unit * width, weight, eps, normed, width)
        for at in range(0, width, LANES):
            store_until(x + unit * width, at, width, load(normed, at) * _silu(load_until(gate, at, width)))
