"""Attention in plain PyTorch, one request at a time."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention.call import MASK_BLOCK, Call
from warploom.primitives.reference import widen
from warploom.quant import kv


def attention(call: Call) -> None:
    q, k, v, groups = call.q, call.k, call.v, (call.k.shape[2], call.group)
    for request in range(call.batch):
        rows = tokens_of(request, call.cu_seqlens_q)
        slots = slots_of(request, k, call.cu_seqlens_k, call.page_table, call.kv_lens)
        queries = real_values(q, call.q_scale, rows)
        keys = real_values(k, call.k_scale, slots)
        values = real_values(v, call.v_scale, slots)

        scores = torch.einsum("qhgd,khd->qhgk", queries.unflatten(1, groups), keys).flatten(1, 2) * call.scale
        if call.softcap:
            scores = call.softcap * torch.tanh(scores / call.softcap)
        if call.causal:
            position = torch.arange(len(keys) - len(queries), len(keys), device=q.device)
            age = position[:, None, None] - torch.arange(len(keys), device=q.device)
            scores.masked_fill_((age < 0) | (age >= call.window), -torch.inf)
        if call.block_mask is not None:
            scores = _masked(scores, call.block_mask[request])
        if call.sinks is not None:  # One more score, which has no value.
            scores = torch.cat([scores, call.sinks[:, None].expand(len(queries), -1, 1)], -1)
        log_sum = scores.logsumexp(-1, keepdim=True)
        weights = torch.where(log_sum == -torch.inf, 0.0, scores.softmax(-1))[..., :len(keys)]
        call.out[rows] = torch.einsum("qhgk,khd->qhgd", weights.unflatten(1, groups), values).flatten(1, 2)
        if call.lse is not None:
            call.lse[rows] = log_sum[..., 0]


def tokens_of(request: int, offsets: Tensor | None) -> tuple[Any, Any]:
    """Where a request lies in the first two axes of a dense or packed tensor."""
    if offsets is None:
        return request, slice(None)
    return 0, slice(int(offsets[request]), int(offsets[request + 1]))


def slots_of(request: int, k: Tensor, cu_seqlens_k: Tensor | None, page_table: Tensor | None,
             kv_lens: Tensor | None) -> tuple[Any, Any]:
    """The same for its keys, which may lie in pages."""
    if page_table is None or kv_lens is None:
        return tokens_of(request, cu_seqlens_k)
    index = torch.arange(int(kv_lens[request]), device=k.device)
    return page_table[request, index // k.shape[1]], index % k.shape[1]


def real_values(x: Tensor, scale: Tensor | None, tokens: tuple[Any, Any]) -> Tensor:
    """The values that `x[tokens]` stands for."""
    if scale is not None and kv.is_int4(x):
        return kv.dequantize(x[tokens], scale[tokens])
    stored = widen(x[tokens])
    return stored if scale is None else stored * scale[tokens][..., None]


def _masked(scores: Tensor, blocks: Tensor) -> Tensor:
    """`[queries, heads, keys]` under a request's block mask. NaN if that does not cover it."""
    queries, _, keys = scores.shape
    if queries > blocks.shape[1] * MASK_BLOCK or keys > blocks.shape[2] * MASK_BLOCK:
        return torch.full_like(scores, torch.nan)
    row, column = (torch.arange(n, device=blocks.device) // MASK_BLOCK for n in (queries, keys))
    return scores.masked_fill(~blocks[:, row][..., column].transpose(0, 1), -torch.inf)
