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
    warpgroup_mma,
    warpgroup_mma_wait,
)

from warploom.ops.attention import combine, select, split_kv
from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.call import NO_WINDOW, Call
from warploom.ops.attention.select import Sm90Mla
from warploom.ops.attention.sm90_common import Batch, Scoring, at
from warploom.ops.attention.split_kv import Item, Run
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
from warploom.primitives.gpu.softmax import inverse, online_softmax_fused, scale_values
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, barrier

LATENT, ROPE = gl.constexpr(select.LATENT_DIM), gl.constexpr(select.LATENT_KEY_DIM - select.LATENT_DIM)

ROWS = gl.constexpr(select.MLA.rows)

_ALL = gl.constexpr(NO_WINDOW)  # The most queries of a request that it serves.
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_RESULTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
_PREFETCHED_TILES = gl.constexpr(3)  # FP8 passes through registers, which hold one.


class SharedStorage(NamedTuple):
    q: Any  # The latent part, and RoPE's.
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
        common.scoring_of(call), common.traits_of(call), tiles, OPT[0], num_warps=8, maxnreg=128
    )
    combine.launch_sm90(partials, out, by_row, batch, NO_WINDOW, tiles)


OPT = [(0, 112, 80)]


@gpu_kernel("by_row", "batch", "scoring", language=gluon)
def _sm90_mla(
    q: View, k: View, out: View, by_row: combine.ByRow, partials: combine.Partials, batch: Batch, scoring: Scoring,
    TRAITS: gl.constexpr, CONFIG: gl.constexpr, OPT: gl.constexpr
) -> None:
    common.prefetch_indices(batch)
    smem = _allocate(q.pointer.dtype.element_ty, k.pointer.dtype.element_ty, CONFIG)
    pdl_sync(LAUNCH_EARLY=False)
    item, run = split_kv.first_run(batch, _ALL, CONFIG)
    gl.warp_specialize(
        [
            (_pv_consumer, (smem, out, by_row, partials, batch, item, run, CONFIG)),
            (_qk_consumer, (smem, q, batch, scoring, item, run, TRAITS, CONFIG, gl.constexpr(OPT[0]))),
            (_producer, (smem, k, batch, scoring, item, run, TRAITS, CONFIG)),
        ], [4, 4], [OPT[1], OPT[2]]
    )


@gluon.jit
def _allocate(dtype: gl.constexpr, stored: gl.constexpr, CONFIG: gl.constexpr) -> SharedStorage:
    KEYS: gl.constexpr = CONFIG.keys
    STAGES: gl.constexpr = CONFIG.stages
    return SharedStorage(
        (allocate_matrices(dtype, 1, ROWS, LATENT), allocate_matrices(dtype, 1, ROWS, ROPE)),
        make_pipeline(allocate_matrices(dtype, STAGES, KEYS, LATENT), STAGES, 1, 1 if stored.is_fp8() else 128),
        allocate_matrices(dtype, STAGES, KEYS, ROPE), gl.allocate_shared_memory(gl.float32, [2 * STAGES, KEYS], UNSWIZZLED),
        make_pipeline(allocate_matrices(dtype, 2, ROWS, KEYS), 2, 1),
        gl.allocate_shared_memory(gl.float32, [4, ROWS], UNSWIZZLED)
    )


@gluon.jit
def _features(rows: gl.tensor) -> gl.tuple:
    """The addresses of the latent part and of RoPE's, in the rows that start at these."""
    latent, rope = gl.arange(0, LATENT, gl.SliceLayout(0, _COPY)), gl.arange(0, ROPE, gl.SliceLayout(0, _COPY))
    return rows[:, None] + latent[None, :], rows[:, None] + (LATENT + rope)[None, :]


# The producer. Slots past a request's end become zeros, since 0 times NaN is NaN.


@gluon.jit
def _producer(
    smem: SharedStorage, k: View, batch: Batch, scoring: Scoring, item: Item, run: Run, TRAITS: gl.constexpr,
    CONFIG: gl.constexpr
) -> None:
    KEYS: gl.constexpr = CONFIG.keys
    while run.count > 0:
        key = item.first_key + run.tile * KEYS + gl.arange(0, KEYS, gl.SliceLayout(1, _COPY))
        for step in range(run.step, run.step + run.count):
            page, slot = common.locate(batch, item.request, item.k_start, key, key < item.kv_len, TRAITS)
            if k.pointer.dtype.element_ty.is_fp8():
                _widen_tile(smem, step, k, batch, scoring, item, key, page, slot, TRAITS)
            else:
                stage, is_key = producer_acquire(smem.keys, step), (key < item.kv_len)[:, None]
                latent, rope = _features(at(k, page, slot, gl.program_id(0)))
                async_load(smem.keys.buffer.index(stage), latent, is_key)
                async_load(smem.k_rope.index(stage), rope, is_key)
                async_copy.mbarrier_arrive(smem.keys.full.index(stage), increment_count=False)
            key += KEYS
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)
    async_copy.commit_group()  # No copy may still be under way when the program ends.
    async_copy.wait_group(0)


