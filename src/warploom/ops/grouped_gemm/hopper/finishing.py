"""Adds up the parts of a product whose K was split, in a fixed order, and makes its results."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.grouped_gemm.product import Product
from warploom.primitives.gpu.arithmetic import (
    FP8_MAX,
    divide,
    load_wide,
    magnitude,
    scale_for,
    store_narrow,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

MAX_SPLITS = tl.constexpr(8)
_ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(128)


def launch(product: Product, parts: Tensor) -> None:
    """`parts` is float32 `[splits, M, N]`, contiguous, and already scaled."""
    (rows, width), groups, scale = product.out.shape, product.weight.shape[0], product.out_scale
    _finish(
        (triton.cdiv(rows, _ROWS.value) * triton.cdiv(width, _COLUMNS.value),), parts,
        parts.shape[0], rows, width, product.offsets, product.counts, groups, product.bias, scale,
        product.out, product.out.stride(0), GROUPS=max(triton.next_power_of_2(groups), 32),
        GATED=product.gated, COMPUTES_SCALE=product.computes_scale,
    )  # fmt: skip


@gpu_kernel("splits", "rows", "offsets", "counts", "groups", "bias", "scale")
def _finish(
    parts: tl.tensor, splits: tl.tensor, rows: tl.tensor, width: tl.tensor,
    offsets: tl.tensor | None, counts: tl.tensor | None, groups: tl.tensor, bias: tl.tensor | None,
    scale: tl.tensor | None, out: tl.tensor, out_stride: tl.tensor, GROUPS: tl.constexpr,
    GATED: tl.constexpr, COMPUTES_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(width, _COLUMNS)
    band, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    row = (band.to(tl.int64) * _ROWS + tl.arange(0, _ROWS))[:, None]
    column = (block * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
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
    apart = rows.to(tl.int64) * height
    results = _add_parts(parts + row * height + column, apart, splits, inside)
    if GATED:
        up = _add_parts(parts + row * height + width + column, apart, splits, inside)
        results *= tl.sigmoid(results) * up
    elif bias is not None:
        results += load_wide(bias + column, column < width)
    if COMPUTES_SCALE:
        divisor = scale_for(tl.max(magnitude(results), 1)[:, None], FP8_MAX)
        tl.store(scale + row * blocks + block, divisor, is_row)
        results = divide(results, divisor)
    elif scale is not None:
        results = divide(results, tl.load(scale + tl.arange(0, 1))[:, None])
    store_narrow(out + row * out_stride + column, results, inside)


@triton.jit
def _add_parts(first: tl.tensor, apart: tl.tensor, splits: tl.tensor, mask: tl.tensor) -> tl.tensor:
    total = tl.load(first, mask, other=0.0)
    for split in tl.static_range(1, MAX_SPLITS):  # Unrolled, so that all are in flight together.
        total += tl.load(first + split * apart, mask & (split < splits), other=0.0)
    return total
