"""`fused_decode` of one request, in Triton. What it waits for is latency, not bandwidth.

A program takes one KV head and one split of the earlier keys, and has its first tile of them in registers before the
GEMV that makes the new token has finished. Split 0 is that token alone, and also stores it. The kernel needs little
shared memory, which leaves the SM's L1 to the GEMVs around it.

With a draft there are several new tokens. A row is then a token and a head, and a program takes a block of rows.
"""

import triton
import triton.language as tl

from warploom.ops.attention import combine
from warploom.ops.attention.call import NO_WINDOW, allocate_partials
from warploom.ops.attention.fused_decode.call import Step
from warploom.ops.attention.triton import add_weighted, tanh
from warploom.primitives.gpu.arithmetic import LOG2_E, dot, narrow, widen
from warploom.primitives.gpu.pdl import fence_acquire, pdl_launch_dependents, pdl_wait
from warploom.primitives.gpu.rope import Rotary, load_heads, load_rope, rotated
from warploom.primitives.gpu.softmax import FLOAT16_LIFT, LOWEST, online_softmax
from warploom.runtime.gpu_kernel import gpu_kernel

# On an H200, a second tile of keys in shared memory costs an FP8 layer, whose GEMVs use L1, 7 us. Starting the next
# kernel only after this one has its inputs gains nothing.
_TILE_BYTES, _MOST_KEYS = 16384, 64
# Enough to give each split one tile of a short context. Idle ones cost too: 32 make an int4 layer 1 us slower.
_SPLITS = 11


