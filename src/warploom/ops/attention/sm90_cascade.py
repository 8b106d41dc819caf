"""Cascade attention on Hopper, over a 16-bit cache: the pages that requests share. See `cascade`.

One program an SM takes a split from `cascade_scheduler`. Blocks have 128 rows, since with 64 a large group is bound by
L2.

| Partition | Warps | Work |
|---|---|---|
| `_consumer`, twice | 4 each | 64 rows each, with q in registers. One whose rows have no more keys only frees stages |
| `_producer` | 1 | Copies k and v by TMA |
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from warploom.ops.attention import sm90_common as common
from warploom.ops.attention.call import Call
from warploom.ops.attention.cascade_merge import Shared
from warploom.ops.attention.cascade_plan import STEP, Plan, Requests, requests_of
from warploom.ops.attention.cascade_scheduler import find_piece, find_rows, own_split
from warploom.ops.attention.select import Cascade
from warploom.ops.attention.sm90_boxes import copy_boxes, head_boxes
from warploom.ops.attention.sm90_common import Scoring, at
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.layouts import View, accumulator, allocate_matrices, as_column, as_operand, pack_pairs
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.pipeline import consumer_release, consumer_wait, make_pipeline, producer_acquire, stage_of
from warploom.primitives.gpu.softmax import LOWEST, inverse, online_softmax_fused, row_maxima, thread_sums
from warploom.runtime.gpu_kernel import gpu_kernel

WGMMA_M = gl.constexpr(64)


class Softmax(NamedTuple):
    row_max: Any
    row_sum: Any  # As `thread_sums` gives them.


class SharedStorage(NamedTuple):
    k: Any
    v: Any


def launch(call: Call, config: Cascade, plan: Plan, shared: Shared) -> None:
    page_size, kv_heads, head_dim = call.k.shape[1:]
    k, v = (head_boxes(x, math.gcd(config.keys, page_size)) for x in (call.k, call.v))
    _sm90_cascade(
        (kv_heads, config.programs), common.view_of(call.q), k, v, common.scoring_of(call), plan,
        requests_of(call, config), shared.results, shared.lses, GROUP=call.group, WIDTH=head_dim, PAGE_SIZE=page_size,
        KEYS=config.keys, STAGES=config.stages, num_warps=4, maxnreg=168
    )


@gpu_kernel("scoring", "plan", "requests", language=gluon)
def _sm90_cascade(
    q: View, k: tma.tensor_descriptor, v: tma.tensor_descriptor, scoring: Scoring, plan: Plan, requests: Requests,
    results: gl.tensor, lses: gl.tensor, GROUP: gl.constexpr, WIDTH: gl.constexpr, PAGE_SIZE: gl.constexpr,
    KEYS: gl.constexpr, STAGES: gl.constexpr
) -> None:
    smem = SharedStorage(
        make_pipeline(allocate_matrices(k.dtype, STAGES, KEYS, WIDTH), STAGES, 2),
        make_pipeline(allocate_matrices(v.dtype, STAGES, KEYS, WIDTH), STAGES, 2)
    )
    fence_async_shared()  # TMA must see the barriers initialised.
    pdl_sync(LAUNCH_EARLY=False)  # `sm90_decode` reads the plan, q and the cache before its own wait.
    position, stop = own_split(plan)
    if position < stop:
        gl.warp_specialize(
            [
                (_consumer, (smem, q, scoring, plan, requests, position, stop, results, lses, GROUP, PAGE_SIZE, 0)),
                (_consumer, (smem, q, scoring, plan, requests, position, stop, results, lses, GROUP, PAGE_SIZE, 1)),
                (_producer, (smem, k, v, plan, requests, position, stop, PAGE_SIZE)),
            ], [4, 1], [232, 40]
        )


@gluon.jit
def _lanes() -> gl.tensor:
    """Every warp has all, so that a search needs no shared memory."""
    return gl.arange(0, STEP, gl.BlockedLayout([STEP // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _producer(
    smem: SharedStorage, k: tma.tensor_descriptor, v: tma.tensor_descriptor, plan: Plan, requests: Requests,
    position: gl.tensor, stop: gl.tensor, PAGE_SIZE: gl.constexpr
) -> None:
    KEYS: gl.constexpr = smem.k.buffer.shape[1]
    BOX_KEYS: gl.constexpr = k.block_shape[1]
    step = 0
    while position < stop:
        piece = find_piece(plan, requests, position, _lanes(), PAGE_SIZE, KEYS)
        for first in range(piece.begin, piece.end, KEYS):
            places: gl.tuple = ()
            for row in gl.static_range(0, KEYS, BOX_KEYS):
                key = gl.minimum(first + row, piece.end - BOX_KEYS)  # Any other page may hold NaN.
                places += ((gl.load(piece.pages + key // PAGE_SIZE).to(gl.int32), key % PAGE_SIZE),)
            copy_boxes(smem.k, (), producer_acquire(smem.k, step), k, places, gl.program_id(0))
            copy_boxes(smem.v, (), producer_acquire(smem.v, step), v, places, gl.program_id(0))
            step += 1
        position = piece.following


@gluon.jit
def _consumer(
    smem: SharedStorage, q: View, scoring: Scoring, plan: Plan, requests: Requests, position: gl.tensor,
    stop: gl.tensor, results: gl.tensor, lses: gl.tensor, GROUP: gl.constexpr, PAGE_SIZE: gl.constexpr,
    CONSUMER: gl.constexpr
) -> None:
    KEYS: gl.constexpr = smem.k.buffer.shape[1]
    WIDTH: gl.constexpr = smem.k.buffer.shape[2]
    q_layout: gl.constexpr = gl.DotOperandLayout(0, accumulator(KEYS, 16), 2)
    pv: gl.constexpr = accumulator(WIDTH, 16)
    row = CONSUMER * WGMMA_M + gl.arange(0, WGMMA_M, gl.SliceLayout(1, q_layout.parent))
    step = 0
    while position < stop:
        piece = find_piece(plan, requests, position, _lanes(), PAGE_SIZE, KEYS)
        rows = find_rows(plan, requests, piece, row, GROUP, PAGE_SIZE, 2 * WGMMA_M)
        is_row, counts = piece.begin < rows.end, gl.minimum(rows.end, piece.end) - piece.begin
        pointers = as_column(at(q, rows.item, rows.token, rows.head), q_layout) + _columns(WIDTH, q_layout)
        queries = gl.load(pointers, as_column(is_row, q_layout), other=0.0)
        steps = gl.cdiv(gl.maximum(gl.max(counts, 0), 0), KEYS)
        if steps > 0:
            acc, softmax = _mainloop(smem, scoring, queries, counts, step, steps, pv)
            row_sum = gl.sum(softmax.row_sum, 1)
            gl.store(lses + rows.partial, softmax.row_max + gl.log2(row_sum), is_row)
            targets = as_column(results + rows.partial.to(gl.int64) * WIDTH, pv) + _columns(WIDTH, pv)
            gl.store(targets, acc * as_column(inverse(row_sum), pv), as_column(is_row, pv))
        step += steps
        for _ in range(piece.begin + steps * KEYS, piece.end, KEYS):
            consumer_release(smem.k, consumer_wait(smem.k, step))
            consumer_release(smem.v, consumer_wait(smem.v, step))
            step += 1
        position = piece.following


@gluon.jit
def _mainloop(
    smem: SharedStorage, scoring: Scoring, queries: gl.tensor, counts: gl.tensor, first: gl.tensor, steps: gl.tensor,
    pv: gl.constexpr
) -> gl.tuple:
    """Each row sees `counts` keys. A step's softmax runs while the step before's weights meet their values."""
    qk: gl.constexpr = queries.type.layout.parent
    softmax = Softmax(gl.full_like(counts, LOWEST, dtype=gl.float32), gl.zeros([WGMMA_M, 8], gl.float32, qk))
    weights, rescale, softmax = _softmax(smem, scoring, _issue_qk(smem, queries, first), counts, first, softmax, 0)
    WIDTH: gl.constexpr = queries.shape[1]
    acc = gl.zeros([WGMMA_M, WIDTH], gl.float32, pv)
    packed = pack_pairs(weights, queries.dtype)
    for step in range(first + 1, first + steps):
        operand, counts = as_operand(packed, queries.dtype, pv), counts - smem.k.buffer.shape[1]
        products = _issue_qk(smem, queries, step)
        pending = _issue_pv(smem, operand, acc, step - 1)
        weights, rescale, softmax = _softmax(smem, scoring, products, counts, step, softmax, 1)
        acc = _wait_pv(smem, pending, operand, step - 1) * as_column(rescale, pv)
        packed = pack_pairs(weights, queries.dtype)
    operand, last = as_operand(packed, queries.dtype, pv), first + steps - 1
    return _wait_pv(smem, _issue_pv(smem, operand, acc, last), operand, last), softmax


@gluon.jit
def _issue_qk(smem: SharedStorage, queries: gl.tensor, step: gl.tensor) -> gl.base_value:
    KEYS: gl.constexpr = smem.k.buffer.shape[1]
    qk: gl.constexpr = queries.type.layout.parent
    keys = smem.k.buffer.index(consumer_wait(smem.k, step)).permute((1, 0))
    return warpgroup_mma(queries, keys, gl.zeros([WGMMA_M, KEYS], gl.float32, qk), use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    smem: SharedStorage, scoring: Scoring, pending: gl.base_value, counts: gl.tensor, step: gl.tensor, softmax: Softmax,
    LATER_PRODUCTS: gl.constexpr
) -> gl.tuple:
    """The weights, the factor for the sums so far, and the new `Softmax`."""
    products = warpgroup_mma_wait(LATER_PRODUCTS, deps=[pending])
    consumer_release(smem.k, stage_of(smem.k, step))
    KEYS: gl.constexpr = products.shape[1]
    qk: gl.constexpr = products.type.layout
    products, factor = common.soft_cap(scoring, products, gl.zeros_like(softmax.row_max) + scoring.scale * LOG2_E)
    # Runs end at multiples of 16 keys, so four values of a thread share a comparison.
    products = gl.where(_columns(KEYS, qk) & ~15 < counts[:, None], products, -float("inf"))
    weights, rescale, row_max = online_softmax_fused(products, row_maxima(products), factor, softmax.row_max)
    return weights, rescale, Softmax(row_max, softmax.row_sum * rescale[:, None] + thread_sums(weights))


@gluon.jit
def _issue_pv(smem: SharedStorage, operand: gl.tensor, acc: gl.tensor, step: gl.tensor) -> gl.base_value:
    return warpgroup_mma(operand, smem.v.buffer.index(consumer_wait(smem.v, step)), acc, is_async=True)


@gluon.jit
def _wait_pv(smem: SharedStorage, pending: gl.base_value, operand: gl.tensor, step: gl.tensor) -> gl.tensor:
    acc = warpgroup_mma_wait(0, deps=[pending, operand])[0]  # The product reads the operand's registers until then.
    consumer_release(smem.v, stage_of(smem.v, step))
    return acc


@gluon.jit
def _columns(COUNT: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    return gl.arange(0, COUNT, gl.SliceLayout(0, layout))[None, :]
