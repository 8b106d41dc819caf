"""Joins attention over two sets of keys into attention over both."""

import math

import torch
from torch import Tensor

from warploom.ops.merge_attention import reference
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FLOATS, as_rows, check_head_dim, check_tensor
from warploom.runtime.operator import Operator

_operator = Operator(reference.run, writes=("out", "lse"))


@forward_only
def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of the same queries over the keys of both halves, which must share no key.

    A half whose LSE is -inf adds nothing, whatever its `out` holds. Two such halves give 0 and
    an LSE of -inf. Sinks belong in one half only.

    Args:
        out_a: `[..., heads, head_dim]`, from `attention` or `paged_attention`.
        lse_a: float32 `[..., heads]`, the natural log that `return_lse` gives.
        out_b: Like out_a.
        lse_b: Like lse_a.
    """
    check_tensor("out_a", out_a, ("...", "heads", "head_dim"), FLOATS)
    check_head_dim("out_a", out_a)
    shape, dtype, device = out_a.shape, out_a.dtype, out_a.device
    lse_dtypes = (torch.float32, dtype) if dtype == torch.float64 else torch.float32
    check_tensor("lse_a", lse_a, shape[:-1], lse_dtypes, device)
    check_tensor("out_b", out_b, shape, dtype, device)
    check_tensor("lse_b", lse_b, shape[:-1], lse_a.dtype, device)
    out, lse = out_a.new_empty(shape), lse_a.new_empty(shape[:-1])
    tokens = (math.prod(shape[:-2]), *shape[-2:])
    _operator(
        out_a.reshape(tokens), as_rows(lse_a), out_b.reshape(tokens), as_rows(lse_b),
        out.view(tokens), as_rows(lse),
    )  # fmt: skip
    return out, lse
