"""Checks of the arguments that the attention calls and `pick_blocks` share."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from warploom.ops.attention.call import MASK_BLOCK, Call
from warploom.quant import kv
from warploom.runtime.checks import (
    FP8,
    HALVES,
    INDICES,
    OPERANDS,
    Scale,
    check_dtype_and_device,
    check_positive,
    check_range,
    check_rising,
    check_tensor,
    refuse_any,
    values_of,
)
from warploom.runtime.errors import InputError

SINK_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def check_unpaged(q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None,
                  cu_seqlens_k: Tensor | None) -> tuple[tuple[int, int], Tensor | None]:
    """Checks a dense or packed layout. Returns q's first two axes in a `Call`, and k's offsets."""
    packed = cu_seqlens_q is not None
    leading = ("tokens",) if packed else ("batch", "length")
    check_tensor("q", q, (*leading, "q_heads", "head_dim"), OPERANDS)
    k_leading = ("tokens",) if packed else (q.shape[0], "length")
    check_tensor("k", k, (*k_leading, "kv_heads", q.shape[-1]), _key_dtypes(q), q.device)
    if cu_seqlens_q is None:
        if cu_seqlens_k is not None:
            raise InputError("cu_seqlens_q: expected offsets, since cu_seqlens_k is given, got None")
        return (q.shape[0], q.shape[1]), None
    _check_offsets(cu_seqlens_q, "batch + 1", q.device)
    if cu_seqlens_k is None:
        if k.shape[0] != q.shape[0]:
            raise InputError(
                f"cu_seqlens_k: expected offsets, since q has {q.shape[0]} tokens "
                f"and k has {k.shape[0]}, got None"
            )
        cu_seqlens_k = cu_seqlens_q
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDICES, q.device)
    return (1, q.shape[0]), cu_seqlens_k


def check_paged(
    q: Tensor, k_name: str, k: Tensor, page_table: Tensor, kv_lens: Tensor, cu_seqlens_q: Tensor | None,
    int4: bool = False
) -> tuple[int, int]:
    """Checks a paged layout. Returns q's first two axes in a `Call`."""
    check_tensor("q", q, ("tokens", "q_heads", "head_dim"), OPERANDS)
    if int4:
        kv.check_cache(k_name, k, ("pages", "page_size", "kv_heads"), q, q.shape[-1])
    else:
        check_tensor(k_name, k, ("pages", "page_size", "kv_heads", q.shape[-1]), _key_dtypes(q), q.device)
    if k.shape[1] == 0:
        raise InputError(f"{k_name}: expected a page size of at least 1, got 0")
    check_tensor("page_table", page_table, ("batch", "max_pages"), INDICES, q.device)
    tokens, batch = q.shape[0], page_table.shape[0]
    check_tensor("kv_lens", kv_lens, (batch,), INDICES, q.device)
    if cu_seqlens_q is not None:
        _check_offsets(cu_seqlens_q, batch + 1, q.device)
        return 1, tokens
    length = tokens // max(batch, 1)
    if batch * length != tokens:
        raise InputError(
            f"q: expected a multiple of {batch} tokens, the same number for each request, "
            f"or cu_seqlens_q; got {tokens} tokens"
        )
    return batch, length


def _key_dtypes(q: Tensor) -> tuple[torch.dtype, ...]:
    """What k may be, beside this q."""
    return (q.dtype, FP8) if q.dtype in HALVES else (q.dtype,)


def _check_offsets(cu_seqlens_q: Tensor, length: int | str, device: torch.device) -> None:
    check_tensor("cu_seqlens_q", cu_seqlens_q, (length,), INDICES, device)
    if cu_seqlens_q.shape[0] == 0:
        raise InputError("cu_seqlens_q: expected batch + 1 offsets, got none")


def check_heads(q: Tensor, k: Tensor) -> None:
    q_heads, kv_heads = q.shape[-2], k.shape[-2]
    if kv_heads == 0 or q_heads == 0 or q_heads % kv_heads:
        raise InputError(f"q: expected a multiple of k's {kv_heads} heads, got {q_heads}")


def check_block_mask(mask: Tensor, batch: int, q_heads: int, device: torch.device) -> None:
    if not isinstance(mask, Tensor):
        raise InputError(f"block_mask: expected a tensor, got {type(mask).__name__}")
    if mask.ndim != 4 or mask.shape[0] != batch or mask.shape[1] != q_heads:
        raise InputError(
            f"block_mask: expected shape [{batch}, {q_heads}, query blocks, key blocks], "
            f"got {list(mask.shape)}"
        )
    check_dtype_and_device("block_mask", mask, torch.bool, device)


