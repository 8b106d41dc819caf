"""Decode on Hopper: bound by memory, so what matters is that every SM reads the same amount.

`split_kv` cuts the keys into splits. One program for each KV head runs a split, so that neighbouring programs read the
same pages at the same time. An item that lies within a split is finished there. One that crosses a border leaves a
partial result in each split, for `combine`. Loads run ahead of the mainloop, from one item into the next. For
`fused_decode` they also run ahead of the PDL wait: see `new_token`.

A program has four warps, on `mma.sync`. With up to 16 rows each warp takes a slice of every tile's keys, and with 64
rows each takes 16 of them. Both GEMMs are transposed, k @ q and v @ weights, since an instruction takes 16 rows on its
left and only 8 columns on its right. FP8 and int4 are widened in registers.

Over int4 both GEMMs multiply bare codes, and queries and results are those of `rotation`. A key's scale and offset are
applied to its scores. A value's scale goes into its weights, and its weighted offset into a sum beside `row_sum`.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

from warploom.ops.attention import combine, new_token, split_kv
from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.call import Call
from warploom.ops.attention.cascade_merge import Shared, find_slots, load_shared
from warploom.ops.attention.new_token import NO_ROPE, Rope
from warploom.ops.attention.rotation import in_pieces
from warploom.ops.attention.select import Sm90Decode
from warploom.ops.attention.sm90_common import Batch, Scoring, at
from warploom.ops.attention.split_kv import Item, Place, Run
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import fence_acquire, pdl_launch_dependents, pdl_sync, pdl_wait, prefetch_bytes
from warploom.primitives.gpu.rope import Rotary
from warploom.primitives.gpu.softmax import LOWEST, inverse, merge, online_softmax_fused, scale_values
from warploom.quant.kv.gpu import CENTER, scale_and_offset
from warploom.quant.kv.sm90 import SUBNORMAL, for_subnormal_codes, from_unpacked_order, to_unpacked_order, unpack_codes
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, keep_alive

# Two keys' pairs of FP8 features, to their even features and their odd ones in fp16.
_UNZIP = gl.constexpr(
    """{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
}"""
)

WARPS = gl.constexpr(4)
_SM_KIB = gl.constexpr(228)  # Of shared memory.


class SharedStorage(NamedTuple):
    k: Any  # int4 as int16.
    v: Any  # FP8 too, since shared memory is read transposed only in 16-bit units.
    k_scales: Any  # Of int4, words that also hold the offset.
    v_scales: Any
    padding: Any


class Operands(NamedTuple):
    q: Any
    k: Any
    v: Any
    batch: Any
    scoring: Any
    longest: Any


class Cursor(NamedTuple):
    """The next tile to load."""

    item: Any
    position: Any
    end: Any  # Of the split.


class Keys(NamedTuple):
    """Those of a tile: its request's from `first` on, and up to `end`."""

    request: Any
    start: Any
    first: Any
    end: Any


def launch(
    call: Call, config: Sm90Decode, longest: int, rope: Rope = NO_ROPE, rotary: Rotary | None = None,
    out_scale: Tensor | None = None, shared: Shared | None = None
) -> None:
    """Serves the requests that have at most `longest` queries. With `rope`, the call is `fused_decode`'s."""
    kv_heads, traits = call.k.shape[2], replace(common.traits_of(call), rotary=rotary)
    count = split_kv.count_splits(call, config, gpu(call.q.device).multiprocessors)
    partials = combine.allocate_slots(call.out, kv_heads, count, config.rows, out_scale is not None)
    out, by_row = common.view_of(call.out), combine.ByRow(call.lse, out_scale)
    batch = common.batch_of(call, shared and shared.first_keys)
    _sm90_decode(
        (kv_heads, count), common.view_of(call.q), common.view_of(call.k), common.view_of(call.v), out, by_row,
        partials, batch, common.scoring_of(call), longest, rope, shared, traits, config, num_warps=WARPS.value
    )
    combine.launch_sm90(partials, out, by_row, batch, longest, config)


