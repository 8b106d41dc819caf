"""HPC-Ops' QK norm, RoPE and cache write, which take lengths and a page table, not slots."""

import functools

import torch
from torch import Tensor

from warploom.integrations.hpc.layouts import as_vector, locate_rows, pad_query_scales
from warploom.ops.rope_store_kv import rope_store_kv
from warploom.ops.rowwise import quantize_fp8
from warploom.runtime.checks import FLOATS, FP8, FP8_MAX, INDICES, ONE_VALUE, as_scale, check_tensor, whole_number
from warploom.runtime.errors import InputError

_NO_NORM, _NORM_LAST, _NORM_FIRST = range(3)
_DYNAMIC, _STATIC = 1, 2


def rope_norm_store_kv(
    key_cache: Tensor, value_cache: Tensor, qkv: Tensor, cos_sin: Tensor, num_seqlen_per_req: Tensor, q_index: Tensor,
    kvcache_indices: Tensor, is_prefill: bool, q_norm_weight: Tensor | None = None, k_norm_weight: Tensor | None = None,
    out_q: Tensor | None = None, out_k: Tensor | None = None, out_v: Tensor | None = None,
    qk_norm_policy: int = _NO_NORM
) -> Tensor:
    """Returns the rotated q, stores k and v, and zeroes the rest of each request's last page.

    Args:
        qkv: `[tokens, (q_heads + 2 * kv_heads) * head_dim]`.
        num_seqlen_per_req: `[batch]`, the new tokens included. A request of 0 is padding.
        q_index: `[batch + 1]` offsets of the requests' rows.
        kvcache_indices: The page table.
        is_prefill: Ignored.
        out_k: `[tokens, kv_heads, head_dim]`. If given, k goes there, and its cache is untouched.
        out_v: The same for v.
        qk_norm_policy: 0 for no norm, 1 for RMSNorm after the rotation, 2 for before it.
    """
    return _rotate_and_store(
        key_cache, value_cache, qkv, cos_sin, num_seqlen_per_req, q_index, kvcache_indices, q_norm_weight,
        k_norm_weight, out_q, out_k, out_v, qk_norm_policy
    )


def rope_norm_store_kv_fp8(
    key_cache: Tensor, value_cache: Tensor, qkv: Tensor, cos_sin: Tensor, num_seqlen_per_req: Tensor, q_index: Tensor,
    kvcache_indices: Tensor, is_prefill: bool, k_scale: Tensor, v_scale: Tensor, quant_policy: int,
    max_seqlens: int = 0, upper_max: float | None = FP8_MAX, q_scale_inv: Tensor | None = None,
    q_norm_weight: Tensor | None = None, k_norm_weight: Tensor | None = None, out_q: Tensor | None = None,
    out_k: Tensor | None = None, out_v: Tensor | None = None, qk_norm_policy: int = _NO_NORM
) -> tuple[Tensor, Tensor | None, Tensor]:
    """`rope_norm_store_kv` with FP8 results. Returns `(q, q_scale, split_k_flag)`.

    Args:
        is_prefill: Lays `q_scale` out as `[batch, q_heads, padded length]`, as prefill takes it. Otherwise it is
            `[tokens, q_heads]`.
        k_scale: `[1]`. The cache holds k divided by it.
        v_scale: The same for v.
        quant_policy: 1 scales each head of q by `amax / upper_max`. 2 multiplies q by `q_scale_inv`, and returns no
            scale.
        max_seqlens: The most rows that a request has, for the padded length; 0 if unknown.
    """
    if quant_policy not in (_DYNAMIC, _STATIC):
        raise InputError(f"quant_policy: expected 1 or 2, got {quant_policy!r}")
    divisor = None
    if quant_policy == _STATIC:
        if q_scale_inv is None:
            raise InputError("q_scale_inv: expected a tensor, since quant_policy is 2, got None")
        divisor = as_scale("q_scale_inv", as_vector(q_scale_inv), qkv.device, ONE_VALUE).reciprocal()
    limit = FP8_MAX if upper_max is None else upper_max
    if not 0 < limit <= FP8_MAX:
        raise InputError(f"upper_max: expected a number above 0, up to 448, got {upper_max}")
    shape = _split(qkv, key_cache, value_cache)[0].shape
    if out_q is not None:
        check_tensor("out_q", out_q, shape, FP8, qkv.device)
    exact = _rotate_and_store(
        key_cache, value_cache, qkv, cos_sin, num_seqlen_per_req, q_index, kvcache_indices, q_norm_weight,
        k_norm_weight, qkv.new_empty(shape, dtype=torch.float32), out_k, out_v, qk_norm_policy, k_scale, v_scale
    )
    flag = qkv.new_zeros((kvcache_indices.shape[0], key_cache.shape[2]), dtype=torch.int32)
    if divisor is not None:
        return quantize_fp8(exact, scale=divisor, out=out_q)[0], None, flag
    q, scale = quantize_fp8(exact, "token", limit=limit, out=out_q)
    if is_prefill:
        return q, pad_query_scales(scale[..., 0], q_index, max_seqlens or q.shape[0]), flag
    return q, scale[..., 0], flag


