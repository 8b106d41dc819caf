"""The large-M GEMM on the CPU, in the register tiles of `primitives.cpu.tiles`.

`LANES` weight rows are transposed into a panel that stays in L1, and every row of x runs past it. A step of the sum is
one float32, or two bfloat16 where the processor and both operands allow it.
"""

import torch

from warploom.ops.gemm.call import Gemm, weight_steps
from warploom.ops.gemm.cpu.operands import GEMV_MAX_ROWS, Steps, row_scale, rows_of, source_of, weight_scale
from warploom.primitives.cpu.tiles import HAS_PAIRS, TILE_ROWS, as_steps, multiply_tile, pack_panel
from warploom.primitives.cpu.vector import (
    LANES,
    Vector,
    fma,
    load,
    load_until,
    prefetch_bytes,
    splat,
    store,
    store_until,
)
from warploom.quant.cpu import load_weights, size_in_bytes
from warploom.quant.formats import BLOCK, CHUNK
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, pointer_like, stack_floats

_BLOCK_ROWS = 288  # Whole tiles of x that share one packing of a panel.
_BLOCK_STEPS = 192
_PANEL_SIZE, _SUMS_SIZE = _BLOCK_STEPS * LANES, _BLOCK_ROWS * LANES
_PACKING_COST = 24  # Fetching and packing a panel takes about as long as these rows.
_LINE = 64


