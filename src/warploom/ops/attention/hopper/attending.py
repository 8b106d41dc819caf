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

from warploom.ops.attention.hopper import walk, worklist
from warploom.ops.attention.hopper.operands import Batch, Scoring
from warploom.ops.attention.hopper.stages import HALF_ROWS, Stages, clear_rows, next_tile
from warploom.ops.attention.hopper.storing import store_half
from warploom.ops.attention.hopper.weighing import (
    Rows,
    each_row,
    start_rows,
    weigh_exactly,
    weigh_hopefully,
)
from warploom.ops.attention.hopper.worklist import Tile
from warploom.primitives.gpu.layouts import View, accumulator
from warploom.primitives.gpu.pipeline import consumer_release, consumer_wait, stage_of
from warploom.runtime.renames import barrier


@gluon.jit
def attend_tiles(
    stages: Stages, out: View, out_boxes: tma.tensor_descriptor, lse: gl.tensor | None,
    batch: Batch, scoring: Scoring, FORM: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    KEYS: gl.constexpr = stages.k.buffer.shape[1]
    WIDTH: gl.constexpr = FORM.head_dim
    qk: gl.constexpr = accumulator(KEYS, stages.k.buffer.dtype.primitive_bitwidth)
    pv: gl.constexpr = accumulator(min(WIDTH, 128), 16)
    # An exact step's largest weight is a power of two, and a hopeful step's is rounded. In a short
    # row one weight can matter so much that this shows, unless weights are finer than results.
    EXACT_STEPS: gl.constexpr = 1024 // KEYS if stages.v.buffer.dtype == out_boxes.dtype else 1
    number, step = 0, 0
    tile, goes_on, key, steps, links, queries = _open_tile(stages, batch, number, qk, HALF)
    products = warpgroup_mma_wait(0, deps=[_multiply_keys(stages, queries, step, qk)])
    consumer_release(stages.k, stage_of(stages.k, step))
    rows = start_rows(batch, scoring, tile, qk, FORM)
    weights, decay, rows = weigh_exactly(
        stages, batch, scoring, tile, rows, products, key, step, FORM
    )
    packed = _hand_over(stages, weights, step, FORM)

    while goes_on:
        if not FORM.widens_v:
            _clear_unused_values(stages, tile.kv_len - key, step)
        sums = gl.zeros([HALF_ROWS, WIDTH], gl.float32, pv)
        for _ in range(gl.minimum(steps, EXACT_STEPS) - 1 if EXACT_STEPS > 1 else 0):
            key, step = walk.after(key, links, batch, KEYS), step + 1
            sums, packed, decay, rows = _exact_turn(
                stages, batch, scoring, tile, rows, queries, packed, sums, key, step, qk, FORM
            )
            sums *= each_row(decay, sums)
        for _ in range(steps - EXACT_STEPS):
            key, step = walk.after(key, links, batch, KEYS), step + 1
            sums, packed, rows = _hopeful_turn(
                stages, batch, scoring, tile, rows, queries, packed, sums, key, step, qk, FORM
            )
        consumer_release(stages.q, stage_of(stages.q, number))

        done, done_rows, number, step = tile, rows, number + 1, step + 1
        tile, goes_on, key, steps, links, queries = _open_tile(stages, batch, number, qk, HALF)
        rows = start_rows(batch, scoring, tile, qk, FORM)
        sums, packed, decay, rows = _exact_turn(
            stages, batch, scoring, tile, rows, queries, packed, sums, key, step, qk, FORM
        )
        store_half(stages, out, out_boxes, lse, batch, done, done_rows, sums, FORM, HALF)

    # No copy may still be under way when the program ends.
    consumer_wait(stages.v, step)
    tma.store_wait(0)


@gluon.jit
def _open_tile(
    stages: Stages, batch: Batch, number: gl.tensor, qk: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """Waits for a tile. Returns this half, whether the tile is real, its walk, and the queries."""
    KEYS: gl.constexpr = stages.k.buffer.shape[1]
    whole = worklist.unpack(next_tile(stages, number))
    key, steps, links = walk.start(whole, batch, KEYS)
    half = Tile(
        whole.rows - HALF * HALF_ROWS, whole.q_item, whole.token + HALF * HALF_ROWS,
        whole.own + HALF * HALF_ROWS, whole.request, whole.k_start, whole.kv_len, whole.head,
    )  # fmt: skip
    queries = stages.q.buffer.index(2 * stage_of(stages.q, number) + HALF)
    if queries.dtype != stages.k.buffer.dtype:
        queries = queries.load(gl.DotOperandLayout(0, qk, 2)).to(stages.k.buffer.dtype)
    return half, whole.rows > 0, key, steps, links, queries


@gluon.jit
def _clear_unused_values(stages: Stages, used: gl.tensor, step: gl.tensor) -> None:
    """The other half does the same at the same time, but stores the same values."""
    if used < stages.v.buffer.shape[1]:
        clear_rows(stages.v.buffer.index(consumer_wait(stages.v, step)), used)
        fence_async_shared()  # The tensor cores must see these stores,
        barrier()  # from every warp.


@gluon.jit
def _exact_turn(
    stages: Stages, batch: Batch, scoring: Scoring, tile: Tile, rows: Rows, queries: gl.base_value,
    packed: gl.tensor, sums: gl.tensor, key: gl.tensor, step: gl.tensor, qk: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The sums up to the step before; this step's weights, their decay of those sums, and rows."""
    products, pending = _start_turn(stages, queries, packed, sums, step, qk)
    consumer_release(stages.k, stage_of(stages.k, step))
    weights, decay, rows = weigh_exactly(
        stages, batch, scoring, tile, rows, products, key, step, FORM
    )
    sums = _end_turn(stages, pending, step)
    return sums, _hand_over(stages, weights, step, FORM), decay, rows


@gluon.jit
def _hopeful_turn(
    stages: Stages, batch: Batch, scoring: Scoring, tile: Tile, rows: Rows, queries: gl.base_value,
    packed: gl.tensor, sums: gl.tensor, key: gl.tensor, step: gl.tensor, qk: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The same, with any decay applied."""
    products, pending = _start_turn(stages, queries, packed, sums, step, qk)
    weights, added, fits = weigh_hopefully(
        stages, batch, scoring, tile, rows, products, key, step, FORM
    )
    sums = _end_turn(stages, pending, step)
    if fits:
        rows = Rows(rows.factor, rows.top, rows.mass + added, rows.gain)
    else:
        products = warpgroup_mma_wait(0, deps=[_multiply_keys(stages, queries, step, qk)])
        weights, decay, rows = weigh_exactly(
            stages, batch, scoring, tile, rows, products, key, step, FORM
        )
        sums *= each_row(decay, sums)
    consumer_release(stages.k, stage_of(stages.k, step))
    return sums, _hand_over(stages, weights, step, FORM), rows


@gluon.jit
def _multiply_keys(
    stages: Stages, queries: gl.base_value, step: gl.tensor, qk: gl.constexpr
) -> gl.base_value:
    keys = stages.k.buffer.index(consumer_wait(stages.k, step)).permute((1, 0))
    KEYS: gl.constexpr = keys.shape[1]
    unused = gl.zeros([HALF_ROWS, KEYS], gl.float32, qk)
    return warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _start_turn(
    stages: Stages, queries: gl.base_value, packed: gl.tensor, sums: gl.tensor, step: gl.tensor,
    qk: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """This step's products; and the step before's weighted values, which are not ready yet."""
    even, odd = packed.to(gl.int16), (packed >> 16).to(gl.int16)
    operand = gl.join(even, odd).reshape([HALF_ROWS, 2 * packed.shape[1]])
    operand = operand.to(stages.v.buffer.dtype, bitcast=True)
    operand = gl.convert_layout(operand, gl.DotOperandLayout(0, sums.type.layout, 2), True)
    products = _multiply_keys(stages, queries, step, qk)
    values = stages.v.buffer.index(consumer_wait(stages.v, step - 1))
    pending = warpgroup_mma(operand, values, sums, is_async=True)
    return warpgroup_mma_wait(1, deps=[products]), (pending, operand)


@gluon.constexpr_function
def _narrowing(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'f16' if dtype.is_fp16() else 'bf16'}x2.f32 $0, $2, $1;"


@gluon.jit
def _end_turn(stages: Stages, pending: gl.tuple, step: gl.tensor) -> gl.tensor:
    # Naming the weights too keeps their registers for the product that still reads them.
    sums = warpgroup_mma_wait(0, deps=[pending[0], pending[1]])[0]
    consumer_release(stages.v, stage_of(stages.v, step - 1))
    return sums


@gluon.jit
def _hand_over(
    stages: Stages, weights: gl.tensor, step: gl.tensor, FORM: gl.constexpr
) -> gl.tensor:
    """A step's weights are final: frees its scales, and packs the weights, two to an int32.

    As 16-bit values, the compiler would unpack and repack them wherever loops meet.
    """
    if FORM.per_token:
        consumer_release(stages.scales, stage_of(stages.scales, step))
    narrow: gl.constexpr = _narrowing(stages.v.buffer.dtype)
    even, odd = weights.reshape([HALF_ROWS, weights.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise(narrow, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)
