"""Finds which requests' page tables start alike, for `cascade`. The plan is made on the device, so a graph follows it.

A *run* is a range of pages that a request reads together with others. It has a *leader*: the first request with those
pages in those places. A request's first runs follow other leaders, one after another, and in its last it leads. Runs
with one leader and one start are a *group*. Attention is a sum over pages, so nothing else need be alike.

Each of a request's queries is a *member* of its runs' groups, so decodes, drafts and chunks of prompts fill the same
blocks. A chunk's last run takes in all of its earlier pages, with or without followers. That splits its keys.

| Kernel | A program takes | Result |
|---|---|---|
| `_find_runs` | A request | Its runs, each as a key that sorts by group, and within that the longest first |
| `_sort_runs` | A request | Its members' places in that order, and where its own keys begin |
| `_cut_runs`, in the last of those to end | All | Blocks of each group's rows, and equal splits of their keys |
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warploom.ops.attention.call import RUNS, Call, prefix_tables
from warploom.ops.attention.select import ALONE_ROWS, SHARING_BITS, Cascade
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.integers import cdiv
from warploom.runtime.gpu_kernel import gpu_kernel

_RUNS = tl.constexpr(RUNS)
STEP = tl.constexpr(256)  # Requests, pages or runs that a kernel looks at in one go.

# A key's fields, from its top: the leader, the first page, the last page counted down, and a number. A run's number is
# its request times `RUNS`, plus its level. A member's has its token in place of the request.
_PAGE_BITS, _RUN_BITS = tl.constexpr(SHARING_BITS[1]), tl.constexpr(SHARING_BITS[2] + RUNS.bit_length() - 1)
_LAST_PAGE, _LAST_RUN, _NO_RUN = (tl.constexpr(2**bits - 1) for bits in (_PAGE_BITS.value, _RUN_BITS.value, 63))

MEMBERS, BLOCKS, QUOTA, POSITIONS, _SORTED = map(tl.constexpr, range(5))
_LEAST_KEYS = 256  # Of a run. Fewer would save less than their partial results cost.
_LEAST_SPLIT = tl.constexpr(256)  # Keys.
_START_TILES = tl.constexpr(2)  # What starting and ending a block costs a program.


class Plan(NamedTuple):
    """Views of `Call.prefixes`."""

    totals: Any  # The counts of members and blocks, the positions of a split and of all, and the requests sorted.
    first_keys: Any  # By request: the first that lies in none of its runs.
    keys: Any  # By run.
    first_slots: Any  # By member's number: its first partial result, and so the end of the one before.
    ordered: Any  # By place in the order: the members' keys,
    is_first: Any  # and whether a block starts here.
    block_tops: Any  # By block: the place of its first member,
    block_keys: Any  # that one's key,
    block_ends: Any  # and the positions of all blocks up to its end.


class Requests(NamedTuple):
    count: Any
    cu_seqlens_q: Any
    q_length: Any  # Of q's second axis.
    longest: Any  # The most queries of one that shares.
    kv_lens: Any
    page_table: Any
    table_stride: Any


def requests_of(call: Call, config: Cascade) -> Requests:
    assert call.page_table is not None
    return Requests(
        call.batch, call.cu_seqlens_q, call.q.shape[1], config.queries, call.kv_lens, call.page_table,
        call.page_table.stride(0)
    )


def make_plan(call: Call, config: Cascade) -> Plan:
    assert call.prefixes is not None
    plan, page_size = Plan(*call.prefixes.split(prefix_tables(call.batch, call.tokens))), call.k.shape[1]
    if call.finds_prefixes:
        requests, numbers = requests_of(call, config), RUNS * call.tokens
        _find_runs(
            (call.batch,), plan, requests, numbers, ALONE_ROWS // call.group, PAGE_SIZE=page_size,
            LEAST=cdiv(_LEAST_KEYS, page_size)
        )
        _sort_runs(
            (call.batch,), plan, requests, numbers, config.members(call), config.programs, PAGE_SIZE=page_size,
            BLOCK_N=config.keys, num_warps=8
        )
    return plan


@triton.jit
def _key(leader: tl.tensor, first: tl.tensor, end: tl.tensor, run: tl.tensor) -> tl.tensor:
    return (((leader.to(tl.int64) << _PAGE_BITS | first) << _PAGE_BITS) | (end ^ _LAST_PAGE)) << _RUN_BITS | run


@triton.jit
def group_of(key: tl.tensor) -> tl.tensor:
    return key >> _PAGE_BITS + _RUN_BITS


@triton.jit
def leader_of(key: tl.tensor) -> tl.tensor:
    return group_of(key) >> _PAGE_BITS


@triton.jit
def token_of(key: tl.tensor) -> tl.tensor:
    return number_of(key) // _RUNS


@triton.jit
def number_of(key: tl.tensor) -> tl.tensor:
    return key & _LAST_RUN


@triton.jit
def pages_of(key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A run's first, and the one after its last."""
    return (group_of(key) & _LAST_PAGE).to(tl.int32), (~key >> _RUN_BITS & _LAST_PAGE).to(tl.int32)