@gluon.jit
def _widen_tile(
    smem: SharedStorage, step: gl.tensor, k: View, batch: Batch, scoring: Scoring, item: Item, key: gl.tensor,
    page: gl.tensor, slot: gl.tensor, TRAITS: gl.constexpr
) -> None:
    head, is_key, later = gl.program_id(0), key < item.kv_len, key + _PREFETCHED_TILES * key.numel
    later_page, later_slot = common.locate(batch, item.request, item.k_start, later, later < item.kv_len, TRAITS)
    latent, rope = [gl.load(part, is_key[:, None], other=0.0) for part in _features(at(k, page, slot, head))]
    if TRAITS.k_per_token:
        k_scales = gl.load(at(scoring.k_scale, page, slot, head), is_key, other=0.0)
    if TRAITS.v_per_token:
        v_scales = gl.load(at(scoring.v_scale, page, slot, head), is_key, other=0.0)
    lines: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows = gl.convert_layout(at(k, later_page, later_slot, head), gl.SliceLayout(1, lines), assert_trivial=True)
    line = gl.minimum(128 * gl.arange(0, 8, gl.SliceLayout(0, lines)), LATENT + ROPE - 1)
    prefetch(rows[:, None] + line[None, :], gl.to_tensor(True))

    stage = producer_acquire(smem.keys, step)
    smem.keys.buffer.index(stage).store(latent.to(gl.float16).to(smem.k_rope.dtype))
    smem.k_rope.index(stage).store(rope.to(gl.float16).to(smem.k_rope.dtype))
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
    CONFIG: gl.constexpr, HELD: gl.constexpr
) -> None:
    KEYS: gl.constexpr = CONFIG.keys
    qk: gl.constexpr = accumulator(KEYS, 16)
    by_key: gl.constexpr = gl.SliceLayout(0, qk)
    ends = 0
    while run.count > 0:
        place = split_kv.place_of(batch, item, CONFIG)
        row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))
        token, head = combine.token_and_head(batch, place, row)
        for part in gl.static_range(2):
            pointers = _features(at(q, place.item, token, head))[part]
            async_load(smem.q[part].index(0), pointers, (row < place.end_row)[:, None])
        async_copy.commit_group()

        row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, qk))
        token, head = combine.token_and_head(batch, place, row)
        factor = common.score_factor(scoring, place.item, token, head, gl.program_id(0), row < place.end_row, TRAITS)
        descale = common.first_descale(scoring, gl.program_id(0), factor, TRAITS)
        row_max, row_sum = common.softmax_start(scoring, head, run.tile == 0)
        first_own = item.kv_len - common.queries_of(batch, item.request)[2]
        own = first_own + token - place.first_token
        key = item.first_key + run.tile * KEYS
        async_copy.wait_group(0)
        barrier()
        held: gl.tuple = ()
        for at_ in gl.static_range(HELD):
            held += (smem.q[0].index(0).slice(at_ * 128, 128, 1).load(gl.DotOperandLayout(0, qk, 2)),)

        for step in range(run.step, run.step + run.count):
            stage = consumer_wait(smem.keys, step)
            fence_async_shared()  # The tensor cores must see what threads have copied.
            products = gl.zeros([ROWS, KEYS], gl.float32, qk)
            products = warpgroup_mma(
                smem.q[1].index(0), smem.k_rope.index(stage).permute((1, 0)), products, use_acc=False, is_async=True
            )
            for at_ in gl.static_range(4):
                if at_ < HELD:
                    products = warpgroup_mma(held[at_], smem.keys.buffer.index(stage).slice(at_ * 128, 128, 1).permute((1, 0)), products, is_async=True)
                else:
                    products = warpgroup_mma(smem.q[0].index(0).slice(at_ * 128, 128, 1), smem.keys.buffer.index(stage).slice(at_ * 128, 128, 1).permute((1, 0)), products, is_async=True)
            free = producer_acquire(smem.weights, step + ends)
            products = warpgroup_mma_wait(0, deps=[products])
            if TRAITS.k_per_token:
                products *= smem.scales.index(2 * stage).load(by_key)[None, :]
            products, unit = common.soft_cap(scoring, products, factor)
            if (key + KEYS > first_own) | (key < item.kv_len - batch.behind):
                index = (key + gl.arange(0, KEYS, by_key))[None, :]
                highest = gl.minimum(own + batch.ahead, item.kv_len - 1)[:, None]
                products = gl.where((index >= (own - batch.behind)[:, None]) & (index <= highest), products, -float("inf"))
            weights, rescale, row_max = online_softmax_fused(products, gl.max(products, 1), unit, row_max)
            row_sum = row_sum * rescale + gl.sum(weights, 1)
            if TRAITS.v_per_token:
                scales = smem.scales.index(2 * stage + 1).load(by_key)[None, :]
                weights, rescale, descale = scale_values(weights, rescale, descale, scales)
            smem.weights.buffer.index(free).store(weights.to(smem.k_rope.dtype))
            _post(smem, free, (rescale,))
            key += KEYS

        free = producer_acquire(smem.weights, run.step + run.count + ends)
        _post(smem, free, (inverse(row_sum) * descale, row_max + gl.log2(row_sum)))
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)
        ends += 1


@gluon.jit
def _post(smem: SharedStorage, stage: gl.tensor, factors: gl.tuple) -> None:
    for index in gl.static_range(len(factors)):
        smem.factors.index(2 * stage + index).store(factors[index])
    fence_async_shared()  # The tensor cores must see the weights,
    barrier()  # from every warp.
    producer_commit(smem.weights, stage)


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
            acc *= smem.factors.index(2 * posted).load(rows)[:, None]
            acc = warpgroup_mma(smem.weights.buffer.index(posted), smem.keys.buffer.index(stage), acc)
            barrier()  # Both warpgroups have finished.
            consumer_release(smem.keys, stage)
            consumer_release(smem.weights, posted)

        posted = consumer_wait(smem.weights, run.step + run.count + ends)
        factor, lses = smem.factors.index(2 * posted).load(rows), smem.factors.index(2 * posted + 1).load(rows)
        barrier()
        consumer_release(smem.weights, posted)
        combine.store(out, by_row, partials, batch, item, run, acc * factor[:, None], lses, CONFIG)
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)
        ends += 1
