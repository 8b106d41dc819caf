"""The end of cascade attention: the kernel that attends to a request's own keys adds in those of its shared pages.

It serves Triton and Gluon kernels alike.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warploom.ops.attention.call import RUNS, Call
from warploom.ops.attention.cascade_plan import Plan
from warploom.ops.attention.select import Cascade
from warploom.primitives.gpu.softmax import LOWEST, inverse

_RUNS = tl.constexpr(RUNS)
_AT_ONCE = tl.constexpr(8192)  # Values whose loads are under way together.


class Shared(NamedTuple):
    """What `cascade` leaves."""

    first_keys: Any  # By request: the first that it has not attended to.
    first_slots: Any  # By request and run: its first partial result,
    slot_counts: Any  # and how many it has.
    results: Any  # float32 [slots, queries, q_heads, value dim]. 16 bits would round twice, and are no faster.
    lses: Any  # In base 2.
    slot_rows: Any  # Queries times heads.


def allocate_shared(call: Call, config: Cascade, plan: Plan) -> Shared:
    """Each run has a slot, and each border between splits adds one for every member of its block."""
    shape = (config.programs * config.members(call) + RUNS * call.batch, config.queries * call.q.shape[2])
    results, lses = (call.q.new_empty(each, dtype=torch.float32) for each in ((*shape, call.out.shape[3]), shape))
    return Shared(plan.first_keys, plan.first_slots, plan.slot_counts, results, lses, shape[1])


@triton.jit
def find_slots(shared: tl.tuple, request: tl.tensor, is_wanted: tl.tensor) -> tl.tuple:
    """For each run, the partial results before it and its first slot; and the count of all. It reads only the plan."""
    runs: tl.tuple = ()
    count = 0
    for run in tl.static_range(_RUNS):
        at = request * _RUNS + run
        runs += ((count, tl.load(shared.first_slots + at, is_wanted, other=0).to(tl.int32)),)
        count += tl.load(shared.slot_counts + at, is_wanted, other=0).to(tl.int32)
    return runs, count


@triton.jit
def load_shared(
    shared: tl.tuple, slots: tl.tuple, row: tl.tensor, is_row: tl.tensor, feature: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """All of a request's partial results as one, for `merge`. A row is a query times the heads, plus a head."""
    UNROLL: tl.constexpr = max(_AT_ONCE // (row.numel * feature.numel), 1)
    runs, count = slots
    row_sum = (row * 0).to(tl.float32)
    row_max, acc = row_sum + LOWEST, (row[:, None] * 0 + feature[None, :] * 0).to(tl.float32)
    for start in range(0, count, UNROLL):
        loaded: tl.tuple = ()
        new_max = row_max
        for step in tl.static_range(UNROLL):
            slot, exists = start, is_row & (row * 0 + start + step < count)
            for run in tl.static_range(_RUNS):
                slot = tl.where(start + step >= runs[run][0], runs[run][1] + start + step - runs[run][0], slot)
            place = tl.cast(slot, tl.int64) * shared.slot_rows + row
            lses = tl.load(shared.lses + place, exists, other=-float("inf"))
            pointers = shared.results + place[:, None] * WIDTH + feature[None, :]
            loaded += ((lses, tl.load(pointers, exists[:, None] & (feature < WIDTH)[None, :], other=0.0)),)
            new_max = tl.maximum(new_max, lses)
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale[:, None]
        for step in tl.static_range(UNROLL):
            weights = tl.exp2(loaded[step][0] - row_max)
            row_sum, acc = row_sum + weights, acc + loaded[step][1] * weights[:, None]
    return acc * inverse(row_sum)[:, None], row_max + tl.log2(row_sum)
