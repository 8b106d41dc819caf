"""Latent attention (MLA) on Hopper. A token's value is the first 512 of its key's 576 features, so it is loaded once.

`split_kv` cuts the keys into splits, and `combine` joins them, as for `sm90_decode`. A block has 64 rows. Where a
request has more, its heads are dealt out as if to several KV heads, whose programs find each other's reads in L2.

The results of a block fill half of an SM's registers, so the two GEMMs have partitions of their own:

| Partition | Warps | Work |
|---|---|---|
| `_producer` | 4 | Copies a tile of 32 keys into each stage, and widens FP8 on the way |
| `_qk_consumer` | 4 | Loads the queries; q @ k and the online softmax. It hands the weights on through shared memory |
| `_pv_consumer` | 8 | weights @ v, with 256 features for each warpgroup; the epilogue |

Shared memory: the queries, four stages of keys and two of weights, 224 KiB.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from warploom.ops.attention import combine, select, split_kv
from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.call import NO_WINDOW, Call
from warploom.ops.attention.select import Sm90Mla
from warploom.ops.attention.sm90_common import Batch, Scoring, at
from warploom.ops.attention.split_kv import Item, Place, Run
from warploom.primitives.gpu.layouts import UNSWIZZLED, View, accumulator, allocate_matrices
from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.primitives.gpu.pipeline import (
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
    stage_of,
)
from warploom.primitives.gpu.softmax import HEADROOM, inverse, online_softmax_fused, scale_values
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, barrier, reinterpret

LATENT, ROPE = gl.constexpr(select.LATENT_DIM), gl.constexpr(select.LATENT_KEY_DIM - select.LATENT_DIM)

ROWS, KEYS, STAGES = map(gl.constexpr, select.MLA[:3])

_SLICES = gl.constexpr(select.LATENT_KEY_DIM // ROPE.value)
_ALL = gl.constexpr(NO_WINDOW)  # The most queries of a request that it serves.
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))  # The same, with 8 FP8 values as one word,
_BYTES = gl.constexpr(gl.BlockedLayout([1, 1, 8], [4, 8, 1], [4, 1, 1], [2, 1, 0]))  # and on an axis of their own.
_LINES = gl.constexpr(gl.BlockedLayout([1, 2], [32, 1], [1, 4], [1, 0]))  # Of keys, and their cache lines.
_SCORES = gl.constexpr(accumulator(KEYS.value, 16))
_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [8], [0]))
_RESULTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
# Neighbouring threads swap some of those, so that each store fills its sectors.
_STORED = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0], [0, 16], [0, 32], [0, 64], [0, 256]], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0], [0, 128]], [], [ROWS.value, LATENT.value]
    )
)

_HELD_SLICES = gl.constexpr(5)  # Of the queries, in registers. From shared memory, a product takes half as long again.
_POSTING_SLICE = gl.constexpr(7)
_SLACK = gl.constexpr(2.0)  # A score must pass the largest by so much to rescale its row. Most tiles then rescale none.
_PREFETCHED_TILES = gl.constexpr(3)  # FP8 passes through registers, which hold one.


class SharedStorage(NamedTuple):
    q: Any  # In slices as wide as RoPE's part.
    keys: Any  # Its buffer holds a tile's latents. Its barriers also stand for
    k_rope: Any
    scales: Any  # and each token's scales, k's and then v's.
    weights: Any  # Its barriers also stand for
    factors: Any  # two numbers a row: the rescale; or in an item's extra last step, the final factor and the LSE.


def launch(call: Call, config: Sm90Mla) -> None:
    shape = (*call.k.shape[:2], config.head_blocks)
    k_scale, v_scale = (None if scale is None else scale.expand(shape) for scale in (call.k_scale, call.v_scale))
    call = call._replace(k=call.k.expand(*shape, -1), k_scale=k_scale, v_scale=v_scale)
    tiles = config.tiles
    count = split_kv.count_splits(call, tiles, gpu(call.q.device).multiprocessors)
    partials = combine.allocate_slots(call.out, config.head_blocks, count, tiles.rows, False)
    out, by_row, batch = common.view_of(call.out), combine.ByRow(call.lse, None), common.batch_of(call)
    _sm90_mla(
        (config.head_blocks, count), common.view_of(call.q), common.view_of(call.k), out, by_row, partials, batch,
        common.scoring_of(call), common.traits_of(call), tiles, num_warps=8, maxnreg=128
    )
    combine.launch_sm90(partials, out, by_row, batch, NO_WINDOW, tiles)


@gpu_kernel("by_row", "batch", "scoring", language=gluon)
def _sm90_mla(
    q: View, k: View, out: View, by_row: combine.ByRow, partials: combine.Partials, batch: Batch, scoring: Scoring,
    TRAITS: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    common.prefetch_indices(batch)
    smem = _allocate(k.pointer.dtype.element_ty, CONFIG)
    pdl_sync(LAUNCH_EARLY=False)
    item, run = split_kv.first_run(batch, _ALL, CONFIG)
    gl.warp_specialize(
        [
            (_pv_consumer, (smem, out, by_row, partials, batch, item, run, CONFIG)),
            (_qk_consumer, (smem, q, batch, scoring, item, run, TRAITS, CONFIG)),
            (_producer, (smem, k, batch, scoring, item, run, TRAITS, CONFIG)),
        ], [4, 4], [88, 104] if TRAITS.widens_k else [144, 48]
    )


@gluon.jit
def _allocate(stored: gl.constexpr, CONFIG: gl.constexpr) -> SharedStorage:
    dtype: gl.constexpr = common.widened(stored)
    return SharedStorage(
        allocate_matrices(dtype, _SLICES, ROWS, ROPE),
        make_pipeline(allocate_matrices(dtype, STAGES, KEYS, LATENT), STAGES, 1, 1 if stored.is_fp8() else 128),
        allocate_matrices(dtype, STAGES, KEYS, ROPE),
        gl.allocate_shared_memory(gl.float32, [2 * STAGES, KEYS], UNSWIZZLED),
        make_pipeline(allocate_matrices(dtype, 2, ROWS, KEYS), 2, 1),
        gl.allocate_shared_memory(gl.float32, [4, ROWS], UNSWIZZLED)
    )


@gluon.jit
def _keys(smem: SharedStorage, stage: gl.tensor, AT: gl.constexpr) -> gl.shared_memory_descriptor:
    """A slice of a stage. The last is RoPE's."""
    return smem.k_rope.index(stage) if AT == _SLICES - 1 else smem.keys.buffer.index(stage).slice(AT * ROPE, ROPE, 1)


