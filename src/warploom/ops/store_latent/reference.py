"""`store_latent` in plain PyTorch."""

import torch

from warploom.ops.store_latent.call import Store
from warploom.primitives.reference import narrow, normalize, rotate, scale_for, widen


def store_latent(call: Store) -> None:
    angles, latent_dim = call.cos_sin[call.positions], len(call.norm)
    latent = normalize(widen(call.kv[:, None, :latent_dim]), call.norm, call.eps)
    key = rotate(widen(call.kv[:, None, latent_dim:]), angles, call.interleaved)
    call.kv[:, :latent_dim] = latent[:, 0]
    call.q_out.copy_(call.q_rope.copy_(rotate(widen(call.q_rope), angles, call.interleaved)))
    if call.k_out is not None:
        call.k_out.copy_(key)

    stored, page_size = call.slots >= 0, call.cache.shape[1]
    places = call.slots[stored] // page_size, call.slots[stored] % page_size
    rows, scale = torch.cat([latent, key], -1)[stored], None
    if call.scale is not None:
        scale = scale_for(rows)
        call.scale[places] = scale[..., 0]
    call.cache[places] = narrow(rows, call.cache.dtype, scale)