def launch(call: Gemm, inputs: tuple, operands: tuple) -> None:
    """Takes the groups of over `GEMV_MAX_ROWS` rows."""
    x, weight, out = call[:3]
    (groups, columns, _), rows = weight.shape, out.shape[0]
    dtype = torch.bfloat16 if takes_pairs(call) else torch.float32
    padded, size_k, width = rows + TILE_ROWS - 1, x.shape[1], _BLOCK_STEPS * 4 // dtype.itemsize
    slabs = x.new_empty((-(-size_k // width), padded, width), dtype=dtype)
    _pack_x(padded, size_k, *inputs, rows, size_k, slabs, padded * width)
    units = (min(groups, rows) + (rows - 1) // _BLOCK_ROWS) * -(-columns // LANES)
    converts = has_nibbles(call) or weight.dtype != dtype != torch.float32
    unit_size = min(rows, _BLOCK_ROWS) * size_k * LANES
    _tiled(units, unit_size, units, converts or None, slabs, padded * width, *operands)


def has_nibbles(call: Gemm) -> bool:
    return (format := call.format) is not None and format.bits == 4


def takes_pairs(call: Gemm) -> bool:
    """FP8 and int8 are exact in bfloat16, as long as their scales can wait for the sum."""
    x, weight = call.x, call.weight
    if not HAS_PAIRS or x.dtype != torch.bfloat16 or x.shape[1] % 2 or weight.stride(1) % 2:
        return False
    return has_nibbles(call) or (weight.itemsize < 4 and not weight_steps(call.w_scale, 0)[2])


@cpu_function
def _slab_width(slabs: Pointer) -> int:
    return _BLOCK_STEPS * 8 // size_in_bytes(slabs, 2)


@CpuKernel
def _pack_x(
    first: int, last: int, x: Pointer, x_stride: int, sources: Pointer | None, x_scale: Pointer | None, x_steps: Steps,
    rows: int, size_k: int, slabs: Pointer, slab_size: int
) -> None:
    """Copies x's real values to slabs of `_BLOCK_STEPS` steps.

    A group's last tile runs on into the rows after it, so the last row is repeated past the end.
    """
    width = _slab_width(slabs)
    for row in range(first, last):
        source = source_of(min(row, rows - 1), sources)
        for k in range(0, size_k, LANES):
            values = load_until(x + source * x_stride, k, size_k)
            at = k // width * slab_size + row * width + k % width
            store(slabs, at, values * row_scale(x_scale, x_steps, source, k))


@CpuKernel
def _tiled(
    first: int, last: int, units: int, converts: bool | None, x: Pointer, slab_size: int, offsets: Pointer | None,
    counts: Pointer | None, groups: int, weight: Pointer, weight_strides: Steps, w_scale: Pointer | None,
    group_scales: Pointer | None, w_steps: Steps, bias: Pointer | None, out: Pointer, out_stride: int, rows: int,
    columns: int, size_k: int
) -> None:
    """A piece of work is up to `_BLOCK_ROWS` x `LANES` results.

    It costs by its rows, and falls to the unit in which it starts. If it `converts`, weights take x's dtype before they
    are transposed. Else they are widened on the way.
    """
    panel, sums = stack_floats(_PANEL_SIZE), stack_floats(_SUMS_SIZE)
    converted = stack_floats(_PANEL_SIZE)
    panels, stride, slab_width = (columns + LANES - 1) // LANES, weight_strides[1], _slab_width(x)
    work = 0
    for group in range(groups):
        size = rows_of(group, offsets, counts, rows)[1]
        if size > GEMV_MAX_ROWS:
            work += panels * (size + _PACKING_COST * -(-size // _BLOCK_ROWS))
    begin, end = first * work // units, last * work // units

    for group in range(groups):
        start, size = rows_of(group, offsets, counts, rows)
        if size <= GEMV_MAX_ROWS:
            continue
        for top in range(start, start + size, _BLOCK_ROWS):
            height = min(_BLOCK_ROWS, start + size - top)
            cost = height + _PACKING_COST
            for piece in range(max(-(-begin // cost), 0), min(-(-end // cost), panels)):
                left = piece * LANES
                width = min(LANES, columns - left)
                matrix = weight + (group * weight_strides[0] + left * stride)
                for row in range(min(_BLOCK_ROWS, height + TILE_ROWS)):
                    store(sums, row * LANES, splat(0.0))

                for k in range(0, size_k, slab_width):
                    count = min(slab_width, size_k - k)
                    steps = count * _BLOCK_STEPS // slab_width
                    if converts is None:
                        row_steps = stride * _BLOCK_STEPS // slab_width
                        pack_panel(as_steps(matrix + k, x), row_steps, width, steps, panel)
                    else:
                        for row in range(width):
                            origin = group * w_steps[0] + (left + row) * w_steps[1]
                            target = pointer_like(converted + row * _BLOCK_STEPS, x)
                            _convert(matrix + row * stride, group_scales, origin, k, count, target)
                        pack_panel(converted, _BLOCK_STEPS, width, steps, panel)
                    if w_scale is not None and w_steps[2]:
                        _scale_panel(panel, w_scale, w_steps, group, left, width, k, steps)
                    slab = x + (k // slab_width * slab_size + top * slab_width)
                    next_k = (k + count) % size_k
                    next_end = min(next_k + slab_width, size_k)
                    ahead = matrix + (0 if next_k else LANES * stride)
                    for row in range(0, height, TILE_ROWS):
                        done = min(row + TILE_ROWS, height)
                        for line in range(row * LANES // height, done * LANES // height):
                            _prefetch(ahead + line * stride, next_k, next_end)
                        a, c = slab + row * slab_width, sums + row * LANES
                        multiply_tile(a, _BLOCK_STEPS, panel, LANES, steps, c, LANES, True)

                factor, addend = splat(1.0), splat(0.0)
                if w_scale is not None and size_k and not w_steps[2]:
                    factor = _scales(w_scale, w_steps, group, left, width, 0)
                if bias is not None:
                    addend = load_until(bias + group * columns, left, columns)
                for row in range(height):
                    result = fma(load(sums, row * LANES), factor, addend)
                    store_until(out + (top + row) * out_stride, left, columns, result)
            begin, end = begin - panels * cost, end - panels * cost


@cpu_function
def _prefetch(row: Pointer, start: int, end: int) -> None:
    """A row of the next panel, which is too short for the processor to see a stream in it.

    On an EPYC core, 32 groups of 16 x 1024 x 1024 in bfloat16 take 13 ms, against 21 without.
    """
    for at in range(size_in_bytes(row, start), size_in_bytes(row, end), _LINE):
        prefetch_bytes(row, at)


@cpu_function
def _convert(row: Pointer, group_scales: Pointer | None, origin: int, start: int, count: int, out: Pointer) -> None:
    """out = row[start : start + count]: real values if there are `group_scales`, or else what is stored."""
    if group_scales is None:
        for k in range(0, count, LANES):
            store(out, k, load_until(row + start, k, count))
    else:
        for chunk in range(count // CHUNK):
            for part in range(CHUNK // LANES):
                values = load_weights(row, group_scales, origin, start // CHUNK + chunk, part)
                store(out, chunk * CHUNK + part * LANES, values)


@cpu_function
def _scales(w_scale: Pointer, w_steps: Steps, group: int, left: int, width: int, k: int) -> Vector:
    """Those of `weight[group, left : left + width, k]`."""
    scales = stack_floats(LANES)
    store(scales, 0, splat(0.0))
    for lane in range(width):
        scales[lane] = weight_scale(w_scale, w_steps, group, left + lane, k)
    return load(scales, 0)


@cpu_function
def _scale_panel(
    panel: Pointer, w_scale: Pointer, w_steps: Steps, group: int, left: int, width: int, k: int, steps: int
) -> None:
    """Turns a panel of `weight[group, left : left + width, k : k + steps]` into real values."""
    scales = splat(0.0)
    for step in range(steps):
        if step == 0 or (k + step) % BLOCK == 0:
            scales = _scales(w_scale, w_steps, group, left, width, k + step)
        store(panel, step * LANES, load(panel, step * LANES) * scales)