def launch(step: Step, rotary: Rotary) -> None:
    heads, cos_sin, k_cache, v_cache, _, _, page_table, kv_lens, q_norm, k_norm, eps, scale, window, out = step[:14]
    _, page_size, kv_heads, head_dim = k_cache.shape
    group, block_d = out.shape[1] // kv_heads, max(16, triton.next_power_of_2(head_dim))
    keys = min(_TILE_BYTES // (block_d * heads.itemsize), _MOST_KEYS)
    capacity = page_table.shape[1] * page_size
    splits = min(_SPLITS, 1 + triton.cdiv(min(capacity, window), keys))
    results, lses = allocate_partials(out[None], splits)
    rows = max(16, triton.next_power_of_2(group))
    _fused_decode(
        (kv_heads, splits, triton.cdiv(step.width * group, rows)), heads,
        heads.stride()[:2], step.slots, cos_sin, cos_sin.stride(0), (k_cache, *k_cache.stride()[:3]),
        (v_cache, *v_cache.stride()[:3]), page_table, kv_lens, q_norm, k_norm, eps, scale,
        None if window == NO_WINDOW else window, step.softcap or None, step.sinks, capacity, results, lses, GROUP=group,
        WIDTH=step.width, ROTARY=rotary, PAGE_SIZE=page_size, BLOCK_M=rows,
        BLOCK_NEW=max(16, triton.next_power_of_2(step.width)), BLOCK_N=keys, BLOCK_D=block_d, num_stages=2,
        num_warps=4 if block_d <= 64 else 8
    )
    combine.launch(results, lses, out[None], None)


@gpu_kernel("slots", "page_table", "kv_lens", "window", "sinks", "capacity", "lses")
def _fused_decode(
    heads: tl.tensor, strides: tl.tuple, slots: tl.tensor | None, cos_sin: tl.tensor, cos_sin_stride: tl.tensor,
    k: tl.tuple, v: tl.tuple, page_table: tl.tensor, kv_lens: tl.tensor, q_norm: tl.tensor | None,
    k_norm: tl.tensor | None, eps: float, scale: float, window: tl.tensor | None, softcap: float | None,
    sinks: tl.tensor | None, capacity: tl.tensor, results: tl.tensor, lses: tl.tensor, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, ROTARY: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_NEW: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    DTYPE: tl.constexpr = heads.dtype.element_ty
    HEAD_DIM: tl.constexpr = ROTARY.head_dim
    kv_head, kv_heads, split = tl.program_id(0), tl.num_programs(0), tl.program_id(1)
    feature, row = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_M)[:, None]
    pdl_launch_dependents()
    # All but `heads` is read ahead of the wait. In a step, `embed` lets no later kernel start until all earlier steps
    # and this step's inputs are complete. After it, only split 0 writes this cache, at a position that no other split
    # reads. The fence drops older lines from this SM's L1.
    fence_acquire()
    length = tl.load(kv_lens).to(tl.int32)
    if slots is None:
        is_row, token, head = row < GROUP, 0, kv_head * GROUP + tl.minimum(row, GROUP - 1)
        new_token, earlier = 0, tl.maximum(length - 1, 0)
    else:
        row += tl.program_id(2) * BLOCK_M
        is_row, token, head = row < WIDTH * GROUP, tl.minimum(row // GROUP, WIDTH - 1), kv_head * GROUP + row % GROUP
        new_token = tl.minimum(tl.arange(0, BLOCK_NEW), WIDTH - 1)[:, None]
        place = tl.load(slots + new_token, tl.arange(0, BLOCK_NEW)[:, None] < WIDTH, other=-1)
        earlier = length - tl.sum((place >= 0).to(tl.int32))
    q, partial = heads + token * strides[0] + head * strides[1], (split * WIDTH + token) * kv_heads * GROUP + head
    results += partial * HEAD_DIM + feature
    is_result = is_row & (feature < HEAD_DIM)
    position = tl.maximum(length - WIDTH + token, 0)
    q_rope = load_rope(cos_sin + position.to(tl.int64) * cos_sin_stride, q_norm, feature, ROTARY)
    zeros = tl.zeros([BLOCK_M, 1], tl.float32)
    state = (zeros + LOWEST, zeros, tl.zeros([BLOCK_M, BLOCK_D], tl.float32))

    if split == 0:
        new_position = tl.maximum(length - WIDTH + new_token, 0)
        k_rope = load_rope(cos_sin + new_position.to(tl.int64) * cos_sin_stride, k_norm, feature, ROTARY)
        if slots is None:
            is_new, page, slot = length > 0, tl.load(
                page_table + position // PAGE_SIZE, length > 0
            ), position % PAGE_SIZE
        else:
            is_new, page, slot = place >= 0, place // PAGE_SIZE, place % PAGE_SIZE
        new = heads + new_token * strides[0] + (kv_heads * GROUP + kv_head) * strides[1]
        features = tl.where(is_new, HEAD_DIM, 0)
        is_stored = feature < tl.where(tl.program_id(2) == 0, features, 0)
        if sinks is not None:
            sink = widen(tl.load(sinks + head))
        pdl_wait()
        value = tl.load(new + kv_heads * strides[1] + feature, feature < features, other=0.0)
        queries = narrow(rotated(load_heads(q, feature, ROTARY), q_rope, q_norm, eps, ROTARY), DTYPE)
        new_key = narrow(rotated(load_heads(new, feature, ROTARY), k_rope, k_norm, eps, ROTARY), DTYPE)
        tl.store(_rows_at(k, page, slot) + feature, new_key, is_stored)
        tl.store(_rows_at(v, page, slot) + feature, value, is_stored)
        if slots is None:
            score = _scores(tl.sum(widen(queries) * widen(new_key), 1, keep_dims=True), scale, softcap, 1.0)
            lse, result = tl.where(length > 0, score, -float("inf")), widen(value)
        else:
            index = length - WIDTH + tl.arange(0, BLOCK_NEW)
            sees = _sees(index, position + 1, position, window) & (index >= earlier)[None, :]
            result, lse = _finish(_add_tile(state, queries, (new_key, value), sees, scale, softcap), DTYPE)
        if sinks is not None:  # A second key, whose value is zero.
            top = tl.maximum(tl.maximum(lse, sink), LOWEST)
            own = tl.exp(lse - top)
            total = own + tl.exp(sink - top)
            lse, result = top + tl.log(total), result * (own / tl.where(total == 0, 1.0, total))
        tl.store(results, result, is_result)
        tl.store(lses + partial, lse, is_row)
    else:
        # Splits take turns with the tiles. Without a window, a split's first page is looked up beside the length.
        begin = (split - 1) * BLOCK_N + (0 if window is None else tl.maximum(earlier + 1 - window, 0))
        key, step = begin + tl.arange(0, BLOCK_N), (tl.num_programs(1) - 1) * BLOCK_N
        tile = _load_tile(k, v, page_table, key, earlier, capacity, feature, HEAD_DIM, PAGE_SIZE)
        pdl_wait()
        queries = narrow(rotated(load_heads(q, feature, ROTARY), q_rope, q_norm, eps, ROTARY), DTYPE)
        state = _add_tile(state, queries, tile, _sees(key, earlier, position, window), scale, softcap)
        if begin + step < earlier:  # Or the loop's first loads would be prepared in any case.
            for start in range(begin + step, earlier, step):
                key = start + tl.arange(0, BLOCK_N)
                later = _load_tile(k, v, page_table, key, earlier, capacity, feature, HEAD_DIM, PAGE_SIZE)
                state = _add_tile(state, queries, later, _sees(key, earlier, position, window), scale, softcap)
        finished = _finish(state, DTYPE)
        tl.store(results, finished[0], is_result)
        tl.store(lses + partial, finished[1], is_row)


@triton.jit
def _sees(key: tl.tensor, end: tl.tensor, position: tl.tensor, window: tl.tensor | None) -> tl.tensor:
    """Whether queries at these positions attend to these keys."""
    if window is None:
        return key[None, :] < end
    else:
        return (key[None, :] < end) & (key[None, :] > position - window)


@triton.jit
def _finish(state: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    """A partial result and its LSE."""
    row_max, row_sum, acc = state
    lift: tl.constexpr = FLOAT16_LIFT if tl.float16 == DTYPE else 1.0
    return acc * (1 / (tl.where(row_sum == 0, 1.0, row_sum) * lift)), (row_max + tl.log2(row_sum)) * (1 / LOG2_E)


@triton.jit
def _rows_at(cache: tl.tuple, page: tl.tensor, slot: tl.tensor) -> tl.tensor:
    head = tl.program_id(0).to(tl.int64)
    return cache[0] + head * cache[3] + page.to(tl.int64) * cache[1] + slot.to(tl.int64) * cache[2]


@triton.jit
def _load_tile(
    k: tl.tuple, v: tl.tuple, page_table: tl.tensor, key: tl.tensor, end: tl.tensor, capacity: tl.tensor,
    feature: tl.tensor, HEAD_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> tl.tuple:
    page, slot = tl.load(page_table + key // PAGE_SIZE, key < capacity, other=0), key % PAGE_SIZE
    inside = (key < end)[:, None] & (feature < HEAD_DIM)
    keys = tl.load(_rows_at(k, page, slot)[:, None] + feature, inside, other=0.0)
    return keys, tl.load(_rows_at(v, page, slot)[:, None] + feature, inside, other=0.0)


@triton.jit
def _scores(products: tl.tensor, scale: float, softcap: float | None, UNIT: tl.constexpr) -> tl.tensor:
    if softcap is None:
        return products * (scale * UNIT)
    else:
        return tanh(products * (scale / softcap)) * (softcap * UNIT)


@triton.jit
def _add_tile(
    state: tl.tuple, queries: tl.tensor, tile: tl.tuple, is_key: tl.tensor, scale: float, softcap: float | None
) -> tl.tuple:
    row_max, row_sum, acc = state
    keys, values = tile
    scores = dot(queries, tl.trans(keys), tl.zeros([queries.shape[0], keys.shape[0]], tl.float32))
    scores = tl.where(is_key, _scores(scores, scale, softcap, LOG2_E), -float("inf"))
    weights, rescale, row_max, row_sum = online_softmax(scores, row_max, row_sum)
    return row_max, row_sum, add_weighted(weights, values, acc * rescale, queries.dtype)
