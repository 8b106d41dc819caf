"""The GEMM in Triton. A program computes one tile of one group.

The grid is the most tiles that any sizes could make. A program finds its group from the sizes on the device, and ends
at once if there is none. With FP8 weights a step of the sum lies within one block of scales, and is scaled and added in
float32. So all forms of scale share one kernel, and the narrow accumulator of FP8 tensor cores never holds more than
128 products.

int8 and 4-bit weights are the left operand, which tensor cores take from registers. So they pass through shared memory
as they are stored, and become floats only on their way into the product. The scales of int8 in groups apply to a
step's sum, as FP8's do.
"""

import triton
import triton.language as tl

from warploom.ops.gemm.call import Gemm, row_steps, weight_steps
from warploom.ops.gemm.select import TritonGemm
from warploom.primitives.gpu.activation import activate, divisor_for
from warploom.primitives.gpu.arithmetic import (
    FP8_MAX,
    divide,
    dot,
    load_wide,
    magnitude,
    pinned,
    scale_for,
    store_narrow,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.quant.formats import BLOCK, INT8_GROUPS
from warploom.quant.gpu import load_weights, nibbles_of
from warploom.runtime.checks import FP8
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK = tl.constexpr(BLOCK)
_GROUPS_AT_ONCE = tl.constexpr(256)
_BAND = tl.constexpr(8)


def launch(call: Gemm, config: TritonGemm) -> None:
    (x, weight, _, offsets), tile = call[:4], config.tile
    out = call.out if config.splits else call.out[None]
    (groups, height, _), (splits, rows, columns) = weight.shape, out.shape
    out_scale, computes = call.out_scale, call.computes_scale
    block_n = tile.columns // (2 if call.gated and weight.is_floating_point() else 1)
    block_k, int8_groups = tile.k_bytes // x.itemsize, call.format is INT8_GROUPS
    row_tiles = (rows + min(groups, rows) * (tile.rows - 1)) // tile.rows
    _triton_gemm(
        (row_tiles * triton.cdiv(columns, block_n), splits), x, x.stride(0), call.sources, call.x_scale,
        row_steps(call.x_scale), weight, 0 if offsets is None else weight.stride(0), weight.stride(1), call.w_scale,
        weight_steps(call.w_scale, height), call.bias, out[0], out.stride(1), out_scale,
        row_steps(out_scale if computes else None), offsets, call.counts, groups, rows, columns, x.shape[1],
        FORMAT=nibbles_of(call.format), INT8_GROUPS=int8_groups, GATED=call.gated, ACTIVATION=call.activation,
        COMPUTES_SCALE=computes, BLOCK_M=tile.rows, BLOCK_N=block_n,
        BLOCK_K=min(block_k, BLOCK) if weight.dtype == FP8 or int8_groups else block_k, num_warps=tile.warps,
        num_stages=tile.stages
    )


@gpu_kernel(
    "sources", "x_scale", "x_steps", "w_scale", "w_steps", "out_scale", "out_steps", "offsets", "counts", "groups",
    "rows"
)
def _triton_gemm(
    x: tl.tensor, x_stride: tl.tensor, sources: tl.tensor | None, x_scale: tl.tensor | None, x_steps: tl.tuple,
    weight: tl.tensor, group_stride: tl.tensor, weight_stride: tl.tensor, w_scale: tl.tensor | None, w_steps: tl.tuple,
    bias: tl.tensor | None, out: tl.tensor, out_stride: tl.tensor, out_scale: tl.tensor | None, out_steps: tl.tuple,
    offsets: tl.tensor | None, counts: tl.tensor | None, groups: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    size_k: tl.tensor, FORMAT: tl.constexpr, INT8_GROUPS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    COMPUTES_SCALE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    """`columns` is out's width. A gated GEMM's up rows lie that far behind their gate rows."""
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
        if bias is not None:
            bias += group.to(tl.int64) * columns * (1 + GATED)

    row_tile, column_tile = _swizzle(tile, tl.cdiv(size, BLOCK_M), column_tiles)
    within = row_tile.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    column = column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
    # Past an edge the last row or column is read again, so loads need a mask only along K.
    x_row, w_row = top + tl.minimum(within, size - 1), tl.minimum(column, columns - 1).to(tl.int64)
    if sources is not None:
        x_row = tl.load(sources + x_row).to(tl.int64)
    x_rows, up_row = x + x_row * x_stride, columns + w_row
    if weight.dtype.element_ty.is_int():
        acc, up_acc = _integer_mainloop(
            x_rows, weight, weight_stride, w_scale, w_steps[1], w_row, up_row, size_k, FORMAT, INT8_GROUPS, GATED,
            BLOCK_K
        )
        out += tl.program_id(1).to(tl.int64) * rows * out_stride
    else:
        acc, up_acc = _float_mainloop(
            x_rows, x_row, x_scale, x_steps, weight, weight_stride, w_scale, w_steps, w_row, up_row, size_k, GATED,
            BLOCK_K
        )

    if bias is not None:
        acc += load_wide(bias + w_row, w_row < columns)[None, :]
        if GATED:
            up_acc += load_wide(bias + up_row, w_row < columns)[None, :]
    if GATED:
        acc = activate(acc, up_acc, ACTIVATION)
    row = top + within
    if COMPUTES_SCALE:
        scale = scale_for(tl.max(magnitude(acc), 1), FP8_MAX)
        place = row * out_steps[0] + column_tile.to(tl.int64) * out_steps[1]
        tl.store(out_scale + place, scale, within < size)
        acc = divide(acc, divisor_for(scale, ACTIVATION)[:, None])
    elif out_scale is not None:
        acc = divide(acc, tl.load(out_scale))
    inside = (within < size)[:, None] & (column < columns)[None, :]
    store_narrow(out + row[:, None] * out_stride + column[None, :], acc, inside)


@triton.jit
def _integer_mainloop(
    x_rows: tl.tensor, weight: tl.tensor, weight_stride: tl.tensor, scale: tl.tensor, scale_stride: tl.tensor,
    w_row: tl.tensor, up_row: tl.tensor, size_k: tl.tensor, FORMAT: tl.constexpr, INT8_GROUPS: tl.constexpr,
    GATED: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`[x rows, weight rows]` at `w_row` and `up_row`. The grid's second axis splits K."""
    k_span = tl.cdiv(tl.cdiv(size_k, BLOCK_K), tl.num_programs(1)) * BLOCK_K
    first = tl.program_id(1) * k_span
    k = tl.arange(0, BLOCK_K)[:, None]
    w_rows, up_rows = weight + w_row * weight_stride, weight + up_row * weight_stride
    w_scales, up_scales = scale + w_row * scale_stride, scale + up_row * scale_stride

    acc = tl.zeros([w_row.shape[0], x_rows.shape[0]], tl.float32)
    up_acc = tl.zeros_like(acc)
    # Even an empty split takes a step. A way round the loop would make ptxas serialise `wgmma`.
    end = tl.maximum(tl.minimum(first + k_span, size_k), first + 1)
    tl.assume(end > first)
    for start in range(first, end, BLOCK_K):
        start = tl.multiple_of(start, BLOCK_K)
        xs = tl.load(x_rows[None, :] + k + start, k < size_k - start, other=0.0)
        acc = _add_step(acc, xs, w_rows, w_scales, start, size_k, FORMAT, INT8_GROUPS)
        if GATED:
            up_acc = pinned(_add_step(up_acc, xs, up_rows, up_scales, start, size_k, FORMAT, INT8_GROUPS))
        # Left under way, `wgmma` reads registers that the next step reuses (Triton's issue 9433).
        acc = pinned(acc)

    if weight.dtype.element_ty == tl.int8 and not INT8_GROUPS:
        acc *= tl.load(w_scales)[:, None]
        if GATED:
            up_acc *= tl.load(up_scales)[:, None]
    return tl.trans(acc), tl.trans(up_acc)


@triton.jit
def _add_step(
    acc: tl.tensor, xs: tl.tensor, rows: tl.tensor, scales: tl.tensor, start: tl.tensor, size_k: tl.tensor,
    FORMAT: tl.constexpr, INT8_GROUPS: tl.constexpr
) -> tl.tensor:
    ws = load_weights(rows, scales, start, size_k, xs.dtype, xs.shape[0], FORMAT)
    if INT8_GROUPS:
        k = start + tl.zeros(scales.shape, tl.int32)
        scale = tl.load(scales + k // _BLOCK, k < size_k, other=0.0)
        return acc + dot(ws, xs, tl.zeros_like(acc)) * scale[:, None]
    else:
        return dot(ws, xs, acc)


@triton.jit
def _float_mainloop(
    x_rows: tl.tensor, x_row: tl.tensor, x_scale: tl.tensor | None, x_steps: tl.tuple, weight: tl.tensor,
    weight_stride: tl.tensor, w_scale: tl.tensor | None, w_steps: tl.tuple, w_row: tl.tensor, up_row: tl.tensor,
    size_k: tl.tensor, GATED: tl.constexpr, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    k = tl.arange(0, BLOCK_K)
    x_tile = x_rows[:, None] + k[None, :]
    w_tile = weight + w_row[None, :] * weight_stride + k[:, None]
    up_tile = weight + up_row[None, :] * weight_stride + k[:, None]

    acc = tl.zeros([x_row.shape[0], w_row.shape[0]], tl.float32)
    up_acc = tl.zeros_like(acc)
    for start in range(0, size_k, BLOCK_K):
        xs = tl.load(x_tile + start, k[None, :] < size_k - start, other=0.0)
        ws = tl.load(w_tile + start, k[:, None] < size_k - start, other=0.0)
        block = tl.cast(start, tl.int64) // _BLOCK
        row_scale = tl.full(x_row.shape, 1.0, tl.float32)
        if x_scale is not None:
            row_scale = tl.load(x_scale + x_row * x_steps[0] + block * x_steps[1])
        acc = _accumulate(acc, xs, ws, row_scale, w_scale, w_steps, w_row, block)
        if GATED:
            ws = tl.load(up_tile + start, k[:, None] < size_k - start, other=0.0)
            up_acc = _accumulate(up_acc, xs, ws, row_scale, w_scale, w_steps, up_row, block)
    return acc, up_acc


@triton.jit
def _accumulate(
    acc: tl.tensor, xs: tl.tensor, ws: tl.tensor, row_scale: tl.tensor, w_scale: tl.tensor | None, w_steps: tl.tuple,
    w_row: tl.tensor, block: tl.tensor
) -> tl.tensor:
    """acc + xs @ ws, in real values."""
    if ws.dtype == tl.float8e4nv:
        scale = row_scale[:, None]
        if w_scale is not None:
            place = (w_row >> w_steps[3]) * w_steps[1] + block * w_steps[2]
            scale *= tl.load(w_scale + place)[None, :]
        return acc + dot(xs, ws, tl.zeros_like(acc)) * scale
    else:
        return dot(xs, ws, acc)


@triton.jit
def _sizes(offsets: tl.tensor, counts: tl.tensor | None, group: tl.tensor, groups: tl.tensor) -> tl.tensor:
    """The rows that these groups use, and 0 past the last group."""
    exists = group < groups
    if counts is None:
        sizes = tl.load(offsets + group + 1, exists, 0) - tl.load(offsets + group, exists, 0)
    else:
        sizes = tl.load(counts + group, exists, 0)
    return sizes.to(tl.int32)


@triton.jit
def _find_group(
    row_tile: tl.tensor, offsets: tl.tensor, counts: tl.tensor | None, groups: tl.tensor, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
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
def _swizzle(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles walk down bands of row tiles, so that those that run together share their L2 lines."""
    band, within = tile // (column_tiles * _BAND), tile % (column_tiles * _BAND)
    height = tl.minimum(_BAND, row_tiles - band * _BAND)
    return band * _BAND + within % height, within // height
