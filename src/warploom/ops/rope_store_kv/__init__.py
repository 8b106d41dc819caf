"""All that lies between the QKV projection and attention: QK norm, RoPE and the cache write."""

import torch
from torch import Tensor

from warploom.ops.rope_store_kv import reference
from warploom.runtime.checks import FLOATS, INDICES, check_head_dim, check_range, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator


def _check_values(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor,
    k_cache: Tensor, v_cache: Tensor, slots: Tensor, *_: object,
) -> None:  # fmt: skip
    check_range("positions", positions, 0, cos_sin.shape[0] - 1)
    check_range("slots", slots, -1, k_cache.shape[0] * k_cache.shape[1] - 1)


_operator = Operator(
    reference.run, writes=("k_cache", "v_cache", "out"), check_values=_check_values
)


def rope_store_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    *,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    norm_first: bool = True,
    eps: float = 1e-6,
) -> Tensor:
    """Rotates q and k, writes k and v into the caches, and returns the rotated q as a new tensor.

    The halves `(a, b)` of a head become `(a cos - b sin, b cos + a sin)`, as in Llama.

    Args:
        q: `[tokens, q_heads, head_dim]`, with an even head_dim.
        k: `[tokens, kv_heads, head_dim]`.
        v: `[tokens, kv_heads, value_dim]`.
        cos_sin: float32 `[positions, head_dim]`: the cosines, then the sines.
        positions: `[tokens]`, each token's row of `cos_sin`.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, written in place.
        v_cache: `[pages, page_size, kv_heads, value_dim]`, written in place.
        slots: `[tokens]`, each `page * page_size + position in the page`, or -1 to store nothing.
            No slot may be given twice.
        q_norm: `[head_dim]`, the weight of an RMSNorm over each head of q.
        k_norm: The same for k.
        norm_first: Whether those norms come before the rotation or after it.
        eps: Their epsilon.
    """
    check_tensor("q", q, ("tokens", "q_heads", "head_dim"), FLOATS)
    (tokens, _, head_dim), dtype, device = q.shape, q.dtype, q.device
    check_head_dim("q", q)
    if head_dim % 2:
        raise InputError(f"q: expected an even head_dim, got {head_dim}")
    check_tensor("k", k, (tokens, "kv_heads", head_dim), dtype, device)
    check_tensor("v", v, (tokens, k.shape[1], "value_dim"), dtype, device)
    check_head_dim("v", v)
    check_tensor("cos_sin", cos_sin, ("positions", head_dim), torch.float32, device)
    check_tensor("positions", positions, (tokens,), INDICES, device)
    check_tensor("k_cache", k_cache, ("pages", "page_size", *k.shape[1:]), dtype, device)
    check_tensor("v_cache", v_cache, (*k_cache.shape[:2], *v.shape[1:]), dtype, device)
    check_tensor("slots", slots, (tokens,), INDICES, device)
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None:
            check_tensor(name, weight, (head_dim,), (dtype, torch.float32), device)
    out = q.new_empty(q.shape)
    _operator(
        q, k, v, cos_sin, positions, k_cache, v_cache, slots,
        q_norm, k_norm, bool(norm_first), float(eps), out,
    )  # fmt: skip
    return out
