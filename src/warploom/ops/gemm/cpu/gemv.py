"""The GEMV on the CPU, for up to a few rows. It streams each weight once, straight from its stored format.

A piece of work is four weight rows, which share their loads of x. Each comes from its own quarter of the matrix, so a
thread reads four sequential streams, with prefetches running ahead of each.
"""

from typing import Any

import numpy as np

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.cpu.operands import Steps, row_scale, rows_of, source_of, weight_scale
from warploom.primitives.cpu.vector import LANES, fma, load, prefetch_to_l1, splat, store, totals
from warploom.quant.cpu import (
    BLOCK_WEIGHTS,
    add_block,
    load_weights,
    permute,
    permuted_dtype,
    permuted_size,
    scales_at,
    size_in_bytes,
)
from warploom.quant.formats import BLOCK, CHUNK
from warploom.runtime.cpu.compiler import cpu_function, cpu_inline
from warploom.runtime.cpu.kernel import CpuKernel, Typed
from warploom.runtime.cpu.pointer import Pointer, pointer_like, stack_floats

_ROWS = 4
_AHEAD = 2048  # The fewest bytes between a load and the prefetches of its stream.
_LINE = 64
_FULL_PACE = 256
_ZERO: Any = np.float32(0)

Row = tuple[Pointer, int]  # Its weights, and where in `group_scales` its scales begin.
Lead = tuple[int, int]  # How far prefetches have come when a row of x begins, and their pace.


