"""The skinny GEMM on the CPU, for the few rows of a step that verifies drafts.

It streams four weight rows as the GEMV does, and so needs no transposing. But each register of weights meets several
rows of x, in a tile of dot products, and quantised weights are unpacked once for all rows. Meanwhile the next four rows
are fetched, at the pace of the arithmetic.
"""

from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warploom.ops.gemm.call import Gemm, weight_steps
from warploom.ops.gemm.cpu.operands import Steps, weight_scale
from warploom.ops.gemm.cpu.tiled import has_nibbles, takes_pairs
from warploom.primitives.cpu.tiles import HAS_PAIRS, add_pairs, store_steps
from warploom.primitives.cpu.vector import LANES, REGISTER_LANES, add_lanes, emit_prefetch, join, multiply_add
from warploom.quant.cpu import load_weights, size_in_bytes
from warploom.quant.formats import CHUNK
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import F32, I64, Pointer, load_as, pointer_like, stack_floats, store_as, widen

_LEAST_ROWS, _MOST_ROWS = 3, 32
_LEAST_WEIGHTS = 2**16  # Fewer take microseconds in any kernel, which is not worth compiling another.
_COLUMNS = 4
_ROWS = REGISTER_LANES // _COLUMNS  # A tile's sums take half of the registers, and its totals fill one.
_SLAB = 512  # Of each weight row. On Zen 5, eight rows of x take up to 1.4 times as long with 2,048.
_SLABS_SIZE, _SUMS_SIZE = _COLUMNS * _SLAB, _COLUMNS * _MOST_ROWS
_AHEAD = 2048  # The fewest bytes between a load and the prefetches of its stream.
_TO_L1 = 3  # As LLVM counts a prefetch's locality.
_FLOATS = ir.VectorType(F32, REGISTER_LANES)


def takes(call: Gemm) -> bool:
    """One matrix, whose scales are unpacked with it or can wait for the sum."""
    is_plain = call.offsets is None and call.sources is None and call.x_scale is None
    has_blocks = not has_nibbles(call) and weight_steps(call.w_scale, 0)[2]
    fits = _LEAST_ROWS <= len(call.out) <= _MOST_ROWS and call.x.shape[1] % CHUNK == 0
    return is_plain and not has_blocks and fits and call.weight.numel() >= _LEAST_WEIGHTS


