"""Finds which requests' page tables start alike, for `cascade`. The plan is made on the device, so a graph follows it.

A *run* is a range of pages that a request reads together with others. It has a *leader*: the first request with those
pages in those places. A request's first runs follow other leaders, one after another, and in its last it leads. Runs
with one leader and one start are a *group*. Attention is a sum over pages, so nothing else need be alike.

| Kernel | A program takes | Result |
|---|---|---|
| `_find_runs` | A request | Its runs, each as a key that sorts by group, and within that the longest first |
| `_sort_runs` | A request | Its runs' places in that order, and where its own keys begin |
| `_cut_runs` | All | A group is cut into blocks of rows, and their keys into splits, so that programs have equal work |
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warploom.ops.attention.call import RUNS, Call, prefix_tables
from warploom.ops.attention.select import SHARED_PAGE_BITS, Cascade
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.integers import cdiv
from warploom.runtime.gpu_kernel import gpu_kernel

_RUNS = tl.constexpr(RUNS)
STEP = tl.constexpr(256)  # Requests, pages or runs that a kernel looks at in one go.

# A key's fields, from its top: the leader, the first page, the last page counted down, and the run's own number.
_PAGE_BITS, _RUN_BITS = tl.constexpr(SHARED_PAGE_BITS), tl.constexpr(12)
_LAST_PAGE, _LAST_RUN, _NO_RUN = (tl.constexpr(2**bits - 1) for bits in (_PAGE_BITS.value, _RUN_BITS.value, 63))

_LEAST_KEYS = 256  # Of a run. Fewer would save less than their partial results cost.
_LEAST_TILES, _START_TILES = tl.constexpr(4), tl.constexpr(3)  # Of a split; and what starting and ending one costs.


class Plan(NamedTuple):
    """Views of `Call.prefixes`."""

    totals: Any  # The count of runs, the tiles of a split, and the count of splits.
    first_keys: Any  # By request: the first that lies in none of its runs.
    keys: Any  # By run,
    first_slots: Any  # as are its first partial result
    slot_counts: Any  # and their count.
    ordered: Any  # By place in the order: the keys,
    is_first: Any  # whether a block starts here,
    split_ends: Any  # and the splits of all blocks up to here.


class Requests(NamedTuple):
    count: Any
    cu_seqlens_q: Any
    queries: Any  # Of each, or with `cu_seqlens_q` the most of one that shares.
    kv_lens: Any
    page_table: Any
    table_stride: Any


def requests_of(call: Call, config: Cascade) -> Requests:
    assert call.page_table is not None
    return Requests(
        call.batch, call.cu_seqlens_q, config.queries, call.kv_lens, call.page_table, call.page_table.stride(0)
    )


def make_plan(call: Call, config: Cascade, members: int) -> Plan:
    """A block has up to so many runs."""
    assert call.prefixes is not None
    plan, page_size = Plan(*call.prefixes.split(prefix_tables(call.batch))), call.k.shape[1]
    if call.finds_prefixes:
        _find_runs(
            (call.batch,), plan, requests_of(call, config), PAGE_SIZE=page_size, LEAST=cdiv(_LEAST_KEYS, page_size)
        )
        _sort_runs((call.batch,), plan, call.batch, members, PAGE_SIZE=page_size)
        _cut_runs((1,), plan, config.programs, PAGE_SIZE=page_size, BLOCK_N=config.keys, num_warps=8)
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
def request_of(key: tl.tensor) -> tl.tensor:
    return run_of(key) // _RUNS


@triton.jit
def run_of(key: tl.tensor) -> tl.tensor:
    return key & _LAST_RUN


@triton.jit
def pages_of(key: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A run's first, and the one after its last."""
    return (group_of(key) & _LAST_PAGE).to(tl.int32), (~key >> _RUN_BITS & _LAST_PAGE).to(tl.int32)


