"""The partition that finds a program's tiles and fills its stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

from warploom.ops.grouped_gemm.hopper import scaling, tiles
from warploom.ops.grouped_gemm.hopper.operands import (
    HALF_ROWS,
    ONE_EACH,
    PANEL,
    STEP_BYTES,
    Groups,
    Pace,
    Sizes,
    Stages,
)
from warploom.ops.grouped_gemm.hopper.tiles import Tile
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.pipeline import producer_acquire, producer_commit
from warploom.runtime.renames import async_load, barrier, reinterpret, tma_load


@gluon.jit
def load_tiles(
    stages: Stages, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor,
    x_scale: View | None, w_scale: View | None, groups: Groups, sizes: Sizes,
    pace: Pace, FORM: gl.constexpr,
) -> None:  # fmt: skip
    keys, blocks = tiles.index_groups(groups, sizes, FORM)
    steps = gl.cdiv(sizes.depth, weight.block_shape[2])
    turn, step = 0, 0
    count = blocks * tiles.tiles_a_block(sizes, FORM)
    number = gl.program_id(0)
    while number < count:
        tile, first = tiles.look_up(groups, keys, sizes, number, steps, FORM)
        tiles.post(stages.tiles, turn, tile)
        ahead = 0
        if pace.starts_early & (turn == 0):
            ahead = _load_ahead(stages, weight, sizes, tile, first, FORM)
        _load_steps(
            stages, x, weight, x_scale, w_scale, groups, sizes, pace, tile, first, step, ahead, FORM
        )
        turn, step = turn + 1, step + tile.steps
        number = gl.num_programs(0) + tiles.claim(number, pace)
    pdl_sync(LAUNCH_EARLY=False)  # For a program that started early and had no tile.
    tiles.post(stages.tiles, turn, Tile(0, 0, 0, 0, 0, 0))
    async_copy.commit_group()  # No copy may still be under way when the program ends.
    async_copy.wait_group(0)


@gluon.jit
def _load_ahead(
    stages: Stages, weight: tma.tensor_descriptor, sizes: Sizes, tile: Tile, first: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Asks for the weights of the first steps, then waits until x is ready. Returns their count."""
    count = gl.minimum(tile.steps, FORM.stages if FORM.halves == 1 else 0)
    for stage in range(count):
        _copy_weights(stages, stage, weight, sizes, tile, first + stage, FORM)
    pdl_sync(LAUNCH_EARLY=False)
    return count


