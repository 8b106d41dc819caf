"""Attention in Triton: online softmax on tensor cores. `call` defines a program's work.

Few rows a request (decode) take blocks of 16 rows, and split the keys until the GPU is full. Many rows (prefill) take
tall blocks and no split.

FP8 is widened to 16 bits, which is exact. The scales of q and k multiply the scores, and that of v the weights. So it
is with int4, whose queries come from `rotation`. A key's offset is multiplied by the query's sum. A value's, by its
weight, is added to every feature.

A wide head comes in two parts, so that 576 is not padded to 1,024. In latent attention the first part is the value too.

With a block mask, a step of keys is skipped if no row of the block keeps it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.attention import combine
from warploom.ops.attention.call import MASK_BLOCK, Call, allocate_partials, count_blocks, split_head_dim
from warploom.ops.attention.cascade_merge import Shared, find_slots, load_shared
from warploom.ops.attention.rotation import in_pieces
from warploom.ops.attention.select import Triton
from warploom.primitives.gpu.arithmetic import (
    INTERPRETED,
    LOG2_E,
    MIN_SCALE,
    dot,
    load_wide,
    magnitude,
    narrow,
    store_narrow,
    widen,
)
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.softmax import FLOAT16_LIFT, LOWEST, merge, online_softmax
from warploom.quant.kv.gpu import load_codes, scale_and_offset
from warploom.runtime.gpu_kernel import gpu_kernel

_MASK_BLOCK = tl.constexpr(MASK_BLOCK)


class Keys(NamedTuple):
    """Where a tile's keys lie on the first three axes of k and v."""

    item: Any
    slot: Any
    head: Any
    is_key: Any  # This masks the loads too: an unused slot may hold NaN, and 0 * NaN is NaN.


def launch(call: Call, config: Triton, shared: Shared | None = None, shortest: int | None = None) -> None:
    """With `shortest`, it serves only the requests that have at least so many queries, and does not split keys."""
    q, v, table, out, lse = call.q, call.v, call.page_table, call.out, call.lse
    (_, q_length, _, head_dim), (_, k_length, kv_heads, _), value_dim = q.shape, v.shape, out.shape[3]
    rows, page_size = out.numel() // value_dim, 0 if table is None else k_length
    (block_d, block_tail), block_dv = split_head_dim(head_dim), max(16, triton.next_power_of_2(value_dim))
    splits = config.splits
    results, lses = (out[None], lse) if splits == 1 else allocate_partials(out, splits)
    _triton_attention(
        (count_blocks(call, config.rows) * kv_heads, splits), q, q.stride(), *keys_of(call), call.cu_seqlens_q,
        call.cu_seqlens_k, table, 0 if table is None else table.stride(0), call.kv_lens, shared,
        strided_scale(call.q_scale), call.sinks, _sized(call.block_mask), call.scale, call.window, call.softcap or None,
        results, results.stride(), lses, call.batch, q_length, k_length, rows, shortest, CAUSAL=call.causal,
        KV_HEADS=kv_heads, GROUP=call.group, HEAD_DIM=head_dim, VALUE_DIM=value_dim, PAGE_SIZE=page_size,
        BLOCK_M=config.rows, BLOCK_N=config.keys, BLOCK_D=block_d, BLOCK_DV=block_dv, BLOCK_TAIL=block_tail,
        LATENT=call.is_latent and value_dim == block_d, num_warps=config.warps, num_stages=config.stages
    )
    if splits > 1:
        combine.launch(results, lses, out, lse)


def keys_of(call: Call) -> tuple[Any, ...]:
    """k, v and their scales, each with its three strides."""
    k, v = ((x, *x.stride()[:3]) for x in (call.k, call.v))
    return k, v, strided_scale(call.k_scale), strided_scale(call.v_scale)


