"""`route` on the CPU. A unit is a token.

A token's row of scratch holds each expert's merit, then each group's. NaN marks one that is taken or barred: no
comparison chooses it.
"""

import math

import torch
from torch import Tensor

from warploom.ops.moe.route.reference import EPSILON, LARGEST
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def route(
    logits: Tensor, bias: Tensor | None, sigmoid: bool, renormalize: bool, groups: int, top_groups: int, scale: float,
    ids: Tensor, weights: Tensor
) -> None:
    (tokens, top_k), experts = ids.shape, logits.shape[1]
    scratch = logits.new_empty((tokens, experts + groups), dtype=torch.float32)
    _route(
        tokens, experts * top_k, logits, logits.stride(0), bias, sigmoid, renormalize, groups, top_groups, scale, ids,
        weights, scratch, experts, top_k
    )


@CpuKernel
def _route(
    first: int, last: int, logits: Pointer, stride: int, bias: Pointer | None, sigmoid: bool, renormalize: bool,
    groups: int, top_groups: int, scale: float, ids: Pointer, weights: Pointer, scratch: Pointer, experts: int,
    top_k: int
) -> None:
    for token in range(first, last):
        row, merits = logits + token * stride, scratch + token * (experts + groups)
        has_nan = False
        for expert in range(experts):
            merits[expert] = _cleaned(row[expert])
            has_nan |= math.isnan(row[expert])
        peak, total = (0.0, 1.0) if sigmoid else _softmax_terms(merits, experts)
        if bias is not None:
            for expert in range(experts):
                score = _score(merits[expert], peak, total, sigmoid)
                merits[expert] = _cleaned(score + bias[expert])
                has_nan |= math.isnan(bias[expert])
        if groups > 1:
            _bar_groups(merits, experts, groups, top_groups, bias is not None)

        chosen, chosen_scores, mass = ids + token * top_k, weights + token * top_k, EPSILON
        for slot in range(top_k):
            chosen[slot] = _take_best(merits, experts)
            chosen_scores[slot] = _score(_cleaned(row[chosen[slot]]), peak, total, sigmoid)
            mass += chosen_scores[slot]
        for slot in range(top_k):
            chosen_scores[slot] *= math.nan if has_nan else scale / mass if renormalize else scale


@cpu_function
def _cleaned(x: float) -> float:
    return min(x, LARGEST) if x == x else -math.inf


@cpu_function
def _softmax_terms(logits: Pointer, experts: int) -> tuple[float, float]:
    peak, total = -LARGEST, 0.0
    for expert in range(experts):
        peak = max(peak, logits[expert])
    for expert in range(experts):
        total += math.exp(logits[expert] - peak)
    return peak, max(total, 1.0)  # It is less only if all are -inf.


@cpu_function
def _score(logit: float, peak: float, total: float, sigmoid: bool) -> float:
    return 1.0 / (1.0 + math.exp(-logit)) if sigmoid else math.exp(logit - peak) / total


@cpu_function
def _bar_groups(merits: Pointer, experts: int, groups: int, top_groups: int, sum_of_two: bool) -> None:
    size, leads = experts // groups, merits + experts
    for group in range(groups):
        best = second = -math.inf
        for expert in range(group * size, (group + 1) * size):
            best, second = max(best, merits[expert]), max(second, min(best, merits[expert]))
        leads[group] = _cleaned(best + second) if sum_of_two else best
    for _ in range(top_groups):
        _take_best(leads, groups)
    for expert in range(experts):
        if not math.isnan(leads[expert // size]):
            merits[expert] = math.nan


@cpu_function
def _take_best(merits: Pointer, count: int) -> int:
    best, most = 0, -math.inf
    for at in range(count - 1, -1, -1):  # Downwards, so that the lowest of equals stays.
        if merits[at] >= most:
            best, most = at, merits[at]
    merits[best] = math.nan
    return best
