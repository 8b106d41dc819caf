"""The split-K reduction of every GEMM kernel: adds the partials up in a fixed order, and applies the epilogue."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.select import Config
from warploom.primitives.gpu.activation import activate, divisor_for
from warploom.primitives.gpu.arithmetic import FP8_MAX, divide, load_wide, magnitude, scale_for, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


def reduce(call: Gemm, partials: Tensor, config: Config) -> None:
    """`partials` is float32 `[splits, M, N]`, contiguous, and already scaled."""
    (rows, width), groups, scale = call.out.shape, call.weight.shape[0], call.out_scale
    block_m, block_n = config.REDUCTION_TILE
    _reduce_split_k(
        (triton.cdiv(rows, block_m) * triton.cdiv(width, block_n),),
        partials, partials.shape[0], rows, width, call.offsets, call.counts, groups, call.bias, scale, call.out,
        call.out.stride(0), GROUPS=max(triton.next_power_of_2(groups), 32), GATED=call.gated,
        ACTIVATION=call.activation, COMPUTES_SCALE=call.computes_scale, MAX_SPLITS=config.MAX_SPLITS, BLOCK_M=block_m,
        BLOCK_N=block_n
    )


@gpu_kernel("splits", "rows", "offsets", "counts", "groups", "bias", "scale")
def _reduce_split_k(
    partials: tl.tensor, splits: tl.tensor, rows: tl.tensor, width: tl.tensor, offsets: tl.tensor | None,
    counts: tl.tensor | None, groups: tl.tensor, bias: tl.tensor | None, scale: tl.tensor | None, out: tl.tensor,
    out_stride: tl.tensor, GROUPS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr,
    COMPUTES_SCALE: tl.constexpr, MAX_SPLITS: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    blocks = tl.cdiv(width, BLOCK_N)
    band, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = (band.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (block * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    height = 2 * width if GATED else width
    pdl_sync()

    is_row = row < rows
    if offsets is not None:
        group = tl.arange(0, GROUPS)[None, :]
        start = tl.load(offsets + group, group < groups, other=0)
        if counts is None:
            end = tl.load(offsets + group + 1, group < groups, other=0)
        else:
            end = start + tl.load(counts + group, group < groups, other=0)
        is_row &= tl.sum(((start <= row) & (row < end)).to(tl.int32), 1)[:, None] > 0
    inside = is_row & (column < width)
    split_stride = rows.to(tl.int64) * height
    results = _sum_partials(partials + row * height + column, split_stride, splits, inside, MAX_SPLITS)
    if bias is not None:
        results += load_wide(bias + column, column < width)
    if GATED:
        up = _sum_partials(partials + row * height + width + column, split_stride, splits, inside, MAX_SPLITS)
        if bias is not None:
            up += load_wide(bias + width + column, column < width)
        results = activate(results, up, ACTIVATION)
    if COMPUTES_SCALE:
        computed = scale_for(tl.max(magnitude(results), 1)[:, None], FP8_MAX)
        tl.store(scale + row * blocks + block, computed, is_row)
        results = divide(results, divisor_for(computed, ACTIVATION))
    elif scale is not None:
        results = divide(results, tl.load(scale + tl.arange(0, 1))[:, None])
    store_narrow(out + row * out_stride + column, results, inside)


@triton.jit
def _sum_partials(
    first: tl.tensor, split_stride: tl.tensor, splits: tl.tensor, mask: tl.tensor, MAX_SPLITS: tl.constexpr
) -> tl.tensor:
    total = tl.load(first, mask, other=0.0)
    splits = tl.broadcast_to(splits, mask.shape)  # The interpreter cannot broadcast the scalar comparison below.
    for split in tl.static_range(1, MAX_SPLITS):  # Unrolled, so that all are in flight together.
        total += tl.load(first + split * split_stride, mask & (split < splits), other=0.0)
    return total
