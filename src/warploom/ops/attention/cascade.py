"""Cascade attention, in Triton: pages that several requests share are read once, with their queries in one tile.

1. `cascade_plan` finds the runs of shared pages.
2. This kernel attends to them. A program takes splits of blocks, for one KV head. A block's members all start at one
   key, and each stops at its own. Every member gets a partial result from each split that it reaches.
3. The usual decode kernel attends to each request's later keys, and adds those results in: see `cascade_merge`.
"""

import torch
import triton
import triton.language as tl

from warploom.ops.attention import cascade_plan
from warploom.ops.attention.call import RUNS, Call
from warploom.ops.attention.cascade_merge import Shared
from warploom.ops.attention.cascade_plan import STEP, group_of, leader_of, pages_of, queries_of, request_of, run_of
from warploom.ops.attention.select import Cascade
from warploom.ops.attention.triton import Keys, attend_tile, finish, keys_of, load_queries, strided_scale
from warploom.primitives.gpu.arithmetic import INTERPRETED
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.softmax import LOWEST
from warploom.runtime.gpu_kernel import gpu_kernel


def launch(call: Call, config: Cascade) -> Shared:
    (q_heads, head_dim), (page_size, kv_heads), value_dim = call.q.shape[2:], call.v.shape[1:3], call.out.shape[3]
    requests, members = cascade_plan.requests_of(call, config), config.rows // (config.queries * call.group)
    plan = cascade_plan.make_plan(call, config, members)
    # No split is shorter than an even share of the blocks' tiles, and each run may have one that is not full.
    shape = (config.programs * members + RUNS * call.batch, config.queries * q_heads)
    results, lses = (call.q.new_empty(each, dtype=torch.float32) for each in ((*shape, value_dim), shape))
    block_d, block_dv = (max(16, triton.next_power_of_2(dim)) for dim in (head_dim, value_dim))
    _attend_shared(
        (kv_heads, config.programs), call.q, call.q.stride(), *keys_of(call), strided_scale(call.q_scale), call.scale,
        call.softcap or None, plan, requests, results, lses, Q_HEADS=q_heads, GROUP=call.group, HEAD_DIM=head_dim,
        VALUE_DIM=value_dim, PAGE_SIZE=page_size, BLOCK_M=config.rows, BLOCK_N=config.keys, BLOCK_D=block_d,
        BLOCK_DV=block_dv, num_warps=config.warps, num_stages=config.stages
    )
    return Shared(plan.first_keys, plan.first_slots, plan.slot_counts, results, lses, shape[1])


