"""A product of one row in Triton. It is bound by memory, so what counts is loads in flight.

In a *step*, each thread takes one *vector*, 16 bytes of a weight row. A *team* of threads lies
along K and shares a few rows, and with them the work of preparing x. A *round* is the steps whose
loads are issued together. Every tile is [teams, a step's weights], so that no value has to move
between threads until the sums are added up.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.grouped_gemm import scales, weights
from warploom.ops.linear.matvec.unpacking import NIBBLE_BIAS, bytes_to_floats, nibbles_to_floats
from warploom.primitives.gpu.arithmetic import declines_fp8, load_wide, pinned, store_narrow
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK, _PACK = tl.constexpr(scales.BLOCK), tl.constexpr(weights.PACK)
_NORM_STEP = tl.constexpr(1024)


class Tiles(NamedTuple):
    rows: int  # Of a team. An even number, if gated.
    team: int  # Threads.
    steps: int  # In a round, at most.
    warps: int
    spare: int  # Registers beside those of a round. With no limit, ptxas fills all with x.


def choose(weight: Tensor, settled: bool) -> Tiles:
    """From sweeps over whole decode steps on an H200."""
    height, row_bytes = weight.shape[0], weight.shape[1] * weight.itemsize
    is_one_wave = height <= 4096
    if weight.itemsize == 1:
        return Tiles(2, 32, 4, 4, 72) if is_one_wave else Tiles(4, 32, 2, 4, 72)
    if settled and is_one_wave:  # All that is loaded early is time saved.
        return Tiles(2, 32, 16 if row_bytes <= 8192 else 8, 4, 64)
    if row_bytes >= 8192:
        return Tiles(2, 128, 8, 4, 40)
    return Tiles(2 if height < 8192 else 4, 32, 4, 4, 48)


def declines(_x: Tensor, weight: Tensor, *_: Any) -> str | None:
    return declines_fp8(weight)


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, w_scale: Tensor | None, norm: Tensor | None,
    eps: float, gated: bool, adds: bool, out: Tensor,
) -> None:  # fmt: skip
    launch(x, weight, bias, None, w_scale, out, norm, eps, gated, adds, settled=True)


def launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None,
    out: Tensor, norm: Tensor | None = None, eps: float = 0.0, gated: bool = False,
    adds: bool = False, settled: bool = False,
) -> None:  # fmt: skip
    """It starts with the arguments of `linear`'s backends."""
    tiles, (height, length), width = choose(weight, settled), weight.shape, out.shape[1]
    teams, vector = 32 * tiles.warps // tiles.team, 16 // weight.itemsize
    steps = max(triton.cdiv(length, tiles.team * vector), 1)
    steps = triton.cdiv(steps, triton.cdiv(steps, tiles.steps))  # Of a round.
    row_scale = block_scale = None
    if w_scale is not None and weight.dtype == weights.INT4:
        block_scale = (w_scale, w_scale.stride(0) // 2, 1, 0)
    elif w_scale is not None:
        _, across, along, shift = scales.weight_steps(w_scale[None], height)
        scale = (w_scale, across, along, shift)
        row_scale, block_scale = (scale, None) if w_scale.shape[1] == 1 else (None, scale)
    _matvec(
        (triton.cdiv(height, teams * tiles.rows),), x, weight, weight.stride(0), bias, norm, out,
        None if x_scale is None else (x_scale, scales.row_steps(x_scale)[1]), row_scale,
        block_scale, width, eps, DEPTH=x.shape[1], LENGTH=length, VECTOR=vector, TEAMS=teams,
        TEAM=tiles.team, ROWS=tiles.rows, STEPS=steps,
        GATED=gated, ADDS=adds, SETTLED=settled, num_warps=tiles.warps,
        maxnreg=min(steps * tiles.rows * (4 if block_scale is None else 5) + tiles.spare, 255),
    )  # fmt: skip


@gpu_kernel("x_scale", "row_scale", "block_scale")
def _matvec(
    x: tl.tensor, weight: tl.tensor, stride: tl.tensor, bias: tl.tensor | None,
    norm: tl.tensor | None, out: tl.tensor, x_scale: tl.tuple | None, row_scale: tl.tuple | None,
    block_scale: tl.tuple | None, width: tl.tensor, eps: float, DEPTH: tl.constexpr,
    LENGTH: tl.constexpr, VECTOR: tl.constexpr, TEAMS: tl.constexpr, TEAM: tl.constexpr,
    ROWS: tl.constexpr, STEPS: tl.constexpr, GATED: tl.constexpr, ADDS: tl.constexpr,
    SETTLED: tl.constexpr,
) -> None:  # fmt: skip
    """A weight row has `LENGTH` stored values, which stand for `DEPTH` weights."""
    COLUMNS: tl.constexpr = ROWS // 2 if GATED else ROWS
    pdl_launch_dependents()
    first = (tl.program_id(0) * TEAMS + tl.arange(0, TEAMS)[:, None]) * COLUMNS
    rows: tl.tuple = ()
    for at in tl.static_range(ROWS):  # The up rows follow the gate rows.
        rows += (tl.minimum(first + at % COLUMNS, width - 1).to(tl.int64) + at // COLUMNS * width,)
    if not SETTLED:
        pdl_wait()
    loaded = _load_round(weight, stride, block_scale, rows, 0, LENGTH, VECTOR, TEAM, STEPS)
    factors, shifts, sums = _load_finish(row_scale, bias, rows, TEAM)
    if SETTLED:
        pdl_wait()

    gain = 1.0 if norm is None else _norm_gain(x, eps, DEPTH)
    sums = _add_round(sums, loaded, x, x_scale, norm, 0, DEPTH, VECTOR)
    # A loop that carried the loaded bytes from round to round would give each a register.
    for start in range(STEPS * TEAM, (LENGTH + VECTOR - 1) // VECTOR, STEPS * TEAM):
        later = _load_round(weight, stride, block_scale, rows, start, LENGTH, VECTOR, TEAM, STEPS)
        sums = _add_round(sums, later, x, x_scale, norm, start, DEPTH, VECTOR)

    for at in tl.static_range(COLUMNS):
        result = _total(sums, factors, shifts, gain, at)
        if GATED:
            result *= tl.sigmoid(result) * _total(sums, factors, shifts, gain, at + COLUMNS)
        if ADDS:
            result += load_wide(out + first + at, first + at < width)
        store_narrow(out + first + at, result, first + at < width)


@triton.jit
def _load_round(
    weight: tl.tensor, stride: tl.tensor, scale: tl.tuple | None, rows: tl.tuple, start: tl.tensor,
    LENGTH: tl.constexpr, VECTOR: tl.constexpr, TEAM: tl.constexpr, STEPS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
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
def _load_finish(
    scale: tl.tuple | None, bias: tl.tensor | None, rows: tl.tuple, TEAM: tl.constexpr
) -> tl.tuple:
    """For each row: the factor and the shift that its total gets, and its empty sums."""
    factors: tl.tuple = ()
    shifts: tl.tuple = ()
    sums: tl.tuple = ()
    for at in tl.static_range(len(rows)):
        row = rows[at]
        factors += (1.0 if scale is None else tl.load(scale[0] + (row >> scale[3]) * scale[1]),)
        shifts += (0.0 if bias is None else tl.load(bias + row),)
        sums += (tl.zeros([row.shape[0], TEAM], tl.float32),)
    return factors, shifts, sums


@triton.jit
def _total(
    sums: tl.tuple, factors: tl.tuple, shifts: tl.tuple, gain: tl.tensor, row: tl.constexpr
) -> tl.tensor:
    return tl.sum(sums[row], 1, keep_dims=True) * factors[row] * gain + shifts[row]


@triton.jit
def _norm_gain(x: tl.tensor, eps: float, DEPTH: tl.constexpr) -> tl.tensor:
    squares = tl.zeros([_NORM_STEP], tl.float32)
    for start in tl.range(0, DEPTH, _NORM_STEP, loop_unroll_factor=4):
        k = start + tl.arange(0, _NORM_STEP)
        xs = load_wide(x + k, k < DEPTH)
        squares += xs * xs
    return tl.rsqrt(tl.sum(squares, 0) / DEPTH + eps)


@triton.jit
def _add_round(
    sums: tl.tuple, loaded: tl.tuple, x: tl.tensor, x_scale: tl.tuple | None,
    norm: tl.tensor | None, start: tl.tensor, DEPTH: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    for step in tl.static_range(len(loaded)):
        first = start + step * sums[0].shape[1]
        sums = _add_step(sums, loaded[step], x, x_scale, norm, first, DEPTH, VECTOR)
    return sums


@triton.jit
def _add_step(
    sums: tl.tuple, loaded: tl.tuple, x: tl.tensor, x_scale: tl.tuple | None,
    norm: tl.tensor | None, start: tl.tensor, DEPTH: tl.constexpr, VECTOR: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each thread's sum for each row, after one more vector."""
    TEAM: tl.constexpr = sums[0].shape[1]
    IS_INT4: tl.constexpr = loaded[0][0].dtype == tl.uint8
    at = tl.broadcast_to(tl.arange(0, TEAM * VECTOR)[None, :], loaded[0][0].shape)
    if IS_INT4:
        k = (start + at // VECTOR) * _PACK + at % VECTOR
        xs, later = _load_x(x, norm, k, DEPTH), _load_x(x, norm, k + VECTOR, DEPTH)
        x_sum = _by_thread(xs + later, TEAM)
    else:
        xs = _load_x(x, norm, start * VECTOR + at, DEPTH)
    if x_scale is not None:
        k = tl.broadcast_to((start + tl.arange(0, TEAM)[None, :]) * VECTOR, sums[0].shape)
        x_factor = load_wide(x_scale[0] + (k // _BLOCK).to(tl.int64) * x_scale[1], k < DEPTH)

    added: tl.tuple = ()
    for row in tl.static_range(len(sums)):
        if IS_INT4:
            low, high = nibbles_to_floats(loaded[row][0])
            scale = (loaded[row][1] << 16).to(tl.float32, bitcast=True)
            offset = (loaded[row][1] & -(1 << 16)).to(tl.float32, bitcast=True)
            part = _by_thread(low * xs, TEAM) + _by_thread(high * later, TEAM)
            part = (part - x_sum * NIBBLE_BIAS) * scale + offset * x_sum
        else:
            part = _by_thread(bytes_to_floats(loaded[row][0]) * xs, TEAM)
            if len(loaded[row]) > 1:
                part *= loaded[row][1]
            if x_scale is not None:
                part *= x_factor
        added += (pinned(sums[row] + part),)  # Put off, it would hold all of x in registers.
    return added


@triton.jit
def _load_x(x: tl.tensor, norm: tl.tensor | None, k: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    xs = load_wide(x + k, k < DEPTH)
    return xs if norm is None else xs * load_wide(norm + k, k < DEPTH)


@triton.jit
def _by_thread(values: tl.tensor, TEAM: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, [values.shape[0], TEAM, values.shape[1] // TEAM]), 2)