@gluon.jit
def _addresses(rows: gl.tensor, first: gl.tensor, COUNT: gl.constexpr) -> gl.tensor:
    """Of some features, in the rows that start at these."""
    return rows[:, None] + (first + gl.arange(0, COUNT, gl.SliceLayout(0, _COPY)))[None, :]


@gluon.jit
def _load_words(rows: gl.tensor, AT: gl.constexpr, is_key: gl.tensor) -> gl.tensor:
    """A slice of FP8. As bytes, each would take a register."""
    rows = gl.convert_layout(rows, gl.SliceLayout(1, _WORDS), True).to(gl.pointer_type(gl.int64), bitcast=True)
    word = AT * ROPE // 8 + gl.arange(0, ROPE // 8, gl.SliceLayout(0, _WORDS))
    is_key = gl.convert_layout(is_key, gl.SliceLayout(1, _WORDS), True)
    return gl.load(rows[:, None] + word[None, :], is_key[:, None], 0)


@gluon.jit
def _widened(words: gl.tensor) -> gl.tensor:
    byte = gl.arange(0, 8, gl.SliceLayout(0, gl.SliceLayout(1, _BYTES)))[None, :][:, None, :]
    pairs = gl.convert_layout(words, gl.SliceLayout(2, _BYTES), True)[:, :, None] >> 8 * byte
    return pairs.to(gl.int8).to(gl.float8e4nv, bitcast=True).to(gl.float16).reshape([KEYS, ROPE])


# The producers. Slots past a request's end become zeros, since 0 times NaN is NaN.


@gluon.jit
def _producer(
    smem: SharedStorage, k: View, batch: Batch, scoring: Scoring, item: Item, run: Run, TRAITS: gl.constexpr,
    CONFIG: gl.constexpr
) -> None:
    while run.count > 0:
        key = item.first_key + run.tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, _COPY))
        end = gl.minimum(item.kv_len, item.first_key + (run.tile + run.count) * KEYS)
        if k.pointer.dtype.element_ty.is_fp8():
            _widen_run(smem, k, batch, scoring, item, run, key, end, TRAITS)
        else:
            for step in range(run.step, run.step + run.count):
                rows = _rows(k, batch, item, key, end, TRAITS)
                stage = producer_acquire(smem.keys, step)
                async_load(smem.keys.buffer.index(stage), _addresses(rows, 0, LATENT), (key < end)[:, None])
                async_load(smem.k_rope.index(stage), _addresses(rows, LATENT, ROPE), (key < end)[:, None])
                async_copy.mbarrier_arrive(smem.keys.full.index(stage), increment_count=False)
                key += KEYS
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)
    async_copy.commit_group()  # No copy may still be under way when the program ends.
    async_copy.wait_group(0)


