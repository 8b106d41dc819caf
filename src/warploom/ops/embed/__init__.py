"""Embedding lookup. It is an operator so that a whole decode step can be replayed."""

from torch import Tensor

from warploom.ops.embed import reference
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FLOATS, INDICES, check_range, check_tensor
from warploom.runtime.operator import Operator


def _check_values(table: Tensor, ids: Tensor, out: Tensor) -> None:
    check_range("ids", ids, 0, table.shape[0] - 1)


_operator = Operator(reference.run, writes=("out",), check_values=_check_values)


@forward_only
def embed(ids: Tensor, table: Tensor) -> Tensor:
    """`table[ids]`, for `ids [tokens]` and `table [vocabulary, width]`."""
    check_tensor("table", table, ("vocabulary", "width"), FLOATS)
    check_tensor("ids", ids, ("tokens",), INDICES, table.device)
    out = table.new_empty((ids.shape[0], table.shape[1]))
    _operator(table, ids, out)
    return out
