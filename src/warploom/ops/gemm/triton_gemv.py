"""The GEMV in Triton. It is bound by memory, so what counts is loads in flight.

In a step, each thread takes one vector: 16 bytes of a weight row. A team of threads lies along K and shares a few rows,
and with them the work of preparing x. The loop is unrolled by `STEPS`, whose loads are issued together. Every tile is
[teams, a step's weights], so that no value has to move between threads until the sums are added up.
"""

import triton
import triton.language as tl

from warploom.ops.gemm.call import Gemm, row_steps, weight_steps
from warploom.ops.gemm.select import TritonGemv
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.arithmetic import load_wide, pinned, store_narrow
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.quant.formats import BLOCK, CHUNK
from warploom.quant.gpu import bytes_to_floats, nibbles_of, nibbles_to_floats, real_product, scale_words
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK, _CHUNK = tl.constexpr(BLOCK), tl.constexpr(CHUNK)
_WARPS = 4
_NORM_STEP = tl.constexpr(1024)


def launch(call: Gemm, config: TritonGemv) -> None:
    x, weight, x_scale, w_scale = call.x, call.weight, call.x_scale, call.w_scale
    (_, height, length), teams = weight.shape, 32 * _WARPS // config.team
    row_scale = block_scale = None
    nibbles = nibbles_of(call.format)
    if w_scale is not None and nibbles is not None:
        block_scale = (w_scale, w_scale.stride(1), 1, 0)
    elif w_scale is not None:
        scale = (w_scale, *weight_steps(w_scale, height)[1:])
        row_scale, block_scale = (scale, None) if w_scale.shape[2] == 1 else (None, scale)
    _triton_gemv(
        (triton.cdiv(height, teams * config.rows),), x, weight[0], weight.stride(1), call.bias, call.norm, call.out,
        None if x_scale is None else (x_scale, row_steps(x_scale)[1]), row_scale, block_scale, call.out.shape[1],
        call.eps, FORMAT=nibbles, SIZE_K=x.shape[1], LENGTH=length, VECTOR=16 // weight.itemsize, TEAMS=teams,
        TEAM=config.team, ROWS=config.rows, STEPS=config.steps, GATED=call.gated, ACTIVATION=call.activation,
        ACCUMULATE=call.accumulate, WEIGHTS_READY=call.weights_ready, num_warps=_WARPS,
        maxnreg=min(config.steps * config.rows * (4 if block_scale is None else 5) + config.spare, 255)
    )


