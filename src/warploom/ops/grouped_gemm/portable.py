"""Grouped products in Triton. A program computes one tile of one group.

The grid is the most tiles that any sizes could make. A program finds its group from the sizes on
the device, and ends at once if there is none. With FP8 weights a step of the sum lies within one
block of scales, and is scaled and added in float32. So all forms of scale share one kernel, and the
narrow accumulator of FP8 tensor cores never holds more than 128 products. `unpacking` has the
sums over int8 and int4 weights.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.grouped_gemm import scales
from warploom.ops.grouped_gemm.product import Product
from warploom.ops.grouped_gemm.unpacking import integer_sums
from warploom.ops.grouped_gemm.weights import INTEGERS, depth_of
from warploom.primitives.gpu.arithmetic import (
    FP8_MAX,
    declines_fp8,
    divide,
    dot,
    load_wide,
    magnitude,
    scale_for,
    store_narrow,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.checks import FP8
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_schedule


class Tiles(NamedTuple):
    rows: int
    columns: int  # Weight rows: in a gated product, half gate and half up.
    depth_bytes: int
    warps: int
    stages: int


# Each entry serves up to that many rows a group. All fit the 99 KiB of shared memory of sm_86 and
# sm_89. A single group takes narrower tiles, to make enough programs.
SCHEDULES = {
    12: Tiles(16, 64, 256, 4, 4),
    96: Tiles(64, 128, 128, 8, 4),
    math.inf: Tiles(128, 128, 128, 8, 3),
}
SINGLE_SCHEDULES = {
    32: Tiles(16, 32, 512, 4, 4),
    256: Tiles(64, 64, 256, 4, 3),
    math.inf: Tiles(128, 128, 128, 8, 3),
}
# int8 and int4. Columns are the left operand's rows, so they fill the 64 of a warp group, also in
# each half of a gated product. With few tiles, a single group's programs also split the depth.
INTEGER_SCHEDULES = {
    16: Tiles(16, 64, 256, 4, 4),
    32: Tiles(32, 64, 256, 4, 4),
    96: Tiles(64, 128, 128, 8, 4),
    math.inf: Tiles(128, 128, 128, 8, 3),
}
_FLOAT32_INTEGER_SCHEDULES = {math.inf: Tiles(16, 32, 128, 4, 2)}
_PROGRAMS_AN_SM = 3  # Of 4 warps.
_STEPS_A_SPLIT = 4  # At least.

_BLOCK = tl.constexpr(scales.BLOCK)
_GROUPS_AT_ONCE = tl.constexpr(256)
_BAND = tl.constexpr(8)
_MAX_SPLITS, _SUMS_A_PROGRAM = tl.constexpr(8), tl.constexpr(512)


def declines(x: Tensor, weight: Tensor, *_: Any) -> str | None:
    return declines_fp8(weight)


def run(
    x: Tensor, weight: Tensor, offsets: Tensor, counts: Tensor | None, x_scale: Tensor | None,
    w_scale: Tensor | None, expected_rows: float, out: Tensor,
) -> None:  # fmt: skip
    multiply(
        Product(x, weight, out, offsets, counts, x_scale, w_scale, expected_rows=expected_rows)
    )


def multiply(product: Product) -> None:
    x, weight, out, offsets = product[:4]
    if not (weight.shape[0] and out.numel()):
        return
    schedules = SINGLE_SCHEDULES if offsets is None else SCHEDULES
    if weight.dtype in INTEGERS:
        schedules = INTEGER_SCHEDULES if x.itemsize == 2 else _FLOAT32_INTEGER_SCHEDULES
    expected = out.shape[0] if offsets is None else product.expected_rows
    tiles = next(tiles for limit, tiles in schedules.items() if expected <= limit)
    may_split = weight.dtype in INTEGERS and offsets is None
    splits = _count_splits(product, tiles) if may_split else 1

    def launch(schedule: tuple[Tiles, bool]) -> None:
        if not schedule[1]:
            _launch(product, schedule[0], out[None])
            return
        rows, columns = out.shape[0] if splits > 1 else 1, out.shape[1]  # Else it only compiles.
        parts = x.new_empty((splits, rows, columns), dtype=torch.float32)
        _launch(product._replace(bias=None), schedule[0], parts)
        grid = (triton.cdiv(columns, _SUMS_A_PROGRAM.value), rows)
        _sum_shares(grid, parts, splits, columns, product.bias, out, out.stride(0))

    dtypes = dtypes_of(*product[:9], product.out_scale)
    key = (__name__, x.device, weight.shape, dtypes, product.gated, product.computes_scale)
    others = itertools.product(schedules.values(), {False, may_split})
    run_schedule(launch, (tiles, splits > 1), others, key)


def _count_splits(product: Product, tiles: Tiles) -> int:
    x, (rows, columns) = product.x, product.out.shape
    warps = triton.cdiv(rows, tiles.rows) * triton.cdiv(columns, tiles.columns) * tiles.warps
    wanted = 4 * _PROGRAMS_AN_SM * gpu(x.device).multiprocessors // warps
    most = x.shape[1] * x.itemsize // (_STEPS_A_SPLIT * tiles.depth_bytes)
    return max(min(wanted, most, _MAX_SPLITS.value), 1)


def _launch(product: Product, tiles: Tiles, out: Tensor) -> None:
    """`out` is `[splits, rows, columns]`."""
    x, weight, _, offsets = product[:4]
    (groups, height, _), (splits, rows, columns) = weight.shape, out.shape
    out_scale, computes = product.out_scale, product.computes_scale
    halves = 2 if product.gated and weight.dtype not in INTEGERS else 1
    if computes:  # A program needs all columns that share a scale, and the registers for them.
        tiles = Tiles(min(tiles.rows, 64), halves * scales.BLOCK, 128, 8, 3)
    elif x.itemsize == 4 and weight.dtype == FP8:  # Larger tiles spill their registers.
        tiles = Tiles(16, 64, 128, 4, 3)
    block_n = tiles.columns // halves
    block_k = tiles.depth_bytes // x.itemsize
    row_tiles = (rows + min(groups, rows) * (tiles.rows - 1)) // tiles.rows
    _multiply(
        (row_tiles * triton.cdiv(columns, block_n), splits),
        x, x.stride(0), product.sources, product.x_scale, scales.row_steps(product.x_scale),
        weight, 0 if offsets is None else weight.stride(0), weight.stride(1),
        product.w_scale, scales.weight_steps(product.w_scale, height), product.bias,
        out[0], out.stride(1), out_scale, scales.row_steps(out_scale if computes else None),
        offsets, product.counts, groups, rows, columns, depth_of(weight),
        GATED=product.gated, COMPUTES_SCALE=computes, BLOCK_M=tiles.rows, BLOCK_N=block_n,
        BLOCK_K=min(block_k, scales.BLOCK) if weight.dtype == FP8 else block_k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip


@gpu_kernel(
    "sources", "x_scale", "x_steps", "w_scale", "w_steps", "out_scale", "out_steps", "offsets",
    "counts", "groups", "rows",
)  # fmt: skip
def _multiply(
    x: tl.tensor, x_stride: tl.tensor, sources: tl.tensor | None, x_scale: tl.tensor | None,
    x_steps: tl.tuple, weight: tl.tensor, group_stride: tl.tensor, weight_stride: tl.tensor,
    w_scale: tl.tensor | None, w_steps: tl.tuple, bias: tl.tensor | None, out: tl.tensor,
    out_stride: tl.tensor, out_scale: tl.tensor | None, out_steps: tl.tuple,
    offsets: tl.tensor | None, counts: tl.tensor | None, groups: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, depth: tl.tensor, GATED: tl.constexpr, COMPUTES_SCALE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`columns` is out's width. A gated product's up rows lie that far behind their gate rows."""
    tile, column_tiles = tl.program_id(0), tl.cdiv(columns, BLOCK_N)
    pdl_sync(LAUNCH_EARLY=False)
    if offsets is None:
        top, size = 0, rows
    else:
        group, tiles_before = _find_group(tile // column_tiles, offsets, counts, groups, BLOCK_M)
        if group >= groups:
            return
        top, size = tl.load(offsets + group), _sizes(offsets, counts, group, groups)
        tile -= tiles_before * column_tiles
        weight += group.to(tl.int64) * group_stride
        if w_scale is not None:
            w_scale += group.to(tl.int64) * w_steps[0]

    row_tile, column_tile = _place(tile, tl.cdiv(size, BLOCK_M), column_tiles)
    within = row_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past an edge the last row or column is read again, so loads need a mask only along K.
    x_row, w_row = top + tl.minimum(within, size - 1), tl.minimum(column, columns - 1).to(tl.int64)
    if sources is not None:
        x_row = tl.load(sources + x_row).to(tl.int64)
    x_rows, up_row = x + x_row * x_stride, columns + w_row
    if weight.dtype.element_ty.is_int():
        sums, ups = integer_sums(
            x_rows, weight, weight_stride, w_scale, w_steps[1], w_row, up_row, depth, GATED, BLOCK_K
        )
        out += tl.program_id(1).to(tl.int64) * rows * out_stride
    else:
        sums, ups = _float_sums(
            x_rows, x_row, x_scale, x_steps, weight, weight_stride, w_scale, w_steps, w_row, up_row,
            depth, GATED, BLOCK_K,
        )  # fmt: skip

    if bias is not None:
        sums += load_wide(bias + w_row, w_row < columns)[None, :]
        if GATED:
            ups += load_wide(bias + up_row, w_row < columns)[None, :]
    if GATED:
        sums = sums * tl.sigmoid(sums) * ups
    row = top + within
    if COMPUTES_SCALE:
        scale = scale_for(tl.max(magnitude(sums), 1), FP8_MAX)
        place = row * out_steps[0] + column_tile.to(tl.int64) * out_steps[1]
        tl.store(out_scale + place, scale, within < size)
        sums = divide(sums, scale[:, None])
    elif out_scale is not None:
        sums = divide(sums, tl.load(out_scale))
    inside = (within < size)[:, None] & (column < columns)[None, :]
    store_narrow(out + row[:, None] * out_stride + column[None, :], sums, inside)


@gpu_kernel("splits")
def _sum_shares(
    parts: tl.tensor, splits: tl.tensor, columns: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    out_stride: tl.tensor,
) -> None:  # fmt: skip
    """`parts` is `[splits, rows, columns]`. The grid's second axis is the row."""
    column = tl.program_id(0) * _SUMS_A_PROGRAM + tl.arange(0, _SUMS_A_PROGRAM)
    row = tl.program_id(1)
    split, inside = tl.arange(0, _MAX_SPLITS)[:, None], column < columns
    pdl_sync()
    parts += (split * tl.num_programs(1) + row) * columns + column[None, :]
    sums = tl.sum(load_wide(parts, (split < splits) & inside[None, :]), 0)
    if bias is not None:
        sums += load_wide(bias + column, inside)
    store_narrow(out + row.to(tl.int64) * out_stride + column, sums, inside)


@triton.jit
def _float_sums(
    x_rows: tl.tensor, x_row: tl.tensor, x_scale: tl.tensor | None, x_steps: tl.tuple,
    weight: tl.tensor, weight_stride: tl.tensor, w_scale: tl.tensor | None, w_steps: tl.tuple,
    w_row: tl.tensor, up_row: tl.tensor, depth: tl.tensor, GATED: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    k = tl.arange(0, BLOCK_K)
    x_tile = x_rows[:, None] + k[None, :]
    w_tile = weight + w_row[None, :] * weight_stride + k[:, None]
    up_tile = weight + up_row[None, :] * weight_stride + k[:, None]

    sums = tl.zeros([x_row.shape[0], w_row.shape[0]], tl.float32)
    ups = tl.zeros_like(sums)
    for start in range(0, depth, BLOCK_K):
        xs = tl.load(x_tile + start, k[None, :] < depth - start, other=0.0)
        ws = tl.load(w_tile + start, k[:, None] < depth - start, other=0.0)
        block = tl.cast(start, tl.int64) // _BLOCK
        row_scale = tl.full(x_row.shape, 1.0, tl.float32)
        if x_scale is not None:
            row_scale = tl.load(x_scale + x_row * x_steps[0] + block * x_steps[1])
        sums = _step(sums, xs, ws, row_scale, w_scale, w_steps, w_row, block)
        if GATED:
            ws = tl.load(up_tile + start, k[:, None] < depth - start, other=0.0)
            ups = _step(ups, xs, ws, row_scale, w_scale, w_steps, up_row, block)
    return sums, ups


@triton.jit
def _step(
    sums: tl.tensor, xs: tl.tensor, ws: tl.tensor, row_scale: tl.tensor, w_scale: tl.tensor | None,
    w_steps: tl.tuple, w_row: tl.tensor, block: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """sums + xs @ ws, in real values."""
    if ws.dtype == tl.float8e4nv:
        scale = row_scale[:, None]
        if w_scale is not None:
            place = (w_row >> w_steps[3]) * w_steps[1] + block * w_steps[2]
            scale *= tl.load(w_scale + place)[None, :]
        return sums + dot(xs, ws, tl.zeros_like(sums)) * scale
    else:
        return dot(xs, ws, sums)


@triton.jit
def _sizes(
    offsets: tl.tensor, counts: tl.tensor | None, group: tl.tensor, groups: tl.tensor
) -> tl.tensor:
    """The rows that these groups use, and 0 past the last group."""
    exists = group < groups
    if counts is None:
        sizes = tl.load(offsets + group + 1, exists, 0) - tl.load(offsets + group, exists, 0)
    else:
        sizes = tl.load(counts + group, exists, 0)
    return sizes.to(tl.int32)


@triton.jit
def _find_group(
    row_tile: tl.tensor, offsets: tl.tensor, counts: tl.tensor | None, groups: tl.tensor,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The group that has this one of all row tiles, if any, and the row tiles before that group."""
    group, before, seen = 0, 0, 0
    for start in range(0, groups, _GROUPS_AT_ONCE):
        sizes = _sizes(offsets, counts, start + tl.arange(0, _GROUPS_AT_ONCE), groups)
        tiles = tl.cdiv(sizes, BLOCK_M)
        passed = seen + tl.cumsum(tiles, 0) <= row_tile
        group += tl.sum(passed.to(tl.int32), 0)
        before += tl.sum(tl.where(passed, tiles, 0), 0)
        seen += tl.sum(tiles, 0)
    return group, before


@triton.jit
def _place(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Tiles walk down bands of row tiles, so that those that run together share their L2 lines."""
    band, within = tile // (column_tiles * _BAND), tile % (column_tiles * _BAND)
    height = tl.minimum(_BAND, row_tiles - band * _BAND)
    return band * _BAND + within % height, within // height