def launch(call: Gemm, limit: int, group_scales: Typed | None, inputs: tuple, operands: tuple) -> None:
    """Takes the groups of up to `limit` rows."""
    x, weight, out = call[:3]
    (groups, columns, _), rows, size_k = weight.shape, out.shape[0], x.shape[1]
    permuted, stride = None, 0
    if group_scales is not None and size_k >= BLOCK_WEIGHTS:
        dtype = permuted_dtype(x.dtype)
        stride = -(-size_k // BLOCK_WEIGHTS) * permuted_size(dtype)
        permuted = x.new_empty((rows, stride), dtype=dtype)
        _permute(
            groups, size_k * rows // max(groups, 1), limit, x, x.stride(0), call.sources, call.offsets, call.counts,
            rows, size_k, group_scales, permuted, stride
        )
    units = min(groups, rows) * -(-columns // _ROWS)
    _gemv(units, _ROWS * size_k, units, limit, permuted, stride, *inputs, *operands)


@CpuKernel
def _permute(
    first: int, last: int, limit: int, x: Pointer, x_stride: int, sources: Pointer | None, offsets: Pointer | None,
    counts: Pointer | None, rows: int, size_k: int, group_scales: Pointer, permuted: Pointer, stride: int
) -> None:
    """A unit is a group. A partial last block reaches back, with zeros for what came before."""
    padded, blocks = pointer_like(stack_floats(BLOCK_WEIGHTS), x), size_k // BLOCK_WEIGHTS
    for group in range(first, last):
        top, height = rows_of(group, offsets, counts, rows)
        for row in range(top, top + height * (height <= limit)):
            values, out = x + source_of(row, sources) * x_stride, permuted + row * stride
            for block in range(blocks):
                permute(values + block * BLOCK_WEIGHTS, out, block, group_scales)
            if size_k % BLOCK_WEIGHTS:
                start = size_k - BLOCK_WEIGHTS
                for k in range(0, BLOCK_WEIGHTS, LANES):
                    is_new = start + k >= blocks * BLOCK_WEIGHTS
                    store(padded, k, load(values, start + k) if is_new else splat(0.0))
                permute(padded, out, blocks, group_scales)


@CpuKernel
def _gemv(
    first: int, last: int, units: int, limit: int, permuted: Pointer | None, permuted_stride: int, x: Pointer,
    x_stride: int, sources: Pointer | None, x_scale: Pointer | None, x_steps: Steps, offsets: Pointer | None,
    counts: Pointer | None, groups: int, weight: Pointer, weight_strides: Steps, w_scale: Pointer | None,
    group_scales: Pointer | None, w_steps: Steps, bias: Pointer | None, out: Pointer, out_stride: int, rows: int,
    columns: int, size_k: int
) -> None:
    pieces, stride = (columns + _ROWS - 1) // _ROWS, weight_strides[1]
    span = max(size_k, 1)  # Columns that share their scales.
    if group_scales is None and (x_steps[1] or w_steps[2]):
        span = BLOCK
    work = 0
    for group in range(groups):
        work += pieces * (0 < rows_of(group, offsets, counts, rows)[1] <= limit)
    begin, end = first * work // units, last * work // units

    for group in range(groups):
        top, height = rows_of(group, offsets, counts, rows)
        if not 0 < height <= limit:
            continue
        matrix, origin = weight + group * weight_strides[0], group * w_steps[0]
        pace = _FULL_PACE // height  # Rows of x share the fetching of the next piece.
        for c0 in range(max(begin, 0), min(end, pieces)):
            # Past the end the first row is read again, and the same result stored again.
            c1 = c0 + pieces if c0 + pieces < columns else c0
            c2 = c0 + 2 * pieces if c0 + 2 * pieces < columns else c0
            c3 = c0 + 3 * pieces if c0 + 3 * pieces < columns else c0
            w0 = matrix + c0 * stride, origin + c0 * w_steps[1]
            w1 = matrix + c1 * stride, origin + c1 * w_steps[1]
            w2 = matrix + c2 * stride, origin + c2 * w_steps[1]
            w3 = matrix + c3 * stride, origin + c3 * w_steps[1]
            for row in range(top, top + height):
                source = source_of(row, sources)
                lead = (height - 1 + row - top) * size_k, pace
                xs, s0, s1, s2, s3, k = x + source * x_stride, _ZERO, _ZERO, _ZERO, _ZERO, 0
                if permuted is not None:
                    own = permuted + row * permuted_stride
                    s0, s1, s2, s3 = _dot4_permuted(own, size_k, group_scales, w0, w1, w2, w3, lead)
                while permuted is None and k < size_k:
                    stop = min(k + span, size_k)
                    p0, p1, p2, p3 = _dot4(xs, k, stop, group_scales, w0, w1, w2, w3, lead)
                    scale = row_scale(x_scale, x_steps, source, k)
                    s0 += p0 * scale * weight_scale(w_scale, w_steps, group, c0, k)
                    s1 += p1 * scale * weight_scale(w_scale, w_steps, group, c1, k)
                    s2 += p2 * scale * weight_scale(w_scale, w_steps, group, c2, k)
                    s3 += p3 * scale * weight_scale(w_scale, w_steps, group, c3, k)
                    k += span
                if bias is not None:
                    shifts = bias + group * columns
                    s0, s1, s2, s3 = s0 + shifts[c0], s1 + shifts[c1], s2 + shifts[c2], s3 + shifts[c3]
                results = out + row * out_stride
                results[c0], results[c1], results[c2], results[c3] = s0, s1, s2, s3
        begin, end = begin - pieces, end - pieces


@cpu_inline
def _dot4(
    x: Pointer, start: int, end: int, group_scales: Pointer | None, w0: Row, w1: Row, w2: Row, w3: Row, lead: Lead
) -> tuple[float, float, float, float]:
    """The products of x[start:end] with four rows."""
    s0 = s1 = s2 = s3 = splat(0.0)
    for chunk in range(start // CHUNK, end // CHUNK):
        _prefetch(w0, w1, w2, w3, _ahead(lead, chunk * CHUNK), CHUNK)
        for part in range(CHUNK // LANES):
            xs = load(x, chunk * CHUNK + part * LANES)
            s0 = fma(load_weights(w0[0], group_scales, w0[1], chunk, part), xs, s0)
            s1 = fma(load_weights(w1[0], group_scales, w1[1], chunk, part), xs, s1)
            s2 = fma(load_weights(w2[0], group_scales, w2[1], chunk, part), xs, s2)
            s3 = fma(load_weights(w3[0], group_scales, w3[1], chunk, part), xs, s3)
    t0, t1, t2, t3 = totals(s0, s1, s2, s3)
    if group_scales is not None or end % CHUNK == 0:
        return t0, t1, t2, t3
    t0, t1 = t0 + _dot_of_rest(x, w0[0], end), t1 + _dot_of_rest(x, w1[0], end)
    return t0, t1, t2 + _dot_of_rest(x, w2[0], end), t3 + _dot_of_rest(x, w3[0], end)


@cpu_inline
def _dot4_permuted(x: Pointer, size_k: int, group_scales: Pointer, w0: Row, w1: Row, w2: Row, w3: Row,
                   lead: Lead) -> tuple[float, float, float, float]:
    s0 = s1 = s2 = s3 = splat(0.0)
    for block in range((size_k + BLOCK_WEIGHTS - 1) // BLOCK_WEIGHTS):
        k = min(block * BLOCK_WEIGHTS, size_k - BLOCK_WEIGHTS)
        at, own = k // 2, scales_at(group_scales, k)
        ahead = _ahead(lead, k)
        _prefetch(w0, w1, w2, w3, ahead, BLOCK_WEIGHTS)
        for row in (w0, w1, w2, w3):
            prefetch_to_l1(scales_at(group_scales + row[1], 2 * _AHEAD + ahead), 0)
        s0 = add_block(s0, x, block, w0[0] + at, own + w0[1])
        s1 = add_block(s1, x, block, w1[0] + at, own + w1[1])
        s2 = add_block(s2, x, block, w2[0] + at, own + w2[1])
        s3 = add_block(s3, x, block, w3[0] + at, own + w3[1])
    return totals(s0, s1, s2, s3)


@cpu_inline
def _ahead(lead: Lead, k: int) -> int:
    """The weight that prefetches have reached at column k. For a lone row of x that is k."""
    return (lead[0] + k) * lead[1] // _FULL_PACE


@cpu_inline
def _prefetch(w0: Row, w1: Row, w2: Row, w3: Row, k: int, count: int) -> None:
    """`count` weights of each stream, from `_AHEAD` bytes past its weight k."""
    for line in range((size_in_bytes(w0[0], count) + _LINE - 1) // _LINE):
        at = _AHEAD + size_in_bytes(w0[0], k) + line * _LINE
        prefetch_to_l1(w0[0], at)
        prefetch_to_l1(w1[0], at)
        prefetch_to_l1(w2[0], at)
        prefetch_to_l1(w3[0], at)


@cpu_function
def _dot_of_rest(x: Pointer, row: Pointer, end: int) -> float:
    """Of what follows the last whole chunk."""
    result = _ZERO
    for k in range(end - end % CHUNK, end):
        result += np.float32(row[k]) * x[k]
    return result