def launch(call: Gemm, operands: tuple) -> None:
    x, weight = call[:2]
    dtype = torch.bfloat16 if takes_pairs(call) else torch.float32
    unpacked = x.new_empty(0, dtype=dtype) if has_nibbles(call) or weight.dtype != dtype != torch.float32 else None
    _skinny(
        -(-weight.shape[1] // _COLUMNS), _COLUMNS * x.shape[1] * 2, unpacked is None or None, unpacked, x, x.stride(0),
        *operands[3:]
    )


@CpuKernel
def _skinny(
    first: int, last: int, as_stored: bool | None, unpacked: Pointer | None, x: Pointer, x_stride: int, weight: Pointer,
    weight_strides: Steps, w_scale: Pointer | None, group_scales: Pointer | None, w_steps: Steps, bias: Pointer | None,
    out: Pointer, out_stride: int, rows: int, columns: int, size_k: int
) -> None:
    """A unit is a weight row from each quarter of the matrix.

    Either `as_stored` or `unpacked` is None. The second only gives the dtype to unpack weights to.
    """
    slabs, sums = stack_floats(_SLABS_SIZE), stack_floats(_SUMS_SIZE)
    pieces, stride, tiles = -(-columns // _COLUMNS), weight_strides[1], -(-rows // _ROWS)
    for c0 in range(first, last):
        # Past the end the first row is read again, and the same result stored again.
        c1 = c0 + pieces if c0 + pieces < columns else c0
        c2 = c0 + 2 * pieces if c0 + 2 * pieces < columns else c0
        c3 = c0 + 3 * pieces if c0 + 3 * pieces < columns else c0
        own = c0, c1, c2, c3
        streams = weight + c0 * stride, weight + c1 * stride, weight + c2 * stride, weight + c3 * stride
        for at in range(tiles * REGISTER_LANES):
            sums[at] = 0.0
        for k in range(0, size_k, _SLAB):
            count = min(_SLAB, size_k - k)
            fetched = streams, _AHEAD + size_in_bytes(
                weight, k + (count if unpacked is not None else count - count // tiles)
            ), size_in_bytes(weight, count)
            if as_stored is not None:
                stored = streams[0] + k, streams[1] + k, streams[2] + k, streams[3] + k
                _add_slab(stored, x + k, x_stride, rows, count, sums, *fetched)
            if unpacked is not None:
                slab = pointer_like(slabs, unpacked)
                real = slab, slab + count, slab + 2 * count, slab + 3 * count
                for index in range(_COLUMNS):
                    _unpack(streams[index], group_scales, own[index] * w_steps[1], k, count, real[index])
                _add_slab(real, x + k, x_stride, rows, count, sums, *fetched)
        for index in range(_COLUMNS):
            scale = weight_scale(w_scale, w_steps, 0, own[index], 0)
            for row in range(rows):
                result = sums[row * _COLUMNS + index] * scale
                if bias is not None:
                    result += bias[own[index]]
                out[row * out_stride + own[index]] = result


@cpu_function
def _unpack(row: Pointer, group_scales: Pointer | None, origin: int, start: int, count: int, out: Pointer) -> None:
    for chunk in range(count // CHUNK):
        for part in range(CHUNK // LANES):
            values = load_weights(row, group_scales, origin, start // CHUNK + chunk, part)
            store_steps(out, chunk * CHUNK + part * LANES, values)


@cpu_function
def _add_slab(
    weights: tuple, x: Pointer, stride: int, rows: int, count: int, sums: Pointer, streams: tuple, ahead: int, size: int
) -> None:
    """Its tiles share the fetching of `size` bytes of each stream."""
    tiles = -(-rows // _ROWS)
    for tile in range(tiles):
        top, share = tile * _ROWS, size // tiles
        _add_tile(
            weights, x + top * stride, stride, rows - top, count, sums + top * _COLUMNS, streams, ahead + tile * share,
            share
        )


@intrinsic
def _add_tile(
    _context: Any, weights: Any, x: Any, stride: Any, rows: Any, count: Any, totals: Any, streams: Any, ahead: Any,
    share: Any
) -> Any:
    """totals[_ROWS, _COLUMNS] += the products of `count` values. Past x's `rows`, its first is read again.

    On the way it prefetches `share` bytes of each stream, from byte `ahead` on.
    """
    in_pairs = HAS_PAIRS and weights.dtype.element == x.element == torch.bfloat16
    width = REGISTER_LANES * (1 + in_pairs)

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        def load(kind: Pointer, pointer: ir.Value, at: ir.Value) -> ir.Value:
            stored = load_as(builder, pointer, at, ir.VectorType(kind.stored, width))
            return builder.bitcast(stored, _FLOATS) if in_pairs else widen(builder, stored, kind.element)

        _, first, stride, rows, count, totals, _, ahead, share = args
        own, streams = (cgutils.unpack_tuple(builder, each) for each in (args[0], args[6]))
        heights = (builder.select(builder.icmp_signed("<", I64(row), rows), I64(row), I64(0)) for row in range(_ROWS))
        xs = [builder.gep(first, [builder.mul(height, stride)]) for height in heights]
        sums = [cgutils.alloca_once_value(builder, _FLOATS(None)) for _ in range(REGISTER_LANES)]
        steps = builder.udiv(count, I64(width))
        pace = builder.udiv(builder.shl(share, I64(8)), steps)  # In 256ths of a byte.
        with cgutils.for_range(builder, steps) as loop:
            at = builder.mul(loop.index, I64(width))
            for stream in streams:
                emit_prefetch(
                    builder, stream, builder.add(ahead, builder.lshr(builder.mul(loop.index, pace), I64(8))), _TO_L1
                )
            columns = [load(weights.dtype, each, at) for each in own]
            for row, values in enumerate(load(x, each, at) for each in xs):
                for total, column in zip(sums[row * _COLUMNS:], columns, strict=False):
                    old = builder.load(total)
                    new = add_pairs(builder, old, column,
                                    values) if in_pairs else multiply_add(builder, column, values, old)
                    builder.store(new, total)
        added = add_lanes(builder, [join(builder, builder.load(total), _FLOATS(-0.0)) for total in sums])
        store_as(builder, totals, I64(0), builder.fadd(added, load_as(builder, totals, I64(0), _FLOATS)))
        return context.get_dummy_value()

    return types.none(weights, x, *[types.int64] * 3, totals, streams, types.int64, types.int64), emit
