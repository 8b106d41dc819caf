"""What `rope_store_kv` is to other attention, for latent attention: the latent's norm, RoPE and the cache write."""

import torch
from torch import Tensor

from warploom.ops.store_latent import reference
from warploom.ops.store_latent.call import Store
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    INDICES,
    MAX_KEY_DIM,
    as_eps,
    check_head_dim,
    check_output,
    check_range,
    check_tensor,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator


def _check_values(call: Store) -> None:
    check_range("positions", call.positions, 0, call.cos_sin.shape[0] - 1)
    check_range("slots", call.slots, -1, call.cache.shape[0] * call.cache.shape[1] - 1)


_operator = Operator(
    reference.store_latent, writes=("kv", "q_rope", "cache", "scale", "q_out", "k_out"), check_values=_check_values,
    is_listed=False
)


def store_latent(
    kv: Tensor, q_rope: Tensor, norm: Tensor, eps: float, cos_sin: Tensor, positions: Tensor, cache: Tensor,
    slots: Tensor, q_out: Tensor, *, scale: Tensor | None = None, k_out: Tensor | None = None, interleaved: bool = False
) -> None:
    """Normalises each token's latent, rotates the key behind it, and stores both. Rotates the queries too.

    Args:
        kv: `[tokens, latent_dim + rope_dim]`. Its latent is normalised in place.
        q_rope: `[tokens, heads, rope_dim]`, rotated in place.
        norm: `[latent_dim]`, the weight of an RMSNorm.
        eps: Its epsilon.
        cache: `[pages, page_size, 1, latent_dim + rope_dim]`, in kv's dtype or FP8.
        q_out: Like `q_rope`, of which it gets a copy.
        scale: float32 `[pages, page_size, 1]`, for an FP8 cache. Each stored token's is written.
        k_out: Like `q_rope`. Every head gets the rotated key.

    The other arguments are those of `rope_store_kv`.
    """
    check_tensor("kv", kv, ("tokens", "latent_dim + rope_dim"), FLOATS)
    check_head_dim("kv", kv, MAX_KEY_DIM)
    (tokens, width), dtype, device = kv.shape, kv.dtype, kv.device
    check_tensor("q_rope", q_rope, (tokens, "heads", "rope_dim"), dtype, device)
    rope_dim = q_rope.shape[2]
    if rope_dim % 2 or not 0 < rope_dim < width:
        raise InputError(f"q_rope: expected an even rope_dim from 2, and under kv's {width}, got {rope_dim}")
    check_tensor("norm", norm, (width - rope_dim,), (dtype, torch.float32), device)
    check_tensor("cos_sin", cos_sin, ("positions", rope_dim), torch.float32, device)
    check_tensor("positions", positions, (tokens,), INDICES, device)
    check_tensor("slots", slots, (tokens,), INDICES, device)
    check_tensor("cache", cache, ("pages", "page_size", 1, width), dtype if scale is None else FP8, device)
    if scale is not None:
        check_tensor("scale", scale, cache.shape[:3], torch.float32, device)
    for name, out in (("q_out", q_out), ("k_out", k_out)):
        if out is not None:
            check_output(name, out, q_rope.shape, dtype, device)
    _operator(Store(kv, q_rope, norm, as_eps(eps), cos_sin, positions, interleaved, cache, scale, slots, q_out, k_out))
