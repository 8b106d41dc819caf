"""Softmax attention over dense, packed or paged keys.

Both public calls reduce to one form, which is all that a backend sees:

- `q [batch, length, q_heads, head_dim]`. With `cu_seqlens_q`, batch is 1 and the offsets cut it.
- `k` and `v` likewise with `cu_seqlens_k`; or, with a page table, `[pages, page_size, ...]`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warploom.ops.attention import reference
from warploom.runtime.checks import FLOATS, INDICES, check_head_dim, check_range, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator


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
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each request and head. A row that sees no key gives 0.

    Args:
        q: `[batch, q_len, q_heads, head_dim]`, or packed `[tokens, q_heads, head_dim]`.
        k: `[batch, kv_len, kv_heads, head_dim]`, or packed. Query head h reads KV head
            `h // (q_heads // kv_heads)`.
        v: Like k, with a head dim of its own.
        cu_seqlens_q: `[batch + 1]` offsets of the requests in a packed q, starting at 0. Rows
            past the last offset are padding, and their results are unspecified.
        cu_seqlens_k: The same for k and v. Defaults to `cu_seqlens_q`.
        max_seqlen_q: The most queries that a request has. A hint: it changes speed only.
        causal: Hides later keys. The last query lines up with the last key.
        scale: Defaults to `head_dim ** -0.5`.
        window: Keeps a query's own position and the `window - 1` before it. Needs `causal`.
        return_lse: Returns `(out, lse)`: each row's natural log of the softmax's sum, float32,
            shaped like q without its last axis, and -inf where no key is seen.
        out: Shaped like q with v's head dim; filled and returned. It must not overlap an input.
    """
    packed = cu_seqlens_q is not None
    leading = ("tokens",) if packed else ("batch", "length")
    check_tensor("q", q, (*leading, "q_heads", "head_dim"), FLOATS)
    k_leading = ("tokens",) if packed else (q.shape[0], "length")
    check_tensor("k", k, (*k_leading, "kv_heads", q.shape[-1]), q.dtype, q.device)
    check_tensor("v", v, (*k.shape[:-1], "value_dim"), q.dtype, q.device)
    if cu_seqlens_q is not None:
        _check_offsets(cu_seqlens_q, "batch + 1", q.device)
        if cu_seqlens_k is None:
            if k.shape[0] != q.shape[0]:
                raise InputError(
                    f"cu_seqlens_k: expected offsets, since q has {q.shape[0]} tokens "
                    f"and k has {k.shape[0]}, got None"
                )
            cu_seqlens_k = cu_seqlens_q
        check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device)
        k, v = k[None], v[None]
    elif cu_seqlens_k is not None:
        raise InputError("cu_seqlens_q: expected offsets, since cu_seqlens_k is given, got None")
    batch_shape = (1, q.shape[0]) if packed else (q.shape[0], q.shape[1])
    return _attend(
        q, k, v, batch_shape, cu_seqlens_q, cu_seqlens_k, None, None,
        max_seqlen_q, causal, scale, window, return_lse, out,
    )  # fmt: skip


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
    return_lse: bool = False,
    out: Tensor | None = None,
) -> Any:
    """`attention` over a paged cache: decode, speculative decode, chunked prefill, or a mix.

    Args:
        q: `[tokens, q_heads, head_dim]`. Without `cu_seqlens_q`, each request has
            `tokens // batch` rows.
        k_cache: `[pages, page_size, kv_heads, head_dim]`, with any strides on the first three
            axes. Unused slots are never read.
        v_cache: The same, with a head dim of its own.
        page_table: `[batch, max_pages]`. Key j of request b lies in page
            `page_table[b, j // page_size]`. Entries past a request's length are never read.
        kv_lens: `[batch]`, the new tokens included.

    The other arguments are those of `attention`.
    """
    check_tensor("q", q, ("tokens", "q_heads", "head_dim"), FLOATS)
    cache_shape = ("pages", "page_size", "kv_heads", q.shape[-1])
    check_tensor("k_cache", k_cache, cache_shape, q.dtype, q.device)
    check_tensor("v_cache", v_cache, (*k_cache.shape[:-1], "value_dim"), q.dtype, q.device)
    if k_cache.shape[1] == 0:
        raise InputError("k_cache: expected a page size of at least 1, got 0")
    check_tensor("page_table", page_table, ("batch", "max_pages"), INDICES, q.device)
    tokens, batch = q.shape[0], page_table.shape[0]
    check_tensor("kv_lens", kv_lens, (batch,), INDICES, q.device)
    if cu_seqlens_q is not None:
        _check_offsets(cu_seqlens_q, batch + 1, q.device)
        batch_shape = (1, tokens)
    else:
        batch_shape = (batch, tokens // max(batch, 1))
        if batch * batch_shape[1] != tokens:
            raise InputError(
                f"q: expected a multiple of {batch} tokens, the same number for each request, "
                f"or cu_seqlens_q; got {tokens} tokens"
            )
    return _attend(
        q, k_cache, v_cache, batch_shape, cu_seqlens_q, None, page_table, kv_lens,
        max_seqlen_q, causal, scale, window, return_lse, out,
    )  # fmt: skip


def _check_offsets(cu_seqlens_q: Tensor, length: int | str, device: torch.device) -> None:
    check_tensor("cu_seqlens_q", cu_seqlens_q, (length,), INDICES, device)
    if cu_seqlens_q.shape[0] == 0:
        raise InputError("cu_seqlens_q: expected batch + 1 offsets, got none")


def _attend(
    q: Tensor, k: Tensor, v: Tensor, batch_shape: tuple[int, int],
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    page_table: Tensor | None, kv_lens: Tensor | None, max_seqlen_q: int | None, causal: bool,
    scale: float | None, window: int | None, return_lse: bool, out: Tensor | None,
) -> Tensor | tuple[Tensor, Tensor]:  # fmt: skip
    (q_heads, head_dim), (kv_heads, value_dim) = q.shape[-2:], v.shape[-2:]
    check_head_dim("q", q)
    check_head_dim("v", v)
    if kv_heads == 0 or q_heads == 0 or q_heads % kv_heads:
        raise InputError(f"q: expected a multiple of k's {kv_heads} heads, got {q_heads}")
    if window is not None and not (isinstance(window, int) and window >= 1):
        raise InputError(f"window: expected a whole number from 1, or None, got {window!r}")
    if window is not None and not causal:
        raise InputError("causal: expected True, since a window is given, got False")
    if out is None:
        out = q.new_empty((*q.shape[:-1], value_dim))
    else:
        check_tensor("out", out, (*q.shape[:-1], value_dim), q.dtype, q.device)
    lse = q.new_empty(q.shape[:-1], dtype=torch.float32) if return_lse else None
    if cu_seqlens_q is None:
        max_seqlen_q = batch_shape[1]
    elif max_seqlen_q is None:
        max_seqlen_q = -(-q.shape[0] // max(cu_seqlens_q.shape[0] - 1, 1))

    rows = (*batch_shape, q_heads)
    _operator(
        q.view(*rows, head_dim), k, v, cu_seqlens_q, cu_seqlens_k, page_table, kv_lens,
        max_seqlen_q, bool(causal), head_dim**-0.5 if scale is None else float(scale),
        min(window or _NO_WINDOW, _NO_WINDOW),
        out.view(*rows, value_dim), None if lse is None else lse.view(rows),
    )  # fmt: skip
    return out if lse is None else (out, lse)


def _check_values(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    page_table: Tensor | None, kv_lens: Tensor | None, *_: object,
) -> None:  # fmt: skip
    for name, offsets, x in (("cu_seqlens_q", cu_seqlens_q, q), ("cu_seqlens_k", cu_seqlens_k, k)):
        if offsets is not None:
            check_range(name, offsets, 0, x.shape[1])
            values = offsets.numpy(force=True)
            if values[0] != 0 or (np.diff(values) < 0).any():
                raise InputError(f"{name}: expected offsets that rise from 0, got {values}")
    if page_table is not None and kv_lens is not None:
        (pages, page_size), max_pages = k.shape[:2], page_table.shape[1]
        check_range("kv_lens", kv_lens, 0, max_pages * page_size)
        used = np.arange(max_pages) * page_size < kv_lens.numpy(force=True)[:, None]
        check_range(
            "page_table", torch.from_numpy(page_table.numpy(force=True)[used]), 0, pages - 1
        )


_NO_WINDOW = 2**30  # Longer than any request, and safe to subtract in 32 bits.

_operator = Operator(reference.run, writes=("out", "lse"), check_values=_check_values)
