"""Attention of one new token a request over pages, on the CPU. It is bound by memory.

A unit is a split of a request's keys for all heads, so that it reads whole pages in their order. Keys and values go
from their stored dtype straight into products with a *quad*: four query heads that share them. A group's last quad is
filled up with copies of its last head. Over int4, queries and results are rotated.
"""

import math
from typing import Any

from torch import Tensor

from warploom.ops.attention.call import Call
from warploom.ops.attention.cpu.common import STEP_KEYS, int4_of, round_up, scales_and_sinks, softmax_step
from warploom.primitives.cpu.hadamard import hadamard
from warploom.primitives.cpu.rows import Strides, clear, offset, read_row
from warploom.primitives.cpu.vector import LANES, LOG2_E, Vector, fma, load, prefetch_bytes, splat, store, totals
from warploom.quant.kv.cpu import load_int4
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.cpu.compiler import cpu_function, cpu_inline
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats, stack_integers

_QUAD = 4
_MAX_ROWS = 128
_ROWS_SIZE, _SCORES_SIZE = _MAX_ROWS * MAX_HEAD_DIM, _MAX_ROWS * STEP_KEYS
_RUN = 8  # Keys that one quad scores before the next takes its turn.
_KEYS_AHEAD = 8
_PLACES = STEP_KEYS + _KEYS_AHEAD


