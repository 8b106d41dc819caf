"""`quantize_fp8` in Triton. A program takes one group of columns, in a few rows.

A group that fits in registers is read once. One scale for the whole tensor takes two more
launches first: the largest magnitude of each tile, then the largest of those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.quantize_fp8.groups import group_width
from warploom.primitives.gpu.arithmetic import (
    declines_fp8,
    divide,
    load_wide,
    magnitude,
    scale_for,
    store_narrow,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_TILE = 2048  # Elements of a program, unless one group has more.
_MAX_BLOCK = 8192


def declines(*arguments: Tensor) -> str | None:
    return declines_fp8(arguments[-1])


def run(
    x: Tensor, granularity: str, limit: float, given: Tensor | None, computed: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    scale = given if computed is None else computed
    assert scale is not None
    (rows, width), shared = x.shape, granularity == "tensor"
    columns = max(group_width(granularity, width), 1)
    if shared:  # Any columns can then be a group.
        columns = min(columns, _TILE)
    groups = max(triton.cdiv(width, columns), 1) if shared else scale.shape[1]
    block = min(triton.next_power_of_2(columns), _MAX_BLOCK)
    block_rows = max(_TILE // block, 1)
    tiles = triton.cdiv(rows, block_rows) * groups
    source = (x, x.stride(0), rows, width, groups)

    if shared and computed is not None:
        maxima = x.new_empty(tiles, dtype=torch.float32)
        _measure((tiles,), *source, maxima, BLOCK_ROWS=block_rows, BLOCK=block)
        _choose_scale((1,), maxima, tiles, limit, computed, BLOCK=_MAX_BLOCK, num_warps=8)
    _quantize(
        (tiles,), *source, limit, scale, *((0, 0) if shared else scale.stride()),
        out, out.stride(0), COMPUTES=computed is not None and not shared, BLOCK_ROWS=block_rows,
        BLOCK=block, PIECES=triton.cdiv(columns, block), num_warps=4 if block <= _TILE else 8,
    )  # fmt: skip


@triton.jit
def _tile(
    groups: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows [BLOCK_ROWS, 1], its group, and that group's columns [1, BLOCK]."""
    band, group = tl.program_id(0) // groups, tl.program_id(0) % groups
    band, group = band.to(tl.int64), group.to(tl.int64)
    row = band * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = group * BLOCK + tl.arange(0, BLOCK)
    return row[:, None], group, column[None, :]


@gpu_kernel("rows", "groups")
def _measure(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, groups: tl.tensor,
    maxima: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, _, column = _tile(groups, BLOCK_ROWS, BLOCK)
    pdl_sync()
    values = load_wide(x + row * x_stride + column, (row < rows) & (column < width))
    tl.store(maxima + tl.program_id(0), tl.max(tl.max(magnitude(values), 1), 0))


@gpu_kernel("count")
def _choose_scale(
    maxima: tl.tensor, count: tl.tensor, limit: float, scale: tl.tensor, BLOCK: tl.constexpr
) -> None:
    sizes = tl.zeros((BLOCK,), tl.float32)
    pdl_sync()
    for start in range(0, count, BLOCK):
        at = start + tl.arange(0, BLOCK)
        sizes = tl.maximum(sizes, load_wide(maxima + at, at < count))
    tl.store(scale + tl.arange(0, 1), scale_for(tl.max(sizes, 0)[None], limit))


@gpu_kernel("rows", "groups", "scale", "scale_row_stride", "scale_group_stride")
def _quantize(
    x: tl.tensor, x_stride: tl.tensor, rows: tl.tensor, width: tl.tensor, groups: tl.tensor,
    limit: float, scale: tl.tensor, scale_row_stride: tl.tensor, scale_group_stride: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, COMPUTES: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """A group of several `PIECES` is a whole row. All but its first piece are read twice."""
    row, group, column = _tile(groups, BLOCK_ROWS, BLOCK)
    x += row * x_stride
    out += row * out_stride
    scale += row * scale_row_stride + group * scale_group_stride
    is_row = row < rows
    pdl_sync()

    head = load_wide(x + column, is_row & (column < width))
    if COMPUTES:
        sizes = magnitude(head)
        for piece in range(1, PIECES):
            at = piece * BLOCK + column
            sizes = tl.maximum(sizes, magnitude(load_wide(x + at, is_row & (at < width))))
        divisor = scale_for(tl.max(sizes, 1)[:, None], limit)
        tl.store(scale, divisor, is_row)
    else:
        divisor = tl.load(scale, is_row, other=1.0)

    store_narrow(out + column, divide(head, divisor), is_row & (column < width))
    for piece in range(1, PIECES):
        at = piece * BLOCK + column
        inside = is_row & (at < width)
        store_narrow(out + at, divide(load_wide(x + at, inside), divisor), inside)
