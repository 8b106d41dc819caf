"""The epilogue of `sm90_gemm`: a consumer's accumulator is scaled, activated, quantised and written out."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from warploom.ops.gemm import select
from warploom.ops.gemm.tile_scheduler import WGMMA_M, Sizes, Tile, origin
from warploom.primitives.gpu.activation import activate, divisor_for
from warploom.primitives.gpu.arithmetic import FP8_MAX, MIN_SCALE
from warploom.primitives.gpu.layouts import View
from warploom.runtime.renames import barrier, tma_store

PANEL = gl.constexpr(select.PANEL)  # Weight rows that are copied together, and share a block scale.


class Epilogue(NamedTuple):
    """What is applied to the accumulator. Each may be None."""

    row_scale: Any  # Of the weights' rows.
    bias: Any
    bias_stride: Any  # If each group has a bias of its own.
    out_scale: Any


class Place(NamedTuple):
    """A consumer's rows from `begin` up to `end` are those of the output's rows from `row + begin` on."""

    row: Any
    begin: Any
    end: Any
    column: Any
    group: Any


@gluon.jit
def run_epilogue(
    staging: gl.base_value, out: View, boxes: tma.tensor_descriptor | None, epilogue: Epilogue, sizes: Sizes,
    tile: Tile, acc: gl.tuple, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    start = tile.row + CONSUMER * WGMMA_M
    row = origin(start, sizes, TRAITS)
    place = Place(row, start - row, tile.row + tile.rows - row, tile.column, tile.group)
    if TRAITS.gated:
        gate = _scale_and_shift(epilogue, sizes, place, acc[0], place.column, 0)
        up = _scale_and_shift(epilogue, sizes, place, acc[1], place.column, sizes.width)
        ACTIVATION: gl.constexpr = TRAITS.activation
        results = activate(gate, up, ACTIVATION)
        if epilogue.out_scale is not None:
            results = _quantize(epilogue.out_scale, sizes, place, results, TRAITS)
        _store_panel(staging, out, boxes, sizes, place, results, place.column, CONSUMER)
    else:
        for panel in gl.static_range(len(acc)):
            column = place.column + panel * PANEL
            results = _scale_and_shift(epilogue, sizes, place, acc[panel], column, 0)
            _store_panel(staging, out, boxes, sizes, place, results, column, CONSUMER)


@gluon.jit
def _scale_and_shift(
    epilogue: Epilogue, sizes: Sizes, place: Place, acc: gl.tensor, first: gl.tensor, offset: gl.tensor
) -> gl.tensor:
    """Applies the scale and the bias of the weights' row `offset + column` to each column."""
    column = first + gl.arange(0, PANEL, gl.SliceLayout(0, acc.type.layout))
    row = offset + gl.minimum(column, sizes.width - 1)
    if epilogue.row_scale is not None:
        scales = epilogue.row_scale.pointer + place.group.to(gl.int64) * epilogue.row_scale.strides[0]
        acc *= gl.load(scales + row.to(gl.int64) * epilogue.row_scale.strides[1])[None, :]
    if epilogue.bias is not None:
        if epilogue.bias_stride is not None:
            row += place.group * epilogue.bias_stride
        acc += gl.load(epilogue.bias + row, column < sizes.width, 0.0).to(gl.float32)[None, :]
    return acc


@gluon.jit
def _quantize(scale: View, sizes: Sizes, place: Place, values: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    if TRAITS.computes_scale:
        layout: gl.constexpr = values.type.layout
        row = gl.arange(0, WGMMA_M, gl.SliceLayout(1, layout))
        # Past the end, `up` is 0, and so is the value, unless it is NaN, which does not count.
        largest = gl.maximum(gl.max(gl.abs(values), 1), 0.0)
        scales = gl.maximum(gl.div_rn(largest, FP8_MAX), MIN_SCALE)
        inside = (place.begin <= row) & (row < place.end)
        pointers = scale.pointer + (place.row + row).to(gl.int64) * scale.strides[0]
        gl.store(pointers + place.column // PANEL * scale.strides[1], scales, inside)
        ACTIVATION: gl.constexpr = TRAITS.activation
        return values * gl.div_rn(1.0, divisor_for(scales, ACTIVATION))[:, None]
    else:
        return values * gl.div_rn(1.0, gl.load(scale.pointer))


@gluon.jit
def _store_panel(
    staging: gl.base_value, out: View, boxes: tma.tensor_descriptor | None, sizes: Sizes, place: Place,
    values: gl.tensor, column: gl.tensor, CONSUMER: gl.constexpr
) -> None:
    results = values.to(out.pointer.dtype.element_ty)
    if boxes is None:
        _write(out, sizes, place, results, column)
    else:
        staged = staging.index(CONSUMER)
        tma.store_wait(0)  # The last copy may still be reading this memory,
        barrier()  # and only one thread has waited.
        staged.store(results)
        fence_async_shared()  # TMA must see that store,
        barrier()  # from every warp.
        if (place.begin == 0) & (place.end >= WGMMA_M):
            tma_store(boxes, [place.row, column], staged)
        else:  # TMA would write over other groups' rows.
            VECTOR: gl.constexpr = 128 // results.dtype.primitive_bitwidth
            LANES: gl.constexpr = PANEL // VECTOR
            layout: gl.constexpr = gl.BlockedLayout([1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0])
            for top in gl.static_range(0, WGMMA_M, 16):
                if (place.begin < top + 16) & (top < place.end):
                    rest = Place(place.row + top, place.begin - top, place.end - top, 0, 0)
                    _write(out, sizes, rest, staged.slice(top, 16).load(layout), column)


@gluon.jit
def _write(out: View, sizes: Sizes, place: Place, results: gl.tensor, first: gl.tensor) -> None:
    layout: gl.constexpr = results.type.layout
    row = gl.arange(0, results.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.multiple_of(first, PANEL) + gl.arange(0, PANEL, gl.SliceLayout(0, layout))[None, :]
    start = (place.row + row).to(gl.int64) * out.strides[0]
    inside = (place.begin <= row) & (row < place.end) & (column < sizes.width)
    gl.store(out.pointer + start + column, results, inside)
