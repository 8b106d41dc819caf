"""`fused_decode` in plain PyTorch."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention.fused_decode.call import Step
from warploom.ops.attention.reference import attention
from warploom.primitives.reference import narrow, norm_and_rotate, scale_for, widen


def fused_decode(step: Step) -> None:
    _, page_size, kv_heads, _ = step.k_cache.shape
    positions = (step.kv_lens.long() + torch.arange(-step.width, 0, device=step.heads.device)).clamp(min=0)
    if step.slots is None:
        real = step.kv_lens > 0
        places = step.page_table[real, positions[real] // page_size], positions[real] % page_size
    else:
        real = step.slots >= 0
        places = step.slots[real] // page_size, step.slots[real] % page_size

    def rotated(x: Tensor, norm: Tensor | None) -> Tensor:
        return norm_and_rotate(x, step.cos_sin[positions], step.interleaved, norm, step.norm_first, step.eps)

    def store(x: Tensor, cache: Tensor, scales: Tensor | None, places: Any = places) -> None:
        cache[places] = narrow(x, cache.dtype, None if scales is None else scale_for(x))
        if scales is not None:
            scales[places] = scale_for(x)[..., 0]

    q, k, v = widen(step.heads).split([step.out.shape[1], kv_heads, kv_heads], dim=1)
    store(rotated(k, step.k_norm)[real], step.k_cache, step.k_scale)
    store(v[real], step.v_cache, step.v_scale)
    call, out = step.attention(), q.new_empty(q.shape)
    attention(
        call._replace(q=rotated(q, step.q_norm).to(step.heads.dtype).view(call.q.shape), out=out.view(call.q.shape))
    )
    store(out, step.out, step.out_scale, ...)
