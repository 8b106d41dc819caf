"""The partitions of `prefill` that fill its stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from warploom.ops.attention.hopper import walk, worklist
from warploom.ops.attention.hopper.operands import Batch, Scoring, at, locate
from warploom.ops.attention.hopper.stages import (
    HALF_ROWS,
    Stages,
    as_boxes,
    clear_rows,
    next_tile,
)
from warploom.ops.attention.hopper.worklist import Tile
from warploom.primitives.gpu.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    producer_acquire,
    producer_commit,
    stage_of,
)
from warploom.runtime.renames import barrier, tma_load


@gluon.jit
def load_keys(
    stages: Stages, tiles: gl.tensor, room: gl.tensor, q: tma.tensor_descriptor,
    k: tma.tensor_descriptor, batch: Batch, FORM: gl.constexpr,
) -> None:  # fmt: skip
    number, step, rows = 0, 0, 1
    claimed = gl.program_id(0)
    while rows > 0:
        fields = worklist.look_up(tiles, claimed, batch.group, room)
        tile, stage = worklist.unpack(fields), producer_acquire(stages.q, number)
        stages.tiles.index(stage).store(fields)
        barrier()  # The thread that signals the stage may not be the one that stored.
        halves = ((tile.q_item, tile.token), (tile.q_item, tile.token + HALF_ROWS))
        _copy(stages.q, stage, q, halves, tile.head)
        step = _load_steps(stages.stored_k, k, tile, batch, step, FORM)
        number, rows, claimed = number + 1, tile.rows, worklist.claim(tiles)


@gluon.jit
def load_values(stages: Stages, v: tma.tensor_descriptor, batch: Batch, FORM: gl.constexpr) -> None:
    number, step, rows = 0, 0, 1
    while rows > 0:
        tile = _follow(stages, number)
        step = _load_steps(stages.stored_v, v, tile, batch, step, FORM)
        number, rows = number + 1, tile.rows


@gluon.jit
def _follow(stages: Stages, number: gl.tensor) -> Tile:
    """The next tile, for a partition that does not read its queries."""
    tile = worklist.unpack(next_tile(stages, number))
    consumer_release(stages.q, stage_of(stages.q, number))
    return tile


@gluon.jit
def _load_steps(
    pipeline: Pipeline, x: tma.tensor_descriptor, tile: Tile, batch: Batch, step: gl.tensor,
    FORM: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Copies a tile's keys or values. Returns the step after its last."""
    KEYS: gl.constexpr = pipeline.buffer.shape[1]
    BOX_KEYS: gl.constexpr = x.block_shape[1]
    key, steps, links = walk.start(tile, batch, KEYS)
    for index in range(steps):
        places: gl.tuple = ()
        for row in gl.static_range(0, KEYS, BOX_KEYS):
            real = key + row < tile.kv_len
            places += (locate(batch, tile.request, tile.k_start, key + row, real, FORM),)
        key = walk.after(key, links, batch, KEYS, index + 1 < steps)
        _copy(pipeline, producer_acquire(pipeline, step), x, places, tile.head // batch.group)
        step += 1
    return step


@gluon.jit
def _copy(
    pipeline: Pipeline, stage: gl.tensor, x: tma.tensor_descriptor, places: gl.tuple, head: gl.tensor
) -> None:
    """Fills a stage with a row of boxes from each place."""
    ROWS: gl.constexpr = x.block_shape[1]
    WIDTH: gl.constexpr = x.block_shape[3]
    COLUMNS: gl.constexpr = pipeline.buffer.shape[2] // WIDTH
    HEIGHT: gl.constexpr = pipeline.buffer.shape[1] // ROWS  # Of one matrix, in boxes.
    boxes, full = as_boxes(pipeline.buffer, x), pipeline.full.index(stage)
    mbarrier.expect(full, len(places) * COLUMNS * ROWS * WIDTH * x.dtype.primitive_bitwidth // 8)
    for row in gl.static_range(len(places)):
        for column in gl.static_range(COLUMNS):
            box = (row // HEIGHT * COLUMNS + column) * HEIGHT + row % HEIGHT
            corner = [places[row][0], places[row][1], head, column * WIDTH]
            tma_load(x, corner, full, boxes.index(stage * (len(places) * COLUMNS) + box))


@gluon.jit
def widen_tiles(stages: Stages, batch: Batch, scoring: Scoring, FORM: gl.constexpr) -> None:
    KEYS: gl.constexpr = stages.k.buffer.shape[1]
    number, step, rows = 0, 0, 1
    while rows > 0:
        tile = _follow(stages, number)
        key, steps, links = walk.start(tile, batch, KEYS)
        for index in range(steps):
            if FORM.per_token:
                _gather_scales(stages.scales, batch, scoring, tile, key, step, FORM)
            if FORM.widens_k:
                _widen(stages.stored_k, stages.k, step, None)
            _widen(stages.stored_v, stages.v, step, tile.kv_len - key)
            key, step = walk.after(key, links, batch, KEYS, index + 1 < steps), step + 1
        number, rows = number + 1, tile.rows


@gluon.jit
def _widen(source: Pipeline, target: Pipeline, step: gl.tensor, real_rows: gl.tensor | None) -> None:
    KEYS: gl.constexpr = source.buffer.shape[1]
    WIDTH: gl.constexpr = source.buffer.shape[2]
    ROWS: gl.constexpr = 4096 // WIDTH  # What a partition with few registers can hold.
    LANES: gl.constexpr = min(16, WIDTH // 8)
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    read, written = consumer_wait(source, step), producer_acquire(target, step)
    narrow, wide = source.buffer.index(read), target.buffer.index(written)
    for top in gl.static_range(0, KEYS, ROWS):
        values = narrow.slice(top, ROWS).load(layout).to(gl.float16)
        wide.slice(top, ROWS).store(values.to(wide.dtype))
    if real_rows is not None:
        if real_rows < KEYS:
            clear_rows(wide, real_rows)
    fence_async_shared()  # The tensor cores must see these stores.
    consumer_release(source, read)
    producer_commit(target, written)


@gluon.jit
def _gather_scales(
    pipeline: Pipeline, batch: Batch, scoring: Scoring, tile: Tile, first_key: gl.tensor, step: gl.tensor,
    FORM: gl.constexpr,
) -> None:  # fmt: skip
    key = first_key + gl.arange(0, pipeline.buffer.shape[1], gl.BlockedLayout([1], [32], [4], [0]))
    real, head = key < tile.kv_len, tile.head // batch.group
    item, token = locate(batch, tile.request, tile.k_start, key, real, FORM)
    if FORM.k_per_token:
        k_scales = gl.load(at(scoring.k_scale, item, token, head), real, other=0.0)
    if FORM.v_per_token:
        v_scales = gl.load(at(scoring.v_scale, item, token, head), real, other=0.0)
    stage = producer_acquire(pipeline, step)
    if FORM.k_per_token:
        pipeline.buffer.index(2 * stage).store(k_scales)
    if FORM.v_per_token:
        pipeline.buffer.index(2 * stage + 1).store(v_scales)
    producer_commit(pipeline, stage)
