"""The partition that finds a program's tiles and fills its stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from warploom.ops.grouped_gemm.hopper import tiles
from warploom.ops.grouped_gemm.hopper.operands import (
    HALF_ROWS,
    PANEL,
    STEP_BYTES,
    Groups,
    Sizes,
    Stages,
    View,
)
from warploom.ops.grouped_gemm.hopper.tiles import Tile
from warploom.primitives.gpu.ring import wait_empty
from warploom.runtime.renames import async_load, reinterpret, tma_load

_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def load_tiles(
    stages: Stages, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor,
    x_scale: View | None, w_scale: View | None, groups: Groups, sizes: Sizes,
    counter: gl.tensor, claims: gl.tensor, FORM: gl.constexpr,
) -> None:  # fmt: skip
    keys, blocks = tiles.index_groups(groups, sizes, FORM)
    steps = gl.cdiv(sizes.depth, weight.block_shape[2])
    turn, step = 0, 0
    count = blocks * tiles.tiles_a_block(sizes, FORM)
    number = gl.program_id(0)
    while number < count:
        tile, first = tiles.look_up(groups, keys, sizes, number, steps, FORM)
        tiles.post(stages.tiles, turn, tile)
        _load_steps(stages, x, weight, x_scale, w_scale, groups, sizes, tile, first, step, FORM)
        claimed = tiles.claim(counter, claims)
        turn, step = turn + 1, step + tile.steps
        number = gl.num_programs(0) + tiles.next_number(number, claimed, claims)
    tiles.post(stages.tiles, turn, Tile(0, 0, 0, 0, 0, 0))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _load_steps(
    stages: Stages, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor,
    x_scale: View | None, w_scale: View | None, groups: Groups, sizes: Sizes, tile: Tile,
    first: gl.tensor, step: gl.tensor, FORM: gl.constexpr,
) -> None:  # fmt: skip
    DEPTH: gl.constexpr = weight.block_shape[2]
    GATHERS: gl.constexpr = groups.sources is not None
    PANELS: gl.constexpr = FORM.panels
    HALVES: gl.constexpr = FORM.halves
    panel_stride = sizes.width if FORM.gated else PANEL
    if GATHERS:
        layout: gl.constexpr = gl.BlockedLayout([1, DEPTH // 8], [4, 8], [4, 1], [1, 0])
        row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, layout))
        sources = (_source(groups, tile, row), _source(groups, tile, row + HALF_ROWS))
        within = gl.arange(0, DEPTH, gl.SliceLayout(0, layout))[None, :]
    if x_scale is not None:
        source = _source(groups, tile, gl.arange(0, HALVES * HALF_ROWS, _ONE_EACH))
        x_scales = x_scale.pointer + source.to(gl.int64) * x_scale.strides[0]
        x_scales += first.to(gl.int64) * x_scale.strides[1]
    if w_scale is not None:
        top = tile.column + gl.arange(0, PANELS, _ONE_EACH) * panel_stride
        block = gl.minimum(top, weight.shape[1] - 1) // PANEL
        w_scales = w_scale.pointer + tile.group.to(gl.int64) * w_scale.strides[0]
        w_scales += (
            block.to(gl.int64) * w_scale.strides[1] + first.to(gl.int64) * w_scale.strides[2]
        )

    layout_of_boxes: gl.constexpr = weight.layout
    COUNT: gl.constexpr = stages.ring.buffer.shape[0]
    boxes = reinterpret(stages.ring.buffer, weight.dtype, [COUNT, 1, PANEL, DEPTH], layout_of_boxes)
    for k in range(first, first + tile.steps):
        if FORM.v:
            wait_empty(stages.ring, step + gl.minimum(k | FORM.v, first + tile.steps - 1) - first)
        stage = wait_empty(stages.ring, step + k - first)
        full = stages.ring.full.index(stage)
        if GATHERS:
            mbarrier.expect(full, PANELS * PANEL * STEP_BYTES)
        else:
            mbarrier.expect(
                full, (PANELS * PANEL + HALF_ROWS) * STEP_BYTES, pred=tile.rows <= HALF_ROWS
            )
            if HALVES == 2:
                mbarrier.expect(
                    full, (PANELS * PANEL + 2 * HALF_ROWS) * STEP_BYTES, pred=tile.rows > HALF_ROWS
                )
        for panel in gl.static_range(PANELS):
            corner = [tile.group, tile.column + panel * panel_stride, k * DEPTH]
            tma_load(weight, corner, full, boxes.index(stage * PANELS + panel))
        for half in gl.static_range(HALVES):
            target = stages.x.index(stage * HALVES + half)
            if not GATHERS:
                corner = [tile.row + half * HALF_ROWS, k * DEPTH]
                tma_load(x, corner, full, target, pred=tile.rows > half * HALF_ROWS)
            elif tile.rows > half * HALF_ROWS:
                at = k * DEPTH + within
                rows = x.pointer + at + sources[half].to(gl.int64)[:, None] * x.strides[0]
                async_load(target, rows, at < sizes.depth)
        if x_scale is not None:
            async_load(stages.x_scales.index(stage), x_scales)
            x_scales += x_scale.strides[1]
        if w_scale is not None:
            async_load(stages.w_scales.index(stage), w_scales)
            w_scales += w_scale.strides[2]
        if GATHERS or x_scale is not None or w_scale is not None:
            async_copy.mbarrier_arrive(full, increment_count=False)


@gluon.jit
def _source(groups: Groups, tile: Tile, row: gl.tensor) -> gl.tensor:
    """Where a tile's rows lie in x. Those past its end repeat the last."""
    row = tile.row + gl.minimum(row, tile.rows - 1)
    return row if groups.sources is None else gl.load(groups.sources + row)