@gluon.jit
def _load_steps(
    stages: Stages, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor,
    x_scale: View | None, w_scale: View | None, groups: Groups, sizes: Sizes, pace: Pace,
    tile: Tile, first: gl.tensor, step: gl.tensor, ahead: gl.tensor, FORM: gl.constexpr,
) -> None:  # fmt: skip
    """Fills the stages from `step` on with the tile's steps of K from `first` on."""
    if FORM.gathers:
        row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, _pieces(weight.block_shape[2])))
        sources = (_source(groups, tile, row), _source(groups, tile, row + HALF_ROWS))
    if x_scale is not None:
        slot = gl.arange(0, FORM.halves * HALF_ROWS, ONE_EACH)
        if FORM.gathers:
            source = _source(groups, tile, slot)
        else:
            source = tiles.origin(tile.row + (slot & HALF_ROWS), sizes, FORM) + slot % HALF_ROWS
            source = gl.minimum(source, sizes.rows - 1)
        pointers = x_scale.pointer + source.to(gl.int64) * x_scale.strides[0]
        of_x = scaling.at_step(pointers, x_scale.strides[1], first, FORM)
    if w_scale is not None:
        top = tile.column + gl.arange(0, FORM.panels, ONE_EACH) * _apart(sizes, FORM)
        block = (gl.minimum(top, weight.shape[1] - 1) // PANEL).to(gl.int64)
        offsets = tile.group.to(gl.int64) * w_scale.strides[0] + block * w_scale.strides[1]
        of_w = scaling.at_step(w_scale.pointer + offsets, w_scale.strides[2], first, FORM)

    last = first + tile.steps - 1
    for k in range(first, last + 1):
        if FORM.halves == 1:
            if pace.in_pairs:  # Two steps that are asked for together share their DRAM pages.
                producer_acquire(stages.pipeline, step + gl.minimum(k | 1, last) - first)
        stage = producer_acquire(stages.pipeline, step + k - first)
        if FORM.halves > 1 or k >= first + ahead:
            _copy_weights(stages, stage, weight, sizes, tile, k, FORM)
        if FORM.gathers:
            _gather(stages, stage, x, sources, sizes, tile, k, FORM)
        else:
            _copy_x(stages, stage, x, sizes, tile, k, FORM)
        if x_scale is not None:
            of_x = scaling.put(stages.x_scales.index(stage), of_x, k < last, FORM)
        if w_scale is not None:
            of_w = scaling.put(stages.w_scales.index(stage), of_w, k < last, FORM)
        if FORM.threads_copy:
            async_copy.mbarrier_arrive(stages.pipeline.full.index(stage), increment_count=False)
        if FORM.fetches:
            barrier()  # One thread signals for the stores of all.
            producer_commit(stages.pipeline, stage)


@gluon.jit
def _copy_weights(
    stages: Stages, stage: gl.tensor, weight: tma.tensor_descriptor, sizes: Sizes, tile: Tile,
    k: gl.tensor, FORM: gl.constexpr,
) -> None:  # fmt: skip
    """Also tells the stage's barrier of the bytes that `_copy_x` will bring."""
    DEPTH: gl.constexpr = weight.block_shape[2]
    COUNT: gl.constexpr = stages.pipeline.buffer.shape[0]
    HALVES: gl.constexpr = 0 if FORM.gathers else FORM.halves
    PANELS: gl.constexpr = FORM.panels
    layout: gl.constexpr = weight.layout
    boxes = reinterpret(stages.pipeline.buffer, weight.dtype, [COUNT, 1, PANEL, DEPTH], layout)
    full = stages.pipeline.full.index(stage)
    used = gl.minimum(gl.cdiv(tile.rows, HALF_ROWS), HALVES)
    for halves in gl.static_range(min(HALVES, 1), HALVES + 1):  # The count must be a constant.
        mbarrier.expect(full, (PANELS * PANEL + halves * HALF_ROWS) * STEP_BYTES, used == halves)
    for panel in gl.static_range(PANELS):
        corner = [tile.group, tile.column + panel * _apart(sizes, FORM), k * DEPTH]
        tma_load(weight, corner, full, boxes.index(stage * PANELS + panel))


@gluon.jit
def _copy_x(
    stages: Stages, stage: gl.tensor, x: tma.tensor_descriptor, sizes: Sizes, tile: Tile,
    k: gl.tensor, FORM: gl.constexpr,
) -> None:  # fmt: skip
    HALVES: gl.constexpr = FORM.halves
    full = stages.pipeline.full.index(stage)
    for half in gl.static_range(HALVES):
        corner = [tiles.origin(tile.row + half * HALF_ROWS, sizes, FORM), k * x.block_shape[1]]
        target = stages.x.index(stage * HALVES + half)
        tma_load(x, corner, full, target, pred=half * HALF_ROWS < tile.rows)


@gluon.jit
def _apart(sizes: Sizes, FORM: gl.constexpr) -> gl.tensor:
    """From one panel's first row to the next's."""
    return sizes.width if FORM.gated else PANEL


@gluon.constexpr_function
def _pieces(depth: int) -> gl.BlockedLayout:
    """Gives each thread 16 bytes of a step's row."""
    return gl.BlockedLayout([1, depth // 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _gather(
    stages: Stages, stage: gl.tensor, x: View, sources: gl.tuple, sizes: Sizes, tile: Tile,
    k: gl.tensor, FORM: gl.constexpr,
) -> None:  # fmt: skip
    DEPTH: gl.constexpr = stages.x.shape[2]
    at = k * DEPTH + gl.arange(0, DEPTH, gl.SliceLayout(0, _pieces(DEPTH)))[None, :]
    row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, _pieces(DEPTH)))[:, None]
    HALVES: gl.constexpr = FORM.halves
    for half in gl.static_range(HALVES):
        if tile.rows > half * HALF_ROWS:
            pointers = x.pointer + at + sources[half].to(gl.int64)[:, None] * x.strides[0]
            inside = at < sizes.depth
            if HALVES == 1:  # Most of its rows do not exist, and would cost what weights do.
                inside &= row < tile.rows
            async_load(stages.x.index(stage * HALVES + half), pointers, inside)


@gluon.jit
def _source(groups: Groups, tile: Tile, row: gl.tensor) -> gl.tensor:
    """Where a tile's rows lie in x. Those past its end repeat the last."""
    row = tile.row + gl.minimum(row, tile.rows - 1)
    return row if groups.sources is None else gl.load(groups.sources + row)
