"""Puts x's columns into the order of a matrix that was sorted by its groups as it loaded (GPTQ's act order)."""

import torch
from torch import Tensor

from warploom.ops.gather_columns import reference
from warploom.runtime.checks import FLOATS, INDICES, as_eps, check_range, check_tensor
from warploom.runtime.operator import Operator


def _check_orders(x: Tensor, orders: Tensor, *_: object) -> None:
    check_range("orders", orders, -1, x.shape[1] - 1)


_operator = Operator(reference.gather_columns, writes=("out",), check_values=_check_orders, is_listed=False)


def gather_columns(
    x: Tensor, orders: Tensor, *, topk_ids: Tensor | None = None, first_expert: int = 0, norm: Tensor | None = None,
    eps: float = 1e-6
) -> Tensor:
    """`x[:, orders[0]]`, or with `topk_ids` a row for each of a token's experts: `[tokens * k, columns]`.

    Args:
        x: `[tokens, width]`, a float.
        orders: `[experts, columns]`, or `[1, columns]` without `topk_ids`. An index of -1 gives 0.
        topk_ids: `[tokens, k]`. An expert without an order gives a row of zeros.
        first_expert: The id of `orders[0]`.
        norm: `[width]`, the weight of an `rms_norm` that x passes first.
        eps: Its epsilon.
    """
    check_tensor("x", x, ("tokens", "width"), FLOATS)
    check_tensor("orders", orders, (1 if topk_ids is None else "experts", "columns"), torch.int32, x.device)
    if topk_ids is not None:
        check_tensor("topk_ids", topk_ids, (x.shape[0], "k"), INDICES, x.device)
    if norm is not None:
        check_tensor("norm", norm, x.shape[1:], (x.dtype, torch.float32), x.device)
    out = x.new_empty((x.shape[0] if topk_ids is None else topk_ids.numel(), orders.shape[1]))
    _operator(x, orders, topk_ids, first_expert, norm, as_eps(eps), out)
    return out