@triton.jit
def tiles_of(key: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    first, end = pages_of(key)
    return ((end - first) * PAGE_SIZE + BLOCK_N - 1) // BLOCK_N


@triton.jit
def _queries_of(requests: tl.tuple, request: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where they start among all tokens, and how many they are: none, if they are too many to share."""
    if requests.cu_seqlens_q is None:
        first, count = request * requests.q_length, tl.where(exists, requests.q_length, 0)
    else:
        first = tl.load(requests.cu_seqlens_q + request, exists, other=0).to(tl.int32)
        count = tl.load(requests.cu_seqlens_q + request + 1, exists, other=0).to(tl.int32) - first
    return first, tl.where(count <= requests.longest, count, 0)


@triton.jit
def _sharable_pages(requests: tl.tuple, request: tl.tensor, exists: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Those that are full, and that all of its queries see."""
    queries = _queries_of(requests, request, exists)[1]
    earlier = tl.maximum(tl.load(requests.kv_lens + request, exists, other=0).to(tl.int32) - queries, 0)
    return tl.where(queries > 0, earlier // PAGE_SIZE, 0)


@gpu_kernel("plan", "requests", "numbers", "alone")
def _find_runs(
    plan: tl.tuple, requests: tl.tuple, numbers: tl.tensor, alone: tl.tensor, PAGE_SIZE: tl.constexpr,
    LEAST: tl.constexpr
) -> None:
    """A request with over `alone` queries is a chunk. If nothing is shared, it leaves a plan of zeros."""
    request, lane = tl.program_id(0), tl.arange(0, STEP)
    own = requests.page_table + request.to(tl.int64) * requests.table_stride
    pdl_sync()

    if request == 0:
        tl.store(plan.totals + lane, 0, lane <= _SORTED)
    for start in range(request * STEP, numbers + 1, requests.count * STEP):
        tl.store(plan.first_slots + start + lane, 0, start + lane <= numbers)
    pages, at, earliest = _sharable_pages(requests, request, request >= 0, PAGE_SIZE), request * 0, request * 0
    for level in range(_RUNS - 1):
        key = tl.full([], _NO_RUN, tl.int64)
        if (earliest < request) & (at + LEAST <= pages):
            # The leader must have the last page of the shortest run, so that one who shares less is passed over.
            leader, probed = request, tl.load(own + at + LEAST - 1)
            for start in range(earliest, request, STEP):
                other = start + lane
                has_page = at + LEAST <= _sharable_pages(requests, other, other < request, PAGE_SIZE)
                theirs = requests.page_table + other.to(tl.int64) * requests.table_stride + at + LEAST - 1
                is_alike = has_page & (tl.load(theirs, has_page, other=0) == probed)
                leader = tl.minimum(leader, tl.min(tl.where(is_alike, other, request), 0))
            earliest = request
            if leader < request:
                end = tl.minimum(pages, _sharable_pages(requests, leader, leader >= 0, PAGE_SIZE))
                end = _first_difference(own, requests.page_table + leader.to(tl.int64) * requests.table_stride, at, end)
                if end >= at + LEAST:
                    key, at, earliest = _key(leader, at, end, request * _RUNS + level), end, leader + 1
        tl.store(plan.keys + request * _RUNS + level, key)
    # It sorts first in its group. `_sort_runs` finds its end.
    tl.store(plan.keys + request * _RUNS + _RUNS - 1, _key(request, at, at | _LAST_PAGE, request * _RUNS + _RUNS - 1))
    is_chunk = (_queries_of(requests, request, request >= 0)[1] > alone) & (at + LEAST <= pages)
    tl.store(plan.first_keys + request, tl.where(is_chunk, pages, at) * PAGE_SIZE)


@triton.jit
def _first_difference(own: tl.tensor, other: tl.tensor, at: tl.tensor, end: tl.tensor) -> tl.tensor:
    while at < end:
        page = at + tl.arange(0, STEP)
        differs = tl.load(own + page, page < end, other=0) != tl.load(other + page, page < end, other=0)
        at, end = at + STEP, tl.min(tl.where(differs, page, end), 0)
    return end


@gpu_kernel("plan", "requests", "numbers", "block_members", "programs")
def _sort_runs(
    plan: tl.tuple, requests: tl.tuple, numbers: tl.tensor, block_members: tl.tensor, programs: tl.tensor,
    PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    request, level, lane = tl.program_id(0), tl.arange(0, _RUNS), tl.arange(0, STEP)
    pdl_sync()

    own, furthest = tl.load(plan.keys + request * _RUNS + level), tl.zeros([STEP], tl.int64)
    for start in range(0, requests.count, STEP):  # Other programs raise these meanwhile, but only if any is above 0.
        furthest = tl.maximum(furthest, tl.load(plan.first_keys + start + lane, start + lane < requests.count, other=0))
    if tl.max(furthest, 0) == 0:
        return

    earlier, in_group, members = tl.zeros([_RUNS, STEP], tl.int32), tl.zeros([_RUNS, STEP], tl.int32), lane * 0
    followed = tl.zeros([_RUNS, STEP], tl.int32) + (tl.load(plan.first_keys + request) // PAGE_SIZE).to(tl.int32)
    for start in range(0, requests.count * _RUNS, STEP):
        is_run = start + lane < requests.count * _RUNS
        others = tl.load(plan.keys + start + lane, is_run, other=_NO_RUN)
        weights = tl.where(others != _NO_RUN, _queries_of(requests, (start + lane) // _RUNS, is_run)[1], 0)
        is_earlier, is_alike = others[None, :] < own[:, None], group_of(others)[None, :] == group_of(own)[:, None]
        members += weights
        earlier += tl.where(is_earlier, weights[None, :], 0)
        in_group += tl.where(is_earlier & is_alike, weights[None, :], 0)
        follows = is_alike & (others[None, :] != own[:, None])
        followed = tl.maximum(followed, tl.where(follows, pages_of(others)[1][None, :], 0))

    first_token, queries = _queries_of(requests, request, request >= 0)
    leads = level == _RUNS - 1
    end = tl.where(leads, tl.max(followed, 1), pages_of(own)[1])
    keys = _key(leader_of(own), pages_of(own)[0], end, first_token * _RUNS + level)[:, None]
    place, rank = tl.sum(earlier, 1)[:, None], tl.sum(in_group, 1)[:, None]
    for start in range(0, queries, STEP):
        query = (start + lane)[None, :]
        exists = (own != _NO_RUN)[:, None] & (query < queries)
        tl.store(plan.ordered + place + query, keys + query * _RUNS, exists)
        tl.store(plan.is_first + place + query, ((rank + query) % block_members == 0).to(tl.int64), exists)
    tl.store(plan.first_keys + request + level * 0, end * PAGE_SIZE, leads)
    tl.debug_barrier()
    if tl.atomic_add(plan.totals + _SORTED, 1, sem="acq_rel") == requests.count - 1:
        _cut_runs(plan, tl.sum(members, 0), programs, PAGE_SIZE, BLOCK_N)
        tl.debug_barrier()
        _sum_slots(plan, numbers)


@triton.jit
def _cut_runs(
    plan: tl.tuple, members: tl.tensor, programs: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """A block is as long as its first member's run, and is followed by positions that have no keys.

    They stand for what a second block costs a program; or, where that makes no split longer, they fill its last split.
    It leaves each member's count of partial results after its place in `first_slots`.
    """
    least = _LEAST_SPLIT // BLOCK_N
    total, keyed = 0, 0
    for start in range(0, members, STEP):
        blocks = _load_members(plan, start, members, PAGE_SIZE, BLOCK_N)[2]
        total, keyed = total + tl.sum(_positions(blocks, 0), 0), keyed + tl.sum(blocks, 0)
    unit, filled = tl.maximum(tl.cdiv(keyed, programs), least), 0
    for start in range(0, members, STEP):
        filled += tl.sum(_positions(_load_members(plan, start, members, PAGE_SIZE, BLOCK_N)[2], unit), 0)
    unit = tl.where(filled <= unit * programs, unit, 0)
    quota = tl.where(unit > 0, unit, tl.maximum(tl.cdiv(total, programs), least + _START_TILES))
    passed, last_start, count = total * 0, total * 0, total * 0
    for start in range(0, members, STEP):
        key, tiles, blocks = _load_members(plan, start, members, PAGE_SIZE, BLOCK_N)
        positions, is_block = _positions(blocks, unit), blocks > 0
        ends, counts = passed + tl.cumsum(positions, 0), count + tl.cumsum(is_block.to(tl.int32), 0)
        starts = tl.associative_scan(tl.where(is_block, ends - positions, last_start), 0, _later)
        tl.store(plan.first_slots + number_of(key) + 1, (starts + tiles - 1) // quota - starts // quota + 1, tiles > 0)
        tl.store(plan.block_tops + counts - 1, start + tl.arange(0, STEP), is_block)
        tl.store(plan.block_keys + counts - 1, key, is_block)
        tl.store(plan.block_ends + counts - 1, ends, is_block)
        passed, last_start, count = tl.max(ends, 0), tl.max(starts, 0), tl.max(counts, 0)
    tl.store(plan.totals + MEMBERS, members)
    tl.store(plan.totals + BLOCKS, count)
    tl.store(plan.totals + QUOTA, quota)
    tl.store(plan.totals + POSITIONS, passed)


@triton.jit
def _sum_slots(plan: tl.tuple, numbers: tl.tensor) -> None:
    """So a token's partial results lie together, whichever runs they are from."""
    passed = numbers * 0
    for start in range(1, numbers + 1, _RUNS * STEP):
        number = start + tl.arange(0, _RUNS * STEP)
        ends = passed + tl.cumsum(tl.load(plan.first_slots + number, number <= numbers, other=0).to(tl.int32), 0)
        tl.store(plan.first_slots + number, ends, number <= numbers)
        passed = tl.max(ends, 0)


@triton.jit
def _positions(tiles: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Of blocks: a multiple of `unit`, unless that is 0."""
    return tl.where(unit > 0, tl.cdiv(tiles, tl.maximum(unit, 1)) * unit, tl.where(tiles > 0, tiles + _START_TILES, 0))


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _load_members(
    plan: tl.tuple, start: tl.tensor, members: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The keys and tiles of the members at these places, and the tiles of the blocks that start there."""
    place = start + tl.arange(0, STEP)
    key = tl.load(plan.ordered + place, place < members, other=0)
    tiles = tl.where(place < members, tiles_of(key, PAGE_SIZE, BLOCK_N), 0)
    return key, tiles, tl.where(tl.load(plan.is_first + place, place < members, other=0) != 0, tiles, 0)