def _rotate_and_store(
    key_cache: Tensor, value_cache: Tensor, qkv: Tensor, cos_sin: Tensor, lengths: Tensor, offsets: Tensor,
    table: Tensor, q_norm: Tensor | None, k_norm: Tensor | None, out_q: Tensor | None, out_k: Tensor | None,
    out_v: Tensor | None, norm_policy: int, k_scale: Tensor | None = None, v_scale: Tensor | None = None
) -> Tensor:
    q, k, v = _split(qkv, key_cache, value_cache)
    check_tensor("kvcache_indices", table, ("batch", "max_pages"), INDICES, q.device)
    check_tensor("num_seqlen_per_req", lengths, table.shape[:1], INDICES, q.device)
    check_tensor("q_index", offsets, (table.shape[0] + 1,), INDICES, q.device)
    for name, out, x, cache in (("out_k", out_k, k, key_cache), ("out_v", out_v, v, value_cache)):
        if out is not None:
            check_tensor(name, out, x.shape, cache.dtype, q.device)
    if norm_policy not in (_NO_NORM, _NORM_LAST, _NORM_FIRST):
        raise InputError(f"qk_norm_policy: expected 0, 1 or 2, got {norm_policy!r}")
    if norm_policy == _NO_NORM:
        q_norm = k_norm = None
    elif q_norm is None or k_norm is None:
        raise InputError(f"qk_norm_policy: expected 0 without both norm weights, got {norm_policy}")

    positions, slots = _place_rows(lengths, offsets, table, q.shape[0], key_cache.shape[1])
    store = functools.partial(
        rope_store_kv, q, k, v, cos_sin, positions, q_norm=as_vector(q_norm), k_norm=as_vector(k_norm),
        norm_first=norm_policy == _NORM_FIRST, k_scale=as_vector(k_scale), v_scale=as_vector(v_scale), out=out_q
    )
    if out_k is not None or out_v is not None:  # Each is a cache with a page for every row.
        keys = k.new_empty(k.shape, dtype=key_cache.dtype) if out_k is None else out_k
        values = v.new_empty(v.shape, dtype=value_cache.dtype) if out_v is None else out_v
        rows = torch.arange(q.shape[0], device=q.device).where(slots >= 0, -1)
        rotated = store(keys[:, None], values[:, None], rows)
    if out_k is None or out_v is None:
        key_cache = key_cache if out_k is None else _sink(key_cache)
        value_cache = value_cache if out_v is None else _sink(value_cache)
        rotated = store(key_cache, value_cache, slots)
        _zero_last_pages(key_cache, value_cache, lengths, table, qkv.dtype)
    return rotated


def _split(qkv: Tensor, key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_tensor("qkv", qkv, ("tokens", "width"), FLOATS)
    axes = ("pages", "page_size", "kv_heads", "head_dim")
    check_tensor("key_cache", key_cache, axes, (qkv.dtype, FP8), qkv.device)
    check_tensor("value_cache", value_cache, key_cache.shape, key_cache.dtype, qkv.device)
    (kv_heads, head_dim), width = key_cache.shape[2:], qkv.shape[1]
    q_heads = width // head_dim - 2 * kv_heads
    if q_heads < 1 or width % head_dim:
        raise InputError(f"qkv: expected a width of (q_heads + 2 * {kv_heads}) * {head_dim}, got {width}")
    q, k, v = qkv.unflatten(1, (-1, head_dim)).split([q_heads, kv_heads, kv_heads], dim=1)
    return q, k, v


def _place_rows(lengths: Tensor, offsets: Tensor, table: Tensor, tokens: int, page_size: int) -> tuple[Tensor, Tensor]:
    """Each row's position and slot. Padding has position 0 and slot -1."""
    request, place = locate_rows(offsets, tokens)
    length = lengths[request]
    positions = length - offsets.diff()[request] + place
    is_token = (positions >= 0) & (positions < length)
    positions = positions * is_token
    slots = table[request, positions // page_size].long() * page_size + positions % page_size
    return positions, slots.where(is_token, -1)


def _sink(cache: Tensor) -> Tensor:
    """Takes the cache's place, and discards what is stored: all its slots are one."""
    return cache.new_empty(cache.shape[2:]).expand(cache.shape)


def _zero_last_pages(
    key_cache: Tensor, value_cache: Tensor, lengths: Tensor, table: Tensor, dtype: torch.dtype
) -> None:
    """Stores a token of zeros in each slot that follows a request's end in its last page."""
    pages, page_size, kv_heads, head_dim = key_cache.shape
    if table.is_cpu and not torch.compiler.is_compiling():  # It can read the lengths, and fill whole slices.
        for request, length in enumerate(lengths.tolist()):
            if length > 0 and (end := length % page_size):
                page = whole_number("kvcache_indices: page", int(table[request, length // page_size]), 0, pages - 1)
                key_cache[page, end:].zero_()
                value_cache[page, end:].zero_()
        return
    last = (lengths.long()[:, None] - 1).clamp(min=0)
    offset = torch.arange(page_size, device=table.device)
    is_unused = (offset > last % page_size) & (lengths[:, None] > 0)
    slots = table.gather(1, last // page_size).long() * page_size + offset
    slots = slots.where(is_unused, -1).flatten()
    zeros = table.new_zeros(head_dim, dtype=dtype).expand(slots.shape[0], kv_heads, head_dim)
    cos_sin = table.new_zeros((1, head_dim), dtype=torch.float32)
    rope_store_kv(zeros[:, :1], zeros, zeros, cos_sin, torch.zeros_like(slots), key_cache, value_cache, slots)
