"""The partitions of `prefill` that compute. Each owns half of every tile's rows.

A *turn* multiplies one step's weights by its values and, at the same time, makes the next step's
weights. The next step may be the first of the next tile, so tiles leave no gap between them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from warploom.ops.attention.hopper import softmax, worklist
from warploom.ops.attention.hopper.operands import Batch, Scoring, View, at, lse_at
from warploom.ops.attention.hopper.stages import HALF_ROWS, Stages, as_boxes, clear_rows, next_tile
from warploom.ops.attention.hopper.weighing import Rows, start_rows, weigh_exactly, weigh_hopefully
from warploom.ops.attention.hopper.worklist import Tile
from warploom.primitives.gpu.ring import release, stage_of, wait_full
from warploom.runtime.renames import barrier, tma_store


@gluon.jit
def attend_tiles(
    stages: Stages, out: View, out_boxes: tma.tensor_descriptor, lse: gl.tensor | None,
    batch: Batch, scoring: Scoring, FORM: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    KEYS: gl.constexpr = stages.k.buffer.shape[1]
    WIDTH: gl.constexpr = FORM.head_dim
    qk: gl.constexpr = _accumulator(KEYS, stages.k.buffer.dtype.primitive_bitwidth)
    pv: gl.constexpr = _accumulator(min(WIDTH, 128), 16)
    number, step = 0, 0
    tile, goes_on, key, steps, queries = _open_tile(stages, batch, number, qk, HALF)
    products = warpgroup_mma_wait(0, deps=[_multiply_keys(stages, queries, step, qk)])
    rows = start_rows(batch, scoring, tile, qk, FORM)
    weights, decay, rows = weigh_exactly(
        stages, batch, scoring, tile, rows, products, key, step, FORM
    )
    operand = _hand_over(stages, weights, step, pv, FORM)

    while goes_on:
        if not FORM.widens_v:
            _clear_unused_values(stages, tile.kv_len - key, step)
        sums = gl.zeros([HALF_ROWS, WIDTH], gl.float32, pv)
        for _ in range(steps - 1):
            key, step = key - KEYS, step + 1
            products, pending = _start_turn(stages, queries, operand, sums, step, qk)
            weights, added, fits = weigh_hopefully(
                stages, batch, scoring, tile, rows, products, key, step, FORM
            )
            sums = _end_turn(stages, pending, operand, step)
            if fits:
                rows = Rows(rows.factor, rows.top, rows.mass + added, rows.gain)
            else:
                products = warpgroup_mma_wait(0, deps=[_multiply_keys(stages, queries, step, qk)])
                weights, decay, rows = weigh_exactly(
                    stages, batch, scoring, tile, rows, products, key, step, FORM
                )
                sums *= _each_row(decay, sums)
            operand = _hand_over(stages, weights, step, pv, FORM)
        release(stages.q, stage_of(stages.q, number))

        done, done_rows, number, step = tile, rows, number + 1, step + 1
        tile, goes_on, key, steps, queries = _open_tile(stages, batch, number, qk, HALF)
        rows = start_rows(batch, scoring, tile, qk, FORM)
        products, pending = _start_turn(stages, queries, operand, sums, step, qk)
        weights, decay, rows = weigh_exactly(
            stages, batch, scoring, tile, rows, products, key, step, FORM
        )
        sums = _end_turn(stages, pending, operand, step)
        operand = _hand_over(stages, weights, step, pv, FORM)
        _store(stages, out, out_boxes, lse, batch, done, done_rows, sums, FORM, HALF)

    # No copy may still be under way when the program ends.
    wait_full(stages.v, step)
    tma.store_wait(0)


@gluon.constexpr_function
def _accumulator(width: int, bits: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.jit
def _open_tile(
    stages: Stages, batch: Batch, number: gl.tensor, qk: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """Waits for a tile. Returns this half, whether the tile is real, its steps, and the queries."""
    KEYS: gl.constexpr = stages.k.buffer.shape[1]
    whole = worklist.unpack(next_tile(stages, number))
    key, steps = worklist.steps_of(whole, batch, KEYS)
    half = Tile(
        whole.rows - HALF * HALF_ROWS, whole.q_item, whole.token + HALF * HALF_ROWS,
        whole.own + HALF * HALF_ROWS, whole.k_item, whole.k_start, whole.kv_len, whole.head,
    )  # fmt: skip
    queries = stages.q.buffer.index(2 * stage_of(stages.q, number) + HALF)
    if queries.dtype != stages.k.buffer.dtype:
        queries = queries.load(gl.DotOperandLayout(0, qk, 2)).to(stages.k.buffer.dtype)
    return half, whole.rows > 0, key, steps, queries


@gluon.jit
def _clear_unused_values(stages: Stages, used: gl.tensor, step: gl.tensor) -> None:
    """The other half does the same at the same time, but stores the same values."""
    if used < stages.v.buffer.shape[1]:
        clear_rows(stages.v.buffer.index(wait_full(stages.v, step)), used)
        fence_async_shared()  # The tensor cores must see these stores,
        barrier()  # from every warp.


@gluon.jit
def _multiply_keys(
    stages: Stages, queries: gl.base_value, step: gl.tensor, qk: gl.constexpr
) -> gl.base_value:
    keys = stages.k.buffer.index(wait_full(stages.k, step)).permute((1, 0))
    KEYS: gl.constexpr = keys.shape[1]
    unused = gl.zeros([HALF_ROWS, KEYS], gl.float32, qk)
    return warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_turn(
    stages: Stages, queries: gl.base_value, operand: gl.tensor, sums: gl.tensor, step: gl.tensor,
    qk: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """This step's products, and the sums with the step before added, which are not ready yet."""
    products = _multiply_keys(stages, queries, step, qk)
    values = stages.v.buffer.index(wait_full(stages.v, step - 1))
    pending = warpgroup_mma(operand, values, sums, is_async=True)
    return warpgroup_mma_wait(1, deps=[products]), pending


