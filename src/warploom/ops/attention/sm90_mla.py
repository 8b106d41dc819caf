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
from warploom.primitives.gpu.softmax import inverse, online_softmax_fused, scale_values
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, barrier, reinterpret

LATENT, ROPE = gl.constexpr(select.LATENT_DIM), gl.constexpr(select.LATENT_KEY_DIM - select.LATENT_DIM)

ROWS, KEYS, STAGES = map(gl.constexpr, select.MLA[:3])

_SLICES = gl.constexpr(select.LATENT_KEY_DIM // ROPE.value)
_ALL = gl.constexpr(NO_WINDOW)  # The most queries of a request that it serves.
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_WORDS = gl.constexpr(gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0]))
_LINES = gl.constexpr(gl.BlockedLayout([1, 2], [32, 1], [1, 4], [1, 0]))
_BYTES = gl.constexpr(gl.BlockedLayout([1, 1, 8], [4, 8, 1], [4, 1, 1], [2, 1, 0]))
_RESULTS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 128, 16]))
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
        common.scoring_of(call), common.traits_of(call), tiles, OPT[0], num_warps=8, maxnreg=128
    )
    combine.launch_sm90(partials, out, by_row, batch, NO_WINDOW, tiles)


OPT = [(0, 96, 96, 1)]


@gpu_kernel("by_row", "batch", "scoring", language=gluon)
def _sm90_mla(
    q: View, k: View, out: View, by_row: combine.ByRow, partials: combine.Partials, batch: Batch, scoring: Scoring,
    TRAITS: gl.constexpr, CONFIG: gl.constexpr, OPT: gl.constexpr
) -> None:
    common.prefetch_indices(batch)
    smem = _allocate(k.pointer.dtype.element_ty, CONFIG)
    pdl_sync(LAUNCH_EARLY=False)
    item, run = split_kv.first_run(batch, _ALL, CONFIG)
    gl.warp_specialize(
        [
            (_pv_consumer, (smem, out, by_row, partials, batch, item, run, CONFIG)),
            (_qk_consumer, (smem, q, batch, scoring, item, run, TRAITS, CONFIG, gl.constexpr(OPT[0]), gl.constexpr(OPT[3]))),
            (_producer, (smem, k, batch, scoring, item, run, TRAITS, CONFIG)),
        ], [4, 4], [OPT[1], OPT[2]]
    )


@gluon.jit
def _allocate(stored: gl.constexpr, CONFIG: gl.constexpr) -> SharedStorage:
    dtype: gl.constexpr = common.widened(stored)
    return SharedStorage(
        allocate_matrices(dtype, _SLICES, ROWS, ROPE),
        make_pipeline(allocate_matrices(dtype, STAGES, KEYS, LATENT), STAGES, 1, 1 if stored.is_fp8() else 128),
        allocate_matrices(dtype, STAGES, KEYS, ROPE), gl.allocate_shared_memory(gl.float32, [2 * STAGES, KEYS], UNSWIZZLED),
        make_pipeline(allocate_matrices(dtype, 2, ROWS, KEYS), 2, 1),
        gl.allocate_shared_memory(gl.float32, [4, ROWS], UNSWIZZLED)
    )


@gluon.jit
def _keys(smem: SharedStorage, stage: gl.tensor, AT: gl.constexpr) -> gl.shared_memory_descriptor:
    """A slice of a stage. The last is RoPE's."""
    return smem.k_rope.index(stage) if AT == _SLICES - 1 else smem.keys.buffer.index(stage).slice(AT * ROPE, ROPE, 1)


@gluon.jit
def _addresses(rows: gl.tensor, part: gl.tensor) -> gl.tensor:
    """Of that slice, in the rows that start at these."""
    return rows[:, None] + (part * ROPE + gl.arange(0, ROPE, gl.SliceLayout(0, _COPY)))[None, :]


