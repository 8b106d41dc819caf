"""How half a tile's sums become its results, and are written out."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from warploom.ops.grouped_gemm.hopper.operands import HALF_ROWS, PANEL, Finish, Sizes, Stages
from warploom.ops.grouped_gemm.hopper.tiles import Tile, origin
from warploom.primitives.gpu.arithmetic import FP8_MAX, LOG2_E, MIN_SCALE
from warploom.primitives.gpu.layouts import View
from warploom.runtime.renames import barrier, tma_store


class Half(NamedTuple):
    """Its sums from `begin` up to `end` are those of the output's rows from `row + begin` on."""

    row: Any
    begin: Any
    end: Any
    column: Any
    group: Any
    split: Any


@gluon.jit
def store_half(
    stages: Stages, out: View, boxes: tma.tensor_descriptor | None, finish: Finish, sizes: Sizes,
    tile: Tile, sums: gl.tuple, FORM: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    start = tile.row + HALF * HALF_ROWS
    row = origin(start, sizes, FORM)
    half = Half(row, start - row, tile.row + tile.rows - row, tile.column, tile.group, tile.split)
    if FORM.gated:
        gate = _scale_and_shift(finish, sizes, half, sums[0], half.column, 0)
        up = _scale_and_shift(finish, sizes, half, sums[1], half.column, sizes.width)
        results = _silu(gate) * up
        if finish.out_scale is not None:
            results = _quantize(finish.out_scale, sizes, half, results, FORM)
        _store_panel(stages, out, boxes, sizes, half, results, half.column, HALF)
    else:
        for panel in gl.static_range(len(sums)):
            column = half.column + panel * PANEL
            results = _scale_and_shift(finish, sizes, half, sums[panel], column, 0)
            _store_panel(stages, out, boxes, sizes, half, results, column, HALF)


@gluon.jit
def _scale_and_shift(
    finish: Finish, sizes: Sizes, half: Half, sums: gl.tensor, first: gl.tensor, offset: gl.tensor
) -> gl.tensor:
    """Applies the scale and the bias of the weights' row `offset + column` to each column."""
    column = first + gl.arange(0, PANEL, gl.SliceLayout(0, sums.type.layout))
    row = offset + gl.minimum(column, sizes.width - 1)
    if finish.row_scale is not None:
        scales = finish.row_scale.pointer + half.group.to(gl.int64) * finish.row_scale.strides[0]
        sums *= gl.load(scales + row.to(gl.int64) * finish.row_scale.strides[1])[None, :]
    if finish.bias is not None:
        sums += gl.load(finish.bias + row).to(gl.float32)[None, :]
    return sums


@gluon.jit
def _silu(x: gl.tensor) -> gl.tensor:
    denominator = 1.0 + gl.exp2(x * -LOG2_E)
    asm: gl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
    return x * gl.inline_asm_elementwise(asm, "=f,f", [denominator], gl.float32, True, 1)


@gluon.jit
def _quantize(
    scale: View, sizes: Sizes, half: Half, values: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    if FORM.computes_scale:
        layout: gl.constexpr = values.type.layout
        row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, layout))
        # Past the end, `up` is 0, and so is the value, unless it is NaN, which does not count.
        largest = gl.maximum(gl.max(gl.abs(values), 1), 0.0)
        scales = gl.maximum(gl.div_rn(largest, FP8_MAX), MIN_SCALE)
        inside = (half.begin <= row) & (row < half.end)
        pointers = scale.pointer + (half.row + row).to(gl.int64) * scale.strides[0]
        gl.store(pointers + half.column // PANEL * scale.strides[1], scales, inside)
        return values * gl.div_rn(1.0, scales)[:, None]
    else:
        return values * gl.div_rn(1.0, gl.load(scale.pointer))


@gluon.jit
def _store_panel(
    stages: Stages, out: View, boxes: tma.tensor_descriptor | None, sizes: Sizes, half: Half,
    values: gl.tensor, column: gl.tensor, HALF: gl.constexpr,
) -> None:  # fmt: skip
    results = values.to(out.pointer.dtype.element_ty)
    if boxes is None:
        _write(out, sizes, half, results, column)
    else:
        staged = stages.out.index(HALF)
        tma.store_wait(0)  # The last copy may still be reading this memory,
        barrier()  # and only one thread has waited.
        staged.store(results)
        fence_async_shared()  # TMA must see that store,
        barrier()  # from every warp.
        if (half.begin == 0) & (half.end >= HALF_ROWS):
            tma_store(boxes, [half.row, column], staged)
        else:  # TMA would write over other groups' rows.
            VECTOR: gl.constexpr = 128 // results.dtype.primitive_bitwidth
            LANES: gl.constexpr = PANEL // VECTOR
            layout: gl.constexpr = gl.BlockedLayout(
                [1, VECTOR], [32 // LANES, LANES], [4, 1], [1, 0]
            )
            for top in gl.static_range(0, HALF_ROWS, 16):
                if (half.begin < top + 16) & (top < half.end):
                    rest = Half(half.row + top, half.begin - top, half.end - top, 0, 0, half.split)
                    _write(out, sizes, rest, staged.slice(top, 16).load(layout), column)


@gluon.jit
def _write(out: View, sizes: Sizes, half: Half, results: gl.tensor, first: gl.tensor) -> None:
    layout: gl.constexpr = results.type.layout
    row = gl.arange(0, results.shape[0], gl.SliceLayout(1, layout))[:, None]
    column = gl.multiple_of(first, PANEL) + gl.arange(0, PANEL, gl.SliceLayout(0, layout))[None, :]
    start = (half.split.to(gl.int64) * sizes.rows + half.row + row) * out.strides[0]
    inside = (half.begin <= row) & (row < half.end) & (column < sizes.width)
    gl.store(out.pointer + start + column, results, inside)
