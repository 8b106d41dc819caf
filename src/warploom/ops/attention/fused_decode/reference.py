"""`fused_decode` in plain PyTorch."""

import torch

from warploom.ops.attention.fused_decode.call import Step
from warploom.ops.attention.reference import attention
from warploom.ops.rope_store_kv.reference import rope_store_kv


def fused_decode(step: Step) -> None:
    _, page_size, kv_heads, _ = step.k_cache.shape
    positions = (step.kv_lens.long() - 1).clamp(min=0)
    pages = step.page_table.gather(1, positions[:, None] // page_size)[:, 0]
    slots = torch.where(step.kv_lens > 0, pages * page_size + positions % page_size, -1)
    q, k, v = step.heads.split([step.out.shape[1], kv_heads, kv_heads], dim=1)
    rotated = torch.empty_like(step.out)
    rope_store_kv(
        q, k, v, step.cos_sin, positions, step.k_cache, step.v_cache, slots, step.q_norm, step.k_norm, True, step.eps,
        None, step.k_scale, None, step.v_scale, rotated
    )
    attention(step.attention()._replace(q=rotated[:, None]))
