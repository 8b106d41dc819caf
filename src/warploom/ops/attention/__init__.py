"""Softmax attention over dense, packed or paged keys. Both public calls reduce to a `Call`."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.attention import checks, reference, select
from warploom.ops.attention.call import NO_WINDOW, Call, prefix_tables
from warploom.quant import kv
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FP8,
    MAX_KEY_DIM,
    MAX_VALUE_DIM,
    Scale,
    check_head_dim,
    check_output,
    check_positive,
    check_tensor,
)
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned


class SharedPrefixes:
    """For the engine, in place of `share_prefixes=True`: the layers of one step find their prefixes only once."""
    def __init__(self) -> None:
        self._plans: dict[tuple, Tensor] = {}

    def plan(self, key: tuple, empty: Tensor) -> tuple[Tensor, bool]:
        """The room for the plan of such calls, and whether it has yet to be filled."""
        plan = self._plans.setdefault(key, empty)
        return plan, plan is empty


@forward_only
@planned
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    block_mask: Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each request and head. A row that sees no key gives 0.

    q, k and v share one dtype, or k and v are FP8 (`float8_e4m3fn`) beside a 16-bit q. The result has q's dtype, or is
    bfloat16 if q is FP8.

    Args:
        q: `[batch, q_len, q_heads, head_dim]`, or packed `[tokens, q_heads, head_dim]`.
        k: `[batch, kv_len, kv_heads, head_dim]`, or packed. Query head h reads KV head
            `h // (q_heads // kv_heads)`.
        v: Like k, with a head dim of its own.
        cu_seqlens_q: `[batch + 1]` offsets of the requests in a packed q, starting at 0. Rows past the last offset are
            padding, and their results are unspecified.
        cu_seqlens_k: The same for k and v. Defaults to `cu_seqlens_q`.
        max_seqlen_q: The most queries that a request has. A hint: it changes speed only.
        causal: Hides later keys. The last query lines up with the last key.
        scale: Defaults to `head_dim ** -0.5`.
        window: Keeps a query's own position and the `window - 1` before it. Needs `causal`.
        softcap: Replaces each scaled score s by `softcap * tanh(s / softcap)`.
        sinks: `[q_heads]`, float32 or 16-bit: a logit for each head that joins the softmax's sum and brings no value.
            It is neither scaled nor capped; -inf means none.
        q_scale: For an FP8 q, whose real value is stored value x scale. Positive: a number, or a float32 tensor of one
            element or of q's shape without its last axis. Any strides.
        k_scale: The same for k. It may also be `[kv_heads]`.
        v_scale: Like `k_scale`, for v.
        block_mask: bool `[batch, q_heads, query blocks, key blocks]`, with any strides. False hides a tile of 128
            queries and 128 keys, counted from each request's first query and its key 0. It must cover every request,
            and may be larger. Where only a GPU knows the lengths, a request that it does not cover gives NaN. See
            `pick_blocks`.
        return_lse: Returns `(out, lse)`: each row's natural log of the softmax's sum, float32, shaped like q without
            its last axis. The sum includes the sink; if empty, it gives -inf.
        out: Shaped like q with v's head dim; filled and returned. It must not overlap an input.
    """
    batch_shape, cu_seqlens_k = checks.check_unpaged(q, k, cu_seqlens_q, cu_seqlens_k)
    check_tensor("v", v, (*k.shape[:-1], "value_dim"), k.dtype, q.device)
    return _attend(
        q, k, v, batch_shape, cu_seqlens_q, cu_seqlens_k, None, None, q_scale, k_scale, v_scale, sinks, block_mask,
        max_seqlen_q, causal, scale, window, softcap, return_lse, out
    )


