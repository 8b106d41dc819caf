"""The choice of blocks in plain PyTorch, one request at a time. Layouts are those of a `Call`."""

import torch
from torch import Tensor

from warploom.ops.attention.call import MASK_BLOCK
from warploom.ops.attention.reference import real_values, slots_of, tokens_of

WHOLE_BUDGET = 2**30  # A budget is a count of parts of this, so that all backends round alike.


def pick_blocks(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, page_table: Tensor | None,
    kv_lens: Tensor | None, q_scale: Tensor | None, k_scale: Tensor | None, causal: bool, budget: int,
    first_blocks: int, local_blocks: int, mask: Tensor
) -> None:
    mask.zero_()
    for request, target in enumerate(mask):
        queries = real_values(q, q_scale, tokens_of(request, cu_seqlens_q))
        keys = real_values(k, k_scale, slots_of(request, k, cu_seqlens_k, page_table, kv_lens))
        q_len, kv_len = len(queries), len(keys)
        if q_len == 0 or kv_len == 0:
            continue
        q_means, k_means = _means(queries)[:mask.shape[2]], _means(keys)[:mask.shape[3]]
        k_means = k_means.repeat_interleave(q.shape[2] // k.shape[2], dim=1)
        scores = torch.einsum("qhd,khd->hqk", q_means, k_means)

        # A row's queries stand at the key positions from `start` to before `stop`.
        start = kv_len - q_len + MASK_BLOCK * torch.arange(len(q_means), device=q.device)[:, None]
        stop = (start + MASK_BLOCK).clamp(max=kv_len)
        column = torch.arange(len(k_means), device=q.device)
        reached = column * MASK_BLOCK < stop
        visible = reached if causal else torch.ones_like(reached)
        is_local = reached & (column >= start // MASK_BLOCK - local_blocks)
        always = visible & ((column < first_blocks) | is_local)
        wanted = (visible.sum(1, keepdim=True) * budget + WHOLE_BUDGET - 1) // WHOLE_BUDGET

        # Blocks out of sight are a row's last, so they lose every tie.
        scores = scores.clamp(max=torch.finfo(scores.dtype).max)
        scores.masked_fill_(scores.isnan() | ~visible, -torch.inf).masked_fill_(always, torch.inf)
        rank = scores.argsort(dim=2, descending=True, stable=True).argsort(dim=2)
        target[:, :len(q_means), :len(k_means)] = always | (rank < wanted)


def _means(x: Tensor) -> Tensor:
    """`[tokens, heads, dim]` to `[blocks, heads, dim]`."""
    return torch.stack([block.mean(0) for block in x.split(MASK_BLOCK)])
