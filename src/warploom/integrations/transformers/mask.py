"""Turns what transformers knows about a mask into lengths and offsets, once for all layers."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from warploom.runtime.errors import InputError

_PAIRS_AT_ONCE = 2**24  # Of queries and keys, while a mask function is checked.


class Packing(NamedTuple):
    """Moves a batch's real tokens to the front. Its shapes do not depend on their number."""

    is_real: Tensor  # [batch, length]
    requests: Tensor  # [batch * length]: where each packed token comes from.
    tokens: Tensor
    offsets: Tensor  # [batch + 1]
    rows: Tensor  # [batch, length]: where each real token goes.

    def pack(self, x: Tensor) -> Tensor:
        return x[self.requests, self.tokens]

    def unpack(self, x: Tensor) -> Tensor:
        return x[self.rows].where(self.is_real[..., None, None], 0.0)


class Mask(NamedTuple):
    """What the layers get as `attention_mask`. Never None, which a model takes for "see all"."""

    sizes: tuple[int, int, int]  # Requests, queries and keys.
    causal: bool
    window: int | None
    kv_lens: Tensor | None = None  # For a static cache, if nothing is padded.
    packings: tuple[Packing, Packing] | None = None  # Of queries and of keys, if anything is.

    @property
    def ndim(self) -> int:
        return 4  # Tells transformers that this mask is finished.


def make_mask(
    batch_size: int, q_length: int, kv_length: int, q_offset: int | Tensor = 0, kv_offset: int = 0,
    mask_function: Callable = masking_utils.causal_mask_function, attention_mask: Tensor | Mask | None = None,
    local_size: int | None = None, use_vmap: bool = False, device: torch.device | str = "cpu", **_: Any
) -> Mask:
    """Takes the arguments of transformers' mask interface. May wait for the device."""
    if isinstance(attention_mask, Mask):  # For a static cache, `generate` has made it already.
        return attention_mask
    sizes, start = (batch_size, q_length, kv_length), int(q_offset) - kv_offset
    stop = start + q_length  # The queries stand from `start` to before `stop` among the keys.
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    is_key = torch.ones((batch_size, kv_length), dtype=torch.bool, device=device)
    if padding is not None:
        is_key &= padding[:, kv_offset:kv_offset + kv_length].bool()

    def slabs() -> Iterator[tuple[Tensor, Tensor]]:
        """Some queries' places among the keys, and transformers' `[batch, queries, keys]`."""
        step = max(1, _PAIRS_AT_ONCE // max(1, is_key.numel()))
        for first in range(start, stop, step):
            count = min(step, stop - first)
            dense: Any = masking_utils.sdpa_mask(
                batch_size=batch_size, q_length=count, kv_length=kv_length, q_offset=first + kv_offset,
                kv_offset=kv_offset, mask_function=mask_function, attention_mask=padding, allow_is_causal_skip=False,
                use_vmap=use_vmap, device=device
            )
            yield torch.arange(first, first + count, device=device), dense[:, 0]

    is_full = mask_function is masking_utils.bidirectional_mask_function
    is_causal = mask_function is masking_utils.causal_mask_function
    # Any other function is opaque, so what it shows is compared with what the kernel would.
    if not is_full and 0 <= start < stop <= kv_length:
        window = None if is_causal else local_size
        if is_causal or all(_is_causal(*slab, is_key, window) for slab in slabs()):
            if padding is not None and not is_key[:, :stop].all():
                packings = _packing(is_key[:, start:stop]), _packing(_before(stop, is_key))
                return Mask(sizes, True, window, packings=packings)
            # A static cache counts in a tensor. It keeps one form when full, so one graph.
            is_static = stop < kv_length or isinstance(q_offset, Tensor)
            kv_lens = torch.full((batch_size,), stop, device=device) if is_static else None
            return Mask(sizes, True, window, kv_lens)
    if not (is_full or all((dense == is_key[:, None]).all() for _, dense in slabs())):
        raise InputError(
            'attn_implementation="warploom" cannot honour this mask. It takes causal attention, '
            "causal sliding windows and full attention, with padding; not packed sequences, "
            "chunks, overlays, two-sided windows or padding inside a window. Use another one."
        )
    if padding is not None and not is_key.all():
        is_query = is_key.new_ones((batch_size, q_length))
        return Mask(sizes, False, None, packings=(_packing(is_query), _packing(is_key)))
    return Mask(sizes, False, None)


def _is_causal(places: Tensor, dense: Tensor, is_key: Tensor, window: int | None) -> bool:
    """Whether no query sees a later key, and real ones see their window of the real keys."""
    is_later = torch.arange(is_key.shape[1], device=places.device) > places[:, None]
    expected = is_key[:, None] & ~is_later
    if window is not None:
        ranks = is_key.cumsum(1)
        expected &= ranks[:, None] > ranks[:, places, None] - window
    return not ((dense != expected) & (is_key[:, places, None] | is_later)).any()


def _before(stop: int, is_key: Tensor) -> Tensor:
    return pad(is_key[:, :stop], (0, is_key.shape[1] - stop))


def _packing(is_real: Tensor) -> Packing:
    order, length = (~is_real).flatten().argsort(stable=True), is_real.shape[1]
    offsets = pad(is_real.sum(1).cumsum(0), (1, 0)).int()
    rows = order.argsort().view(is_real.shape)
    return Packing(is_real.contiguous(), order // length, order % length, offsets, rows)
