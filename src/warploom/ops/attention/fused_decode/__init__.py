"""`rope_store_kv` and `paged_attention` as one, for a step with a new token of each request, or one request's draft."""

import torch
from torch import Tensor

from warploom.ops.attention import select
from warploom.ops.attention.call import NO_WINDOW
from warploom.ops.attention.checks import SINK_DTYPES, check_layout, check_positive
from warploom.ops.attention.fused_decode import reference
from warploom.ops.attention.fused_decode.call import Step
from warploom.quant.kv import is_int4
from warploom.runtime import backends
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    HALVES,
    INDICES,
    check_cos_sin,
    check_dtype_and_device,
    check_head_dim,
    check_range,
    check_tensor,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator


def _check_values(step: Step) -> None:
    check_range("kv_lens", step.kv_lens, 0, step.cos_sin.shape[0])
    check_layout(step.heads[:len(step.kv_lens)], step.k_cache, None, None, step.page_table, step.kv_lens)


_operator = Operator(
    reference.fused_decode, writes=("k_cache", "v_cache", "k_scale", "v_scale", "out", "out_scale"),
    check_values=_check_values, sm90_declines=lambda step: select.sm90_declines(step.attention()), is_listed=False
)


def has_fused_decode(heads: Tensor, k_cache: Tensor) -> bool:
    """Whether a GPU kernel takes an engine's step with these."""
    if is_int4(k_cache):
        return False
    if heads.is_cuda and select.fits_triton_fused_decode(len(heads), k_cache):
        return True
    fits = heads.dtype in HALVES and heads.shape[2] in select.HEAD_DIMS
    return fits and backends.allows("hopper", heads.device, heads.dtype)


def has_fused_drafts(heads: Tensor, k_cache: Tensor, page_table: Tensor) -> bool:
    """Whether that pays for a request with several tokens too."""
    is_short = page_table.shape[1] * k_cache.shape[1] <= select.SHORT_CONTEXT
    return heads.is_cuda and is_short and select.fits_triton_fused_decode(len(page_table), k_cache)


def fused_decode(
    heads: Tensor, cos_sin: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, kv_lens: Tensor, *,
    k_scale: Tensor | None = None, v_scale: Tensor | None = None, q_norm: Tensor | None = None,
    k_norm: Tensor | None = None, norm_first: bool = True, eps: float = 1e-6, interleaved: bool = False,
    scale: float | None = None, window: int | None = None, softcap: float | None = None, sinks: Tensor | None = None,
    out_scale: Tensor | None = None, slots: Tensor | None = None
) -> Tensor:
    """Rotates and stores each request's last token, and gives `[requests, q_heads, head_dim]`.

    All but `heads` are read while earlier kernels may still run, so whatever wrote them must have finished. A length of
    0 stores nothing, and gives 0.

    Args:
        heads: `[requests, q_heads + 2 * kv_heads, head_dim]`: q, k and v. The caches have its dtype, or are FP8.
        kv_lens: `[requests]`. A token's position is one less.
        k_scale: Of an FP8 cache: `[pages, page_size, kv_heads]`, like `v_scale`. The new tokens' are written.
        out_scale: `[requests, q_heads]`, which is written. It asks for a result in FP8, with a scale for each head.
        slots: `[tokens]`, as in `rope_store_kv`. With it, all of `heads` are the last tokens of one request. Those with
            a slot of -1 come first, and are padding: they store nothing, and their results mean nothing.

    The other arguments are those of the two operators.
    """
    check_tensor("heads", heads, ("requests", "heads", "head_dim"), FLOATS)
    (requests, count, head_dim), dtype, device = heads.shape, heads.dtype, heads.device
    check_head_dim("heads", heads)
    stored = dtype if k_scale is None and v_scale is None else FP8
    check_tensor("k_cache", k_cache, ("pages", "page_size", "kv_heads", head_dim), stored, device)
    check_tensor("v_cache", v_cache, k_cache.shape, stored, device)
    q_heads = count - 2 * k_cache.shape[2]
    if q_heads <= 0 or q_heads % k_cache.shape[2] or head_dim % 2:
        raise InputError(f"heads: expected q, k and v of the cache, got shape {list(heads.shape)}")
    check_cos_sin(cos_sin, head_dim, FLOATS, device)
    if slots is not None:
        check_tensor("slots", slots, (requests,), INDICES, device)
    check_tensor("page_table", page_table, (requests if slots is None else 1, "max_pages"), INDICES, device)
    check_tensor("kv_lens", kv_lens, page_table.shape[:1], INDICES, device)
    for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)):
        if norm is not None:
            check_tensor(name, norm, (head_dim,), FLOATS, device)
    for name, scales in (("k_scale", k_scale), ("v_scale", v_scale)) if stored == FP8 else ():
        if scales is None or scales.shape != k_cache.shape[:3]:
            raise InputError(f"{name}: expected a scale for each of the cache's tokens and heads")
        check_dtype_and_device(name, scales, torch.float32, device)
    if softcap is not None:
        check_positive("softcap", softcap)
    if sinks is not None:
        check_tensor("sinks", sinks, (q_heads,), SINK_DTYPES, device)
    if out_scale is not None:
        check_tensor("out_scale", out_scale, (requests, q_heads), torch.float32, device)
    out = heads.new_empty((requests, q_heads, head_dim), dtype=dtype if out_scale is None else FP8)
    _operator(
        Step(
            heads, cos_sin, k_cache, v_cache, k_scale, v_scale,
            page_table, kv_lens, q_norm, k_norm, eps, head_dim**-0.5 if scale is None else scale,
            min(window or NO_WINDOW, NO_WINDOW), out, out_scale, norm_first, interleaved, float(softcap or 0), sinks,
            slots
        )
    )
    return out
