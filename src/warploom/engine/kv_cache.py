"""The paged KV cache, and which sequence holds which of its pages."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import torch

from warploom.models.decoder import Cache, Decoder
from warploom.runtime.device import free_memory, needs_memory

PAGE_SIZE = 64

_FREE = 0
_lease_numbers = itertools.count(1)


@dataclass
class Lease:
    """One sequence's pages, in order, and how many of its tokens they hold."""

    pages: list[int] = field(default_factory=list)
    filled: int = 0
    number: int = field(default_factory=lambda: next(_lease_numbers))


def affordable_context(decoder: Decoder) -> int:
    """The model's context, or as much of it as fits into 80% of the free memory."""
    pages = int(0.8 * free_memory(decoder.device)) // _page_bytes(decoder)
    return min(decoder.config.context, max(pages, 1) * PAGE_SIZE)


def _page_bytes(decoder: Decoder) -> int:
    config = decoder.config
    keys_and_values = 2 * config.layers * config.kv_heads * decoder.dtype.itemsize
    return PAGE_SIZE * config.head_dim * (keys_and_values + torch.float32.itemsize)


class KVCache:
    """Pages for one whole context, shared by the sequences that are open.

    Each page records its holder and nothing else does, so an interrupt cannot leak one.
    """

    def __init__(self, decoder: Decoder, context: int) -> None:
        config, device = decoder.config, decoder.device
        self.pages = -(-context // PAGE_SIZE)
        shape = (config.layers, self.pages, config.kv_heads, PAGE_SIZE, config.head_dim)
        what = f"a KV cache of {context:,} tokens (max_context)"
        with needs_memory(what, device, self.pages * _page_bytes(decoder)):
            # A head's keys lie together in a page. On the CPU, untouched pages cost no memory.
            keys, values = torch.empty((2, *shape), dtype=decoder.dtype, device=device).transpose(
                3, 4
            )
            cos_sin = config.rope.table(context).to(device)
        self.tensors = Cache(keys.unbind(), values.unbind(), cos_sin)
        self._holders = np.full(self.pages, _FREE)

    @property
    def free_pages(self) -> int:
        return int((self._holders == _FREE).sum())

    def reserve(self, lease: Lease, tokens: int) -> Lease:
        """A lease with room for `tokens`: this one, or an empty one if its pages were taken.

        When pages run out, every sequence loses its own, and computes them again at its next step.
        """
        if lease.pages and self._holders[lease.pages[0] % self.pages] != lease.number:
            lease = Lease()
        missing = -(-tokens // PAGE_SIZE) - len(lease.pages)
        if missing <= 0:
            return lease
        if missing > self.free_pages:
            assert tokens <= self.pages * PAGE_SIZE
            self._holders[:] = _FREE
            return self.reserve(Lease(), tokens)
        pages = np.flatnonzero(self._holders == _FREE)[:missing]
        self._holders[pages] = lease.number
        lease.pages += pages.tolist()
        return lease

    def release(self, lease: Lease) -> None:
        self._holders[self._holders == lease.number] = _FREE
