"""Prefill on Hopper: bound by the tensor cores, so what matters is that they never wait.

One persistent program an SM takes tiles (128 queries of one head) from the `tile_scheduler`, and walks each tile's keys
in steps, from the last to the first. Its last tile is an empty one of a single step, which tells every partition to
stop. Its warps are specialised, and joined by pipelines:

| Partition | Warps | Registers | Work |
|---|---|---|---|
| `_consumer`, twice | 4 each | 232 (FP8: 208) | 64 rows each: both GEMMs, online softmax, epilogue |
| `_key_producer` | 1 | 40 | Claims tiles, and copies q and k by TMA |
| `_value_producer` | 1 | 40 | Copies v by TMA |
| `_fp8_converter`, for FP8 only | 4 | 56 | Widens v, and k if need be; gathers per-token scales |

With FP8 queries, q @ k runs on the FP8 tensor cores, unless the LSE is wanted. weights @ v always runs in 16 bits: FP8
would need v transposed, keep three bits of each weight, and sum in about 13. A consumer's softmax then sets the pace,
and neither ping-pong barriers nor q in registers help on an H200.

Shared memory, for head dim 128 in bf16: two stages each of q, k and v, and one of the output, 224 KiB.

In MLA's expanded form, q and k of 192 lie as a part of 128, which is v's width, and a *tail* of 64. A stage's barriers
cover both parts, and q @ k is a product for each. One stage of q and two of k and v take 208 KiB.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from warploom.ops.attention import sm90_common as common
from warploom.ops.attention import tile_scheduler
from warploom.ops.attention.call import Call
from warploom.ops.attention.sm90_boxes import as_boxes, copy_boxes, head_boxes
from warploom.ops.attention.sm90_common import Batch, Scoring, at
from warploom.ops.attention.tile_scheduler import Tile
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.layouts import (
    UNSWIZZLED,
    View,
    accumulator,
    allocate_matrices,
    as_column,
    as_operand,
    pack_pairs,
    store_rows,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.pipeline import (
    Pipeline,
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
    stage_of,
)
from warploom.primitives.gpu.softmax import inverse, online_softmax_fused, row_maxima, scale_values, thread_sums
from warploom.primitives.gpu.warpgroups import any_thread
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import barrier, tma_store

WGMMA_M = gl.constexpr(tile_scheduler.BLOCK_ROWS.value // 2)


class Softmax(NamedTuple):
    """The softmax of a consumer's rows, as far as it has come."""

    factor: Any
    row_max: Any
    row_sum: Any  # As `thread_sums` gives them.
    descale: Any


class SharedStorage(NamedTuple):
    q: Any  # A stage is a tile's two halves,
    tiles: Any  # and its fields.
    k: Any  # As the products take them.
    v: Any
    stored_k: Any  # As TMA copies them: the same pipelines, unless they have to be widened.
    stored_v: Any
    scales: Any  # A step's per-token scales, k's and then v's, if there are any.
    out: Any  # A tile's two halves on their way out, if there is room.
    q_tails: Any  # These two are tuples: of one buffer, or empty.
    k_tails: Any


