"""`rope_store_kv` in plain PyTorch, and how kernels address a cache's scales, whichever form they have."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.primitives.reference import narrow, norm_and_rotate, normalize, scale_for, widen
from warploom.quant import kv


def rope_store_kv(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor, k_cache: Tensor, v_cache: Tensor,
    slots: Tensor, interleaved: bool, q_norm: Tensor | None, k_norm: Tensor | None, norm_first: bool, eps: float,
    k_scale: Tensor | None, k_slot_scale: Tensor | None, v_scale: Tensor | None, v_slot_scale: Tensor | None,
    proportional: bool, v_norm: bool, out: Tensor
) -> None:
    angles = cos_sin[positions]
    if proportional:  # The other pairs turn by no angle.
        (cos, sin), rest = angles.tensor_split(2, dim=1), (0, (q.shape[2] - angles.shape[1]) // 2)
        angles = torch.cat([pad(cos, rest, value=1.0), pad(sin, rest)], 1)

    def rotated(x: Tensor, norm: Tensor | None) -> Tensor:
        return norm_and_rotate(widen(x), angles, interleaved, norm, norm_first, eps)

    stored = slots >= 0
    places = slots[stored] // k_cache.shape[1], slots[stored] % k_cache.shape[1]

    def store(x: Tensor, cache: Tensor, scale: Tensor | None, slot_scale: Tensor | None) -> None:
        if slot_scale is not None and kv.is_int4(cache):
            cache[places], slot_scale[places] = kv.quantize(x)
            return
        if scale is not None:
            scale = scale[:, None]
        if slot_scale is not None:
            scale = scale_for(x)
            slot_scale[places] = scale[..., 0]
        cache[places] = narrow(x, cache.dtype, scale)

    out.copy_(rotated(q, q_norm))
    store(rotated(k, k_norm)[stored], k_cache, k_scale, k_slot_scale)
    values = normalize(widen(v), v.new_ones(()), eps) if v_norm else widen(v)
    store(values[stored], v_cache, v_scale, v_slot_scale)


def scale_strides(scale: Tensor | None, slot_scale: Tensor | None) -> tuple[int, ...]:
    """Over pages, slots and heads. Along an axis that shares one scale, the stride is 0."""
    if slot_scale is not None:
        return slot_scale.stride()[:3]
    return 0, 0, 0 if scale is None or scale.shape[0] == 1 else scale.stride(0)
