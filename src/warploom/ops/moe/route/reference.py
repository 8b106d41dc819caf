"""`route` in plain PyTorch, and the numbers that every backend shares."""

import math

import torch
from torch import Tensor

from warploom.primitives.reference import widen

LARGEST = 3.4028234663852886e38  # Of float32. An infinite logit counts as this.
EPSILON = 1e-20  # Added to a sum of scores before dividing by it, as in DeepSeek-V3.


def route(
    logits: Tensor, bias: Tensor | None, sigmoid: bool, renormalize: bool, groups: int, top_groups: int, scale: float,
    ids: Tensor, weights: Tensor
) -> None:
    has_nan = logits.isnan().any(1, keepdim=True) | (bias is not None and bias.isnan().any())
    logits = _cleaned(widen(logits))
    scores = logits.sigmoid() if sigmoid else logits.softmax(1).nan_to_num(0.0)
    merits = logits if bias is None else _cleaned(scores + bias)

    by_group = merits.unflatten(1, (groups, -1))
    leaders = by_group.sort(descending=True).values[..., :1 if bias is None else 2]
    best_groups = _best(_cleaned(leaders.sum(2)), top_groups).sort().values
    experts = torch.arange(logits.shape[1], device=logits.device).view(groups, -1)
    candidates = experts[best_groups].flatten(1)
    chosen = candidates.gather(1, _best(merits.gather(1, candidates), ids.shape[1]))

    chosen_scores = scores.gather(1, chosen)
    if renormalize:
        chosen_scores = chosen_scores / (chosen_scores.sum(1, keepdim=True) + EPSILON)
    ids.copy_(chosen)
    weights.copy_((chosen_scores * scale).masked_fill(has_nan, math.nan))


def _cleaned(x: Tensor) -> Tensor:
    return x.nan_to_num(-math.inf, posinf=LARGEST, neginf=-math.inf)


def _best(merits: Tensor, count: int) -> Tensor:
    return merits.sort(descending=True, stable=True).indices[:, :count]
