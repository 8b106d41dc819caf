"""The choice of blocks in Triton.

A tile's mean score is the product of its mean query and its mean key. `_average` makes those, in one pass over q and
one over k. A program of `_choose` scores `_ROWS` rows of one head's mask, and bisects each row's scores for the lowest
that it keeps, so that rows of any length need no sort.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.attention.call import MASK_BLOCK
from warploom.ops.attention.pick_blocks.reference import WHOLE_BUDGET
from warploom.primitives.gpu.arithmetic import dot, load_wide
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_ROWS, _COLUMNS, _DEPTH = tl.constexpr(16), tl.constexpr(128), tl.constexpr(16)
_MASK_BLOCK, _WHOLE_BUDGET = tl.constexpr(MASK_BLOCK), tl.constexpr(WHOLE_BUDGET)

# A tile's *merit* is an int32 that sorts as its score does. These two lie beyond every score.
_NEVER, _ALWAYS = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


def pick_blocks(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, page_table: Tensor | None,
    kv_lens: Tensor | None, q_scale: Tensor | None, k_scale: Tensor | None, causal: bool, budget: int,
    first_blocks: int, local_blocks: int, mask: Tensor
) -> None:
    if mask.numel() == 0:
        return
    batch, q_heads, rows, columns = mask.shape
    width = max(16, triton.next_power_of_2(q.shape[3]))

    def average(x: Tensor, scale: Tensor | None, offsets: Tensor | None, table: Tensor | None, blocks: int) -> Tensor:
        _, length, heads, head_dim = x.shape
        means = x.new_empty((batch, heads, blocks, width), dtype=torch.float32)
        _average(
            (batch * blocks * heads,), x, x.stride(), None if scale is None else (scale, *scale.stride()), offsets,
            None if table is None else (table, table.stride(0)), None if table is None else kv_lens, length, means,
            blocks, HEADS=heads, HEAD_DIM=head_dim, WIDTH=width, PAGE_SIZE=0 if table is None else length, num_warps=8
        )
        return means

    _choose(
        (batch * q_heads * triton.cdiv(rows, _ROWS.value),), average(q, q_scale, cu_seqlens_q, None, rows),
        average(k, k_scale, cu_seqlens_k, page_table, columns), cu_seqlens_q, cu_seqlens_k,
        kv_lens, q.shape[1], k.shape[1], budget, first_blocks, local_blocks,
        mask.new_empty(mask.shape, dtype=torch.int32), mask, rows, columns, CAUSAL=causal, Q_HEADS=q_heads,
        GROUP=q_heads // k.shape[2], WIDTH=width, num_warps=4
    )


@gpu_kernel("scale", "offsets", "table", "lengths", "x_length", "blocks")
def _average(
    x: tl.tensor, strides: tl.tuple, scale: tl.tuple | None, offsets: tl.tensor | None, table: tl.tuple | None,
    lengths: tl.tensor | None, x_length: tl.tensor, means: tl.tensor, blocks: tl.tensor, HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr
) -> None:
    """A program takes one head of one block of a request's tokens."""
    head, block = (tl.program_id(0) % HEADS).to(tl.int64), tl.program_id(0) // HEADS % blocks
    request = (tl.program_id(0) // HEADS // blocks).to(tl.int64)
    pdl_sync()

    length = _length(request, offsets, lengths, x_length)
    count = tl.minimum(length - block * _MASK_BLOCK, _MASK_BLOCK)
    if count <= 0:
        return
    token, feature = block * _MASK_BLOCK + tl.arange(0, _MASK_BLOCK), tl.arange(0, WIDTH)
    is_token = token < length
    if table is not None:
        pages = table[0] + request * table[1]
        item = tl.load(pages + token // PAGE_SIZE, is_token, other=0).to(tl.int64)
        slot = (token % PAGE_SIZE).to(tl.int64)
    elif offsets is not None:
        item, slot = 0, tl.load(offsets + request).to(tl.int64) + token
    else:
        item, slot = request, token.to(tl.int64)
    x += head * strides[2] + item * strides[0] + slot * strides[1]
    values = load_wide(x[:, None] + feature, is_token[:, None] & (feature < HEAD_DIM))
    if scale is not None:
        at = head * scale[3] + item * scale[1] + slot * scale[2]
        values *= load_wide(scale[0] + at, is_token)[:, None]
    means += ((request * HEADS + head) * blocks + block) * WIDTH
    tl.store(means + feature, tl.sum(values, 0) / count)


@gpu_kernel(
    "cu_seqlens_q", "cu_seqlens_k", "kv_lens", "q_length", "k_length", "budget", "first_blocks", "local_blocks",
    "merits", "mask", "rows", "columns"
)
def _choose(
    q_means: tl.tensor, k_means: tl.tensor, cu_seqlens_q: tl.tensor | None, cu_seqlens_k: tl.tensor | None,
    kv_lens: tl.tensor | None, q_length: tl.tensor, k_length: tl.tensor, budget: tl.tensor, first_blocks: tl.tensor,
    local_blocks: tl.tensor, merits: tl.tensor, mask: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    CAUSAL: tl.constexpr, Q_HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    # `plane` numbers the heads of all requests. The last rows are the longest, so they go first.
    planes = tl.num_programs(0) // tl.cdiv(rows, _ROWS)
    piece = tl.num_programs(0) - 1 - tl.program_id(0)
    plane, row = (piece % planes).to(tl.int64), piece // planes * _ROWS + tl.arange(0, _ROWS)
    q_means += (plane * rows + row)[:, None] * WIDTH
    k_means += plane // GROUP * columns * WIDTH
    merits += (plane * rows + row)[:, None] * columns
    mask += (plane * rows + row)[:, None] * columns
    pdl_sync()

    q_len = _length(plane // Q_HEADS, cu_seqlens_q, None, q_length)
    kv_len = _length(plane // Q_HEADS, cu_seqlens_k, kv_lens, k_length)
    # A row's queries stand in the key blocks from `own` to before `reached`.
    position = kv_len - q_len + row * _MASK_BLOCK
    own = tl.maximum(position, 0) // _MASK_BLOCK
    reached = tl.cdiv(tl.maximum(tl.minimum(position + _MASK_BLOCK, kv_len), 0), _MASK_BLOCK)
    is_row = (row < rows) & (row * _MASK_BLOCK < q_len)
    visible = reached if CAUSAL else tl.cdiv(kv_len, _MASK_BLOCK)
    visible = tl.where(is_row, tl.minimum(visible, columns), 0)
    widest = tl.max(visible)

    for start in range(0, widest, _COLUMNS):
        column = start + tl.arange(0, _COLUMNS)
        scores = tl.zeros([_ROWS, _COLUMNS], tl.float32)
        for at in range(0, WIDTH, _DEPTH):
            feature = at + tl.arange(0, _DEPTH)
            queries = load_wide(q_means + feature, is_row[:, None])
            keys = load_wide(k_means + column * WIDTH + feature[:, None], column[None, :] < widest)
            scores = dot(queries, keys, scores)
        bits = tl.where(scores == scores, scores, -float("inf")).to(tl.int32, bitcast=True)
        is_local = (column >= own[:, None] - local_blocks) & (column < reached[:, None])
        merit = tl.where(is_local | (column < first_blocks), _ALWAYS, bits ^ (bits >> 31 & _ALWAYS))
        tl.store(merits + column, merit, column < visible[:, None])
    tl.debug_barrier()  # A thread may read a merit that another one wrote.

    # Find the highest `bar` that `wanted` merits reach, and how many of them lie `above` it.
    wanted = tl.cdiv(visible.to(tl.int64) * budget, _WHOLE_BUDGET).to(tl.int32)
    bar, above = tl.full([_ROWS], _NEVER, tl.int32), tl.zeros([_ROWS], tl.int32)
    for bit in range(31, -1, -1):
        trial = bar ^ (tl.full([_ROWS], 1, tl.int32) << bit)
        passing = tl.zeros([_ROWS, _COLUMNS], tl.int32)
        for start in range(0, widest, _COLUMNS):
            passing += (_load_merits(merits, start, visible) >= trial[:, None]).to(tl.int32)
        count = tl.sum(passing, 1)
        bar, above = tl.where(count >= wanted, trial, bar), tl.where(count >= wanted, above, count)

    spare = wanted - above  # For the first of those that equal the bar.
    for start in range(0, columns, _COLUMNS):
        column, merit = start + tl.arange(0, _COLUMNS), _load_merits(merits, start, visible)
        ties = (merit == bar[:, None]).to(tl.int32)
        is_lucky = (ties != 0) & (tl.cumsum(ties, 1) <= spare[:, None])
        kept = (merit == _ALWAYS) | (merit > bar[:, None]) | is_lucky
        tl.store(mask + column, kept, (row[:, None] < rows) & (column < columns))
        spare -= tl.sum(ties, 1)


@triton.jit
def _load_merits(merits: tl.tensor, start: tl.tensor, visible: tl.tensor) -> tl.tensor:
    column = start + tl.arange(0, _COLUMNS)
    return tl.load(merits + column, column < visible[:, None], other=_NEVER)


@triton.jit
def _length(request: tl.tensor, offsets: tl.tensor | None, lengths: tl.tensor | None, length: tl.tensor) -> tl.tensor:
    """A request's tokens: by its offsets, its entry in `lengths`, or else the `length` of all."""
    if offsets is not None:
        length = (tl.load(offsets + request + 1) - tl.load(offsets + request)).to(tl.int32)
    elif lengths is not None:
        length = tl.load(lengths + request).to(tl.int32)
    return length
