"""The paged KV cache, and which sequence holds which of its pages."""

import itertools
from dataclasses import dataclass, field

import torch

from warploom.models.decoder import Cache, Decoder
from warploom.runtime.device import free_memory, needs_memory

PAGE_SIZE = 64


@dataclass(eq=False)
class Lease:
    """One sequence's pages, in order, and how many of its tokens they hold."""

    pages: list[int] = field(default_factory=list)
    filled: int = 0  # Means nothing while there are no pages.

    def release(self) -> None:
        """Gives the pages back. One assignment, so any thread or finaliser may, with no lock."""
        self.pages = []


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

    A page is free unless a lease lists it. With no second record, an interrupt cannot leave two
    that disagree.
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
        self._leases: list[Lease] = []

    def free_pages(self) -> list[int]:
        held = set(itertools.chain.from_iterable(lease.pages for lease in self._leases))
        return [page for page in range(self.pages) if page not in held]

    def reserve(self, lease: Lease, tokens: int) -> None:
        """Makes room for `tokens` in a lease of this cache, or in one that has no pages.

        When pages run out, the sequences that have gone longest without a new one lose theirs,
        and compute them again at their next step. Only one thread at a time may call this.
        """
        missing = -(-tokens // PAGE_SIZE) - len(lease.pages)
        if missing <= 0:
            return
        assert tokens <= self.pages * PAGE_SIZE
        if not lease.pages:
            lease.filled = 0
        others = [other for other in self._leases if other.pages and other is not lease]
        self._leases = [*others, lease]
        while len(free := self.free_pages()) < missing:
            others.pop(0).release()
        lease.pages = lease.pages + free[:missing]
