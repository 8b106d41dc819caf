"""Attention in plain PyTorch, one request at a time."""

import torch
from torch import Tensor

from warploom.primitives.reference import widen


def run(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    page_table: Tensor | None, kv_lens: Tensor | None, max_seqlen_q: int, causal: bool,
    scale: float, window: int, out: Tensor, lse: Tensor | None,
) -> None:  # fmt: skip
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    group = q.shape[2] // k.shape[2]
    for request in range(batch):
        if page_table is not None and kv_lens is not None:
            index = torch.arange(int(kv_lens[request]), device=q.device)
            slots = (page_table[request, index // k.shape[1]], index % k.shape[1])
            keys, values = k[slots], v[slots]
        else:
            keys, values = _rows(k, request, cu_seqlens_k), _rows(v, request, cu_seqlens_k)
        queries = widen(_rows(q, request, cu_seqlens_q))
        keys, values = (widen(x).repeat_interleave(group, dim=1) for x in (keys, values))

        scores = torch.einsum("qhd,khd->qhk", queries, keys) * scale
        if causal:
            position = torch.arange(len(keys) - len(queries), len(keys), device=q.device)
            age = position[:, None, None] - torch.arange(len(keys), device=q.device)
            scores.masked_fill_((age < 0) | (age >= window), -torch.inf)
        log_sum = scores.logsumexp(-1, keepdim=True)
        weights = torch.where(log_sum == -torch.inf, 0.0, scores.softmax(-1))
        _rows(out, request, cu_seqlens_q).copy_(torch.einsum("qhk,khd->qhd", weights, values))
        if lse is not None:
            _rows(lse, request, cu_seqlens_q).copy_(log_sum[..., 0])


def _rows(x: Tensor, request: int, offsets: Tensor | None) -> Tensor:
    return x[request] if offsets is None else x[0, offsets[request] : offsets[request + 1]]