@gluon.jit
def _allocate(
    q_dtype: gl.constexpr, kv_dtype: gl.constexpr, out_dtype: gl.constexpr, TRAITS: gl.constexpr, KEYS: gl.constexpr
) -> SharedStorage:
    WIDTH: gl.constexpr = TRAITS.value_dim
    TAIL: gl.constexpr = TRAITS.head_dim - WIDTH
    Q_STAGES: gl.constexpr = 1 if TRAITS.head_dim * q_dtype.primitive_bitwidth > 2048 else 2  # What fits.
    STORED: gl.constexpr = 1 if TRAITS.widens_k else 2
    k = make_pipeline(allocate_matrices(common.widened(q_dtype) if TRAITS.widens_k else kv_dtype, 2, KEYS, WIDTH), 2, 2)
    v = make_pipeline(allocate_matrices(common.widened(kv_dtype), 2, KEYS, WIDTH), 2, 2)
    READERS: gl.constexpr = 4 if TRAITS.widens_v else 3  # Every partition but `_key_producer`.
    return SharedStorage(
        make_pipeline(allocate_matrices(q_dtype, 2 * Q_STAGES, WGMMA_M, WIDTH), Q_STAGES, READERS),
        gl.allocate_shared_memory(gl.int32, [Q_STAGES, tile_scheduler.FIELDS], UNSWIZZLED), k, v,
        make_pipeline(allocate_matrices(kv_dtype, STORED, KEYS, WIDTH), STORED, 1) if TRAITS.widens_k else k,
        make_pipeline(allocate_matrices(kv_dtype, STORED, KEYS, WIDTH), STORED, 1) if TRAITS.widens_v else v,
        _scales_pipeline(KEYS) if TRAITS.per_token else (),
        allocate_matrices(out_dtype, 2, WGMMA_M, WIDTH) if TRAITS.stores_by_tma else (),
        (allocate_matrices(q_dtype, 2 * Q_STAGES, WGMMA_M, TAIL),) if TAIL else (),
        (allocate_matrices(kv_dtype, 2, KEYS, TAIL),) if TAIL else ()
    )


@gluon.jit
def _scales_pipeline(KEYS: gl.constexpr) -> Pipeline:
    return make_pipeline(gl.allocate_shared_memory(gl.float32, [4, KEYS], UNSWIZZLED), 2, 2)


@gluon.jit
def _next_tile(smem: SharedStorage, number: gl.tensor) -> gl.tensor:
    """Waits for the queries of this program's `number`-th tile, and returns its fields."""
    fields = smem.tiles.index(consumer_wait(smem.q, number))
    return fields.load(tile_scheduler.every_thread(gl.num_warps()))