@gpu_kernel("by_row", "batch", "scoring", "longest", "shared", language=gluon)
def _sm90_decode(
    q: View, k: View, v: View, out: View, by_row: combine.ByRow, partials: combine.Partials, batch: Batch,
    scoring: Scoring, longest: gl.tensor, rope: Rope, shared: Shared | None, TRAITS: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    if rope.cos_sin is None and shared is None:
        common.prefetch_indices(batch)
        pdl_sync(LAUNCH_EARLY=False)
    else:
        pdl_launch_dependents()
        fence_acquire()
    SLICES: gl.constexpr = WARPS * 16 // max(CONFIG.rows, 16)
    smem = _allocate(k.pointer.dtype.element_ty, SLICES, TRAITS, CONFIG)
    operands = Operands(q, k, v, batch, scoring, longest)
    item, run = split_kv.first_run(batch, longest, CONFIG)
    cursor = Cursor(item, item.start + run.tile, item.start + run.tile + run.left)
    while run.count > 0:
        results, lses, cursor = _attend(smem, operands, rope, shared, item, run, cursor, TRAITS, CONFIG)
        combine.store(out, by_row, partials, batch, item, run, results, lses, CONFIG)
        item, run = split_kv.next_run(batch, longest, item, run, CONFIG)
    if shared is not None:
        pdl_wait()  # Even with no item: the next kernel counts on this one to end after `cascade`.
    keep_alive(smem.padding)


@gluon.jit
def _attend(
    smem: SharedStorage, operands: Operands, rope: Rope, shared: Shared | None, item: Item, run: Run, cursor: Cursor,
    TRAITS: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """A run's results [rows, head dim] and base-2 LSEs; and the cursor."""
    ROWS: gl.constexpr = CONFIG.rows
    WIDTH: gl.constexpr = TRAITS.head_dim
    STAGES: gl.constexpr = CONFIG.stages
    SLICES: gl.constexpr = smem.k.shape[1]
    KEYS: gl.constexpr = smem.k.shape[2]
    NEW: gl.constexpr = 0 if rope.cos_sin is None else 1  # Keys that are not yet in the cache.
    stored: gl.constexpr = smem.k.dtype
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SLICES, 1, WARPS // SLICES], [1, 16, 8])
    by_key: gl.constexpr = gl.SliceLayout(2, mma)  # [slices, keys]
    by_row: gl.constexpr = gl.SliceLayout(1, mma)  # [slices, rows]
    PACKED: gl.constexpr = 32 // stored.primitive_bitwidth
    q_layout: gl.constexpr = gl.DotOperandLayout(1, mma, 4 if TRAITS.is_int4 else PACKED)
    flat: gl.constexpr = gl.SliceLayout(0, _results_layout(SLICES))
    q, k, v, batch, scoring, _ = operands
    first_tile, count, done, _left = run
    place = split_kv.place_of(batch, item, CONFIG)

    # The small loads go first: behind the tiles of every SM, they would wait for microseconds.
    if rope.cos_sin is None:
        queries = _load_queries(q, batch, place, SLICES, ROWS, WIDTH, q_layout)
    else:
        feature = gl.arange(0, WIDTH, gl.SliceLayout(0, flat))[None, :]
        ahead = new_token.load_ahead(rope, batch, item, feature, TRAITS)
    row = _rows(place, SLICES, ROWS, by_row)
    token, head = combine.token_and_head(batch, place, row)
    factor = common.score_factor(scoring, place.item, token, head, gl.program_id(0), row < place.end_row, TRAITS)
    descale = common.first_descale(scoring, gl.program_id(0), factor, TRAITS)
    is_first_slice = (gl.arange(0, SLICES, gl.SliceLayout(1, by_row)) == 0)[:, None]
    row_max, row_sum = common.softmax_start(scoring, head, is_first_slice & (first_tile == 0))
    if shared is not None and ROWS <= 16:
        slots = _find_slots(shared, batch, place, first_tile, ROWS, flat)
    if done == 0:
        cursor = _fill_pipeline(smem, operands, cursor, NEW, TRAITS, CONFIG)
    if rope.cos_sin is not None:
        flat_row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, flat))[:, None]
        rotated, new_scores, new_value = new_token.take(
            q, k, v, rope, ahead, batch, scoring, item, flat_row, feature, first_tile == 0, TRAITS
        )
        queries = gl.convert_layout(rotated.permute((1, 0)), gl.SliceLayout(0, q_layout))[None, :, :]
        queries = queries.broadcast_to([SLICES, WIDTH, ROWS])

    if shared is not None and ROWS <= 16:  # While the first tiles are on their way, if there are registers to spare.
        earlier = _load_shared(shared, slots, WIDTH, flat)

    queries = queries.to(common.widened(queries.dtype))
    if TRAITS.is_int4:
        pieces = in_pieces(gl.convert_layout(to_unpacked_order(queries), gl.DotOperandLayout(1, mma, 2), True))
        ones = gl.full([SLICES, 16, WIDTH], 1.0, gl.float16, gl.DotOperandLayout(0, mma, 2))
        query_sums, offset_sum = gl.max(_multiply(ones, pieces, mma), 1), gl.zeros_like(row_sum)
        if len(pieces) == 1:  # Subnormal codes cost the sums some bits, which only an LSE or float16 would show.
            pieces = (for_subnormal_codes(pieces[0]),)
            query_sums, factor = query_sums * SUBNORMAL, factor / SUBNORMAL
    own = item.kv_len - common.queries_of(batch, item.request)[2] + token - place.first_token
    lowest = common.from_first_key(batch, item.request, own - batch.behind)
    in_sight = gl.maximum(gl.minimum(own + batch.ahead + 1, item.kv_len - NEW) - lowest, 0).to(gl.uint32)
    acc = gl.zeros([SLICES, WIDTH, ROWS], gl.float32, mma)
    stage = done % STAGES
    places = _find_tile(smem, batch, _keys_at(cursor, NEW, CONFIG), TRAITS)
    for step in range(first_tile, first_tile + count):
        async_copy.wait_group(STAGES - 1)

        tile = smem.k.index(stage).load(gl.DotOperandLayout(0, mma, PACKED))
        if TRAITS.is_int4:
            scales, offsets = scale_and_offset(smem.k_scales.index(stage).load(by_key)[:, :, None])
            products = _multiply(unpack_codes(tile, 2, len(pieces) == 1), pieces, mma) * scales
            products += (offsets - CENTER * scales if len(pieces) == 1 else offsets) * query_sums[:, None, :]
        else:
            products = _multiply(tile.to(common.widened(stored)).to(queries.dtype), (queries,), mma)
            if TRAITS.k_per_token:
                products *= smem.k_scales.index(stage).load(by_key)[:, :, None]
        products, unit = common.soft_cap(scoring, products, factor)
        index = _count_from(item.first_key + step * CONFIG.keys, SLICES, KEYS, by_key)[:, :, None]
        products = gl.where((index - lowest[:, None, :]).to(gl.uint32) < in_sight[:, None, :], products, -float("inf"))
        weights, rescale, row_max = online_softmax_fused(products, gl.max(products, 1), unit, row_max)
        row_sum = row_sum * rescale + gl.sum(weights, 1)
        if TRAITS.v_per_token:
            scales = smem.v_scales.index(stage).load(by_key)[:, :, None]
            if TRAITS.is_int4:
                scales, offsets = scale_and_offset(scales)
                offset_sum = offset_sum * rescale + gl.sum(weights * offsets, 1)
            weights, rescale, descale = scale_values(weights, rescale, descale, scales)

        weights = gl.convert_layout(weights.to(common.widened(stored)), gl.DotOperandLayout(1, mma, 2))
        values = smem.v.index(stage).permute((0, 2, 1)).load(gl.DotOperandLayout(0, mma, 2))
        if stored.is_fp8():
            values = _unzip(values)
        elif TRAITS.is_int4:
            values = unpack_codes(values, 1)
        acc = mma_v2(values, weights, acc * rescale[:, None, :])
        later, wanted = _keys_at(cursor, NEW, CONFIG), cursor.position < cursor.end
        cursor = _advance(operands, cursor, CONFIG)
        # A look-up comes a step early, and ahead of the copies: behind them it would wait as long as they do.
        next_places = _find_tile(smem, batch, _keys_at(cursor, NEW, CONFIG), TRAITS)
        _fetch_tile(smem, stage, operands, later.end - later.first, places, wanted, TRAITS)
        places = next_places
        if CONFIG.prefetches:
            _prefetch_tile(smem, operands, _keys_at(cursor, NEW, CONFIG), places)
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    if stored.is_fp8():  # Undoes `_unzip`.
        acc = acc.reshape([SLICES, 2, WIDTH // 2, ROWS]).permute((0, 2, 1, 3))
        acc = acc.reshape([SLICES, WIDTH, ROWS])
    elif TRAITS.is_int4:
        acc = from_unpacked_order(acc * descale[:, None, :] + offset_sum[:, None, :])
        descale = gl.full_like(descale, 1.0)
    results, lses = _reduce_slices(acc.permute((0, 2, 1)), row_max, row_sum, descale)
    if rope.cos_sin is not None:
        results, lses = merge(results, lses, new_value, new_scores)
    if shared is not None:
        if ROWS > 16:
            earlier = _load_shared(shared, _find_slots(shared, batch, place, first_tile, ROWS, flat), WIDTH, flat)
        results, lses = merge(results, lses, earlier[0], earlier[1])
    return results, lses, cursor


@gluon.jit
def _multiply(keys: gl.tensor, pieces: gl.tuple, mma: gl.constexpr) -> gl.tensor:
    """[slices, keys, rows], for queries that are the sum of these pieces."""
    products = gl.zeros([keys.shape[0], keys.shape[1], pieces[0].shape[2]], gl.float32, mma)
    for piece in gl.static_range(len(pieces)):
        products = mma_v2(keys, pieces[piece], products)
    return products


@gluon.jit
def _rows(place: Place, SLICES: gl.constexpr, ROWS: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """[slices, rows]: every slice has the same rows."""
    row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(0, layout))
    return row[None, :] + gl.zeros([SLICES, ROWS], gl.int32, layout)


@gluon.jit
def _load_queries(
    q: View, batch: Batch, place: Place, SLICES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr,
    layout: gl.constexpr
) -> gl.tensor:
    """[slices, features, rows]"""
    row = _rows(place, SLICES, ROWS, gl.SliceLayout(1, layout))
    token, head = combine.token_and_head(batch, place, row)
    feature = gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    pointers = at(q, place.item, token, head)[:, None, :] + feature
    return gl.load(pointers, (row < place.end_row)[:, None, :], other=0.0)


@gluon.jit
def _find_slots(
    shared: Shared, batch: Batch, place: Place, first_tile: gl.tensor, ROWS: gl.constexpr, layout: gl.constexpr
) -> gl.tuple:
    """Each row's slots, which go with the item's first tile; and its head."""
    row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    token, head = combine.token_and_head(batch, place, row)
    return find_slots(
        shared, place.item * batch.q_length + token, row < gl.where(first_tile == 0, place.end_row, 0)
    ), head


@gluon.jit
def _load_shared(shared: Shared, slots: gl.tuple, WIDTH: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    pdl_wait()
    return load_shared(shared, slots[0], slots[1], gl.arange(0, WIDTH, gl.SliceLayout(0, layout)), WIDTH)


@gluon.jit
def _unzip(pairs: gl.tensor) -> gl.tensor:
    """Pairs of FP8 features to fp16: the even features, then the odd. Nothing leaves its thread."""
    even, odd = gl.inline_asm_elementwise(
        _UNZIP, "=r,=r,r", [pairs], dtype=(gl.float16, gl.float16), is_pure=True, pack=2
    )
    both = gl.join(even, odd).permute((0, 3, 1, 2))
    both = both.reshape([pairs.shape[0], 2 * pairs.shape[1], pairs.shape[2]])
    return gl.convert_layout(both, pairs.type.layout, assert_trivial=True)


@gluon.constexpr_function
def _results_layout(slices: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([slices, 1, 4], [1, 2, 16], [1, WARPS.value, 1], [2, 1, 0])


@gluon.jit
def _reduce_slices(acc: gl.tensor, row_max: gl.tensor, row_sum: gl.tensor, descale: gl.tensor) -> gl.tuple:
    """`acc` is [slices, rows, features]. All slices of a value meet in one thread."""
    layout: gl.constexpr = _results_layout(acc.shape[0])
    lses = gl.convert_layout(row_max + gl.log2(row_sum), gl.SliceLayout(2, layout))
    units = gl.convert_layout(inverse(row_sum) * descale, gl.SliceLayout(2, layout))
    acc = gl.convert_layout(acc, layout)
    max_lse = gl.maximum(gl.max(lses, 0), LOWEST)
    weights = gl.exp2(lses - max_lse[None, :])
    whole = gl.sum(weights, 0)
    results = gl.sum(acc * (weights * units * inverse(whole)[None, :])[:, :, None], 0)
    return results, gl.convert_layout(max_lse + gl.log2(whole), gl.SliceLayout(1, results.type.layout))


# Loads. `cp.async` copies a key at a time, which needs no descriptor, and fills the slots past a request's end with
# zeros. A tile is [slices, keys, features].


@gluon.jit
def _allocate(dtype: gl.constexpr, SLICES: gl.constexpr, TRAITS: gl.constexpr, CONFIG: gl.constexpr) -> SharedStorage:
    STAGES: gl.constexpr = CONFIG.stages
    KEYS: gl.constexpr = CONFIG.keys // SLICES
    WIDTH: gl.constexpr = TRAITS.head_dim
    k_dtype: gl.constexpr = gl.int16 if TRAITS.is_int4 else dtype
    v_dtype: gl.constexpr = gl.int16 if dtype.is_fp8() else k_dtype
    scale_dtype: gl.constexpr = gl.int32 if TRAITS.is_int4 else gl.float32
    K_WIDTH: gl.constexpr = WIDTH // 4 if TRAITS.is_int4 else WIDTH
    V_WIDTH: gl.constexpr = K_WIDTH * k_dtype.primitive_bitwidth // 16
    k_layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([SLICES, KEYS, K_WIDTH], k_dtype)
    v_layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([SLICES, KEYS, V_WIDTH], v_dtype)
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    # A program holds at least this much, so that no SM takes one more than its share and leaves another SM short. Where
    # that happened, a call took 20% longer (H200).
    LEAST_KIB: gl.constexpr = _SM_KIB // (CONFIG.programs + 1) + 2
    PADDING: gl.constexpr = max(1, LEAST_KIB - (STAGES * SLICES * KEYS * V_WIDTH * 4 + 128 * WIDTH) // 1024)
    return SharedStorage(
        gl.allocate_shared_memory(k_dtype, [STAGES, SLICES, KEYS, K_WIDTH], k_layout),
        gl.allocate_shared_memory(v_dtype, [STAGES, SLICES, KEYS, V_WIDTH], v_layout),
        gl.allocate_shared_memory(scale_dtype, [STAGES, SLICES, KEYS], plain),
        gl.allocate_shared_memory(scale_dtype, [STAGES, SLICES, KEYS], plain),
        gl.allocate_shared_memory(gl.float32, [PADDING, 16, 16], plain)
    )


@gluon.jit
def _count_from(first: gl.tensor, SLICES: gl.constexpr, COUNT: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Consecutive numbers, as [slices, count]."""
    slices = gl.arange(0, SLICES, gl.SliceLayout(1, layout))[:, None]
    return first + slices * COUNT + gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _keys_at(cursor: Cursor, NEW: gl.constexpr, CONFIG: gl.constexpr) -> Keys:
    """Past the split's end there are none."""
    item = cursor.item
    first = item.first_key + (cursor.position - item.start) * CONFIG.keys
    return Keys(item.request, item.k_start, first, gl.where(cursor.position < cursor.end, item.kv_len - NEW, 0))


@gluon.jit
def _advance(operands: Operands, cursor: Cursor, CONFIG: gl.constexpr) -> Cursor:
    item, position = cursor.item, cursor.position + 1
    if (position == item.start + item.tiles) & (position < cursor.end):
        item = split_kv.next_item(operands.batch, operands.longest, item, CONFIG)
    return Cursor(item, position, cursor.end)


@gluon.jit
def _fill_pipeline(
    smem: SharedStorage, operands: Operands, cursor: Cursor, NEW: gl.constexpr, TRAITS: gl.constexpr,
    CONFIG: gl.constexpr
) -> Cursor:
    STAGES: gl.constexpr = CONFIG.stages
    tiles: gl.tuple = ()
    for _ in gl.static_range(STAGES):  # All pages are looked up together.
        keys = _keys_at(cursor, NEW, CONFIG)
        tiles += (
            (keys.end - keys.first, _find_tile(smem, operands.batch, keys, TRAITS), cursor.position < cursor.end),
        )
        cursor = _advance(operands, cursor, CONFIG)
    for stage in gl.static_range(STAGES):
        count, places, wanted = tiles[stage]
        _fetch_tile(smem, stage, operands, count, places, wanted, TRAITS)
    return cursor


@gluon.jit
def _prefetch_tile(smem: SharedStorage, operands: Operands, keys: Keys, places: gl.tuple) -> None:
    """The programs of all heads bring the tile into L2, each an unbroken part of every run. See `Sm90Decode`."""
    SLICES: gl.constexpr = places[0].shape[0]
    RUNS: gl.constexpr = places[0].shape[1]
    RUN: gl.constexpr = smem.v.shape[2] // RUNS
    SIZE: gl.constexpr = RUN * smem.v.shape[3] * 2
    layout: gl.constexpr = places[0].type.layout
    is_run, head = keys.first + _count_from(0, SLICES, RUNS, layout) * RUN < keys.end, gl.program_id(0)
    for x in gl.static_range(1, 3):
        first = at(operands[x], places[0], places[1], head * 0).to(gl.pointer_type(gl.int8), bitcast=True)
        prefetch_bytes(first + head * SIZE, SIZE, is_run, BY_WARP=True)


@gluon.jit
def _find_tile(smem: SharedStorage, batch: Batch, keys: Keys, TRAITS: gl.constexpr) -> gl.tuple:
    """`locate` for each *run* of a tile's keys that share a page; and for each key, if it has scales."""
    SLICES: gl.constexpr = smem.v.shape[1]
    KEYS: gl.constexpr = smem.v.shape[2]
    RUN: gl.constexpr = _gcd(KEYS, TRAITS.page_size)
    key = keys.first + _count_from(
        0, SLICES, KEYS // RUN, gl.SliceLayout(2, _run_layout(SLICES, smem.v.shape[3]))
    ) * RUN
    places = common.locate(batch, keys.request + key * 0, keys.start, key, key < keys.end, TRAITS)
    if TRAITS.per_token:
        each = _count_from(keys.first, SLICES, KEYS, _scales_layout(SLICES))
        places += common.locate(batch, keys.request + each * 0, keys.start, each, each < keys.end, TRAITS)
    return places


@gluon.jit
def _fetch_tile(
    smem: SharedStorage, stage: gl.tensor, operands: Operands, count: gl.tensor, places: gl.tuple, wanted: gl.tensor,
    TRAITS: gl.constexpr
) -> None:
    """Starts to copy a tile's first `count` keys, as one group. The group of a tile that is not wanted is empty."""
    SLICES: gl.constexpr = smem.v.shape[1]
    KEYS: gl.constexpr = smem.v.shape[2]
    runs: gl.constexpr = _run_layout(SLICES, smem.v.shape[3])
    by_key: gl.constexpr = gl.SliceLayout(2, _copy_layout(SLICES, smem.v.shape[3], 16))
    _, k, v, _, scoring, _ = operands
    if wanted:
        within = gl.arange(0, KEYS // places[0].shape[1], gl.SliceLayout(0, gl.SliceLayout(1, runs)))[None, :]
        item, token = gl.broadcast(places[0][:, :, None], places[1][:, :, None] + within[:, None, :])
        item, token = item.reshape([SLICES, KEYS]), token.reshape([SLICES, KEYS])
        rows = gl.convert_layout(item, by_key), gl.convert_layout(token, by_key)
        _copy(smem.k.index(stage), k, rows, count)
        _copy(smem.v.index(stage), v, rows, count)
        is_key = _count_from(0, SLICES, KEYS, _scales_layout(SLICES)) < count
        if TRAITS.k_per_token:
            async_load(smem.k_scales.index(stage), at(scoring.k_scale, places[2], places[3], gl.program_id(0)), is_key)
        if TRAITS.v_per_token:
            async_load(smem.v_scales.index(stage), at(scoring.v_scale, places[2], places[3], gl.program_id(0)), is_key)
    async_copy.commit_group()


@gluon.jit
def _copy(tile: gl.shared_memory_descriptor, x: View, places: gl.tuple, count: gl.tensor) -> None:
    SLICES: gl.constexpr = tile.shape[0]
    WIDTH: gl.constexpr = tile.shape[2]
    layout: gl.constexpr = _copy_layout(SLICES, WIDTH, tile.dtype.primitive_bitwidth)
    item = gl.convert_layout(places[0], gl.SliceLayout(2, layout), assert_trivial=True)
    token = gl.convert_layout(places[1], gl.SliceLayout(2, layout), assert_trivial=True)
    rows = at(x, item, token, gl.program_id(0)).to(gl.pointer_type(tile.dtype), bitcast=True)
    feature = gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(1, layout)))
    real = _count_from(0, SLICES, tile.shape[1], gl.SliceLayout(2, layout)) < count
    async_load(tile, rows[:, :, None] + feature[None, :][:, None, :], real[:, :, None])


@gluon.constexpr_function
def _copy_layout(slices: int, width: int, bits: int) -> gl.BlockedLayout:
    """16 bytes a thread, and up to 128 of one key side by side."""
    lanes = min(8, width * bits // 128)
    warps = [slices, WARPS.value // slices, 1]
    return gl.BlockedLayout([1, 1, 128 // bits], [1, 32 // lanes, lanes], warps, [2, 1, 0])


@gluon.constexpr_function
def _run_layout(slices: int, pairs: int) -> gl.SliceLayout:
    """The threads of `_copy_layout`, over [slices, runs, keys of a run]."""
    lanes = min(8, pairs // 8)
    warps = [slices, 1, WARPS.value // slices, 1]
    threads = gl.BlockedLayout([1, 1, 1, 1], [1, 1, 32 // lanes, lanes], warps, [3, 2, 1, 0])
    return gl.SliceLayout(3, threads)


@gluon.constexpr_function
def _scales_layout(slices: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [1, 32], [slices, WARPS.value // slices], [1, 0])


@gluon.constexpr_function
def _gcd(a: int, b: int) -> int:
    return math.gcd(a, b)
