"""`linear` of a 16-bit x and float32 weights, in Triton: the product of an MoE's router.

Tensor cores take the weights in narrow pieces that add up to them. A tile is weight rows by rows of
x, since the left operand can stay in the registers where it is cut. A router has few weight rows,
so unless x is long, programs also split the depth, and a second launch adds their sums in order.
"""

import itertools
import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import dot_in_pieces, load_wide
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_schedule


class Tiles(NamedTuple):
    rows: int
    columns: int  # At most.
    depth: int


# Each entry serves up to that many rows.
SCHEDULES = {64: Tiles(16, 32, 128), math.inf: Tiles(64, 64, 64)}

_PROGRAMS_AN_SM = 2
_MAX_SPLITS = 32
_SUMS_A_PROGRAM = 128


def run(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor) -> None:
    (rows, depth), columns = x.shape, weight.shape[0]

    def block_n(tiles: Tiles) -> int:
        return min(tiles.columns, max(triton.next_power_of_2(columns), 16))

    def count(tiles: Tiles) -> int:
        return triton.cdiv(rows, tiles.rows) * triton.cdiv(columns, block_n(tiles))

    def launch(schedule: tuple[Tiles, bool]) -> None:
        tiles, is_split = schedule
        sums = out.new_empty((splits, rows, columns)) if is_split else out[None]
        _route_product(
            (count(tiles), splits), x, x.stride(0), weight, weight.stride(0), bias,
            sums, sums.stride()[:2], rows, columns, depth, steps,
            BLOCK_M=tiles.rows, BLOCK_N=block_n(tiles), BLOCK_K=tiles.depth, num_stages=3,
        )  # fmt: skip
        if is_split:
            _add_splits(
                (triton.cdiv(rows * columns, _SUMS_A_PROGRAM),), sums, splits, out, out.stride(0),
                rows, columns, MAX_SPLITS=_MAX_SPLITS, BLOCK=_SUMS_A_PROGRAM,
            )  # fmt: skip

    chosen = next(tiles for limit, tiles in SCHEDULES.items() if rows <= limit)
    all_steps = max(triton.cdiv(depth, chosen.depth), 1)
    wanted = _PROGRAMS_AN_SM * gpu(x.device).multiprocessors // count(chosen)
    steps = triton.cdiv(all_steps, min(max(wanted, 1), _MAX_SPLITS))  # Of one split.
    splits = triton.cdiv(all_steps, steps)
    others = itertools.product(SCHEDULES.values(), (True, False))
    key = (__name__, x.device, weight.shape, dtypes_of(x, bias))
    run_schedule(launch, (chosen, splits > 1), others, key)


@gpu_kernel("out", "out_strides", "rows", "steps")
def _route_product(
    x: tl.tensor, x_stride: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor,
    bias: tl.tensor | None, out: tl.tensor, out_strides: tl.tuple, rows: tl.tensor,
    columns: tl.tensor, depth: tl.tensor, steps: tl.tensor, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`out` is [splits, rows, columns]."""
    tile, split, column_tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(columns, BLOCK_N)
    row = (tile // column_tiles).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile % column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    w_tile = weight + tl.minimum(column, columns - 1).to(tl.int64)[:, None] * weight_stride
    w_tile += k[None, :]
    x_tile = x + tl.minimum(row, rows - 1)[None, :] * x_stride + k[:, None]
    pdl_sync()

    sums = tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for step in range(split * steps, tl.minimum((split + 1) * steps, tl.cdiv(depth, BLOCK_K))):
        start = step * BLOCK_K
        ws = tl.load(w_tile + start, k[None, :] < depth - start, other=0.0)
        xs = tl.load(x_tile + start, k[:, None] < depth - start, other=0.0)
        sums += dot_in_pieces(ws, xs)  # Added here, since tensor cores truncate their sums.
    if bias is not None:
        sums += load_wide(bias + column, column < tl.where(split == 0, columns, 0))[:, None]
    out += split.to(tl.int64) * out_strides[0] + row[None, :] * out_strides[1] + column[:, None]
    tl.store(out, sums, (row < rows)[None, :] & (column < columns)[:, None])


@gpu_kernel("splits", "out", "out_stride", "rows")
def _add_splits(
    sums: tl.tensor, splits: tl.tensor, out: tl.tensor, out_stride: tl.tensor, rows: tl.tensor,
    columns: tl.tensor, MAX_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, size = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), rows * columns
    split = tl.arange(0, MAX_SPLITS)[:, None]
    pdl_sync()
    parts = load_wide(sums + split * size + at[None, :], (split < splits) & (at < size)[None, :])
    place = (at // columns).to(tl.int64) * out_stride + at % columns
    tl.store(out + place, tl.sum(parts, 0), at < size)
