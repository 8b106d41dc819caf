"""Few queries a request: bound by memory, so what matters is that every SM reads its fair share.

One program for each KV head runs a share (see `shares`), so that neighbouring programs read the
same pages at the same time. An item that lies within a share is finished there. One that crosses a
border leaves a piece in each share, for `merge`.

A program has four warps, on `mma.sync`. With up to 16 rows each warp takes a *slice* of every
tile's keys, and with 64 rows each takes 16 of them. Both products are transposed, k @ q and
v @ weights, since an instruction takes 16 rows on its left and only 8 columns on its right. FP8 is
widened in registers.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

from warploom.ops.attention.call import Call
from warploom.ops.attention.hopper import fetching, merge, shares, softmax
from warploom.ops.attention.hopper.fetching import WARPS
from warploom.ops.attention.hopper.operands import (
    Batch,
    Scoring,
    at,
    batch_of,
    form_of,
    keys_of,
    prefetch_indices,
    queries_of,
    scoring_of,
    view_of,
    widened,
)
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import keep_alive

# Two keys' pairs of FP8 features, to their even features and their odd ones in fp16.
_UNZIP = gl.constexpr("""{
    .reg .b32 sorted; .reg .b16 even, odd;
    prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
    cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@dataclass(frozen=True)
class Schedule:
    rows: int
    keys: int
    stages: int
    programs: int  # That one SM holds.


def schedule(rows: int, key_bytes: int) -> Schedule:
    """Two programs an SM, with two stages of 32 KiB each, were the fastest on an H200.

    One program is up to 25% slower, and three or four are 5 to 20% slower.
    """
    return Schedule(rows, 128 if key_bytes <= 128 else 64, 2, 2 if key_bytes <= 256 else 1)


def run(call: Call, tiles: Schedule, longest: int) -> None:
    """Serves the requests that have at most `longest` queries."""
    kv_heads, form = call.k.shape[2], form_of(call)
    programs = gpu(call.q.device).multiprocessors * tiles.programs
    items = -(-call.q.shape[1] * call.group // tiles.rows) * call.batch
    most_tiles = items * -(-call.max_keys // tiles.keys)
    # Past 128 pieces, a request loses more in merging than it gains: 0.7 us at 65,536 keys (H200).
    count = max(1, min(programs // kv_heads, most_tiles, merge.MAX_PIECES, 128 * call.batch))
    pieces = merge.allocate_pieces(call.q, kv_heads, count, tiles.rows)
    out, batch = view_of(call.out), batch_of(call)
    _decode(
        (kv_heads, count), view_of(call.q), view_of(call.k), view_of(call.v), out, call.lse,
        pieces, batch, scoring_of(call), longest, form, tiles, num_warps=WARPS.value,
    )  # fmt: skip
    merge.run(pieces, out, call.lse, batch)


@gpu_kernel("lse", "batch", "scoring", "longest", language=gluon)
def _decode(
    q: View, k: View, v: View, out: View, lse: gl.tensor | None, pieces: merge.Pieces,
    batch: Batch, scoring: Scoring, longest: gl.tensor, FORM: gl.constexpr, TILES: gl.constexpr,
) -> None:  # fmt: skip
    prefetch_indices(batch)
    pdl_sync(LAUNCH_EARLY=False)
    quota, total, request, request_at = shares.find_share(batch, longest, TILES)
    merge.forget(pieces)

    position = gl.program_id(1) * quota
    end = gl.minimum(total, position + quota)
    while position < end:
        first_tile, tiles, blocks = shares.extent(batch, request, longest, TILES)
        block, tile = 0, position - request_at
        if tile >= blocks * tiles:
            request, request_at = request + 1, request_at + blocks * tiles
        else:
            if blocks > 1:
                block, tile = tile // tiles, tile % tiles
            count = gl.minimum(tiles - tile, end - position)
            item, token, q_len = queries_of(batch, request)
            place = merge.Place(item, token, block * TILES.rows, q_len * batch.group)
            results, logs = _attend(
                q, k, v, batch, scoring, request, place, (first_tile + tile) * TILES.keys, count,
                tile == 0, FORM, TILES,
            )  # fmt: skip
            if count == tiles:
                merge.store_rows(out, lse, batch, place, results, logs)
            else:
                first, last = (position - tile) // quota, (position - tile + tiles - 1) // quota
                merge.store_piece(pieces, place, first, last - first + 1, results, logs)
            position += count


@gluon.jit
def _attend(
    q: View, k: View, v: View, batch: Batch, scoring: Scoring, request: gl.tensor,
    place: merge.Place, first_key: gl.tensor, count: gl.tensor, has_sink: gl.tensor,
    FORM: gl.constexpr, TILES: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """A block's results [rows, head dim] and base-2 LSEs over `count` tiles."""
    ROWS: gl.constexpr = TILES.rows
    WIDTH: gl.constexpr = FORM.head_dim
    STAGES: gl.constexpr = TILES.stages
    SLICES: gl.constexpr = WARPS * 16 // max(ROWS, 16)
    KEYS: gl.constexpr = TILES.keys // SLICES
    stored: gl.constexpr = k.pointer.dtype.element_ty
    mma: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [SLICES, 1, WARPS // SLICES], [1, 16, 8])
    by_key: gl.constexpr = gl.SliceLayout(2, mma)  # [slices, keys]
    by_row: gl.constexpr = gl.SliceLayout(1, mma)  # [slices, rows]
    PACKED: gl.constexpr = 32 // stored.primitive_bitwidth
    k_start, kv_len = keys_of(batch, request)
    keys = fetching.Keys(request, k_start, kv_len)
    stages = fetching.allocate_stages(stored, STAGES, SLICES, KEYS, WIDTH)

    # The small loads go first: behind the tiles of every SM, they would wait for microseconds.
    places: gl.tuple = ()
    for step in gl.static_range(STAGES):
        places += (fetching.find_tile(stages, batch, keys, first_key + step * TILES.keys, FORM),)
    q_layout: gl.constexpr = gl.DotOperandLayout(1, mma, PACKED)
    queries = _load_queries(q, batch, place, SLICES, ROWS, WIDTH, q_layout)
    row = _rows(place, SLICES, ROWS, by_row)
    token, head = merge.token_and_head(batch, place, row)
    factor = softmax.score_factor(
        scoring, place.item, token, head, gl.program_id(0), row < place.end_row, FORM
    )
    gain = softmax.first_gain(scoring, gl.program_id(0), factor, FORM)
    is_first_slice = (gl.arange(0, SLICES, gl.SliceLayout(1, by_row)) == 0)[:, None]
    top, mass = softmax.start(scoring, head, is_first_slice & has_sink)
    for step in gl.static_range(STAGES):
        key = first_key + step * TILES.keys
        fetching.fetch_tile(
            stages, step, k, v, batch, scoring, keys, key, places[step], step < count, FORM
        )

    queries = queries.to(widened(queries.dtype))
    own = kv_len - queries_of(batch, request)[2] + token - place.first_token
    lowest, highest = own - batch.behind, gl.minimum(own + batch.ahead, kv_len - 1)
    sums = gl.zeros([SLICES, WIDTH, ROWS], gl.float32, mma)
    stage = 0
    for step in range(count):
        later_key = first_key + (step + STAGES) * TILES.keys
        later_places = fetching.find_tile(stages, batch, keys, later_key, FORM)
        async_copy.wait_group(STAGES - 1)

        tile = stages.k.index(stage).load(gl.DotOperandLayout(0, mma, PACKED))
        tile = tile.to(widened(stored)).to(queries.dtype)
        products = mma_v2(tile, queries, gl.zeros([SLICES, KEYS, ROWS], gl.float32, mma))
        if FORM.k_per_token:
            products *= stages.k_scales.index(stage).load(by_key)[:, :, None]
        products, unit = softmax.cap(scoring, products, factor)
        index = fetching.count_from(first_key + step * TILES.keys, SLICES, KEYS, by_key)[:, :, None]
        visible = (index >= lowest[:, None, :]) & (index <= highest[:, None, :])
        products = gl.where(visible, products, -float("inf"))
        weights, decay, top = softmax.advance(products, gl.max(products, 1), unit, top)
        mass = mass * decay + gl.sum(weights, 1)
        if FORM.v_per_token:
            scales = stages.v_scales.index(stage).load(by_key)[:, :, None]
            weights, decay, gain = softmax.scale_values(weights, decay, gain, scales)

        weights = gl.convert_layout(weights.to(widened(stored)), gl.DotOperandLayout(1, mma, 2))
        values = stages.v.index(stage).permute((0, 2, 1)).load(gl.DotOperandLayout(0, mma, 2))
        if stored.is_fp8():
            values = _unzip(values)
        sums = mma_v2(values, weights, sums * decay[:, None, :])
        fetching.fetch_tile(
            stages, stage, k, v, batch, scoring, keys, later_key, later_places,
            step + STAGES < count, FORM,
        )  # fmt: skip
        stage = gl.where(stage == STAGES - 1, 0, stage + 1)

    keep_alive(stages.padding)
    if stored.is_fp8():  # Undoes `_unzip`.
        sums = sums.reshape([SLICES, 2, WIDTH // 2, ROWS]).permute((0, 2, 1, 3))
        sums = sums.reshape([SLICES, WIDTH, ROWS])
    return _join_slices(sums.permute((0, 2, 1)), top, mass, gain)


@gluon.jit
def _rows(
    place: merge.Place, SLICES: gl.constexpr, ROWS: gl.constexpr, layout: gl.constexpr
) -> gl.tensor:
    """[slices, rows]: every slice has the same rows."""
    row = place.top_row + gl.arange(0, ROWS, gl.SliceLayout(0, layout))
    return row[None, :] + gl.zeros([SLICES, ROWS], gl.int32, layout)


@gluon.jit
def _load_queries(
    q: View, batch: Batch, place: merge.Place, SLICES: gl.constexpr, ROWS: gl.constexpr,
    WIDTH: gl.constexpr, layout: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """[slices, features, rows]"""
    row = _rows(place, SLICES, ROWS, gl.SliceLayout(1, layout))
    token, head = merge.token_and_head(batch, place, row)
    feature = gl.arange(0, WIDTH, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    pointers = at(q, place.item, token, head)[:, None, :] + feature
    return gl.load(pointers, (row < place.end_row)[:, None, :], other=0.0)


@gluon.jit
def _unzip(pairs: gl.tensor) -> gl.tensor:
    """Pairs of FP8 features to fp16: the even features, then the odd. Nothing leaves its thread."""
    even, odd = gl.inline_asm_elementwise(
        _UNZIP, "=r,=r,r", [pairs], dtype=(gl.float16, gl.float16), is_pure=True, pack=2
    )
    both = gl.join(even, odd).permute((0, 3, 1, 2))
    both = both.reshape([pairs.shape[0], 2 * pairs.shape[1], pairs.shape[2]])
    return gl.convert_layout(both, pairs.type.layout, assert_trivial=True)


@gluon.jit
def _join_slices(sums: gl.tensor, top: gl.tensor, mass: gl.tensor, gain: gl.tensor) -> gl.tuple:
    """`sums` is [slices, rows, features]. All slices of a value meet in one thread."""
    SLICES: gl.constexpr = sums.shape[0]
    layout: gl.constexpr = gl.BlockedLayout([SLICES, 1, 4], [1, 2, 16], [1, WARPS, 1], [2, 1, 0])
    logs = gl.convert_layout(top + gl.log2(mass), gl.SliceLayout(2, layout))
    units = gl.convert_layout(softmax.inverse(mass) * gain, gl.SliceLayout(2, layout))
    sums = gl.convert_layout(sums, layout)
    peak = gl.maximum(gl.max(logs, 0), softmax.LOWEST)
    weights = gl.exp2(logs - peak[None, :])
    whole = gl.sum(weights, 0)
    results = gl.sum(sums * (weights * units * softmax.inverse(whole)[None, :])[:, :, None], 0)
    return results, gl.convert_layout(peak + gl.log2(whole), gl.SliceLayout(1, results.type.layout))