@gluon.jit
def _load_words(rows: gl.tensor, AT: gl.constexpr, is_key: gl.tensor) -> gl.tensor:
    """A slice of FP8. As bytes, each would take a register."""
    rows = gl.convert_layout(rows, gl.SliceLayout(1, _WORDS), True).to(gl.pointer_type(gl.int64), bitcast=True)
    word = AT * ROPE // 8 + gl.arange(0, ROPE // 8, gl.SliceLayout(0, _WORDS))
    return gl.load(rows[:, None] + word[None, :], gl.convert_layout(is_key, gl.SliceLayout(1, _WORDS), True)[:, None], 0)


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
                for part in gl.static_range(_SLICES):
                    async_load(_keys(smem, stage, part), _addresses(rows, part), (key < end)[:, None])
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


class Softmax(NamedTuple):
    row_max: Any
    row_sum: Any
    descale: Any


@gluon.jit
def _qk_consumer(
    smem: SharedStorage, q: View, batch: Batch, scoring: Scoring, item: Item, run: Run, TRAITS: gl.constexpr,
    CONFIG: gl.constexpr, HELD: gl.constexpr, MODE: gl.constexpr
) -> None:
    """The next tile's products are under way during a tile's softmax."""
    qk: gl.constexpr = accumulator(KEYS, 16)
    ends = 0
    while run.count > 0:
        place = split_kv.place_of(batch, item, CONFIG)
        row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, qk))
        token, head = combine.token_and_head(batch, place, row)
        factor = common.score_factor(scoring, place.item, token, head, gl.program_id(0), row < place.end_row, TRAITS)
        row_max, row_sum = common.softmax_start(scoring, head, run.tile == 0)
        softmax = Softmax(row_max, row_sum, common.first_descale(scoring, gl.program_id(0), factor, TRAITS))
        first_own = item.kv_len - common.queries_of(batch, item.request)[2]
        own = first_own + token - place.first_token
        queries, factor = _load_queries(smem, q, batch, place, factor, HELD)

        key, last = item.first_key + run.tile * KEYS, run.step + run.count - 1
        if MODE == 0:
          for step in range(run.step, last + 1):
            products = warpgroup_mma_wait(0, deps=[_issue_qk(smem, queries, step, qk, TRAITS)])
            softmax = _softmax(smem, batch, scoring, item, products, factor, softmax, own, first_own, key, step, ends, TRAITS)
            key += KEYS
        else:
          products = warpgroup_mma_wait(0, deps=[_issue_qk(smem, queries, run.step, qk, TRAITS)])
          for step in range(run.step, last):
            pending = _issue_qk(smem, queries, step + 1, qk, TRAITS)
            softmax = _softmax(smem, batch, scoring, item, products, factor, softmax, own, first_own, key, step, ends, TRAITS)
            products, key = warpgroup_mma_wait(0, deps=[pending]), key + KEYS
          softmax = _softmax(smem, batch, scoring, item, products, factor, softmax, own, first_own, key, last, ends, TRAITS)

        ends += 1
        totals = inverse(softmax.row_sum) * softmax.descale, softmax.row_max + gl.log2(softmax.row_sum)
        _post(smem, producer_acquire(smem.weights, last + ends), totals)
        item, run = split_kv.next_run(batch, _ALL, item, run, CONFIG)