def check_covers(mask: Tensor, tokens: Literal["queries", "keys"], length: int) -> None:
    if mask.shape[2 if tokens == "queries" else 3] * MASK_BLOCK < length:
        raise InputError(f"block_mask: {_too_small(mask, tokens, length)}")


def _too_small(mask: Tensor, tokens: str, length: int) -> str:
    return (
        f"expected {-(-length // MASK_BLOCK)} or more blocks on axis "
        f"{2 if tokens == 'queries' else 3}, since a request has {length} {tokens}, "
        f"got shape {list(mask.shape)}"
    )


def check_window(window: int, causal: bool) -> None:
    if not (isinstance(window, int) and window >= 1):
        raise InputError(f"window: expected a whole number from 1, or None, got {window!r}")
    if not causal:
        raise InputError("causal: expected True, since a window is given, got False")


def scale_of(name: str, scale: Tensor | float, x: Tensor, shape: tuple[int, ...], *, per_head: bool) -> Tensor:
    """Checks a scale of x, and gives it the three axes of `shape`. A shared axis has stride 0."""
    if x.dtype != FP8:
        raise InputError(f"{name}: expected None, since its tensor is {x.dtype} and not FP8")
    if not isinstance(scale, Tensor):
        check_positive(name, scale)
        return x.new_full((), scale, dtype=torch.float32).expand(shape)
    check_dtype_and_device(name, scale, torch.float32, x.device)
    if scale.shape == x.shape[:-1]:
        return scale if scale.ndim == 3 else scale.view(shape)
    batch, length, heads = shape
    if scale.shape in ((), (1,)) or (per_head and scale.shape == (heads,)):
        # `expand` leaves a stride on an axis of size 1, which would pass for a scale per token.
        return scale.expand(batch, 2, heads)[:, :1] if length == 1 else scale.expand(shape)
    forms = f"[], [1], [{heads}]" if per_head else "[], [1]"
    raise InputError(f"{name}: expected shape {forms} or {list(x.shape[:-1])}, got {list(scale.shape)}")


def kv_scale_of(name: str, scale: Scale, x: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    if kv.is_int4(x):
        return kv.check_scales(name, scale, x)
    return None if scale is None else scale_of(name, scale, x, shape, per_head=True)


def check_indices(call: Call) -> None:
    """Checks the values in a `Call`'s index tensors. Waits for the device."""
    check_layout(call.q, call.k, call.cu_seqlens_q, call.cu_seqlens_k, call.page_table, call.kv_lens)
    if (mask := call.block_mask) is not None:
        queries = lengths_of(call.q, call.cu_seqlens_q)
        keys = lengths_of(call.k, call.cu_seqlens_k, call.kv_lens)
        rows, columns = (blocks * MASK_BLOCK for blocks in mask.shape[2:])
        refuse_any("block_mask", queries > rows, lambda: _too_small(mask, "queries", queries.max()))
        refuse_any("block_mask", keys > columns, lambda: _too_small(mask, "keys", keys.max()))


def check_layout(
    q: Tensor, k: Tensor, cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, page_table: Tensor | None,
    kv_lens: Tensor | None
) -> None:
    """Checks offsets, lengths and pages, as a `Call` holds them. Waits for the device."""
    for name, offsets, x in (("cu_seqlens_q", cu_seqlens_q, q), ("cu_seqlens_k", cu_seqlens_k, k)):
        if offsets is not None:
            check_rising(name, offsets, x.shape[1])
    if page_table is not None and kv_lens is not None:
        (pages, page_size), width = k.shape[:2], page_table.shape[1]
        check_range("kv_lens", kv_lens, 0, width * page_size)
        lengths = values_of(kv_lens)
        page = torch.arange(width, device=lengths.device) if isinstance(lengths, Tensor) else np.arange(width)
        check_range("page_table", page_table, 0, pages - 1, page * page_size < lengths[:, None])


def lengths_of(x: Tensor, offsets: Tensor | None, lengths: Tensor | None = None) -> Any:
    """The requests' tokens in a `Call`'s q or k, as `values_of` gives them."""
    if lengths is not None:
        return values_of(lengths)
    if offsets is None:
        return values_of(torch.tensor([x.shape[1]], device="cpu"))
    return (values := values_of(offsets))[1:] - values[:-1]
