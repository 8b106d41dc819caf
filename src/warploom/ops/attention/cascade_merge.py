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
    first_slots: Any  # As in `Plan`.
    results: Any  # float32 [slots, q_heads, value dim]. 16 bits would round twice, and are no faster.
    lses: Any  # In base 2.
    heads: Any


def allocate_shared(call: Call, config: Cascade, plan: Plan) -> Shared:
    """Each member has a slot, and each border between splits adds one for every member of its block."""
    members = RUNS * min(call.tokens, call.batch * config.queries)
    shape = (members + config.programs * config.members(call), call.q.shape[2])
    results, lses = (call.q.new_empty(each, dtype=torch.float32) for each in ((*shape, call.out.shape[3]), shape))
    return Shared(plan.first_keys, plan.first_slots, results, lses, shape[1])


@triton.jit
def find_slots(shared: tl.tuple, token: tl.tensor, is_wanted: tl.tensor) -> tl.tuple:
    """For each row's token, counted over all requests: its first slot, and how many it has. It reads only the plan."""
    first = tl.load(shared.first_slots + token * _RUNS, is_wanted, other=0).to(tl.int32)
    return first, tl.load(shared.first_slots + (token + 1) * _RUNS, is_wanted, other=0).to(tl.int32) - first


@triton.jit
def load_shared(
    shared: tl.tuple, slots: tl.tuple, head: tl.tensor, feature: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """All of each row's partial results as one, for `merge`."""
    UNROLL: tl.constexpr = max(_AT_ONCE // (head.numel * feature.numel), 1)
    first, count = slots
    row_sum = (head * 0).to(tl.float32)
    row_max, acc = row_sum + LOWEST, (head[:, None] * 0 + feature[None, :] * 0).to(tl.float32)
    for start in range(0, tl.max(count, 0), UNROLL):
        loaded: tl.tuple = ()
        new_max = row_max
        for step in tl.static_range(UNROLL):
            place, exists = (first + start + step).to(tl.int64) * shared.heads + head, start + step < count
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