@triton.jit
def _tiles_of(key: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    first, end = pages_of(key)
    return ((end - first) * PAGE_SIZE + BLOCK_N - 1) // BLOCK_N


@triton.jit
def queries_of(requests: tl.tuple, request: tl.tensor, exists: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where they start among all tokens, and how many they are."""
    if requests.cu_seqlens_q is None:
        return request.to(tl.int64) * requests.queries, tl.where(exists, requests.queries, 0)
    else:
        first = tl.load(requests.cu_seqlens_q + request, exists, other=0).to(tl.int64)
        return first, (tl.load(requests.cu_seqlens_q + request + 1, exists, other=0) - first).to(tl.int32)


@triton.jit
def _sharable_pages(requests: tl.tuple, request: tl.tensor, exists: tl.tensor, PAGE_SIZE: tl.constexpr) -> tl.tensor:
    """Those that are full, and that all of its queries see."""
    queries = queries_of(requests, request, exists)[1]
    earlier = tl.maximum(tl.load(requests.kv_lens + request, exists, other=0).to(tl.int32) - queries, 0)
    return tl.where((queries > 0) & (queries <= requests.queries), earlier // PAGE_SIZE, 0)


@gpu_kernel("plan", "requests")
def _find_runs(plan: tl.tuple, requests: tl.tuple, PAGE_SIZE: tl.constexpr, LEAST: tl.constexpr) -> None:
    request, lane = tl.program_id(0), tl.arange(0, STEP)
    own = requests.page_table + request.to(tl.int64) * requests.table_stride
    pdl_sync()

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


@triton.jit
def _first_difference(own: tl.tensor, other: tl.tensor, at: tl.tensor, end: tl.tensor) -> tl.tensor:
    while at < end:
        page = at + tl.arange(0, STEP)
        differs = tl.load(own + page, page < end, other=0) != tl.load(other + page, page < end, other=0)
        at, end = at + STEP, tl.min(tl.where(differs, page, end), 0)
    return end


@gpu_kernel("plan", "requests", "members")
def _sort_runs(plan: tl.tuple, requests: tl.tensor, members: tl.tensor, PAGE_SIZE: tl.constexpr) -> None:
    request, level = tl.program_id(0), tl.arange(0, _RUNS)
    pdl_sync()

    own = tl.load(plan.keys + request * _RUNS + level)
    earlier = tl.zeros([_RUNS, STEP], tl.int32)
    runs, in_group = tl.zeros([STEP], tl.int32), tl.zeros([_RUNS, STEP], tl.int32)
    followed = tl.zeros([_RUNS, STEP], tl.int32) + pages_of(own)[0][:, None]
    for start in range(0, requests * _RUNS, STEP):
        run = start + tl.arange(0, STEP)
        others = tl.load(plan.keys + run, run < requests * _RUNS, other=_NO_RUN)
        is_earlier, is_alike = others[None, :] < own[:, None], group_of(others)[None, :] == group_of(own)[:, None]
        runs += (others != _NO_RUN).to(tl.int32)
        earlier += is_earlier.to(tl.int32)
        in_group += (is_earlier & is_alike).to(tl.int32)
        follows = is_alike & (others[None, :] != own[:, None])
        followed = tl.maximum(followed, tl.where(follows, pages_of(others)[1][None, :], 0))

    exists, leads, place, end = own != _NO_RUN, level == _RUNS - 1, tl.sum(earlier, 1), tl.max(followed, 1)
    own = tl.where(leads, _key(leader_of(own), pages_of(own)[0], end, request * _RUNS + level), own)
    tl.store(plan.slot_counts + request * _RUNS + level, 0)
    tl.store(plan.ordered + place, own, exists)
    tl.store(plan.is_first + place, (tl.sum(in_group, 1) % members == 0).to(tl.int64), exists)
    tl.store(plan.first_keys + request + level * 0, end * PAGE_SIZE, leads)
    if request == 0:
        tl.store(plan.totals, tl.sum(runs, 0))


@gpu_kernel("plan", "programs")
def _cut_runs(plan: tl.tuple, programs: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr) -> None:
    """A block is as long as its first run. Of some lengths of a split, it takes the one whose last wave ends first."""
    pdl_sync()
    runs, total = tl.load(plan.totals).to(tl.int32), 0
    for start in range(0, runs, STEP):
        total += tl.sum(_load_tiles(plan, start, runs, PAGE_SIZE, BLOCK_N)[1], 0)
    length, splits = total + 1, total * 0
    if total > 0:
        choice, least = tl.arange(0, 16), tl.maximum(tl.cdiv(total, programs), _LEAST_TILES)
        lengths, counts = least + (least * choice + 15) // 16, tl.zeros([16], tl.int32)
        for start in range(0, runs, STEP):
            blocks = _load_tiles(plan, start, runs, PAGE_SIZE, BLOCK_N)[1]
            counts += tl.sum(tl.cdiv(blocks[None, :], lengths[:, None]), 1)
        costs = tl.cdiv(counts, programs) * (lengths + _START_TILES)
        length, slots = tl.min(tl.where(costs == tl.min(costs, 0), lengths, 2 * least), 0), total * 0
        for start in range(0, runs, STEP):
            place = start + tl.arange(0, STEP)
            tiles, blocks = _load_tiles(plan, start, runs, PAGE_SIZE, BLOCK_N)
            tl.store(plan.split_ends + place, splits + tl.cumsum(tl.cdiv(blocks, length), 0), place < runs)
            run, own = run_of(tl.load(plan.ordered + place, place < runs)), tl.cdiv(tiles, length)
            tl.store(plan.first_slots + run, slots + tl.cumsum(own, 0) - own, place < runs)
            tl.store(plan.slot_counts + run, own, place < runs)
            splits, slots = splits + tl.sum(tl.cdiv(blocks, length), 0), slots + tl.sum(own, 0)
    tl.store(plan.totals + 1, length)
    tl.store(plan.totals + 2, splits)


@triton.jit
def _load_tiles(plan: tl.tuple, start: tl.tensor, runs: tl.tensor, PAGE_SIZE: tl.constexpr,
                BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Of the runs at these places, and of the blocks that start there."""
    place = start + tl.arange(0, STEP)
    tiles = tl.where(place < runs, _tiles_of(tl.load(plan.ordered + place, place < runs), PAGE_SIZE, BLOCK_N), 0)
    return tiles, tiles * tl.load(plan.is_first + place, place < runs, other=0).to(tl.int32)