@gluon.jit
def _rows(x: View, batch: Batch, item: Item, key: gl.tensor, end: gl.tensor, TRAITS: gl.constexpr) -> gl.tensor:
    page, slot = common.locate(batch, item.request, item.k_start, key, key < end, TRAITS)
    return at(x, page, slot, gl.program_id(0))


@gluon.jit
def _widen_run(
    smem: SharedStorage, k: View, batch: Batch, scoring: Scoring, item: Item, run: Run, key: gl.tensor, end: gl.tensor,
    TRAITS: gl.constexpr
) -> None:
    """FP8 passes through registers. As each slice leaves them, the next tile's is loaded, from L2."""
    line = gl.minimum(128 * gl.arange(0, 8, gl.SliceLayout(0, _LINES)), LATENT + ROPE - 1)[None, :]
    rows = _rows(k, batch, item, key, end, TRAITS)
    held = [_load_words(rows, part, key < end) for part in (0, 1, 2, 3, 4, 5, 6, 7, 8)]
    for step in range(run.step, run.step + run.count):
        own = item.first_key + (run.tile + step - run.step) * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, _LINES))
        if TRAITS.k_per_token:
            k_scales = gl.load(_rows(scoring.k_scale, batch, item, own, end, TRAITS), own < end, other=0.0)
        if TRAITS.v_per_token:
            v_scales = gl.load(_rows(scoring.v_scale, batch, item, own, end, TRAITS), own < end, other=0.0)
        later = _rows(k, batch, item, own + _PREFETCHED_TILES * KEYS, end, TRAITS)
        key += KEYS
        rows = _rows(k, batch, item, key, end, TRAITS)
        stage = producer_acquire(smem.keys, step)
        following: gl.tuple = ()
        for part in gl.static_range(_SLICES):
            _keys(smem, stage, part).store(_widened(held[part]))
            following += (_load_words(rows, part, key < end),)
        held = following
        prefetch(later[:, None] + line, gl.to_tensor(True))
        if TRAITS.k_per_token:
            smem.scales.index(2 * stage).store(k_scales)
        if TRAITS.v_per_token:
            smem.scales.index(2 * stage + 1).store(v_scales)
        barrier()  # The thread that signals the stage is not the only one that stored.
        producer_commit(smem.keys, stage)


# The consumers. A step of the weights' pipeline is a tile, or an item's end.


@gluon.jit
def _qk_consumer(
    smem: SharedStorage, q: View, batch: Batch, scoring: Scoring, item: Item, run: Run, TRAITS: gl.constexpr,
    CONFIG: gl.constexpr
) -> None:
    by_key: gl.constexpr = gl.SliceLayout(0, _SCORES)
    ends = 0
    while run.count > 0:
        place = split_kv.place_of(batch, item, CONFIG)
        row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, _SCORES))
        token, head = combine.token_and_head(batch, place, row)
        factor = common.score_factor(scoring, place.item, token, head, gl.program_id(0), row < place.end_row, TRAITS)
        descale = common.first_descale(scoring, gl.program_id(0), factor, TRAITS)
        row_max, row_sum = common.softmax_start(scoring, head, run.tile == 0)
        first_own = item.kv_len - common.queries_of(batch, item.request)[2]
        own, key = first_own + token - place.first_token, item.first_key + run.tile * KEYS
        held, factor = _load_queries(smem, q, batch, place, factor, TRAITS)

        for step in range(run.step, run.step + run.count):
            stage = consumer_wait(smem.keys, step)
            pending = _issue_qk(smem, held, stage, step + ends, step > run.step, TRAITS)
            free = producer_acquire(smem.weights, step + ends)
            products = warpgroup_mma_wait(0, deps=[pending])
            if TRAITS.k_per_token:
                products *= smem.scales.index(2 * stage).load(by_key)[None, :]
            products, unit = common.soft_cap(scoring, products, factor)
            if (key + KEYS > first_own) | (key < item.kv_len - batch.behind):
                index = key + gl.arange(0, KEYS, by_key)[None, :]
                lowest, highest = own - batch.behind, gl.minimum(own + batch.ahead, item.kv_len - 1)
                products = gl.where((index >= lowest[:, None]) & (index <= highest[:, None]), products, -float("inf"))
            largest = gl.max(products, 1)
            largest = gl.where(largest * unit > row_max + (HEADROOM + _SLACK), largest, -float("inf"))
            weights, rescale, row_max = online_softmax_fused(products, largest, unit, row_max)
            row_sum = row_sum * rescale + gl.sum(weights, 1)
            if TRAITS.v_per_token:
                scales = smem.scales.index(2 * stage + 1).load(by_key)[None, :]
                weights, rescale, descale = scale_values(weights, rescale, descale, scales)
            smem.weights.buffer.index(free).store(weights.to(smem.q.dtype))
            smem.factors.index(2 * free).store(rescale)
            key += KEYS

        end = run.step + run.count + ends
        _post(smem, end - 1, True)
        last = producer_acquire(smem.weights, end)
        smem.factors.index(2 * last).store(inverse(row_sum) * descale)
        smem.factors.index(2 * last + 1).store(row_max + gl.log2(row_sum))
        _post(smem, end, True)
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)
        ends += 1


