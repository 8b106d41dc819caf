"""`rope_store_kv` in plain PyTorch."""

import torch
from torch import Tensor

from warploom.primitives.reference import normalize, widen


def run(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor,
    q_norm: Tensor | None, k_norm: Tensor | None, norm_first: bool, eps: float, out: Tensor,
) -> None:  # fmt: skip
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)

    def rotate(x: Tensor, norm: Tensor | None) -> Tensor:
        x = widen(x)
        if norm is not None and norm_first:
            x = normalize(x, norm, eps)
        a, b = x.chunk(2, dim=-1)
        x = torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
        if norm is not None and not norm_first:
            x = normalize(x, norm, eps)
        return x.to(out.dtype)

    out.copy_(rotate(q, q_norm))
    stored = slots >= 0
    pages, offsets = slots[stored] // k_cache.shape[1], slots[stored] % k_cache.shape[1]
    k_cache[pages, offsets] = rotate(k, k_norm)[stored]
    v_cache[pages, offsets] = v[stored]
