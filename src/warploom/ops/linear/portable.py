"""`linear` in Triton.

One row of x is bound by memory: `_matvec` gives each program two whole weight rows. More rows go
to tensor cores in `_matmul`, whose tiles grow with the row count.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import dot, load_wide, store_narrow
from warploom.primitives.gpu.overlap import wait_for_inputs
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_schedule


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth_bytes: int
    warps: int
    stages: int


# Each entry serves up to that many rows. All fit the 99 KiB of shared memory of sm_86 and sm_89.
SCHEDULES: dict[float, Tiles | None] = {
    1: None,
    32: Tiles(16, 32, 512, 4, 4),
    256: Tiles(64, 64, 256, 4, 3),
    float("inf"): Tiles(128, 128, 128, 8, 3),
}

# The best tile of a sweep on an H200, for a decode step at XingLing's shape: 569 us, against 666
# with 4 x 512. Prefetching the weights into L2 before `wait_for_inputs` made the step 35 us slower.
_MATVEC_COLUMNS, _MATVEC_DEPTH = 2, 1024


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    (rows, depth), columns = x.shape, weight.shape[0]
    operands = (x, weight, bias, out, weight.stride(0), columns)

    def launch(tiles: Tiles | None) -> None:
        if tiles is None:
            steps = min(max(triton.cdiv(depth, _MATVEC_DEPTH), 1), 8)
            grid = (triton.cdiv(columns, _MATVEC_COLUMNS),)
            _matvec(grid, *operands, depth, _MATVEC_COLUMNS, _MATVEC_DEPTH, steps)
            return
        _matmul(
            (triton.cdiv(rows, tiles.rows) * triton.cdiv(columns, tiles.columns),),
            *operands, x.stride(0), out.stride(0), rows, depth,
            BLOCK_M=tiles.rows, BLOCK_N=tiles.columns,
            BLOCK_K=tiles.depth_bytes // x.element_size(),
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip

    if rows > 0:
        chosen = next(tiles for limit, tiles in SCHEDULES.items() if rows <= limit)
        key = (__name__, x.device, weight.shape, dtypes_of(x, bias, out))
        run_schedule(launch, chosen, SCHEDULES.values(), key)


@gpu_kernel()
def _matvec(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    weight_stride: tl.tensor, columns: tl.tensor, DEPTH: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = weight + tl.minimum(column, columns - 1).to(tl.int64)[:, None] * weight_stride
    wait_for_inputs()

    if bias is not None:
        offset = load_wide(bias + column, column < columns)
    sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for start in range(0, DEPTH, STEPS * BLOCK_K):
        for step in tl.static_range(STEPS):  # Unrolled, so that these loads are in flight together.
            k = start + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            w = tl.load(weight_rows + k, k < DEPTH, other=0.0, eviction_policy="evict_first")
            sums += w.to(tl.float32) * load_wide(x + k, k < DEPTH)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += offset
    store_narrow(out + column, result, column < columns)


@gpu_kernel("rows")
def _matmul(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    weight_stride: tl.tensor, columns: tl.tensor, x_stride: tl.tensor, out_stride: tl.tensor,
    rows: tl.tensor, depth: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    # Programs walk down bands of 8 row tiles, so that those that run together share their L2 lines.
    band, within = _divmod(tl.program_id(0), 8 * tl.cdiv(columns, BLOCK_N))
    column_tile, row_tile = _divmod(within, tl.minimum(8, tl.cdiv(rows, BLOCK_M) - 8 * band))
    row = (8 * band + row_tile).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    k = tl.arange(0, BLOCK_K)
    x_tile = x + tl.minimum(row, rows - 1)[:, None] * x_stride + k[None, :]
    w_tile = weight + tl.minimum(column, columns - 1).to(tl.int64)[None, :] * weight_stride
    w_tile += k[:, None]
    wait_for_inputs(NEXT_STARTS_EARLY=False)

    sums = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, depth, BLOCK_K):
        xs = tl.load(x_tile + start, k[None, :] < depth - start, other=0.0)
        ws = tl.load(w_tile + start, k[:, None] < depth - start, other=0.0)
        sums = dot(xs, ws, sums)
    if bias is not None:
        sums += load_wide(bias + column, column < columns)[None, :]
    inside = (row < rows)[:, None] & (column < columns)[None, :]
    store_narrow(out + row[:, None] * out_stride + column[None, :], sums, inside)


@triton.jit
def _divmod(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return a // b, a % b