@gpu_kernel("x_scale", "row_scale", "block_scale")
def _triton_gemv(
    x: tl.tensor, weight: tl.tensor, stride: tl.tensor, bias: tl.tensor | None, norm: tl.tensor | None, out: tl.tensor,
    x_scale: tl.tuple | None, row_scale: tl.tuple | None, block_scale: tl.tuple | None, width: tl.tensor, eps: float,
    FORMAT: tl.constexpr, SIZE_K: tl.constexpr, LENGTH: tl.constexpr, VECTOR: tl.constexpr, TEAMS: tl.constexpr,
    TEAM: tl.constexpr, ROWS: tl.constexpr, STEPS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    ACCUMULATE: tl.constexpr, WEIGHTS_READY: tl.constexpr
) -> None:
    """A weight row has `LENGTH` stored values, which stand for `SIZE_K` weights."""
    COLUMNS: tl.constexpr = ROWS // 2 if GATED else ROWS
    pdl_launch_dependents()
    first = (tl.program_id(0) * TEAMS + tl.arange(0, TEAMS)[:, None]) * COLUMNS
    rows: tl.tuple = ()
    for at in tl.static_range(ROWS):  # The up rows follow the gate rows.
        rows += (tl.minimum(first + at % COLUMNS, width - 1).to(tl.int64) + at // COLUMNS * width,)
    if not WEIGHTS_READY:
        pdl_wait()
    loaded = _load_steps(weight, stride, block_scale, rows, 0, FORMAT, LENGTH, VECTOR, TEAM, STEPS)
    factors, shifts, acc = _load_epilogue(row_scale, bias, rows, TEAM)
    if WEIGHTS_READY:
        pdl_wait()

    inverse_rms = 1.0 if norm is None else _inverse_rms(x, eps, SIZE_K)
    acc = _add_steps(acc, loaded, x, x_scale, norm, 0, FORMAT, SIZE_K, VECTOR)
    # A loop that carried the loaded bytes between iterations would give each a register.
    for start in range(STEPS * TEAM, (LENGTH + VECTOR - 1) // VECTOR, STEPS * TEAM):
        later = _load_steps(weight, stride, block_scale, rows, start, FORMAT, LENGTH, VECTOR, TEAM, STEPS)
        acc = _add_steps(acc, later, x, x_scale, norm, start, FORMAT, SIZE_K, VECTOR)

    for at in tl.static_range(COLUMNS):
        result = _total(acc, factors, shifts, inverse_rms, at)
        if GATED:
            result = activate(result, _total(acc, factors, shifts, inverse_rms, at + COLUMNS), ACTIVATION)
        if ACCUMULATE:
            result += load_wide(out + first + at, first + at < width)
        store_narrow(out + first + at, result, first + at < width)


@triton.jit
def _load_steps(
    weight: tl.tensor, stride: tl.tensor, scale: tl.tuple | None, rows: tl.tuple, start: tl.tensor,
    FORMAT: tl.constexpr, LENGTH: tl.constexpr, VECTOR: tl.constexpr, TEAM: tl.constexpr, STEPS: tl.constexpr
) -> tl.tuple:
    """For each step and row, the vectors from `start` on as they are stored, and their scales."""
    steps: tl.tuple = ()
    for step in tl.static_range(STEPS):
        at = (start + step * TEAM) * VECTOR + tl.arange(0, TEAM * VECTOR)[None, :]
        vector = start + step * TEAM + tl.arange(0, TEAM)[None, :]
        inside = vector * VECTOR < LENGTH
        loaded: tl.tuple = ()
        for row in tl.static_range(len(rows)):
            pointers = weight + rows[row] * stride + at
            stored = tl.load(pointers, at < LENGTH, other=0.0, eviction_policy="evict_first")
            if scale is None:
                loaded += ((stored,),)
            elif FORMAT is not None:
                words = scale_words(scale[0] + rows[row] * scale[1], vector, FORMAT)
                loaded += ((stored, _load_by_thread(words, inside)),)
            else:
                block = (vector * VECTOR // _BLOCK).to(tl.int64)
                place = (rows[row] >> scale[3]) * scale[1] + block * scale[2]
                loaded += ((stored, load_wide(scale[0] + place, inside)),)
        steps += (loaded,)
    return steps


@triton.jit
def _load_by_thread(words: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Flat, since where neighbours share a word, Triton would deal the tile out by columns."""
    flat, inside = tl.reshape(words, [words.numel]), tl.reshape(tl.broadcast_to(inside, words.shape), [words.numel])
    return tl.reshape(tl.load(flat, inside, 0, eviction_policy="evict_first"), words.shape)


@triton.jit
def _load_epilogue(scale: tl.tuple | None, bias: tl.tensor | None, rows: tl.tuple, TEAM: tl.constexpr) -> tl.tuple:
    """For each row: the factor and the shift that its total gets, and its empty sums."""
    factors: tl.tuple = ()
    shifts: tl.tuple = ()
    acc: tl.tuple = ()
    for at in tl.static_range(len(rows)):
        row = rows[at]
        factors += (1.0 if scale is None else tl.load(scale[0] + (row >> scale[3]) * scale[1]),)
        shifts += (0.0 if bias is None else tl.load(bias + row),)
        acc += (tl.zeros([row.shape[0], TEAM], tl.float32),)
    return factors, shifts, acc


@triton.jit
def _total(acc: tl.tuple, factors: tl.tuple, shifts: tl.tuple, inverse_rms: tl.tensor, row: tl.constexpr) -> tl.tensor:
    return tl.sum(acc[row], 1, keep_dims=True) * factors[row] * inverse_rms + shifts[row]


@triton.jit
def _inverse_rms(x: tl.tensor, eps: float, SIZE_K: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([_NORM_STEP], tl.float32)
    for start in tl.range(0, SIZE_K, _NORM_STEP, loop_unroll_factor=4):
        k = start + tl.arange(0, _NORM_STEP)
        xs = load_wide(x + k, k < SIZE_K)
        squares += xs * xs
    return tl.rsqrt(tl.sum(squares, 0) / SIZE_K + eps)


@triton.jit
def _add_steps(
    acc: tl.tuple, loaded: tl.tuple, x: tl.tensor, x_scale: tl.tuple | None, norm: tl.tensor | None, start: tl.tensor,
    FORMAT: tl.constexpr, SIZE_K: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    for step in tl.static_range(len(loaded)):
        first = start + step * acc[0].shape[1]
        acc = _add_step(acc, loaded[step], x, x_scale, norm, first, FORMAT, SIZE_K, VECTOR)
    return acc


@triton.jit
def _add_step(
    acc: tl.tuple, loaded: tl.tuple, x: tl.tensor, x_scale: tl.tuple | None, norm: tl.tensor | None, start: tl.tensor,
    FORMAT: tl.constexpr, SIZE_K: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """Each thread's sum for each row, after one more vector."""
    TEAM: tl.constexpr = acc[0].shape[1]
    at = tl.broadcast_to(tl.arange(0, TEAM * VECTOR)[None, :], loaded[0][0].shape)
    if FORMAT is not None:
        k = (start + at // VECTOR) * _CHUNK + at % VECTOR
        xs, later = _load_x(x, norm, k, SIZE_K), _load_x(x, norm, k + VECTOR, SIZE_K)
        x_sum = _by_thread(xs + later, TEAM)
    else:
        xs = _load_x(x, norm, start * VECTOR + at, SIZE_K)
    if x_scale is not None:
        k = tl.broadcast_to((start + tl.arange(0, TEAM)[None, :]) * VECTOR, acc[0].shape)
        x_factor = load_wide(x_scale[0] + (k // _BLOCK).to(tl.int64) * x_scale[1], k < SIZE_K)

    added: tl.tuple = ()
    for row in tl.static_range(len(acc)):
        if FORMAT is not None:
            low, high = nibbles_to_floats(loaded[row][0], FORMAT)
            part = _by_thread(low * xs, TEAM) + _by_thread(high * later, TEAM)
            part = real_product(part, x_sum, loaded[row][1], start + tl.arange(0, TEAM)[None, :], FORMAT)
        else:
            part = _by_thread(bytes_to_floats(loaded[row][0]) * xs, TEAM)
            if len(loaded[row]) > 1:
                part *= loaded[row][1]
            if x_scale is not None:
                part *= x_factor
        added += (pinned(acc[row] + part),)  # Put off, it would hold all of x in registers.
    return added


@triton.jit
def _load_x(x: tl.tensor, norm: tl.tensor | None, k: tl.tensor, SIZE_K: tl.constexpr) -> tl.tensor:
    xs = load_wide(x + k, k < SIZE_K)
    return xs if norm is None else xs * load_wide(norm + k, k < SIZE_K)


@triton.jit
def _by_thread(values: tl.tensor, TEAM: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, [values.shape[0], TEAM, values.shape[1] // TEAM]), 2)
