"""`linear` on the CPU, in two schedules.

Few rows are bound by memory: `_matvec` streams each weight once, straight from its stored dtype.
Many rows are bound by arithmetic: `_matmul` transposes `LANES` weight rows into a float32 panel
that stays in L1, and runs every row of x past it in register tiles.
"""

import torch
from torch import Tensor

from warploom.primitives.cpu.tiles import TILE_ROWS, multiply_tile, pack_panel
from warploom.primitives.cpu.vector import (
    LANES,
    copy,
    fma,
    load,
    load_until,
    prefetch,
    splat,
    store,
    store_until,
    total,
)
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

MATVEC_MAX_ROWS = 4
_STREAMS = 4  # Weight rows that `_matvec` reads at once.
_PREFETCH_AHEAD = 512  # Elements. On two Emerald Rapids cores: 38 GB/s, against 35 without.

_BLOCK_ROWS = 48 * TILE_ROWS  # Rows of x that share one packing of a panel.
_BLOCK_DEPTH = 192
_PANEL_SIZE, _SUMS_SIZE = _BLOCK_DEPTH * LANES, _BLOCK_ROWS * LANES


def run(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (rows, depth), columns = x.shape, weight.shape[0]
    operands = (weight, weight.stride(0), bias, out, out.stride(0), rows, columns, depth)
    if rows <= MATVEC_MAX_ROWS:
        _matvec(-(-columns // _STREAMS), _STREAMS * depth, x, x.stride(0), *operands)
        return
    padded = -(-rows // TILE_ROWS) * TILE_ROWS
    wide = x.new_empty((-(-depth // _BLOCK_DEPTH), padded, _BLOCK_DEPTH), dtype=torch.float32)
    _widen(padded, depth, x, x.stride(0), rows, depth, wide, wide.stride(0))
    units = -(-rows // _BLOCK_ROWS) * -(-columns // LANES)
    _matmul(units, rows * depth * LANES, wide, wide.stride(0), *operands)


@CpuKernel
def _matvec(
    first: int, last: int, x: Pointer, x_stride: int, weight: Pointer, weight_stride: int,
    bias: Pointer | None, out: Pointer, out_stride: int, rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """A unit is one weight row from each quarter of the matrix: four long sequential streams."""
    quarter = (columns + _STREAMS - 1) // _STREAMS
    for unit in range(first, last):
        # Past the end, a stream repeats the unit's first row, and stores the same result again.
        c1 = unit + quarter if unit + quarter < columns else unit
        c2 = unit + 2 * quarter if unit + 2 * quarter < columns else unit
        c3 = unit + 3 * quarter if unit + 3 * quarter < columns else unit
        for row in range(rows):
            sums = _dot4(
                x + row * x_stride, depth, weight + unit * weight_stride,
                weight + c1 * weight_stride, weight + c2 * weight_stride,
                weight + c3 * weight_stride,
            )  # fmt: skip
            for stream, column in enumerate((unit, c1, c2, c3)):
                result = sums[stream]
                if bias is not None:
                    result += bias[column]
                out[row * out_stride + column] = result


@cpu_function
def _dot4(
    x: Pointer, depth: int, w0: Pointer, w1: Pointer, w2: Pointer, w3: Pointer
) -> tuple[float, float, float, float]:
    s0 = s1 = s2 = s3 = splat(0.0)
    whole = depth - depth % LANES
    for k in range(0, whole, LANES):
        prefetch(w0, k + _PREFETCH_AHEAD)
        prefetch(w1, k + _PREFETCH_AHEAD)
        prefetch(w2, k + _PREFETCH_AHEAD)
        prefetch(w3, k + _PREFETCH_AHEAD)
        xs = load(x, k)
        s0, s1 = fma(load(w0, k), xs, s0), fma(load(w1, k), xs, s1)
        s2, s3 = fma(load(w2, k), xs, s2), fma(load(w3, k), xs, s3)
    t0, t1, t2, t3 = total(s0), total(s1), total(s2), total(s3)
    for k in range(whole, depth):
        t0, t1, t2, t3 = t0 + w0[k] * x[k], t1 + w1[k] * x[k], t2 + w2[k] * x[k], t3 + w3[k] * x[k]
    return t0, t1, t2, t3


@CpuKernel
def _widen(
    first: int, last: int, x: Pointer, x_stride: int, rows: int, depth: int,
    wide: Pointer, slab_size: int,
) -> None:  # fmt: skip
    """Copies x to float32 slabs of `_BLOCK_DEPTH` columns. The last row fills up the last tile."""
    for row in range(first, last):
        source = x + min(row, rows - 1) * x_stride
        for k in range(0, depth, _BLOCK_DEPTH):
            target = wide + (k // _BLOCK_DEPTH * slab_size + row * _BLOCK_DEPTH)
            copy(source + k, target, min(_BLOCK_DEPTH, depth - k))


@CpuKernel
def _matmul(
    first: int, last: int, x: Pointer, slab_size: int, weight: Pointer, weight_stride: int,
    bias: Pointer | None, out: Pointer, out_stride: int, rows: int, columns: int, depth: int,
) -> None:  # fmt: skip
    """A unit is up to `_BLOCK_ROWS` x `LANES` results."""
    panel, sums = stack_floats(_PANEL_SIZE), stack_floats(_SUMS_SIZE)
    panels = (columns + LANES - 1) // LANES
    for unit in range(first, last):
        top, left = unit // panels * _BLOCK_ROWS, unit % panels * LANES
        height, width = min(_BLOCK_ROWS, rows - top), min(LANES, columns - left)
        start = splat(0.0)
        if bias is not None:
            start = load_until(bias, left, columns)
        for row in range(min(_BLOCK_ROWS, height + TILE_ROWS)):
            store(sums, row * LANES, start)

        for k in range(0, depth, _BLOCK_DEPTH):
            steps = min(_BLOCK_DEPTH, depth - k)
            pack_panel(weight + (left * weight_stride + k), weight_stride, width, steps, panel)
            slab = x + (k // _BLOCK_DEPTH * slab_size + top * _BLOCK_DEPTH)
            for row in range(0, height, TILE_ROWS):
                a, c = slab + row * _BLOCK_DEPTH, sums + row * LANES
                multiply_tile(a, _BLOCK_DEPTH, panel, LANES, steps, c, LANES, True)

        for row in range(height):
            store_until(out + (top + row) * out_stride, left, columns, load(sums, row * LANES))
