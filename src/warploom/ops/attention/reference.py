"""Attention in plain PyTorch, one request at a time. `Call` describes the arguments."""

from typing import Any

import torch
from torch import Tensor

from warploom.primitives.reference import widen


def run(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    page_table: Tensor | None, kv_lens: Tensor | None,
    q_scale: Tensor | None, k_scale: Tensor | None, v_scale: Tensor | None, sinks: Tensor | None,
    max_seqlen_q: int, causal: bool, scale: float, window: int, softcap: float,
    out: Tensor, lse: Tensor | None,
) -> None:  # fmt: skip
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    group = q.shape[2] // k.shape[2]
    for request in range(batch):
        rows, slots = _tokens(request, cu_seqlens_q), _tokens(request, cu_seqlens_k)
        if page_table is not None and kv_lens is not None:
            index = torch.arange(int(kv_lens[request]), device=q.device)
            slots = (page_table[request, index // k.shape[1]], index % k.shape[1])
        queries = _real(q, q_scale, rows)
        keys = _real(k, k_scale, slots).repeat_interleave(group, dim=1)
        values = _real(v, v_scale, slots).repeat_interleave(group, dim=1)

        scores = torch.einsum("qhd,khd->qhk", queries, keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if causal:
            position = torch.arange(len(keys) - len(queries), len(keys), device=q.device)
            age = position[:, None, None] - torch.arange(len(keys), device=q.device)
            scores.masked_fill_((age < 0) | (age >= window), -torch.inf)
        if sinks is not None:  # One more score, which has no value.
            scores = torch.cat([scores, sinks[:, None].expand(len(queries), -1, 1)], -1)
        log_sum = scores.logsumexp(-1, keepdim=True)
        weights = torch.where(log_sum == -torch.inf, 0.0, scores.softmax(-1))[..., : len(keys)]
        out[rows] = torch.einsum("qhk,khd->qhd", weights, values)
        if lse is not None:
            lse[rows] = log_sum[..., 0]


def _tokens(request: int, offsets: Tensor | None) -> tuple[Any, Any]:
    """Where a request lies in the first two axes of a dense or packed tensor."""
    if offsets is None:
        return request, slice(None)
    return 0, slice(int(offsets[request]), int(offsets[request + 1]))


def _real(x: Tensor, scale: Tensor | None, tokens: tuple[Any, Any]) -> Tensor:
    """The values that `x[tokens]` stands for."""
    stored = widen(x[tokens])
    return stored if scale is None else stored * scale[tokens][..., None]