@gluon.jit
def _load_queries(smem: SharedStorage, q: View, batch: Batch, place: Place, factor: gl.tensor, HELD: gl.constexpr) -> gl.tuple:
    """The slices that stay in registers, and the rows' factors."""
    dtype: gl.constexpr = q.pointer.dtype.element_ty
    row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, _COPY))
    token, head = combine.token_and_head(batch, place, row)
    given = reinterpret(smem.q, dtype, [_SLICES, ROWS, ROPE], smem.q.layout)
    for part in range(_SLICES):
        async_load(given.index(part), _addresses(at(q, place.item, token, head), part), (row < place.end_row)[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    barrier()
    if dtype != smem.q.dtype:  # Widened keys are fp16. A power of two brings each row into its range.
        layout: gl.constexpr = factor.type.layout.parent
        peak = gl.full_like(factor, 2.0**-100)
        for part in range(_SLICES):
            peak = gl.maximum(peak, gl.max(gl.abs(given.index(part).load(layout).to(gl.float32)), 1))
        unit = (peak.to(gl.int32, bitcast=True) & 0x7F800000).to(gl.float32, bitcast=True) * 2.0**-14
        for part in range(_SLICES):
            smem.q.index(part).store((given.index(part).load(layout).to(gl.float32) * (1 / unit)[:, None]).to(gl.float16))
        factor *= unit
    fence_async_shared()  # The tensor cores must see these stores,
    barrier()  # from every warp.
    queries: gl.tuple = ()
    for index in gl.static_range(HELD):
        queries += (smem.q.index(index).load(gl.DotOperandLayout(0, factor.type.layout.parent, 2)),)
    return queries, factor


@gluon.jit
def _issue_qk(smem: SharedStorage, queries: gl.tuple, step: gl.tensor, qk: gl.constexpr, TRAITS: gl.constexpr) -> gl.base_value:
    stage = consumer_wait(smem.keys, step)
    if TRAITS.widens_k:
        fence_async_shared()  # For the producer's stores. There it would wait for the next tile's loads too.
    products = gl.zeros([ROWS, KEYS], gl.float32, qk)
    for part in gl.static_range(_SLICES):
        keys = _keys(smem, stage, part).permute((1, 0))
        # `step >> 31` is 0. If the compiler knew, it would keep all the descriptors in registers, and spill.
        rows = queries[part] if part < len(queries) else smem.q.index(part + (step >> 31))
        products = warpgroup_mma(rows, keys, products, use_acc=part > 0, is_async=True)
    return products


@gluon.jit
def _softmax(
    smem: SharedStorage, batch: Batch, scoring: Scoring, item: Item, products: gl.tensor, factor: gl.tensor,
    softmax: Softmax, own: gl.tensor, first_own: gl.tensor, key: gl.tensor, step: gl.tensor, ends: gl.tensor,
    TRAITS: gl.constexpr
) -> Softmax:
    """Posts a tile's weights. `own` is each row's position, and `key` the tile's first."""
    by_key: gl.constexpr = gl.SliceLayout(0, products.type.layout)
    stage, free = stage_of(smem.keys, step), producer_acquire(smem.weights, step + ends)
    if TRAITS.k_per_token:
        products *= smem.scales.index(2 * stage).load(by_key)[None, :]
    products, unit = common.soft_cap(scoring, products, factor)
    if (key + KEYS > first_own) | (key < item.kv_len - batch.behind):
        index, highest = key + gl.arange(0, KEYS, by_key)[None, :], gl.minimum(own + batch.ahead, item.kv_len - 1)
        products = gl.where((index >= (own - batch.behind)[:, None]) & (index <= highest[:, None]), products, -float("inf"))
    weights, rescale, row_max = online_softmax_fused(products, gl.max(products, 1), unit, softmax.row_max)
    earlier, added, descale = softmax.row_sum * rescale, weights, softmax.descale
    if TRAITS.v_per_token:
        scales = smem.scales.index(2 * stage + 1).load(by_key)[None, :]
        weights, rescale, descale = scale_values(weights, rescale, descale, scales)
    smem.weights.buffer.index(free).store(weights.to(smem.k_rope.dtype))
    _post(smem, free, (rescale,))
    return Softmax(row_max, earlier + gl.sum(added, 1), descale)


@gluon.jit
def _post(smem: SharedStorage, stage: gl.tensor, factors: gl.tuple) -> None:
    for index in gl.static_range(len(factors)):
        smem.factors.index(2 * stage + index).store(factors[index])
    barrier()  # The thread that signals the stage is not the only one that stored.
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
            fence_async_shared()  # For the weights. Here it is off the softmax's path.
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
