"""Converts between HPC-Ops' layouts and Warploom's, on the device."""

from typing import TypeVar

import torch
from torch import Tensor

from warploom.runtime.checks import FP8, INDICES, check_tensor
from warploom.runtime.errors import InputError

_QUERY_PADDING = 128
_SCALES_PER_ROW = 32

Argument = TypeVar("Argument", Tensor, Tensor | None)


def as_vector(values: Argument) -> Argument:
    """HPC-Ops reads scales and norm weights by their address, so they may have further axes of 1, or no axis."""
    is_vector = isinstance(values, Tensor) and sum(size != 1 for size in values.shape) <= 1
    return values.reshape(-1) if values is not None and is_vector else values


def locate_rows(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each packed row's request, and its place there. Rows past the end extend the last request."""
    rows = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    request = torch.searchsorted(offsets[1:-1], rows, right=True)
    return request, rows - offsets[request]


def unpad_query_scales(qscale: Tensor, cu_seqlens_q: Tensor, q: Tensor) -> Tensor:
    """`[batch, heads, padded length]` to `[tokens, heads]`."""
    check_tensor("q", q, ("tokens", "q_heads", "head_dim"), FP8)
    check_tensor("cu_seqlens_q", cu_seqlens_q, ("batch + 1",), INDICES, q.device)
    shape = (cu_seqlens_q.shape[0] - 1, q.shape[1], "padded length")
    check_tensor("qscale", qscale, shape, torch.float32, q.device)
    request, place = locate_rows(cu_seqlens_q, q.shape[0])
    return qscale[request, :, place.clamp(max=qscale.shape[2] - 1)]


def pad_query_scales(scale: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    """The reverse of `unpad_query_scales`. The padding holds zeros."""
    padded = -(-max_length // _QUERY_PADDING) * _QUERY_PADDING if scale.shape[0] else 0
    rows = offsets[:-1, None] + torch.arange(padded, device=offsets.device)
    is_token = rows < offsets[1:, None]
    return scale[rows * is_token].where(is_token[..., None], 0.0).transpose(1, 2).contiguous()


def key_scales(kscale: Tensor, kcache: Tensor, quant_type: int) -> Tensor:
    """One value, or `[pages, page_size, heads]`."""
    if quant_type not in (0, 1):
        raise InputError(f"quant_type: expected 0 or 1, got {quant_type!r}")
    return as_vector(kscale) if quant_type == 1 else _key_scales_by_slot(kscale, kcache)


def _key_scales_by_slot(kscale: Tensor, kcache: Tensor) -> Tensor:
    """`[pages, page_size / 32, heads, 32]`, or its bytes, to `[pages, page_size, heads]`.

    A view for pages of 32 slots or for one head. Otherwise slots are not evenly spaced: a copy.
    """
    pages, page_size, heads, _ = kcache.shape
    if page_size % _SCALES_PER_ROW:
        raise InputError(f"kcache: expected pages of a multiple of 32 slots, got {page_size}")
    rows = (pages, page_size // _SCALES_PER_ROW, heads)
    if kscale.dtype.itemsize == 1:
        check_tensor("kscale", kscale, (*rows, 4 * _SCALES_PER_ROW), kscale.dtype)
        kscale = kscale.view(torch.float32)
    check_tensor("kscale", kscale, (*rows, _SCALES_PER_ROW), torch.float32, kcache.device)
    return kscale.transpose(2, 3).reshape(pages, page_size, heads)