@gluon.jit
def _load_queries(
    smem: SharedStorage, q: View, batch: Batch, place: Place, factor: gl.tensor, TRAITS: gl.constexpr
) -> gl.tuple:
    """The slices that stay in registers, and the rows' factors."""
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))
    token, head = combine.token_and_head(batch, place, row)
    is_row = row < place.end_row
    given = reinterpret(smem.q, dtype, [_SLICES, ROWS, ROPE], smem.q.layout)
    for part in range(_SLICES):
        async_load(given.index(part), _addresses(at(q, place.item, token, head), part * ROPE, ROPE), is_row[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()
    if dtype != smem.q.dtype:  # Widened keys are fp16. A power of two brings each row into its range.
        peak = gl.full_like(factor, 2.0**-100)
        for part in range(_SLICES):
            peak = gl.maximum(peak, gl.max(gl.abs(given.index(part).load(_SCORES).to(gl.float32)), 1))
        unit = (peak.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True) * 2.0**-14
        for part in range(_SLICES):
            smem.q.index(part).store(
                (given.index(part).load(_SCORES).to(gl.float32) * (1 / unit)[:, None]).to(gl.float16)
            )
        factor *= unit
    fence_async_shared()  # The tensor cores must see these stores,
    barrier()  # from every warp.
    queries: gl.tuple = ()
    for index in gl.static_range(0 if TRAITS.widens_k else _HELD_SLICES):
        queries += (smem.q.index(index).load(gl.DotOperandLayout(0, _SCORES, 2)),)
    return queries, factor


@gluon.jit
def _issue_qk(
    smem: SharedStorage, held: gl.tuple, stage: gl.tensor, step: gl.tensor, posts: gl.tensor, TRAITS: gl.constexpr
) -> gl.base_value:
    """Posts the weights of the step before only near its end, so that their GEMM runs beside the next softmax."""
    if TRAITS.widens_k:
        fence_async_shared()  # For the producer's stores. There it would wait for the next tile's loads too.
    products = gl.zeros([ROWS, KEYS], gl.float32, _SCORES)
    for part in gl.static_range(_SLICES):
        # `step >> 31` is 0. If the compiler knew, it would keep every descriptor in a register, and spill.
        queries = held[part] if part < len(held) else smem.q.index(part + (step >> 31))
        keys = _keys(smem, stage, part).permute((1, 0))
        products = warpgroup_mma(queries, keys, products, use_acc=part > 0, is_async=True)
        if part == _POSTING_SLICE:
            _post(smem, step - 1, posts)
    return products


@gluon.jit
def _post(smem: SharedStorage, step: gl.tensor, exists: gl.tensor) -> None:
    barrier()  # The thread that signals the stage is not the only one that stored.
    mbarrier.arrive(smem.weights.full.index(stage_of(smem.weights, step)), pred=exists)


@gluon.jit
def _pv_consumer(
    smem: SharedStorage, out: View, by_row: combine.ByRow, partials: combine.Partials, batch: Batch, item: Item,
    run: Run, CONFIG: gl.constexpr
) -> None:
    rows: gl.constexpr = gl.SliceLayout(1, _RESULTS)
    ends = 0
    while run.count > 0:
        acc = gl.zeros([ROWS, LATENT], gl.float32, _RESULTS)
        for step in range(run.step, run.step + run.count):
            posted, stage = consumer_wait(smem.weights, step + ends), stage_of(smem.keys, step)
            fence_async_shared()  # For the weights. Here it is off the softmax's path.
            rescale = smem.factors.index(2 * posted)
            if gl.max((rescale.load(_EVERY_WARP) != 1).to(gl.int32), 0) > 0:
                acc *= rescale.load(rows)[:, None]
            acc = warpgroup_mma(smem.weights.buffer.index(posted), smem.keys.buffer.index(stage), acc)
            barrier()  # Both warpgroups have finished.
            consumer_release(smem.keys, stage)
            consumer_release(smem.weights, posted)

        posted = consumer_wait(smem.weights, run.step + run.count + ends)
        factor, lses = smem.factors.index(2 * posted).load(rows), smem.factors.index(2 * posted + 1).load(rows)
        barrier()
        consumer_release(smem.weights, posted)
        combine.store(out, by_row, partials, batch, item, run, acc * factor[:, None], lses, CONFIG, _STORED)
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)
        ends += 1
