"""Sorts the routing's pairs (a token and one of its experts) by expert, in one launch.

Each local expert has a program, which reads all ids twice: to count those below its own, and to place its own. With no
atomics, the order is the same in every run.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.runtime.gpu_kernel import gpu_kernel, run_config

_FEW, _MANY = (4, 4), (16, 32)  # Ids a thread and step, and warps.


class Sorted(NamedTuple):
    offsets: Tensor  # [experts + 1]: where each expert's rows start.
    sources: Tensor  # [pairs]: each row's token.
    places: Tensor  # [pairs]: each pair's row. Unwritten for experts that are not local.
    first_counter: Tensor  # [1] each, cleared on the way, for the two GEMMs.
    second_counter: Tensor


def sort_pairs(topk_ids: Tensor, first_expert: int, experts: int) -> Sorted:
    """`topk_ids` is contiguous."""
    pairs, top_k = topk_ids.numel(), topk_ids.shape[1]
    result = Sorted(*(topk_ids.new_empty(n, dtype=torch.int32) for n in (experts + 1, pairs, pairs, 1, 1)))

    def launch(config: tuple[int, int]) -> None:
        each, warps = config
        _sort(
            (experts,), topk_ids, pairs, first_expert, *result, TOP_K=top_k, EACH=each, THREADS=32 * warps,
            num_warps=warps
        )

    key = (__name__, topk_ids.device, topk_ids.dtype, top_k)
    run_config(launch, _FEW if pairs <= 2048 else _MANY, (_FEW, _MANY), key)
    return result


@gpu_kernel("ids", "pairs", "first_expert")
def _sort(
    ids: tl.tensor, pairs: tl.tensor, first_expert: tl.tensor, offsets: tl.tensor, sources: tl.tensor,
    places: tl.tensor, first_counter: tl.tensor, second_counter: tl.tensor, TOP_K: tl.constexpr, EACH: tl.constexpr,
    THREADS: tl.constexpr
) -> None:
    expert = first_expert + tl.program_id(0)
    thread = tl.arange(0, THREADS)
    prefetch(ids + 8 * thread, 8 * thread < pairs)
    pdl_sync()

    below = tl.zeros([THREADS], tl.int32)
    for start in range(0, pairs, EACH * THREADS):
        for i in tl.static_range(EACH):  # Unrolled, so that these loads are in flight together.
            chosen = _load_ids(ids, start + i * THREADS + thread, pairs)
            below += ((first_expert <= chosen) & (chosen < expert)).to(tl.int32)
    row = tl.sum(below, 0)
    tl.store(offsets + tl.program_id(0), row)

    for start in range(0, pairs, EACH * THREADS):
        mine, count = tl.zeros([THREADS], tl.int32), tl.zeros([THREADS], tl.int32)
        for i in tl.static_range(EACH):
            is_mine = (_load_ids(ids, start + i * THREADS + thread, pairs) == expert).to(tl.int32)
            mine, count = mine | is_mine << i, count + is_mine
        place = row + tl.cumsum(count, 0) - count  # A thread's rows lie together.
        row += tl.sum(count, 0)
        for i in tl.static_range(EACH):
            pair, is_mine = start + i * THREADS + thread, mine >> i & 1
            tl.store(sources + place, pair // TOP_K, is_mine != 0)
            tl.store(places + pair, place, is_mine != 0)
            place += is_mine
    if tl.program_id(0) == tl.num_programs(0) - 1:
        tl.store(offsets + tl.num_programs(0), row)
        tl.store(first_counter, 0)
        tl.store(second_counter, 0)


@triton.jit
def _load_ids(ids: tl.tensor, pair: tl.tensor, pairs: tl.tensor) -> tl.tensor:
    return tl.load(ids + pair, pair < pairs, other=-1)
