"""Chooses a block mask for attention from its queries and keys."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import checks
from warploom.ops.attention.call import MASK_BLOCK, NO_WINDOW
from warploom.ops.attention.pick_blocks import reference
from warploom.ops.attention.pick_blocks.reference import WHOLE_BUDGET
from warploom.runtime.checks import Scale, check_head_dim, refuse_any, whole_number
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned


@planned
def pick_blocks(
    q: Tensor,
    k: Tensor,
    budget: float,
    *,
    page_table: Tensor | None = None,
    kv_lens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    causal: bool = True,
    first_blocks: int = 1,
    local_blocks: int = 1,
    q_scale: Scale = None,
    k_scale: Scale = None,
) -> Tensor:
    """A `block_mask` that keeps, for each head and block of queries, the key blocks that matter.

    A row of the mask always keeps the first blocks, the blocks that hold its queries' own positions, and the local
    blocks before those. It fills what is left of its budget with the tiles of the highest mean `q @ k.T`. Of equal
    tiles the earlier wins, and NaN counts as -inf.

    Args:
        q: As in `attention`, or with a `page_table` as in `paged_attention`.
        k: The keys, or with a `page_table` their cache.
        budget: From 0 to 1: the share of its visible key blocks that a row keeps, rounded up. A row exceeds it only if
            the blocks that it always keeps do.
        max_seqlen_q: With `cu_seqlens_q`, a bound on a request's queries, which sizes the mask. Defaults to all of q's
            tokens.
        max_seqlen_k: The same for packed or paged keys. Defaults to all that k or a row of `page_table` holds, or to
            `max_seqlen_q` if `cu_seqlens_k` is left to its default.
        causal: Whether later blocks are out of sight. Give attention the same.
        first_blocks: How many blocks from key 0 on every row keeps.
        local_blocks: How many blocks before its own a row keeps.

    The other arguments are those of `attention` and `paged_attention`.

    Returns:
        bool `[batch, q_heads, query blocks, key blocks]`, False past a request's lengths.
    """
    if page_table is None:
        if kv_lens is not None:
            raise InputError("page_table: expected a tensor, since kv_lens is given, got None")
        if cu_seqlens_k is None and max_seqlen_k is None:
            max_seqlen_k = max_seqlen_q
        batch_shape, cu_seqlens_k = checks.check_unpaged(q, k, cu_seqlens_q, cu_seqlens_k)
    else:
        if kv_lens is None:
            raise InputError("kv_lens: expected a tensor, since page_table is given, got None")
        if cu_seqlens_k is not None:
            raise InputError("cu_seqlens_k: expected None, since page_table is given, got offsets")
        batch_shape = checks.check_paged(q, "k", k, page_table, kv_lens, cu_seqlens_q)
    check_head_dim("q", q)
    checks.check_heads(q, k)
    if isinstance(budget, bool) or not (isinstance(budget, int | float) and 0 <= budget <= 1):
        raise InputError(f"budget: expected a share from 0 to 1, got {budget!r}")
    first_blocks = whole_number("first_blocks", first_blocks, 0)
    local_blocks = whole_number("local_blocks", local_blocks, 0)

    rows, keys = (*batch_shape, q.shape[-2]), k if cu_seqlens_k is None else k[None]
    if q_scale is not None:
        q_scale = checks.scale_of("q_scale", q_scale, q, rows, per_head=False)
    if k_scale is not None:
        k_scale = checks.scale_of("k_scale", k_scale, k, keys.shape[:-1], per_head=True)

    batch = batch_shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    most_keys = keys.shape[1] * (1 if page_table is None else page_table.shape[1])
    if cu_seqlens_q is None:  # A length that is a shape needs no bound.
        max_seqlen_q = None
    if cu_seqlens_k is None and page_table is None:
        max_seqlen_k = None
    q_blocks = _count_blocks("max_seqlen_q", max_seqlen_q, batch_shape[1])
    k_blocks = _count_blocks("max_seqlen_k", max_seqlen_k, most_keys)
    mask = q.new_empty((batch, q.shape[-2], q_blocks, k_blocks), dtype=torch.bool)
    _operator(
        q.view(*rows, q.shape[-1]), keys, cu_seqlens_q, cu_seqlens_k, page_table, kv_lens, q_scale, k_scale,
        bool(causal), int(budget * WHOLE_BUDGET), min(first_blocks, NO_WINDOW), min(local_blocks, NO_WINDOW), mask
    )
    return mask


def _count_blocks(name: str, bound: int | None, most: int) -> int:
    """The blocks for requests of up to `bound` tokens, where shapes allow `most`."""
    if bound is not None:
        most = min(whole_number(name, bound, 0), most)
    return (most + MASK_BLOCK - 1) // MASK_BLOCK


def _check_values(*args: Any) -> None:
    """Checks the index tensors, and that the mask covers every request. Waits for the device."""
    q, k, cu_seqlens_q, cu_seqlens_k, page_table, kv_lens, *_, mask = args
    checks.check_layout(q, k, cu_seqlens_q, cu_seqlens_k, page_table, kv_lens)
    _check_bound("max_seqlen_q", checks.lengths_of(q, cu_seqlens_q), mask.shape[2] * MASK_BLOCK)
    keys = checks.lengths_of(k, cu_seqlens_k, kv_lens)
    _check_bound("max_seqlen_k", keys, mask.shape[3] * MASK_BLOCK)


def _check_bound(name: str, lengths: Any, bound: int) -> None:
    refuse_any(
        name, lengths > bound, lambda: f"expected at least the longest request's {lengths.max()}, got at most {bound}"
    )


_operator = Operator(reference.pick_blocks, writes=("mask",), check_values=_check_values)
