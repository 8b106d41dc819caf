"""`route` in Triton. A program takes a token, and holds its experts in registers.

Up to 512 experts it is a single warp. Merits are compared as integers, of which a warp finds the largest in one
instruction, so each choice costs two such reductions and no shared memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.moe.route import reference
from warploom.primitives.gpu.arithmetic import order_of, widen
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_LARGEST, _EPSILON = tl.constexpr(reference.LARGEST), tl.constexpr(reference.EPSILON)
_BARRED = tl.constexpr(-(2**31))  # Below the rank of -inf.
_NO_ID = tl.constexpr(2**31 - 1)


def route(
    logits: Tensor, bias: Tensor | None, sigmoid: bool, renormalize: bool, groups: int, top_groups: int, scale: float,
    ids: Tensor, weights: Tensor
) -> None:
    (tokens, top_k), size = ids.shape, logits.shape[1] // groups
    block_groups, block_size, block_k = map(triton.next_power_of_2, (groups, size, top_k))
    _route(
        (tokens,), logits, logits.stride(0), bias, scale, ids, weights, SIGMOID=sigmoid, RENORMALIZE=renormalize,
        GROUPS=groups, TOP_GROUPS=top_groups, SIZE=size, TOP_K=top_k, BLOCK_GROUPS=block_groups, BLOCK_SIZE=block_size,
        BLOCK_K=block_k, num_warps=min(max(block_groups * block_size // 512, 1), 16)
    )


@gpu_kernel()
def _route(
    logits: tl.tensor, stride: tl.tensor, bias: tl.tensor | None, scale: float, ids: tl.tensor, weights: tl.tensor,
    SIGMOID: tl.constexpr, RENORMALIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr, TOP_K: tl.constexpr, BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_K: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    logits += token * stride
    at = tl.arange(0, BLOCK_GROUPS * BLOCK_SIZE)
    expert = at // BLOCK_SIZE * SIZE + at % BLOCK_SIZE
    exists = (at // BLOCK_SIZE < GROUPS) & (at % BLOCK_SIZE < SIZE)
    pdl_sync()

    merit = widen(tl.load(logits + expert, exists, other=float("-inf")))
    is_nan, merit = merit != merit, _cleaned(merit)
    peak, total = 0.0, 1.0
    if not SIGMOID:
        peak = tl.maximum(tl.max(merit, 0), -_LARGEST)
        total = tl.maximum(tl.sum(tl.exp(merit - peak), 0), 1.0)  # Less only if all are -inf.
    if bias is not None:
        steer = widen(tl.load(bias + expert, exists, other=float("-inf")))
        is_nan |= steer != steer
        merit = _cleaned(_score(merit, peak, total, SIGMOID) + steer)
    if GROUPS > 1:
        by_group = tl.reshape(merit, (BLOCK_GROUPS, BLOCK_SIZE))
        kept = _keep_groups(by_group, GROUPS, TOP_GROUPS, bias is not None)
        exists &= tl.reshape(tl.broadcast_to(kept[:, None], by_group.shape), at.shape)

    rank = tl.where(exists, order_of(merit), _BARRED)
    slot = tl.arange(0, BLOCK_K)
    chosen = tl.zeros((BLOCK_K,), tl.int32)
    for turn in range(TOP_K):
        best = _first_best(rank, expert)
        rank = tl.where(expert == best, _BARRED, rank)
        chosen = tl.where(slot == turn, best, chosen)

    logit = widen(tl.load(logits + chosen, slot < TOP_K, other=float("-inf")))
    share = _score(_cleaned(logit), peak, total, SIGMOID)
    share = tl.where(tl.max(is_nan.to(tl.int32), 0) > 0, float("nan"), share)
    if RENORMALIZE:
        share /= tl.sum(share, 0) + _EPSILON
    tl.store(ids + token * TOP_K + slot, chosen, slot < TOP_K)
    tl.store(weights + token * TOP_K + slot, share * scale, slot < TOP_K)


@triton.jit
def _keep_groups(
    merit: tl.tensor, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SUM_OF_TWO: tl.constexpr
) -> tl.tensor:
    """Whether each row of `merit`, [groups, experts of a group], is among the best."""
    lead = tl.max(merit, 1)
    if SUM_OF_TWO:
        leads = merit == lead[:, None]
        runner_up = tl.max(tl.where(leads, float("-inf"), merit), 1)
        lead = _cleaned(lead + tl.where(tl.sum(leads.to(tl.int32), 1) > 1, lead, runner_up))
    group = tl.arange(0, merit.shape[0])
    rank = tl.where(group < GROUPS, order_of(lead), _BARRED)
    for _ in range(TOP_GROUPS):
        rank = tl.where(group == _first_best(rank, group), _BARRED, rank)
    return rank == _BARRED


@triton.jit
def _first_best(rank: tl.tensor, ids: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(rank == tl.max(rank, 0), ids, _NO_ID), 0)


@triton.jit
def _cleaned(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, tl.minimum(x, _LARGEST), float("-inf"))


@triton.jit
def _score(logit: tl.tensor, peak: tl.tensor, total: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    return tl.sigmoid(logit) if SIGMOID else tl.exp(logit - peak) / total
