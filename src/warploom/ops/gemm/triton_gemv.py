"""The GEMV in Triton. It is bound by memory, so what counts is loads in flight.

In a step, each thread takes one vector: 16 bytes of a weight row. A team of threads lies along K and shares a few rows,
and with them the work of preparing x. The loop is unrolled by `STEPS`, whose loads are issued together. Every tile is
[teams, a step's weights], so that no value has to move between threads until the sums are added up.
"""

import triton
import triton.language as tl

from warploom.ops.gemm.call import Gemm, row_steps, weight_steps
from warploom.ops.gemm.select import TritonGemv
from warploom.primitives.gpu.arithmetic import load_wide, pinned, store_narrow
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.quant.formats import BLOCK, INT4, INT4_GROUP
from warploom.quant.gpu import NIBBLE_BIAS, bytes_to_floats, nibbles_to_floats, scale_and_offset
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK, _GROUP = tl.constexpr(BLOCK), tl.constexpr(INT4_GROUP)
_WARPS = 4
_NORM_STEP = tl.constexpr(1024)


def launch(call: Gemm, config: TritonGemv) -> None:
    x, weight, x_scale, w_scale = call.x, call.weight, call.x_scale, call.w_scale
    (_, height, length), teams = weight.shape, 32 * _WARPS // config.team
    row_scale = block_scale = None
    if w_scale is not None and call.format is INT4:
        block_scale = (w_scale, w_scale.stride(1) // 2, 1, 0)
    elif w_scale is not None:
        scale = (w_scale, *weight_steps(w_scale, height)[1:])
        row_scale, block_scale = (scale, None) if w_scale.shape[2] == 1 else (None, scale)
    _triton_gemv(
        (triton.cdiv(height, teams * config.rows),), x, weight[0], weight.stride(1), call.bias, call.norm, call.out,
        None if x_scale is None else (x_scale, row_steps(x_scale)[1]), row_scale, block_scale, call.out.shape[1],
        call.eps, SIZE_K=x.shape[1], LENGTH=length, VECTOR=16 // weight.itemsize, TEAMS=teams, TEAM=config.team,
        ROWS=config.rows, STEPS=config.steps, GATED=call.gated, ACCUMULATE=call.accumulate,
        WEIGHTS_READY=call.weights_ready, num_warps=_WARPS,
        maxnreg=min(config.steps * config.rows * (4 if block_scale is None else 5) + config.spare, 255)
    )


@gpu_kernel("x_scale", "row_scale", "block_scale")
def _triton_gemv(
    x: tl.tensor, weight: tl.tensor, stride: tl.tensor, bias: tl.tensor | None, norm: tl.tensor | None, out: tl.tensor,
    x_scale: tl.tuple | None, row_scale: tl.tuple | None, block_scale: tl.tuple | None, width: tl.tensor, eps: float,
    SIZE_K: tl.constexpr, LENGTH: tl.constexpr, VECTOR: tl.constexpr, TEAMS: tl.constexpr, TEAM: tl.constexpr,
    ROWS: tl.constexpr, STEPS: tl.constexpr, GATED: tl.constexpr, ACCUMULATE: tl.constexpr, WEIGHTS_READY: tl.constexpr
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
    loaded = _load_steps(weight, stride, block_scale, rows, 0, LENGTH, VECTOR, TEAM, STEPS)
    factors, shifts, acc = _load_epilogue(row_scale, bias, rows, TEAM)
    if WEIGHTS_READY:
        pdl_wait()

    inverse_rms = 1.0 if norm is None else _inverse_rms(x, eps, SIZE_K)
    acc = _add_steps(acc, loaded, x, x_scale, norm, 0, SIZE_K, VECTOR)
    # A loop that carried the loaded bytes between iterations would give each a register.
    for start in range(STEPS * TEAM, (LENGTH + VECTOR - 1) // VECTOR, STEPS * TEAM):
        later = _load_steps(weight, stride, block_scale, rows, start, LENGTH, VECTOR, TEAM, STEPS)
        acc = _add_steps(acc, later, x, x_scale, norm, start, SIZE_K, VECTOR)

    for at in tl.static_range(COLUMNS):
        result = _total(acc, factors, shifts, inverse_rms, at)
        if GATED:
            result *= tl.sigmoid(result) * _total(acc, factors, shifts, inverse_rms, at + COLUMNS)
        if ACCUMULATE:
            result += load_wide(out + first + at, first + at < width)
        store_narrow(out + first + at, result, first + at < width)


@triton.jit
def _load_steps(
    weight: tl.tensor, stride: tl.tensor, scale: tl.tuple | None, rows: tl.tuple, start: tl.tensor,
    LENGTH: tl.constexpr, VECTOR: tl.constexpr, TEAM: tl.constexpr, STEPS: tl.constexpr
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
            elif stored.dtype == tl.uint8:
                words = scale[0].to(tl.pointer_type(tl.int32)) + rows[row] * scale[1] + vector
                loaded += ((stored, tl.load(words, inside, 0, eviction_policy="evict_first")),)
            else:
                block = (vector * VECTOR // _BLOCK).to(tl.int64)
                place = (rows[row] >> scale[3]) * scale[1] + block * scale[2]
                loaded += ((stored, load_wide(scale[0] + place, inside)),)
        steps += (loaded,)
    return steps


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
    SIZE_K: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    for step in tl.static_range(len(loaded)):
        first = start + step * acc[0].shape[1]
        acc = _add_step(acc, loaded[step], x, x_scale, norm, first, SIZE_K, VECTOR)
    return acc


@triton.jit
def _add_step(
    acc: tl.tuple, loaded: tl.tuple, x: tl.tensor, x_scale: tl.tuple | None, norm: tl.tensor | None, start: tl.tensor,
    SIZE_K: tl.constexpr, VECTOR: tl.constexpr
) -> tl.tuple:
    """Each thread's sum for each row, after one more vector."""
    TEAM: tl.constexpr = acc[0].shape[1]
    IS_INT4: tl.constexpr = loaded[0][0].dtype == tl.uint8
    at = tl.broadcast_to(tl.arange(0, TEAM * VECTOR)[None, :], loaded[0][0].shape)
    if IS_INT4:
        k = (start + at // VECTOR) * _GROUP + at % VECTOR
        xs, later = _load_x(x, norm, k, SIZE_K), _load_x(x, norm, k + VECTOR, SIZE_K)
        x_sum = _by_thread(xs + later, TEAM)
    else:
        xs = _load_x(x, norm, start * VECTOR + at, SIZE_K)
    if x_scale is not None:
        k = tl.broadcast_to((start + tl.arange(0, TEAM)[None, :]) * VECTOR, acc[0].shape)
        x_factor = load_wide(x_scale[0] + (k // _BLOCK).to(tl.int64) * x_scale[1], k < SIZE_K)

    added: tl.tuple = ()
    for row in tl.static_range(len(acc)):
        if IS_INT4:
            low, high = nibbles_to_floats(loaded[row][0])
            scale, offset = scale_and_offset(loaded[row][1])
            part = _by_thread(low * xs, TEAM) + _by_thread(high * later, TEAM)
            part = (part - x_sum * NIBBLE_BIAS) * scale + offset * x_sum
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
