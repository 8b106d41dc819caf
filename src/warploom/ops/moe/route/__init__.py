"""Chooses each token's experts, and their weights, from a router's logits."""

from typing import Literal

import torch
from torch import Tensor

from warploom.ops.moe.route import reference
from warploom.ops.moe.route.reference import LARGEST
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FLOATS, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_operator = Operator(reference.route, writes=("ids", "weights"))


@forward_only
@planned
def route(
    logits: Tensor, top_k: int, *, scoring: Literal["softmax", "sigmoid"] = "softmax", renormalize: bool = True,
    selection_bias: Tensor | None = None, groups: int = 1, top_groups: int = 1, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`(topk_ids, topk_weights)` for `fused_moe`: int32 and float32 `[tokens, top_k]`, best first.

    A token's ids are distinct and in range, whatever its logits. Of equal experts, or of equal groups, the lowest id
    wins.

    Args:
        logits: `[tokens, experts]`. -inf scores 0. A NaN, here or in the bias, makes all of the token's weights NaN.
            Without a bias experts are ranked by logit, so scores that round to the same number are no tie.
        top_k: How many experts a token gets.
        scoring: A score is the softmax over all experts, or the sigmoid of one logit. A chosen expert's weight is its
            score.
        renormalize: Divides a token's weights by their sum plus 1e-20.
        selection_bias: `[experts]`, in the logits' dtype or float32. Added to the scores to rank them; the weights do
            not include it.
        groups: Cuts the experts into this many equal runs. A group is ranked by its best score, or with a bias by the
            sum of its two best biased scores.
        top_groups: Experts are chosen from this many best groups.
        scale: Multiplies the weights, last.
    """
    check_tensor("logits", logits, ("tokens", "experts"), FLOATS)
    tokens, experts = logits.shape
    if scoring not in ("softmax", "sigmoid"):
        raise InputError(f"scoring: expected 'softmax' or 'sigmoid', got {scoring!r}")
    _check_count("top_k", top_k, experts, "the experts")
    _check_groups(experts, top_k, groups, top_groups)
    if selection_bias is not None:
        dtypes = (logits.dtype, torch.float32)
        check_tensor("selection_bias", selection_bias, (experts,), dtypes, logits.device)
        if top_groups < groups == experts:
            raise InputError(
                f"groups: with a selection_bias, expected two experts or more in each, "
                f"got {groups} groups of one"
            )
    if not isinstance(scale, (int, float)) or not abs(scale) <= LARGEST:
        raise InputError(f"scale: expected a number in float32's range, got {scale!r}")
    if top_groups == groups:
        groups = top_groups = 1
    ids = logits.new_empty((tokens, top_k), dtype=torch.int32)
    weights = logits.new_empty((tokens, top_k), dtype=torch.float32)
    _operator(
        logits, selection_bias, scoring == "sigmoid", bool(renormalize), groups, top_groups, float(scale), ids, weights
    )
    return ids, weights


def _check_groups(experts: int, top_k: int, groups: int, top_groups: int) -> None:
    _check_count("groups", groups, experts, "the experts")
    if experts % groups:
        raise InputError(f"groups: expected a divisor of the {experts} experts, got {groups}")
    _check_count("top_groups", top_groups, groups, "the groups")
    _check_count("top_k", top_k, experts // groups * top_groups, "the experts in top_groups")


def _check_count(name: str, count: int, most: int, of_what: str) -> None:
    if not isinstance(count, int) or isinstance(count, bool) or not 1 <= count <= most:
        raise InputError(f"{name}: expected an int from 1 to {most} ({of_what}), got {count!r}")
