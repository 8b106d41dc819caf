"""`fused_decode` in plain PyTorch."""

import torch
from torch import Tensor

from warploom.primitives.reference import normalize, widen


def fused_decode(
    heads: Tensor, cos_sin: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, eps: float, scale: float, window: int, out: Tensor
) -> None:
    length, (_, page_size, kv_heads, head_dim) = int(kv_lens), k_cache.shape
    if length == 0:
        out.zero_()
        return
    cos, sin = cos_sin[length - 1].chunk(2)

    def rotated(x: Tensor, norm: Tensor | None) -> Tensor:
        a, b = (widen(x) if norm is None else normalize(widen(x), norm, eps)).chunk(2, dim=1)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=1).to(x.dtype)

    q, k, v = heads[0].split([out.shape[1], kv_heads, kv_heads])
    key = torch.arange(max(length - window, 0), length, device=heads.device)
    page, slot = page_table[0, key // page_size], key % page_size
    k_cache[page[-1], slot[-1]], v_cache[page[-1], slot[-1]] = rotated(k, k_norm), v
    queries = widen(rotated(q, q_norm)).view(kv_heads, -1, head_dim)
    scores = torch.einsum("hgd,nhd->hgn", queries, widen(k_cache[page, slot])) * scale
    out[0] = torch.einsum("hgn,nhd->hgd", scores.softmax(2), widen(v_cache[page, slot])).flatten(0, 1)