@gluon.jit
def _clear_rows(matrix: gl.shared_memory_descriptor, first: gl.tensor) -> None:
    """Zeroes a matrix from row `first` on. Such values have no weight, but 0 times NaN is NaN."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = matrix.shape[0]
    for top in gl.static_range(0, ROWS, 32):
        if first < top + 32:
            rows, row = matrix.slice(top, 32), top + gl.arange(0, 32, gl.SliceLayout(1, layout))
            rows.store(gl.where((row < first)[:, None], rows.load(layout), 0.0))


def launch(call: Call, shortest: int) -> None:
    """Serves the requests that have at least `shortest` queries."""
    batch, traits = common.batch_of(call), common.traits_of(call)
    tiles = tile_scheduler.make_queue(call, batch, shortest)
    room = tiles.shape[0] - 1
    keys = 64 if traits.head_dim == 256 else 128  # The accumulators must fit the registers.
    batch = tile_scheduler.with_links(call, batch, tiles, keys)
    box_keys = math.gcd(keys, traits.page_size)
    _sm90_prefill(
        (min(gpu(call.q.device).multiprocessors, room * call.group),), tiles, room, head_boxes(call.q, WGMMA_M.value),
        head_boxes(call.k, box_keys), head_boxes(call.v, box_keys), common.view_of(call.out),
        head_boxes(call.out, WGMMA_M.value), call.lse, batch, common.scoring_of(call), traits, keys, num_warps=4,
        maxnreg=128 if traits.widens_v else 168
    )


@gpu_kernel("room", "lse", "batch", "scoring", language=gluon)
def _sm90_prefill(
    tiles: gl.tensor, room: gl.tensor, q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor,
    out: View, out_boxes: tma.tensor_descriptor, lse: gl.tensor | None, batch: Batch, scoring: Scoring,
    TRAITS: gl.constexpr, KEYS: gl.constexpr
) -> None:
    smem = _allocate(q.dtype, k.dtype, out_boxes.dtype, TRAITS, KEYS)
    fence_async_shared()  # TMA must see the barriers initialised.
    pdl_sync(LAUNCH_EARLY=False)
    if TRAITS.widens_v:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, out_boxes, lse, batch, scoring, TRAITS, 0)),
                (_consumer, (smem, out, out_boxes, lse, batch, scoring, TRAITS, 1)),
                (_fp8_converter, (smem, batch, scoring, TRAITS)),
                (_key_producer, (smem, tiles, room, q, k, batch, TRAITS)),
                (_value_producer, (smem, v, batch, TRAITS)),
            ], [4, 4, 1, 1], [208, 56, 40, 40]
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, out_boxes, lse, batch, scoring, TRAITS, 0)),
                (_consumer, (smem, out, out_boxes, lse, batch, scoring, TRAITS, 1)),
                (_key_producer, (smem, tiles, room, q, k, batch, TRAITS)),
                (_value_producer, (smem, v, batch, TRAITS)),
            ], [4, 1, 1], [232, 40, 40]
        )


# The producers.


@gluon.jit
def _key_producer(
    smem: SharedStorage, tiles: gl.tensor, room: gl.tensor, q: tma.tensor_descriptor, k: tma.tensor_descriptor,
    batch: Batch, TRAITS: gl.constexpr
) -> None:
    number, step, rows = 0, 0, 1
    claimed = gl.program_id(0)
    while rows > 0:
        fields = tile_scheduler.look_up(tiles, claimed, batch.group, room)
        tile, stage = tile_scheduler.unpack(fields), producer_acquire(smem.q, number)
        smem.tiles.index(stage).store(fields)
        barrier()  # The thread that signals the stage may not be the one that stored.
        halves = ((tile.q_item, tile.token), (tile.q_item, tile.token + WGMMA_M))
        copy_boxes(smem.q, smem.q_tails, stage, q, halves, tile.head)
        step = _load_steps(smem.stored_k, smem.k_tails, k, tile, batch, step, TRAITS)
        number, rows, claimed = number + 1, tile.rows, tile_scheduler.claim(tiles)


@gluon.jit
def _value_producer(smem: SharedStorage, v: tma.tensor_descriptor, batch: Batch, TRAITS: gl.constexpr) -> None:
    number, step, rows = 0, 0, 1
    while rows > 0:
        tile = _follow(smem, number)
        step = _load_steps(smem.stored_v, (), v, tile, batch, step, TRAITS)
        number, rows = number + 1, tile.rows


@gluon.jit
def _follow(smem: SharedStorage, number: gl.tensor) -> Tile:
    """The next tile, for a partition that does not read its queries."""
    tile = tile_scheduler.unpack(_next_tile(smem, number))
    consumer_release(smem.q, stage_of(smem.q, number))
    return tile


@gluon.jit
def _load_steps(
    pipeline: Pipeline, tails: gl.tuple, x: tma.tensor_descriptor, tile: Tile, batch: Batch, step: gl.tensor,
    TRAITS: gl.constexpr
) -> gl.tensor:
    """Copies a tile's keys or values. Returns the step after its last."""
    KEYS: gl.constexpr = pipeline.buffer.shape[1]
    BOX_KEYS: gl.constexpr = x.block_shape[1]
    key, steps, links = tile_scheduler.key_steps(tile, batch, KEYS)
    for index in range(steps):
        places: gl.tuple = ()
        for row in gl.static_range(0, KEYS, BOX_KEYS):
            real = key + row < tile.kv_len
            places += (common.locate(batch, tile.request, tile.k_start, key + row, real, TRAITS),)
        key = tile_scheduler.next_key(key, links, batch, KEYS, index + 1 < steps)
        copy_boxes(pipeline, tails, producer_acquire(pipeline, step), x, places, tile.head // batch.group)
        step += 1
    return step


@gluon.jit
def _fp8_converter(smem: SharedStorage, batch: Batch, scoring: Scoring, TRAITS: gl.constexpr) -> None:
    KEYS: gl.constexpr = smem.k.buffer.shape[1]
    number, step, rows = 0, 0, 1
    while rows > 0:
        tile = _follow(smem, number)
        key, steps, links = tile_scheduler.key_steps(tile, batch, KEYS)
        for index in range(steps):
            if TRAITS.per_token:
                _gather_scales(smem.scales, batch, scoring, tile, key, step, TRAITS)
            if TRAITS.widens_k:
                _widen(smem.stored_k, smem.k, step, None)
            _widen(smem.stored_v, smem.v, step, tile.kv_len - key)
            key, step = tile_scheduler.next_key(key, links, batch, KEYS, index + 1 < steps), step + 1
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
            _clear_rows(wide, real_rows)
    fence_async_shared()  # The tensor cores must see these stores.
    consumer_release(source, read)
    producer_commit(target, written)


@gluon.jit
def _gather_scales(
    pipeline: Pipeline, batch: Batch, scoring: Scoring, tile: Tile, first_key: gl.tensor, step: gl.tensor,
    TRAITS: gl.constexpr
) -> None:
    key = first_key + gl.arange(0, pipeline.buffer.shape[1], gl.BlockedLayout([1], [32], [4], [0]))
    real, head = key < tile.kv_len, tile.head // batch.group
    item, token = common.locate(batch, tile.request, tile.k_start, key, real, TRAITS)
    if TRAITS.k_per_token:
        k_scales = gl.load(at(scoring.k_scale, item, token, head), real, other=0.0)
    if TRAITS.v_per_token:
        v_scales = gl.load(at(scoring.v_scale, item, token, head), real, other=0.0)
    stage = producer_acquire(pipeline, step)
    if TRAITS.k_per_token:
        pipeline.buffer.index(2 * stage).store(k_scales)
    if TRAITS.v_per_token:
        pipeline.buffer.index(2 * stage + 1).store(v_scales)
    producer_commit(pipeline, stage)


# The consumers. An iteration multiplies one step's weights by its values and, at the same time, makes the next step's
# weights. The next step may be the first of the next tile, so tiles leave no gap between them.


@gluon.jit
def _consumer(
    smem: SharedStorage, out: View, out_boxes: tma.tensor_descriptor, lse: gl.tensor | None, batch: Batch,
    scoring: Scoring, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    KEYS: gl.constexpr = smem.k.buffer.shape[1]
    WIDTH: gl.constexpr = TRAITS.value_dim
    qk: gl.constexpr = accumulator(KEYS, smem.k.buffer.dtype.primitive_bitwidth)
    pv: gl.constexpr = accumulator(min(WIDTH, 128), 16)
    # An exact step's largest weight is a power of two, and a lazy step's is rounded. In a short row one weight can
    # matter so much that this shows, unless weights are finer than results.
    EXACT_STEPS: gl.constexpr = 1024 // KEYS if smem.v.buffer.dtype == out_boxes.dtype else 1
    number, step = 0, 0
    tile, goes_on, key, steps, links, queries = _open_tile(smem, batch, number, qk, CONSUMER)
    products = warpgroup_mma_wait(0, deps=[_issue_qk(smem, queries, step, qk)])
    consumer_release(smem.k, stage_of(smem.k, step))
    softmax = _start_softmax(batch, scoring, tile, qk, TRAITS)
    weights, rescale, softmax = _exact_softmax(smem, batch, scoring, tile, softmax, products, key, step, TRAITS)
    packed = _pack_weights(smem, weights, step, TRAITS)

    while goes_on:
        if not TRAITS.widens_v:
            _clear_unused_values(smem, tile.kv_len - key, step)
        acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, pv)
        for _ in range(gl.minimum(steps, EXACT_STEPS) - 1 if EXACT_STEPS > 1 else 0):
            key, step = tile_scheduler.next_key(key, links, batch, KEYS), step + 1
            acc, packed, rescale, softmax = _exact_iteration(
                smem, batch, scoring, tile, softmax, queries, packed, acc, key, step, qk, TRAITS
            )
            acc *= as_column(rescale, pv)
        for _ in range(steps - EXACT_STEPS):
            key, step = tile_scheduler.next_key(key, links, batch, KEYS), step + 1
            acc, packed, softmax = _lazy_iteration(
                smem, batch, scoring, tile, softmax, queries, packed, acc, key, step, qk, TRAITS, CONSUMER
            )
        consumer_release(smem.q, stage_of(smem.q, number))

        done, done_softmax, number, step = tile, softmax, number + 1, step + 1
        tile, goes_on, key, steps, links, queries = _open_tile(smem, batch, number, qk, CONSUMER)
        softmax = _start_softmax(batch, scoring, tile, qk, TRAITS)
        acc, packed, rescale, softmax = _exact_iteration(
            smem, batch, scoring, tile, softmax, queries, packed, acc, key, step, qk, TRAITS
        )
        _epilogue(smem, out, out_boxes, lse, batch, done, done_softmax, acc, TRAITS, CONSUMER)

    # No copy may still be under way when the program ends.
    consumer_wait(smem.v, step)
    tma.store_wait(0)


@gluon.jit
def _open_tile(
    smem: SharedStorage, batch: Batch, number: gl.tensor, qk: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """Waits for a tile. Returns this half, whether the tile is real, its steps, and the queries."""
    KEYS: gl.constexpr = smem.k.buffer.shape[1]
    whole = tile_scheduler.unpack(_next_tile(smem, number))
    key, steps, links = tile_scheduler.key_steps(whole, batch, KEYS)
    half = Tile(
        whole.rows - CONSUMER * WGMMA_M, whole.q_item, whole.token + CONSUMER * WGMMA_M, whole.own + CONSUMER * WGMMA_M,
        whole.request, whole.k_start, whole.kv_len, whole.head
    )
    place = 2 * stage_of(smem.q, number) + CONSUMER
    queries = smem.q.buffer.index(place)
    if queries.dtype != smem.k.buffer.dtype:
        queries = queries.load(gl.DotOperandLayout(0, qk, 2)).to(smem.k.buffer.dtype)
    if len(smem.q_tails):
        queries = queries, smem.q_tails[0].index(place)
    return half, whole.rows > 0, key, steps, links, queries


@gluon.jit
def _clear_unused_values(smem: SharedStorage, used: gl.tensor, step: gl.tensor) -> None:
    """The other consumer does the same at the same time, but stores the same values."""
    if used < smem.v.buffer.shape[1]:
        _clear_rows(smem.v.buffer.index(consumer_wait(smem.v, step)), used)
        fence_async_shared()  # The tensor cores must see these stores,
        barrier()  # from every warp.


@gluon.jit
def _exact_iteration(
    smem: SharedStorage, batch: Batch, scoring: Scoring, tile: Tile, softmax: Softmax, queries: gl.base_value,
    packed: gl.tensor, acc: gl.tensor, key: gl.tensor, step: gl.tensor, qk: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tuple:
    """The sums up to the step before; this step's weights, the factor for those sums, and the new state."""
    products, pending = _issue_wgmmas(smem, queries, packed, acc, step, qk)
    consumer_release(smem.k, stage_of(smem.k, step))
    weights, rescale, softmax = _exact_softmax(smem, batch, scoring, tile, softmax, products, key, step, TRAITS)
    acc = _wait_pv(smem, pending, step)
    return acc, _pack_weights(smem, weights, step, TRAITS), rescale, softmax


@gluon.jit
def _lazy_iteration(
    smem: SharedStorage, batch: Batch, scoring: Scoring, tile: Tile, softmax: Softmax, queries: gl.base_value,
    packed: gl.tensor, acc: gl.tensor, key: gl.tensor, step: gl.tensor, qk: gl.constexpr, TRAITS: gl.constexpr,
    CONSUMER: gl.constexpr
) -> gl.tuple:
    """The same, with any rescaling done."""
    products, pending = _issue_wgmmas(smem, queries, packed, acc, step, qk)
    weights, added, fits = _lazy_softmax(smem, batch, scoring, tile, softmax, products, key, step, TRAITS, CONSUMER)
    acc = _wait_pv(smem, pending, step)
    if fits:
        softmax = Softmax(softmax.factor, softmax.row_max, softmax.row_sum + added, softmax.descale)
    else:
        products = warpgroup_mma_wait(0, deps=[_issue_qk(smem, queries, step, qk)])
        weights, rescale, softmax = _exact_softmax(smem, batch, scoring, tile, softmax, products, key, step, TRAITS)
        pv: gl.constexpr = acc.type.layout
        acc *= as_column(rescale, pv)
    consumer_release(smem.k, stage_of(smem.k, step))
    return acc, _pack_weights(smem, weights, step, TRAITS), softmax


@gluon.jit
def _issue_qk(smem: SharedStorage, queries: gl.base_value, step: gl.tensor, qk: gl.constexpr) -> gl.base_value:
    stage = consumer_wait(smem.k, step)
    keys = smem.k.buffer.index(stage).permute((1, 0))
    KEYS: gl.constexpr = keys.shape[1]
    unused = gl.zeros([WGMMA_M, KEYS], gl.float32, qk)
    if len(smem.k_tails):  # Products finish in order, so a wait for the second covers the first.
        products = warpgroup_mma(queries[0], keys, unused, use_acc=False, is_async=True)
        return warpgroup_mma(queries[1], smem.k_tails[0].index(stage).permute((1, 0)), products, is_async=True)
    else:
        return warpgroup_mma(queries, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _issue_wgmmas(
    smem: SharedStorage, queries: gl.base_value, packed: gl.tensor, acc: gl.tensor, step: gl.tensor, qk: gl.constexpr
) -> gl.tuple:
    """This step's products; and the step before's weighted values, which are not ready yet."""
    pv: gl.constexpr = acc.type.layout
    operand = as_operand(packed, smem.v.buffer.dtype, pv)
    products = _issue_qk(smem, queries, step, qk)
    values = smem.v.buffer.index(consumer_wait(smem.v, step - 1))
    pending = warpgroup_mma(operand, values, acc, is_async=True)
    return warpgroup_mma_wait(1, deps=[products]), (pending, operand)


@gluon.jit
def _wait_pv(smem: SharedStorage, pending: gl.tuple, step: gl.tensor) -> gl.tensor:
    # Naming the weights too keeps their registers for the product that still reads them.
    acc = warpgroup_mma_wait(0, deps=[pending[0], pending[1]])[0]
    consumer_release(smem.v, stage_of(smem.v, step - 1))
    return acc


@gluon.jit
def _pack_weights(smem: SharedStorage, weights: gl.tensor, step: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    """A step's weights are final, so this also frees its scales."""
    if TRAITS.per_token:
        consumer_release(smem.scales, stage_of(smem.scales, step))
    return pack_pairs(weights, smem.v.buffer.dtype)


# Online softmax, which sets the pace. After a tile's first steps it rescales lazily: it assumes that `row_max` is still
# high enough, which saves finding the maximum and rescaling the accumulator. The sum of the weights shows when that was
# wrong, and the step is then done again, exactly.

_LIMIT = gl.constexpr(65000.0)  # fp16 holds this.


@gluon.jit
def _start_softmax(batch: Batch, scoring: Scoring, tile: Tile, layout: gl.constexpr, TRAITS: gl.constexpr) -> Softmax:
    row = gl.arange(0, WGMMA_M, gl.SliceLayout(1, layout))
    kv_head, is_row = tile.head // batch.group, row < tile.rows
    factor = common.score_factor(scoring, tile.q_item, tile.token + row, tile.head, kv_head, is_row, TRAITS)
    row_max, row_sum = common.softmax_start(scoring, tile.head + row * 0, is_row)
    row_sum = gl.where(gl.arange(0, 8, gl.SliceLayout(0, layout))[None, :] == 0, row_sum[:, None], 0.0)
    return Softmax(factor, row_max, row_sum, common.first_descale(scoring, kv_head, row_max, TRAITS))


@gluon.jit
def _exact_softmax(
    smem: SharedStorage, batch: Batch, scoring: Scoring, tile: Tile, softmax: Softmax, products: gl.tensor,
    key: gl.tensor, step: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """The weights, the factor for the sums so far, and the new `Softmax`."""
    products, factor = _score(smem, batch, scoring, tile, softmax, products, key, step, TRAITS)
    weights, rescale, row_max = online_softmax_fused(products, row_maxima(products), factor, softmax.row_max)
    row_sum, descale = softmax.row_sum * rescale[:, None] + thread_sums(weights), softmax.descale
    if TRAITS.v_per_token:
        scales = _scales(smem, step, 1, products)
        weights, rescale, descale = scale_values(weights, rescale, descale, scales)
    return weights, rescale, Softmax(softmax.factor, row_max, row_sum, descale)


@gluon.jit
def _lazy_softmax(
    smem: SharedStorage, batch: Batch, scoring: Scoring, tile: Tile, softmax: Softmax, products: gl.tensor,
    key: gl.tensor, step: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """The weights, what they add to `row_sum`, and whether all of them are small enough."""
    products, factor = _score(smem, batch, scoring, tile, softmax, products, key, step, TRAITS)
    weights = gl.exp2(products * factor[:, None] - softmax.row_max[:, None])
    added = thread_sums(weights)
    largest = added
    if TRAITS.v_per_token:
        weights *= _scales(smem, step, 1, products) * (1.0 / softmax.descale)[:, None]
        largest = gl.maximum(added, thread_sums(weights))
    by_thread = gl.max(gl.max(largest.reshape([4, 2, 8, 4, 2]), 4), 1)
    return weights, added, not any_thread(by_thread >= _LIMIT, CONSUMER)


@gluon.jit
def _score(
    smem: SharedStorage, batch: Batch, scoring: Scoring, tile: Tile, softmax: Softmax, products: gl.tensor,
    key: gl.tensor, step: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """Applies the keys' own scales, the cap and the mask. Returns products and row factors."""
    if TRAITS.k_per_token:
        products *= _scales(smem, step, 0, products)
    products, factor = common.soft_cap(scoring, products, softmax.factor)

    KEYS: gl.constexpr = products.shape[1]
    hides_late = gl.minimum(tile.own + batch.ahead, tile.kv_len - 1) - key < KEYS - 1
    hides_early = tile.own + WGMMA_M - 1 - batch.behind > key
    if hides_late | hides_early:
        own = tile.own + gl.arange(0, WGMMA_M, gl.SliceLayout(1, products.type.layout))[:, None]
        column = gl.arange(0, KEYS, gl.SliceLayout(0, products.type.layout))[None, :]
        # Only bits 1 and 2 of a column differ between threads. The rest then needs no register.
        column, first = column & ~6, key + (column & 6)
        highest = gl.minimum(own + batch.ahead, tile.kv_len - 1)
        products = gl.where(column <= highest - first, products, -float("inf"))
        if hides_early:
            products = gl.where(column >= own - batch.behind - first, products, -float("inf"))
    return products, factor


@gluon.jit
def _scales(smem: SharedStorage, step: gl.tensor, OF_V: gl.constexpr, like: gl.tensor) -> gl.tensor:
    scales = smem.scales.buffer.index(2 * consumer_wait(smem.scales, step) + OF_V)
    return scales.load(gl.SliceLayout(0, like.type.layout))[None, :]


# The epilogue.


@gluon.jit
def _epilogue(
    smem: SharedStorage, out: View, boxes: tma.tensor_descriptor, lse: gl.tensor | None, batch: Batch, tile: Tile,
    softmax: Softmax, acc: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    row_sum = gl.sum(softmax.row_sum, 1)
    if lse is not None:
        row = gl.arange(0, WGMMA_M, row_sum.type.layout)
        pointers = common.lse_at(lse, batch, tile.q_item, tile.token + row, tile.head)
        gl.store(pointers, (softmax.row_max + gl.log2(row_sum)) / LOG2_E, row < tile.rows)
    pv: gl.constexpr = acc.type.layout
    results = (acc * as_column(inverse(row_sum) * softmax.descale, pv)).to(boxes.dtype)
    # TMA would write a half that is not full over the next request's rows.
    if not TRAITS.stores_by_tma or tile.rows < WGMMA_M:
        own = gl.arange(0, WGMMA_M, row_sum.type.layout)
        store_rows(at(out, tile.q_item, tile.token + own, tile.head), results, own < tile.rows)
    else:
        COLUMNS: gl.constexpr = TRAITS.value_dim // boxes.block_shape[3]
        tma.store_wait(0)  # The last tile's copy may still be reading this memory,
        barrier()  # and only one thread has waited.
        smem.out.index(CONSUMER).store(results)
        fence_async_shared()  # TMA must see that store,
        barrier()  # from every warp.
        for column in gl.static_range(COLUMNS):
            box = as_boxes(smem.out, boxes).index(CONSUMER * COLUMNS + column)
            tma_store(boxes, [tile.q_item, tile.token, tile.head, column * box.shape[3]], box)
