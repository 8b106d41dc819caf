"""All that lies between the QKV projection and attention: QK norm, RoPE and the cache write."""

import torch
from torch import Tensor

from warploom.ops.rope_store_kv import reference
from warploom.quant import kv
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    INDICES,
    MAX_VALUE_DIM,
    ONE_VALUE,
    as_eps,
    as_scale,
    check_cos_sin,
    check_head_dim,
    check_range,
    check_tensor,
    make_output,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned


def _check_values(
    q: Tensor, k: Tensor, v: Tensor, cos_sin: Tensor, positions: Tensor, k_cache: Tensor, v_cache: Tensor,
    slots: Tensor, *_: object
) -> None:
    check_range("positions", positions, 0, cos_sin.shape[0] - 1)
    check_range("slots", slots, -1, k_cache.shape[0] * k_cache.shape[1] - 1)


_operator = Operator(
    reference.rope_store_kv, writes=("k_cache", "v_cache", "k_slot_scale", "v_slot_scale", "out"),
    check_values=_check_values
)


@forward_only
@planned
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
    interleaved: bool = False,
    proportional: bool = False,
    q_norm: Tensor | None = None,
    k_norm: Tensor | None = None,
    v_norm: bool = False,
    norm_first: bool = True,
    eps: float = 1e-6,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Rotates q and k, writes k and v into the caches, and returns the rotated q.

    The halves `(a, b)` of a head's first `rotary_dim` features become `(a cos - b sin, b cos + a sin)`, as in Llama.
    The other features stay as they are.

    Args:
        q: `[tokens, q_heads, head_dim]`, with an even head_dim.
        k: `[tokens, kv_heads, head_dim]`. With no heads, only q is rotated.
        v: `[tokens, kv_heads, value_dim]`.
        cos_sin: float32 `[positions, rotary_dim]`: the cosines, then the sines. rotary_dim is even, from 0 to head_dim.
        positions: `[tokens]`, each token's row of `cos_sin`.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, in q's dtype or FP8, written in place. A uint8 cache is int4,
            with `head_dim / 2` bytes a head. It takes a 16-bit q, heads of 64, 128, 256 or 512, and an int4 `v_cache`.
        v_cache: `[pages, page_size, kv_heads, value_dim]`, likewise.
        slots: `[tokens]`, each `page * page_size + position in the page`, or -1 to store nothing. No slot may be given
            twice.
        interleaved: Whether a and b are the even and the odd features instead, as in GPT-J.
        proportional: Whether a and b start the halves of the whole head instead, as in Gemma 4. Not with `interleaved`.
        q_norm: `[head_dim]`, the weight of an RMSNorm over each head of q.
        k_norm: The same for k.
        v_norm: Whether each head of v passes an RMSNorm with no weight.
        norm_first: Whether the norms of q and k come before the rotation or after it.
        eps: The norms' epsilon.
        k_scale: For an FP8 cache, which holds k divided by it; 1 by default. One value, or `[kv_heads]`, is read.
            `[pages, page_size, kv_heads]`, with any strides, is **written**: each stored head gets the scale that
            `quantize_fp8` would compute for it. An int4 cache needs bfloat16 `[pages, page_size, kv_heads, 2]`, into
            which each head's scale and offset are written.
        v_scale: The same for v.
        out: Like q, or float32; filled and returned. It must not overlap an input.
    """
    check_tensor("q", q, ("tokens", "q_heads", "head_dim"), FLOATS)
    (tokens, _, head_dim), dtype, device = q.shape, q.dtype, q.device
    check_head_dim("q", q, MAX_VALUE_DIM)
    if head_dim % 2:
        raise InputError(f"q: expected an even head_dim, got {head_dim}")
    check_tensor("k", k, (tokens, "kv_heads", head_dim), dtype, device)
    check_tensor("v", v, (tokens, k.shape[1], "value_dim"), dtype, device)
    check_head_dim("v", v, MAX_VALUE_DIM)
    if proportional and interleaved:
        raise InputError("proportional: expected False, since interleaved is True")
    check_cos_sin(cos_sin, head_dim, torch.float32, device)
    check_tensor("positions", positions, (tokens,), INDICES, device)
    if kv.is_int4(k_cache):
        kv.check_cache("k_cache", k_cache, ("pages", "page_size", k.shape[1]), q, head_dim)
        kv.check_cache("v_cache", v_cache, k_cache.shape[:3], q, v.shape[2])
    else:
        check_tensor("k_cache", k_cache, ("pages", "page_size", *k.shape[1:]), (dtype, FP8), device)
        check_tensor("v_cache", v_cache, (*k_cache.shape[:2], *v.shape[1:]), (dtype, FP8), device)
    check_tensor("slots", slots, (tokens,), INDICES, device)
    for name, weight in (("q_norm", q_norm), ("k_norm", k_norm)):
        if weight is not None:
            check_tensor(name, weight, (head_dim,), (dtype, torch.float32), device)
    k_scales, v_scales = _scales("k", k_scale, k_cache), _scales("v", v_scale, v_cache)
    out = make_output(out, q.shape, dtype, q)
    _operator(
        q, k, v, cos_sin, positions, k_cache, v_cache, slots, bool(interleaved), q_norm, k_norm, bool(norm_first),
        as_eps(eps), *k_scales, *v_scales, bool(proportional), bool(v_norm), out
    )
    return out


def _scales(kind: str, scale: Tensor | float | None, cache: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The scale to read, `[1]` or `[kv_heads]`, and the scale to write. At most one is there."""
    if kv.is_int4(cache):
        return None, kv.check_scales(f"{kind}_scale", scale, cache)
    if scale is None:
        return None, None
    if cache.dtype != FP8:
        raise InputError(f"{kind}_cache: expected {FP8}, since {kind}_scale is given, got {cache.dtype}")
    pages, page_size, kv_heads, _ = cache.shape
    shapes = ONE_VALUE, (kv_heads,), (pages, page_size, kv_heads)
    scale = as_scale(f"{kind}_scale", scale, cache.device, *shapes)
    return (scale, None) if scale.ndim == 1 else (None, scale)