def takes(call: Call) -> bool:
    q, out = call.q, call.out
    if call.page_table is None or call.cu_seqlens_q is not None or q.shape[1] != 1:
        return False
    rows = call.v.shape[2] * -(-call.group // _QUAD) * _QUAD
    fits = rows <= _MAX_ROWS and rows * max(q.shape[3], out.shape[3]) <= _ROWS_SIZE  # More are bound by arithmetic.
    whole_vectors = q.shape[3] % LANES == out.shape[3] % LANES == 0
    return fits and whole_vectors and call.block_mask is None and not call.softcap


def launch(call: Call, results: Tensor, lses: Tensor) -> None:
    """Both are contiguous, and have the splits as their first axis."""
    q, k, v, table, splits = call.q, call.k, call.v, call.page_table, results.shape[0]
    assert table is not None
    _decode(
        call.batch * splits, call.max_keys // splits * MAX_HEAD_DIM, q, q.shape, q.stride(), k,
        k.stride(), v, (*v.shape[:3], results.shape[4]), v.stride(), table, table.stride(0), call.kv_lens,
        *scales_and_sinks(call), call.scale, call.window, results, lses, splits, int4_of(call)
    )


@CpuKernel
def _decode(
    first: int, last: int, q: Pointer, q_shape: Strides, q_strides: Strides, k: Pointer, k_strides: Strides, v: Pointer,
    v_shape: Strides, v_strides: Strides, page_table: Pointer, table_stride: int, kv_lens: Pointer, q_scale: Pointer,
    q_scale_strides: Strides, k_scale: Pointer, k_scale_strides: Strides, v_scale: Pointer, v_scale_strides: Strides,
    sinks: Pointer, sink_stride: int, scale: float, window: int, results: Pointer, lses: Pointer, splits: int,
    int4: bool | None
) -> None:
    queries, acc = stack_floats(_ROWS_SIZE), stack_floats(_ROWS_SIZE)
    row_maxes, row_sums = stack_floats(_MAX_ROWS), stack_floats(_MAX_ROWS)
    scores = stack_floats(_SCORES_SIZE)
    k_at, k_scale_at = stack_integers(_PLACES), stack_integers(_PLACES)  # Of each key's first head.
    v_at, v_scale_at = stack_integers(_PLACES), stack_integers(_PLACES)
    batch, _, q_heads, head_dim = q_shape
    _, page_size, kv_heads, value_dim = v_shape
    group = q_heads // kv_heads
    padded = round_up(group, _QUAD)

    for unit in range(first, last):
        request, split = divmod(unit, splits)
        place = (split * batch + request) * q_heads
        kv_len = kv_lens[request]
        oldest = max(kv_len - window, 0)
        steps = (kv_len - oldest + STEP_KEYS - 1) // STEP_KEYS
        # Rounding up gives the first split, which has the sinks, a step if there is any.
        begin = oldest + (split * steps + splits - 1) // splits * STEP_KEYS
        end = min(oldest + ((split + 1) * steps + splits - 1) // splits * STEP_KEYS, kv_len)
        if split and begin >= end:
            for head in range(q_heads):
                lses[place + head] = -math.inf
            continue

        for kv_head in range(kv_heads):
            for member in range(padded):
                row, head = kv_head * padded + member, kv_head * group + min(member, group - 1)
                factor = q_scale[offset(q_scale_strides, request, 0, head)] * scale * LOG2_E
                q_row = q + offset(q_strides, request, 0, head)
                read_row(q_row, head_dim, factor, queries + row * head_dim)
                if int4 is not None:
                    hadamard(queries + row * head_dim, head_dim)
                clear(acc + row * value_dim, value_dim)
                sink = sinks[head * sink_stride] if split == 0 else -math.inf
                row_maxes[row], row_sums[row] = sink * LOG2_E, 0.0 if sink == -math.inf else 1.0

        for start in range(begin, end, STEP_KEYS):
            count, known = min(STEP_KEYS, end - start), min(_PLACES, kv_len - start)
            page, token = divmod(start, page_size)
            for key in range(known):
                item = page_table[request * table_stride + page]
                k_at[key] = offset(k_strides, item, token, 0)
                v_at[key] = offset(v_strides, item, token, 0)
                k_scale_at[key] = offset(k_scale_strides, item, token, 0)
                v_scale_at[key] = offset(v_scale_strides, item, token, 0)
                page, token = (page, token + 1) if token + 1 < page_size else (page + 1, 0)

            for run in range(0, count, _RUN):
                for row in range(0, kv_heads * padded, _QUAD):
                    kv_head = row // padded
                    keys, values = k + kv_head * k_strides[2], v + kv_head * v_strides[2]
                    factors = k_scale + kv_head * k_scale_strides[2]
                    quad, own = queries + row * head_dim, scores + row * STEP_KEYS
                    for key in range(run, min(run + _RUN, count)):
                        _score(
                            quad, keys + k_at[key], head_dim, factors + k_scale_at[key], own + key,
                            keys + k_at[min(key + _KEYS_AHEAD, known - 1)], values + v_at[key], int4
                        )

            for kv_head in range(kv_heads):
                for row in range(kv_head * padded, (kv_head + 1) * padded):
                    own, own_acc = scores + row * STEP_KEYS, acc + row * value_dim
                    if row - kv_head * padded < group:
                        softmax_step(own, 0, count, row_maxes + row, row_sums + row, own_acc, value_dim)
                for row in range(kv_head * padded, (kv_head + 1) * padded, _QUAD):
                    weights, sums = scores + row * STEP_KEYS, acc + row * value_dim
                    values, scales = v + kv_head * v_strides[2], v_scale + kv_head * v_scale_strides[2]
                    if int4 is None:
                        _add_values(weights, count, values, v_at, scales, v_scale_at, sums, value_dim)
                    else:
                        _add_int4(weights, count, values, v_at, scales, v_scale_at, sums, value_dim)

        for head in range(q_heads):
            row = head // group * padded + head % group
            inverse = 0.0 if row_sums[row] == 0 else 1.0 / row_sums[row]
            result = results + (place + head) * value_dim
            read_row(acc + row * value_dim, value_dim, inverse, result)
            if int4 is not None:
                hadamard(result, value_dim)
            lses[place + head] = row_maxes[row] / LOG2_E + math.log(row_sums[row])


@cpu_inline
def _score(
    quad: Pointer, key: Pointer, width: int, scale: Pointer, scores: Pointer, later_key: Pointer, value: Pointer,
    int4: bool | None
) -> None:
    """It also fetches a later key, and this key's value."""
    sums = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
    for at in range(0, width if int4 is None else width // 2, LANES):
        prefetch_bytes(later_key + at, 0)
        prefetch_bytes(value + at, 0)
        if int4 is None:
            sums = _add_products(_load_quad(quad + at, width), load(key, at), sums)
        else:
            first, second = load_int4(key, at, scale)
            sums = _add_products(_load_quad(quad + at, width), first, sums)
            sums = _add_products(_load_quad(quad + (width // 2 + at), width), second, sums)
    t0, t1, t2, t3 = totals(*sums)
    if int4 is None:
        t0, t1, t2, t3 = t0 * scale[0], t1 * scale[0], t2 * scale[0], t3 * scale[0]
    scores[0], scores[STEP_KEYS], scores[2 * STEP_KEYS], scores[3 * STEP_KEYS] = t0, t1, t2, t3


@cpu_function
def _add_values(
    weights: Pointer, count: int, v: Pointer, v_at: Pointer, scale: Pointer, scale_at: Pointer, acc: Pointer, width: int
) -> None:
    """Adds a step's weighted values into a quad's sums."""
    for at in range(0, width, LANES):
        sums = _load_quad(acc + at, width)
        for key in range(count):
            sums = _add_products(_weights_of(weights + key), load(v, v_at[key] + at) * scale[scale_at[key]], sums)
        _store_quad(acc + at, width, sums)


@cpu_function
def _add_int4(
    weights: Pointer, count: int, v: Pointer, v_at: Pointer, scale: Pointer, scale_at: Pointer, acc: Pointer, width: int
) -> None:
    """The same for both halves of a head at once, since they share their bytes."""
    for at in range(0, width // 2, LANES):
        sums, later_sums = _load_quad(acc + at, width), _load_quad(acc + (width // 2 + at), width)
        for key in range(count):
            own, (first, second) = _weights_of(weights + key), load_int4(v + v_at[key], at, scale + scale_at[key])
            sums, later_sums = _add_products(own, first, sums), _add_products(own, second, later_sums)
        _store_quad(acc + at, width, sums)
        _store_quad(acc + (width // 2 + at), width, later_sums)


@cpu_inline
def _add_products(quad: tuple, x: Vector, sums: tuple) -> Any:
    return fma(quad[0], x, sums[0]), fma(quad[1], x, sums[1]), fma(quad[2], x, sums[2]), fma(quad[3], x, sums[3])


@cpu_inline
def _weights_of(key: Pointer) -> tuple:
    return key[0], key[STEP_KEYS], key[2 * STEP_KEYS], key[3 * STEP_KEYS]


@cpu_inline
def _load_quad(rows: Pointer, width: int) -> tuple:
    return load(rows, 0), load(rows, width), load(rows, 2 * width), load(rows, 3 * width)


@cpu_inline
def _store_quad(rows: Pointer, width: int, quad: tuple) -> None:
    store(rows, 0, quad[0])
    store(rows, width, quad[1])
    store(rows, 2 * width, quad[2])
    store(rows, 3 * width, quad[3])