@forward_only
@planned
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    q_scale: Scale = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    block_mask: Tensor | None = None,
    share_prefixes: bool | SharedPrefixes = False,
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention` over a paged cache: decode, speculative decode, chunked prefill, or a mix.

    Args:
        q: `[tokens, q_heads, head_dim]`. Without `cu_seqlens_q`, each request has
            `tokens // batch` rows.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, with any strides on the first three axes. Unused slots, and
            their scales, may hold anything. An int4 cache, as `rope_store_kv` writes it, is uint8 with `head_dim / 2`
            bytes a head, and needs its `k_scale` and `v_scale`. q is 16-bit, and neither it nor the result is rotated.
        v_cache: The same, with a head dim of its own. For latent attention (MLA), a view of `k_cache`'s first columns.
        page_table: `[batch, max_pages]`. Key j of request b lies in page
            `page_table[b, j // page_size]`. Entries past a request's length are never read.
        kv_lens: `[batch]`, the new tokens included.
        share_prefixes: A hint: where requests' page tables start alike, a GPU reads those pages once for all of them.

    The other arguments are those of `attention`.
    """
    batch_shape = checks.check_paged(q, "k_cache", k_cache, page_table, kv_lens, cu_seqlens_q, kv.is_int4(k_cache))
    if kv.is_int4(k_cache):
        kv.check_cache("v_cache", v_cache, k_cache.shape[:-1], q, None)
    else:
        check_tensor("v_cache", v_cache, (*k_cache.shape[:-1], "value_dim"), k_cache.dtype, q.device)
    prefixes, finds = None, True
    if share_prefixes:
        prefixes = q.new_empty(sum(prefix_tables(len(kv_lens), q.shape[:-2].numel())), dtype=torch.int64)
        if isinstance(share_prefixes, SharedPrefixes):
            prefixes, finds = share_prefixes.plan((page_table.data_ptr(), q.shape, k_cache.shape[2:], window), prefixes)
    return _attend(
        q, k_cache, v_cache, batch_shape, cu_seqlens_q, None, page_table, kv_lens, q_scale, k_scale, v_scale, sinks,
        block_mask, max_seqlen_q, causal, scale, window, softcap, return_lse, out, prefixes, finds
    )


def _attend(
    q: Tensor, k: Tensor, v: Tensor, batch_shape: tuple[int, int], cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None, page_table: Tensor | None, kv_lens: Tensor | None, q_scale: Scale, k_scale: Scale,
    v_scale: Scale, sinks: Tensor | None, block_mask: Tensor | None, max_seqlen_q: int | None, causal: bool,
    scale: float | None, window: int | None, softcap: float | None, return_lse: bool, out: Tensor | None,
    prefixes: Tensor | None = None, finds_prefixes: bool = False
) -> Tensor | tuple[Tensor, Tensor]:
    """Checks what both calls share, and runs them as a `Call`. `batch_shape` cuts q's tokens."""
    (q_heads, head_dim), value_dim = q.shape[-2:], v.shape[-1] * (2 if kv.is_int4(v) else 1)
    check_head_dim("q", q, MAX_KEY_DIM)
    checks.check_heads(q, k)
    check_head_dim("v", v, MAX_VALUE_DIM)
    if window is not None:
        checks.check_window(window, causal)
    if softcap is not None:
        check_positive("softcap", softcap)
    if sinks is not None:
        check_tensor("sinks", sinks, (q_heads,), checks.SINK_DTYPES, q.device)
    if block_mask is not None:
        batch = batch_shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
        checks.check_block_mask(block_mask, batch, q_heads, q.device)
        # Lengths that are not shapes wait for `check_indices`.
        if cu_seqlens_q is None:
            checks.check_covers(block_mask, "queries", batch_shape[1])
        if cu_seqlens_k is None and page_table is None:
            checks.check_covers(block_mask, "keys", k.shape[1])

    rows = (*batch_shape, q_heads)
    keys, values = (k, v) if cu_seqlens_k is None else (k[None], v[None])
    if q_scale is not None:
        q_scale = checks.scale_of("q_scale", q_scale, q, rows, per_head=False)
    k_scale = checks.kv_scale_of("k_scale", k_scale, k, keys.shape[:-1])
    v_scale = checks.kv_scale_of("v_scale", v_scale, v, keys.shape[:-1])

    out_dtype = torch.bfloat16 if q.dtype == FP8 else q.dtype
    if out is None:
        out = q.new_empty((*q.shape[:-1], value_dim), dtype=out_dtype)
    else:
        check_output("out", out, (*q.shape[:-1], value_dim), out_dtype, q.device)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None

    _operator(
        Call(
            q.view(*rows, head_dim), keys, values, cu_seqlens_q, cu_seqlens_k, page_table, kv_lens, q_scale,
            k_scale, v_scale, sinks, block_mask, batch_shape[1] if cu_seqlens_q is None else max_seqlen_q or 0,
            bool(causal), head_dim**-0.5 if scale is None else float(scale),
            NO_WINDOW if window is None else min(window, NO_WINDOW), 0.0 if softcap is None else float(softcap),
            out.view(*rows, value_dim), None if lse is None else lse.view(rows), prefixes, finds_prefixes
        )
    )
    return out if lse is None else (out, lse)


_operator = Operator(
    reference.attention, writes=("out", "lse", "prefixes"), sm90_declines=select.sm90_declines,
    check_values=checks.check_indices
)