def strided_scale(scale: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """A scale and its three strides, which change with lengths."""
    return None if scale is None else (scale, *scale.stride())


def _sized(mask: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """A block mask, its four strides, and how many blocks of queries and of keys it has."""
    return None if mask is None else (mask, *mask.stride(), *mask.shape[2:])


@gpu_kernel(
    "cu_seqlens_q", "cu_seqlens_k", "page_table", "table_stride", "kv_lens", "shared", "q_scale", "k_scale", "v_scale",
    "sinks", "block_mask", "window", "batch", "q_length", "k_length", "rows", "shortest"
)
def _triton_attention(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tuple, v: tl.tuple, k_scale: tl.tuple | None, v_scale: tl.tuple | None,
    cu_seqlens_q: tl.tensor | None, cu_seqlens_k: tl.tensor | None, page_table: tl.tensor | None,
    table_stride: tl.tensor, kv_lens: tl.tensor | None, shared: tl.tuple | None, q_scale: tl.tuple | None,
    sinks: tl.tensor | None, block_mask: tl.tuple | None, scale: float, window: tl.tensor, softcap: tl.tensor | None,
    out: tl.tensor, out_strides: tl.tuple, lse: tl.tensor | None, batch: tl.tensor, q_length: tl.tensor,
    k_length: tl.tensor, rows: tl.tensor, shortest: tl.tensor | None, CAUSAL: tl.constexpr, KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr,
    BLOCK_TAIL: tl.constexpr, LATENT: tl.constexpr
) -> None:
    # The last blocks of a causal request are the longest, so they go first.
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    pdl_sync()

    request, top_row, q_item, q_start, q_len = _locate(block, cu_seqlens_q, batch, q_length, GROUP, BLOCK_M)
    if shortest is not None:
        q_len = tl.where(q_len < shortest, 0, q_len)
    if top_row >= q_len * GROUP:
        return
    if page_table is not None:
        page_table += request * table_stride
        kv_len = tl.load(kv_lens + request).to(tl.int32)
    elif cu_seqlens_k is not None:
        k_item, k_start = 0, tl.load(cu_seqlens_k + request).to(tl.int64)
        kv_len = (tl.load(cu_seqlens_k + request + 1) - k_start).to(tl.int32)
    else:
        k_item, k_start, kv_len = request, 0, k_length

    row = top_row + tl.arange(0, BLOCK_M)
    is_row = row < q_len * GROUP
    token, head = q_start + row // GROUP, kv_head * GROUP + row % GROUP
    queries, factor = load_queries(
        q, q_strides, q_scale, scale, q_item, token, head, is_row, HEAD_DIM, BLOCK_D, BLOCK_TAIL
    )

    # A row stands at key position `own`, and sees nothing after it.
    own = kv_len - q_len + row // GROUP
    begin, end = 0, kv_len
    if CAUSAL:
        begin = tl.maximum(0, kv_len - q_len + top_row // GROUP - window + 1)
        end = tl.minimum(kv_len, kv_len - q_len + (top_row + BLOCK_M - 1) // GROUP + 1)
    if shared is not None:
        begin = tl.maximum(begin, tl.load(shared.first_keys + request).to(tl.int32))
    if block_mask is not None:
        first_key = begin
        begin = begin // BLOCK_N * BLOCK_N  # A step must lie within one of the mask's blocks.
    span = tl.cdiv(tl.maximum(end - begin, 0), splits * BLOCK_N) * BLOCK_N
    begin, end = begin + split * span, tl.minimum(end, begin + (split + 1) * span)

    row_max = tl.full([BLOCK_M], LOWEST, tl.float32)
    row_sum = tl.zeros([BLOCK_M], tl.float32)
    acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, widen(tl.load(sinks + head)) * LOG2_E, -float("inf"))
        row_max, row_sum = tl.maximum(row_max, sink), tl.where(sink < row_max, 0.0, 1.0)
    for start in range(begin, end, BLOCK_N):
        if block_mask is not None:
            kept = _load_kept(block_mask, request, head, row // GROUP, start, is_row)
        if block_mask is None or tl.max(kept.to(tl.int32)) > 0:
            key = start + tl.arange(0, BLOCK_N)
            is_key = key < end
            if block_mask is not None:
                is_key &= key >= first_key
            if page_table is not None:
                item = tl.load(page_table + key // PAGE_SIZE, is_key, other=0).to(tl.int64)
                slot = (key % PAGE_SIZE).to(tl.int64)
            else:
                item, slot = k_item, k_start + key.to(tl.int64)
            visible = is_key[None, :]
            if CAUSAL:
                visible = visible & (key <= own[:, None]) & (key > own[:, None] - window)
            if block_mask is not None:
                visible = visible & kept[:, None]
            acc, row_max, row_sum = attend_tile(
                acc, row_max, row_sum, queries, factor, softcap, k, v, k_scale, v_scale,
                Keys(item, slot, kv_head, is_key), visible, q.dtype.element_ty, HEAD_DIM, VALUE_DIM, LATENT
            )

    result, log_sum = finish(acc, row_max, row_sum, v, v_scale, kv_head, kv_len > 0)
    feature = tl.arange(0, BLOCK_DV)
    if shared is not None:
        slots = find_slots(shared, q_item * q_length + token, row < tl.where(split == 0, q_len * GROUP, 0))
        result, log_sum = merge(result, log_sum, *load_shared(shared, slots, head, feature, VALUE_DIM))
    out += split.to(tl.int64) * out_strides[0] + q_item * out_strides[1]
    out += token * out_strides[2] + head * out_strides[3]
    store_narrow(out[:, None] + feature, result, is_row[:, None] & (feature < VALUE_DIM))
    if lse is not None:
        lse += split.to(tl.int64) * rows + (q_item * q_length + token) * (KV_HEADS * GROUP) + head
        tl.store(lse, log_sum / LOG2_E, is_row)


@triton.jit
def load_queries(
    q: tl.tensor, strides: tl.tuple, q_scale: tl.tuple | None, scale: float, item: tl.tensor, token: tl.tensor,
    head: tl.tensor, is_row: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_TAIL: tl.constexpr
) -> tl.tuple:
    """Their one or two parts, and what their products are multiplied by."""
    q += item * strides[0] + token * strides[1] + head * strides[2]
    queries: tl.tuple = (_as_operand(_load_rows(q, is_row, 0, BLOCK_D, HEAD_DIM), tl.float16),)
    if BLOCK_TAIL:
        queries += (_as_operand(_load_rows(q, is_row, BLOCK_D, BLOCK_TAIL, HEAD_DIM), tl.float16),)
    factor = scale
    if q_scale is not None:
        factor = scale * load_wide(_at(q_scale, item, token, head), is_row)[:, None]
    return queries, factor


@triton.jit
def attend_tile(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, queries: tl.tuple, factor: tl.tensor,
    softcap: tl.tensor | None, k: tl.tuple, v: tl.tuple, k_scale: tl.tuple | None, v_scale: tl.tuple | None, tile: Keys,
    visible: tl.tensor, q_dtype: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, LATENT: tl.constexpr
) -> tl.tuple:
    """One step of the online softmax. Gives its first three arguments after these keys."""
    BLOCK_D: tl.constexpr = queries[0].shape[1]
    item, slot, head, is_key = tile
    INT4: tl.constexpr = k[0].dtype.element_ty == tl.uint8
    if INT4:
        scores = _score_int4(queries[0], k, k_scale, tile)
    else:
        keys = _load_rows(_at(k, item, slot, head), is_key, 0, BLOCK_D, HEAD_DIM)
        scores = tl.zeros([acc.shape[0], is_key.shape[0]], tl.float32)
        if len(queries) > 1:
            key_tails = _load_rows(_at(k, item, slot, head), is_key, BLOCK_D, queries[1].shape[1], HEAD_DIM)
            scores = dot(queries[1], tl.trans(_as_operand(key_tails, queries[0].dtype)), scores)
        scores = dot(queries[0], tl.trans(_as_operand(keys, queries[0].dtype)), scores)
        if k_scale is not None:
            scores *= load_wide(_at(k_scale, item, slot, head), is_key)[None, :]
    if softcap is None:
        scores *= factor * LOG2_E
    else:
        scores = tanh(scores * (factor / softcap)) * softcap * LOG2_E
    weights, rescale, row_max, row_sum = online_softmax(tl.where(visible, scores, -float("inf")), row_max, row_sum)
    if INT4:
        acc = _add_int4(weights, v, v_scale, tile, acc * rescale[:, None])
    else:
        if v_scale is not None:
            weights *= tl.where(_is_shared(v_scale), 1.0, load_wide(_at(v_scale, item, slot, head), is_key))[None, :]
        values = keys if LATENT else _load_rows(_at(v, item, slot, head), is_key, 0, acc.shape[1], VALUE_DIM)
        acc = add_weighted(weights, values, acc * rescale[:, None], q_dtype)
    return acc, row_max, row_sum


@triton.jit
def _score_int4(queries: tl.tensor, k: tl.tuple, k_scale: tl.tuple, tile: Keys) -> tl.tensor:
    item, slot, head, is_key = tile
    codes, pieces = tl.trans(load_codes(_at(k, item, slot, head), is_key, queries.shape[1])), in_pieces(queries)
    scale, offset = scale_and_offset(tl.load(_at(k_scale, item, slot, head), is_key, other=0)[None, :])
    products = tl.zeros([queries.shape[0], is_key.shape[0]], tl.float32)
    for piece in tl.static_range(len(pieces)):
        products = dot(pieces[piece], codes, products)
    return products * scale + tl.sum(widen(queries), 1)[:, None] * offset


@triton.jit
def _add_int4(weights: tl.tensor, v: tl.tuple, v_scale: tl.tuple, tile: Keys, acc: tl.tensor) -> tl.tensor:
    """The tile's largest scale stays out of the weights, so that they fit float16."""
    item, slot, head, is_key = tile
    codes = load_codes(_at(v, item, slot, head), is_key, acc.shape[1])
    scale, offset = scale_and_offset(tl.load(_at(v_scale, item, slot, head), is_key, other=0))
    unit = tl.maximum(tl.max(magnitude(scale), 0), MIN_SCALE) / FLOAT16_LIFT
    acc = (acc + tl.sum(weights * offset[None, :], 1)[:, None]) * (1 / unit)  # A second accumulator would spill.
    return dot(narrow(weights * (scale * (1 / unit))[None, :], tl.float16), codes, acc) * unit


@triton.jit
def finish(
    acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, v: tl.tuple, v_scale: tl.tuple | None, kv_head: tl.tensor,
    has_keys: tl.tensor
) -> tl.tuple:
    """The rows' results and base-2 LSEs."""
    # A shared scale comes last, so that the top weight stays exactly 1.
    if v_scale is not None and v[0].dtype.element_ty.is_fp8():
        acc *= tl.load(v_scale[0] + kv_head * v_scale[3], _is_shared(v_scale) & has_keys, other=1.0)
    if v[0].dtype.element_ty == tl.float16:
        acc /= FLOAT16_LIFT
    return acc / tl.where(row_sum == 0, 1.0, row_sum)[:, None], row_max + tl.log2(row_sum)


@triton.jit
def add_weighted(weights: tl.tensor, values: tl.tensor, acc: tl.tensor, q_dtype: tl.constexpr) -> tl.tensor:
    """sums + weights @ values, as precise as q. For float16 values, the weights are lifted."""
    if values.dtype.is_fp8():
        # Weights that carry scales need bfloat16's range. It has fewer bits than float16, which a second product makes
        # up for.
        values, rounded = _as_operand(values, tl.bfloat16), narrow(weights, tl.bfloat16)
        if q_dtype == tl.float16:
            acc = dot(narrow(weights - widen(rounded), tl.bfloat16), values, acc)
    elif values.dtype == tl.float16:
        rounded = narrow(weights * FLOAT16_LIFT, tl.float16)
    else:
        rounded = narrow(weights, values.dtype)
    return dot(rounded, values, acc)


@triton.jit
def _load_rows(
    rows: tl.tensor, is_row: tl.tensor, FIRST: tl.constexpr, COUNT: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`COUNT` columns from `FIRST` on, with zeros past `WIDTH`."""
    feature = FIRST + tl.arange(0, COUNT)
    return tl.load(rows[:, None] + feature, is_row[:, None] & (feature < WIDTH), other=0.0)


@triton.jit
def _as_operand(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """FP8 becomes this 16-bit float, exactly. Triton's direct way to bfloat16 takes the slow conversion unit."""
    if x.dtype.is_fp8():
        x = (widen(x) if INTERPRETED else x.to(tl.float16)).to(dtype)
    return x


@triton.jit
def _at(x: tl.tuple, item: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + head * x[3] + item * x[1] + token * x[2]


@triton.jit
def _is_shared(scale: tl.tuple) -> tl.tensor:
    return (scale[1] == 0) & (scale[2] == 0)


@triton.jit
def _load_kept(
    mask: tl.tuple, request: tl.tensor, head: tl.tensor, query: tl.tensor, key: tl.tensor, is_row: tl.tensor
) -> tl.tensor:
    """Whether a block mask lets each row see this key. What the mask lacks is hidden."""
    row, column = (query // _MASK_BLOCK).to(tl.int64), tl.cast(key // _MASK_BLOCK, tl.int64)
    at = request * mask[1] + head * mask[2] + row * mask[3] + column * mask[4]
    rows = tl.where(column < mask[6], mask[5], 0)
    return tl.load(mask[0] + at, is_row & (row < rows), other=0) != 0


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Within 5e-7, relatively: a Padé fraction for tanh(x / 8), whose angle is doubled thrice.

    The hardware's tanh is off by up to 2 ** -11, which a cap of 50 makes 2% of a weight.
    """
    x = tl.clamp(x, -10.0, 10.0, propagate_nan=tl.PropagateNan.ALL) * 0.125
    above, below = x * (x * x + 15), x * x * 6 + 15
    for _ in tl.static_range(3):
        above, below = above * below * 2, above * above + below * below
    return above / below


@triton.jit
def _locate(
    block: tl.tensor, cu_seqlens_q: tl.tensor | None, batch: tl.tensor, q_length: tl.tensor, GROUP: tl.constexpr,
    BLOCK_M: tl.constexpr
) -> tl.tuple:
    """A block's request and first row; the request's batch index, first token and length in q."""
    zero = tl.zeros([], tl.int64)
    if cu_seqlens_q is None:
        blocks = tl.cdiv(q_length * GROUP, BLOCK_M)
        request = (block // blocks).to(tl.int64)
        return request, block % blocks * BLOCK_M, request, zero, q_length
    else:
        request, beyond = zero, zero + batch
        while beyond - request > 1:
            middle = (request + beyond) // 2
            reached = tl.load(cu_seqlens_q + middle).to(tl.int64) * GROUP // BLOCK_M + middle
            request = tl.where(reached <= block, middle, request)
            beyond = tl.where(reached <= block, beyond, middle)
        start = tl.load(cu_seqlens_q + request).to(tl.int64)
        within = (block - (start * GROUP // BLOCK_M + request)).to(tl.int32)
        length = (tl.load(cu_seqlens_q + request + 1) - start).to(tl.int32)
        return request, within * BLOCK_M, zero, start, length
