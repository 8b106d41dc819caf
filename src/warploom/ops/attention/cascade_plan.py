"""Finds which requests' page tables start alike, for `cascade`. The plan is made on the device, so a graph follows it.

A *run* is a range of pages that a request reads together with others. It has a *leader*: the first request with those
pages in those places. A request's first runs follow other leaders, one after another, and in its last it leads. Runs
with one leader and one start are a *group*. Attention is a sum over pages, so nothing else need be alike.

| Kernel | A program takes | Result |
|---|---|---|
| `_find_runs` | A request | Its runs, each as a key that sorts by group, and within that the longest first |
| `_sort_runs` | A request | Its runs' places in that order, and where its own keys begin |
| `_cut_runs`, in the last of those to end | All | Blocks of each group's rows, and equal splits of their keys |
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

_SORTED = tl.constexpr(3)
_LEAST_KEYS = 256  # Of a run. Fewer would save less than their partial results cost.
_LEAST_SPLIT = tl.constexpr(256)  # Keys.
_START_TILES = tl.constexpr(2)  # What starting and ending a block costs a program.


class Plan(NamedTuple):
    """Views of `Call.prefixes`."""

    totals: Any  # The count of runs, the positions of a split and of all, and how many requests are sorted.
    first_keys: Any  # By request: the first that lies in none of its runs.
    keys: Any  # By run,
    first_slots: Any  # as are its first partial result
    slot_counts: Any  # and their count.
    ordered: Any  # By place in the order: the keys,
    is_first: Any  # whether a block starts here,
    block_ends: Any  # and the positions of all blocks up to here.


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


def make_plan(call: Call, config: Cascade) -> Plan:
    assert call.prefixes is not None
    plan, page_size = Plan(*call.prefixes.split(prefix_tables(call.batch))), call.k.shape[1]
    if call.finds_prefixes:
        _find_runs(
            (call.batch,), plan, requests_of(call, config), PAGE_SIZE=page_size, LEAST=cdiv(_LEAST_KEYS, page_size)
        )
        _sort_runs(
            (call.batch,), plan, config.members(call), config.programs, PAGE_SIZE=page_size, BLOCK_N=config.keys,
            num_warps=8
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
def tiles_of(key: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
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

    if request == 0:
        tl.store(plan.totals + tl.arange(0, 4), 0)
    tl.store(plan.first_keys + request, 0)  # This much is the plan if nothing is shared.
    tl.store(plan.slot_counts + request * _RUNS + tl.arange(0, _RUNS), 0)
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


@gpu_kernel("plan", "members", "programs")
def _sort_runs(
    plan: tl.tuple, members: tl.tensor, programs: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    request, requests, level = tl.program_id(0), tl.num_programs(0), tl.arange(0, _RUNS)
    pdl_sync()

    own, runs = tl.load(plan.keys + request * _RUNS + level), tl.zeros([STEP], tl.int32)
    for start in range(0, requests * _RUNS, STEP):
        runs += (_load_keys(plan, start) != _NO_RUN).to(tl.int32)
    count = tl.sum(runs, 0)
    if count == requests:  # Nobody follows another.
        return

    earlier, in_group = tl.zeros([_RUNS, STEP], tl.int32), tl.zeros([_RUNS, STEP], tl.int32)
    followed = tl.zeros([_RUNS, STEP], tl.int32) + pages_of(own)[0][:, None]
    for start in range(0, requests * _RUNS, STEP):
        others = _load_keys(plan, start)
        is_earlier, is_alike = others[None, :] < own[:, None], group_of(others)[None, :] == group_of(own)[:, None]
        earlier += is_earlier.to(tl.int32)
        in_group += (is_earlier & is_alike).to(tl.int32)
        follows = is_alike & (others[None, :] != own[:, None])
        followed = tl.maximum(followed, tl.where(follows, pages_of(others)[1][None, :], 0))

    exists, leads, place, end = own != _NO_RUN, level == _RUNS - 1, tl.sum(earlier, 1), tl.max(followed, 1)
    own = tl.where(leads, _key(leader_of(own), pages_of(own)[0], end, request * _RUNS + level), own)
    tl.store(plan.ordered + place, own, exists)
    tl.store(plan.is_first + place, (tl.sum(in_group, 1) % members == 0).to(tl.int64), exists)
    tl.store(plan.first_keys + request + level * 0, end * PAGE_SIZE, leads)
    tl.debug_barrier()
    if tl.atomic_add(plan.totals + _SORTED, 1, sem="acq_rel") == requests - 1:
        _cut_runs(plan, count, programs, PAGE_SIZE, BLOCK_N)


@triton.jit
def _load_keys(plan: tl.tuple, start: tl.tensor) -> tl.tensor:
    run = start + tl.arange(0, STEP)
    return tl.load(plan.keys + run, run < tl.num_programs(0) * _RUNS, other=_NO_RUN)


@triton.jit
def _cut_runs(
    plan: tl.tuple, runs: tl.tensor, programs: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> None:
    """A block is as long as its first run, and is followed by positions that have no keys.

    They stand for what a second block costs a program; or, where that makes no split longer, they fill its last split.
    """
    least = _LEAST_SPLIT // BLOCK_N
    total, keyed = 0, 0
    for start in range(0, runs, STEP):
        blocks = _load_runs(plan, start, runs, PAGE_SIZE, BLOCK_N)[2]
        total, keyed = total + tl.sum(_positions(blocks, 0), 0), keyed + tl.sum(blocks, 0)
    unit, filled = tl.maximum(tl.cdiv(keyed, programs), least), 0
    for start in range(0, runs, STEP):
        filled += tl.sum(_positions(_load_runs(plan, start, runs, PAGE_SIZE, BLOCK_N)[2], unit), 0)
    unit = tl.where(filled <= unit * programs, unit, 0)
    quota = tl.where(unit > 0, unit, tl.maximum(tl.cdiv(total, programs), least + _START_TILES))
    passed, last_start, slots = total * 0, total * 0, total * 0
    for start in range(0, runs, STEP):
        place = start + tl.arange(0, STEP)
        run, tiles, blocks = _load_runs(plan, start, runs, PAGE_SIZE, BLOCK_N)
        positions = _positions(blocks, unit)
        ends = passed + tl.cumsum(positions, 0)
        starts = tl.associative_scan(tl.where(positions > 0, ends - positions, last_start), 0, _later)
        own = tl.where(tiles > 0, (starts + tiles - 1) // quota - starts // quota + 1, 0)
        tl.store(plan.block_ends + place, ends, place < runs)
        tl.store(plan.first_slots + run, slots + tl.cumsum(own, 0) - own, place < runs)
        tl.store(plan.slot_counts + run, own, place < runs)
        passed, last_start, slots = tl.max(ends, 0), tl.max(starts, 0), slots + tl.sum(own, 0)
    tl.store(plan.totals, runs)
    tl.store(plan.totals + 1, quota)
    tl.store(plan.totals + 2, passed)


@triton.jit
def _positions(tiles: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """Of blocks: a multiple of `unit`, unless that is 0."""
    return tl.where(unit > 0, tl.cdiv(tiles, tl.maximum(unit, 1)) * unit, tl.where(tiles > 0, tiles + _START_TILES, 0))


@triton.jit
def _later(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _load_runs(
    plan: tl.tuple, start: tl.tensor, runs: tl.tensor, PAGE_SIZE: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tuple:
    """The numbers and tiles of the runs at these places, and the tiles of the blocks that start there."""
    place = start + tl.arange(0, STEP)
    key, is_first = tl.load(plan.ordered + place, place < runs,
                            other=0), tl.load(plan.is_first + place, place < runs, other=0)
    tiles = tl.where(place < runs, tiles_of(key, PAGE_SIZE, BLOCK_N), 0)
    return run_of(key), tiles, tl.where(is_first != 0, tiles, 0)
