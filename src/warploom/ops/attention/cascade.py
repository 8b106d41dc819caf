"""Cascade attention, in Triton: pages that several requests share are read once, with their queries in one tile.

1. `cascade_plan` finds the runs of shared pages.
2. This kernel or `sm90_cascade` attends to them, as `cascade_scheduler` deals them out.
3. The usual decode kernel attends to each request's later keys, and adds those results in: see `cascade_merge`.
"""

import triton
import triton.language as tl

from warploom.ops.attention.call import Call
from warploom.ops.attention.cascade_merge import Shared
from warploom.ops.attention.cascade_plan import STEP, Plan, requests_of
from warploom.ops.attention.cascade_scheduler import find_piece, find_rows, own_split
from warploom.ops.attention.select import Cascade
from warploom.ops.attention.triton import Keys, attend_tile, finish, keys_of, load_queries, strided_scale
from warploom.primitives.gpu.arithmetic import INTERPRETED
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.softmax import LOWEST
from warploom.runtime.gpu_kernel import gpu_kernel


def launch(call: Call, config: Cascade, plan: Plan, shared: Shared) -> None:
    head_dim, (page_size, kv_heads), value_dim = call.q.shape[3], call.v.shape[1:3], call.out.shape[3]
    block_d, block_dv = (max(16, triton.next_power_of_2(dim)) for dim in (head_dim, value_dim))
    _attend_shared(
        (kv_heads, config.programs), call.q,
        call.q.stride(), *keys_of(call), strided_scale(call.q_scale), call.scale, call.softcap or None, plan,
        requests_of(call, config), shared.results, shared.lses, GROUP=call.group, HEAD_DIM=head_dim,
        VALUE_DIM=value_dim, PAGE_SIZE=page_size, BLOCK_M=config.rows, BLOCK_N=config.keys, BLOCK_D=block_d,
        BLOCK_DV=block_dv, num_warps=config.warps, num_stages=config.stages
    )


@gpu_kernel("k_scale", "v_scale", "q_scale", "plan", "requests")
def _attend_shared(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tuple, v: tl.tuple, k_scale: tl.tuple | None, v_scale: tl.tuple | None,
    q_scale: tl.tuple | None, scale: float, softcap: tl.tensor | None, plan: tl.tuple, requests: tl.tuple,
    results: tl.tensor, lses: tl.tensor, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr
) -> None:
    kv_head = tl.program_id(0).to(tl.int64)
    pdl_sync(LAUNCH_EARLY=False)  # `sm90_decode` reads the plan, q and the cache before its own wait.

    position, stop = own_split(plan)
    while position < stop if INTERPRETED else tl.condition(position < stop, disable_licm=True):  # Hoisting would spill.
        piece = find_piece(plan, requests, position, tl.arange(0, STEP), PAGE_SIZE, BLOCK_N)
        rows = find_rows(plan, requests, piece, tl.arange(0, BLOCK_M), GROUP, PAGE_SIZE, BLOCK_M)
        begin, end, is_row = piece.begin, piece.end, piece.begin < rows.end
        queries, factor = load_queries(
            q, q_strides, q_scale, scale, rows.item.to(tl.int64), rows.token.to(tl.int64), rows.head.to(tl.int64),
            is_row, HEAD_DIM, BLOCK_D, 0
        )
        acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
        row_max, row_sum = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        for start in range(begin, end, BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            if PAGE_SIZE % BLOCK_N == 0:  # A tile then lies in one page, and in a run wholly or not at all.
                page, slot = tl.load(piece.pages + start // PAGE_SIZE), start % PAGE_SIZE + tl.arange(0, BLOCK_N)
                is_key, visible = tl.full([BLOCK_N], True, tl.int1), (start < rows.end)[:, None]
            else:
                page, slot = tl.load(piece.pages + key // PAGE_SIZE, key < end, other=0), key % PAGE_SIZE
                is_key, visible = key < end, key[None, :] < tl.minimum(rows.end, end)[:, None]
            keys = Keys(page.to(tl.int64), slot.to(tl.int64), kv_head, is_key)
            acc, row_max, row_sum = attend_tile(
                acc, row_max, row_sum, queries, factor, softcap, k, v, k_scale, v_scale, keys, visible,
                q.dtype.element_ty, HEAD_DIM, VALUE_DIM, False
            )

        result, lse = finish(acc, row_max, row_sum, v, v_scale, kv_head, begin < end)
        at, feature = rows.partial.to(tl.int64), tl.arange(0, BLOCK_DV)[None, :]
        tl.store(results + at[:, None] * VALUE_DIM + feature, result, is_row[:, None] & (feature < VALUE_DIM))
        tl.store(lses + at, lse, is_row)
        position = piece.following