@gpu_kernel("k_scale", "v_scale", "q_scale", "plan", "requests")
def _attend_shared(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tuple, v: tl.tuple, k_scale: tl.tuple | None, v_scale: tl.tuple | None,
    q_scale: tl.tuple | None, scale: float, softcap: tl.tensor | None, plan: tl.tuple, requests: tl.tuple,
    results: tl.tensor, lses: tl.tensor, Q_HEADS: tl.constexpr, GROUP: tl.constexpr, HEAD_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_DV: tl.constexpr
) -> None:
    kv_head = tl.program_id(0).to(tl.int64)
    pdl_sync()

    runs, length = tl.load(plan.totals).to(tl.int32), tl.load(plan.totals + 1).to(tl.int32) * BLOCK_N
    splits = tl.load(plan.totals + 2).to(tl.int32)
    for number in tl.range(tl.program_id(1), splits, tl.num_programs(1), disable_licm=True):  # Hoisting would spill.
        top, split = _find_split(plan, runs, number)
        first_run = tl.load(plan.ordered + top)
        first_page, end_page = pages_of(first_run)
        begin = first_page * PAGE_SIZE + split * length
        end = tl.minimum(begin + length, end_page * PAGE_SIZE)
        item, token, own_end, partial = _find_rows(
            plan, requests, runs, top, first_run, split, GROUP, PAGE_SIZE, BLOCK_M
        )
        head, is_row = kv_head * GROUP + tl.arange(0, BLOCK_M) % GROUP, begin < own_end
        queries, factor = load_queries(
            q, q_strides, q_scale, scale, item.to(tl.int64), token.to(tl.int64), head, is_row, HEAD_DIM, BLOCK_D, 0
        )
        table = requests.page_table + leader_of(first_run) * requests.table_stride
        acc = tl.zeros([BLOCK_M, BLOCK_DV], tl.float32)
        row_max, row_sum = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
        for start in range(begin, end, BLOCK_N):
            key = start + tl.arange(0, BLOCK_N)
            if PAGE_SIZE % BLOCK_N == 0:  # A tile then lies in one page, and in a run wholly or not at all.
                page, slot = tl.load(table + start // PAGE_SIZE), start % PAGE_SIZE + tl.arange(0, BLOCK_N)
                is_key, visible = tl.full([BLOCK_N], True, tl.int1), (start < own_end)[:, None]
            else:
                page, slot = tl.load(table + key // PAGE_SIZE, key < end, other=0), key % PAGE_SIZE
                is_key, visible = key < end, key[None, :] < tl.minimum(own_end, end)[:, None]
            keys = Keys(page.to(tl.int64), slot.to(tl.int64), kv_head, is_key)
            acc, row_max, row_sum = attend_tile(
                acc, row_max, row_sum, queries, factor, softcap, k, v, k_scale, v_scale, keys, visible,
                q.dtype.element_ty, HEAD_DIM, VALUE_DIM, False
            )

        result, lse = finish(acc, row_max, row_sum, v, v_scale, kv_head, begin < end)
        at = partial.to(tl.int64) * Q_HEADS + head
        feature = tl.arange(0, BLOCK_DV)[None, :]
        tl.store(results + at[:, None] * VALUE_DIM + feature, result, is_row[:, None] & (feature < VALUE_DIM))
        tl.store(lses + at, lse, is_row)


@triton.jit
def _find_rows(
    plan: tl.tuple, requests: tl.tuple, runs: tl.tensor, top: tl.tensor, first_run: tl.tensor, split: tl.tensor,
    GROUP: tl.constexpr, PAGE_SIZE: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """For each of a block's rows: its place in q, the end of its keys or else 0, and its partial result's place."""
    tokens = tl.arange(0, BLOCK_M) // GROUP
    member, query = tokens // requests.queries, tokens % requests.queries
    is_member = (top + member < runs) & ((member + 1) * requests.queries * GROUP <= BLOCK_M)
    run = tl.load(plan.ordered + top + member, is_member, other=0)
    first_slot = tl.load(plan.first_slots + run_of(run), is_member, other=0)
    first_token, count = queries_of(requests, request_of(run), is_member & (group_of(run) == group_of(first_run)))
    item, token = (request_of(run), query) if requests.cu_seqlens_q is None else (query * 0, first_token + query)
    own_end = tl.where(query < count, pages_of(run)[1] * PAGE_SIZE, 0)
    return _opaque(item), _opaque(token), _opaque(own_end), _opaque((first_slot + split) * requests.queries + query)


@triton.jit
def _opaque(x: tl.tensor) -> tl.tensor:
    """As int32. Triton would otherwise repeat the loads behind it in each layout that it is needed in."""
    x = x.to(tl.int32)
    return x if INTERPRETED else tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.int32, False, 1)


@triton.jit
def _find_split(plan: tl.tuple, runs: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place of its block's first run, and which of the block's splits it is."""
    passed, before = tl.zeros([STEP], tl.int32), tl.zeros([STEP], tl.int32)
    for start in range(0, runs, STEP):
        place = start + tl.arange(0, STEP)
        ends = tl.load(plan.split_ends + place, place < runs, other=number + 1).to(tl.int32)
        passed, before = passed + (ends <= number).to(tl.int32), tl.where(ends <= number, ends, before)
    return tl.sum(passed, 0), number - tl.max(before, 0)