@gluon.jit
def _end_turn(
    stages: Stages, pending: gl.base_value, operand: gl.tensor, step: gl.tensor
) -> gl.tensor:
    # Naming `operand` keeps its registers for the product that still reads them.
    sums, operand = warpgroup_mma_wait(0, deps=[pending, operand])
    release(stages.v, stage_of(stages.v, step - 1))
    return sums


@gluon.jit
def _hand_over(
    stages: Stages, weights: gl.tensor, step: gl.tensor, pv: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """A step's weights are final: frees what they came from, and makes them a product's operand."""
    release(stages.k, stage_of(stages.k, step))
    if FORM.per_token:
        release(stages.scales, stage_of(stages.scales, step))
    weights = weights.to(stages.v.buffer.dtype)
    return gl.convert_layout(weights, gl.DotOperandLayout(0, pv, 2), assert_trivial=True)


@gluon.jit
def _each_row(x: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _store(
    stages: Stages, out: View, boxes: tma.tensor_descriptor, lse: gl.tensor | None, batch: Batch,
    tile: Tile, rows: Rows, sums: gl.tensor, FORM: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    mass = gl.sum(rows.mass, 1)
    if lse is not None:
        row = gl.arange(0, HALF_ROWS, mass.type.layout)
        pointers = lse_at(lse, batch, tile.q_item, tile.token + row, tile.head)
        gl.store(pointers, (rows.top + gl.log2(mass)) / softmax.LOG2_E, row < tile.rows)
    results = (sums * _each_row(softmax.inverse(mass) * rows.gain, sums)).to(boxes.dtype)
    # TMA would write a half that is not full over the next request's rows.
    if not FORM.stages_out or tile.rows < HALF_ROWS:
        _store_from_registers(out, tile, results)
    else:
        COLUMNS: gl.constexpr = FORM.head_dim // boxes.block_shape[3]
        tma.store_wait(0)  # The last tile's copy may still be reading this memory,
        barrier()  # and only one thread has waited.
        stages.out.index(HALF).store(results)
        fence_async_shared()  # TMA must see that store,
        barrier()  # from every warp.
        for column in gl.static_range(COLUMNS):
            box = as_boxes(stages.out, boxes).index(HALF * COLUMNS + column)
            tma_store(boxes, [tile.q_item, tile.token, tile.head, column * box.shape[3]], box)


@gluon.jit
def _store_from_registers(out: View, tile: Tile, results: gl.tensor) -> None:
    layout: gl.constexpr = gl.DotOperandLayout(0, results.type.layout, 4)  # Whole 32-byte sectors.
    row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, layout))[:, None]
    feature = gl.arange(0, results.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = at(out, tile.q_item, tile.token + row, tile.head) + feature
    gl.store(pointers, gl.convert_layout(results, layout), row < tile.rows)
