"""The paged KV cache: its tensors on the device, from each layer's `CacheSpec`. `pages` hands them out."""

import torch
from torch import Tensor

from warploom.engine.limits import PAGE_SIZE, Limits, token_bytes
from warploom.layers.cache import CacheSpec, KVCache
from warploom.models.decoder import Decoder
from warploom.runtime.checks import FP8
from warploom.runtime.device import needs_memory


def allocate_caches(decoder: Decoder, limits: Limits) -> tuple[list[KVCache], Tensor]:
    """And the table of RoPE. Nothing is written to the pages: on the CPU, untouched ones cost no memory."""
    rope, device, tokens = decoder.config.rope, decoder.device, limits.pages * PAGE_SIZE

    def pages(spec: CacheSpec, dtype: torch.dtype, *features: int) -> tuple[Tensor, ...]:
        """For keys and for values. A head's tokens lie together in a page."""
        shape = (2, limits.pages, spec.kv_heads, PAGE_SIZE, *features)
        return torch.empty(shape, dtype=dtype, device=device).transpose(2, 3).unbind()

    def cache(spec: CacheSpec) -> KVCache:
        scales = pages(spec, torch.float32) if limits.kv_dtype == FP8 else ()
        return KVCache(*pages(spec, limits.kv_dtype, spec.head_dim), *scales)

    size = tokens * sum(token_bytes(spec, limits.kv_dtype)
                        for spec in decoder.caches) + rope.table_bytes(limits.context)
    with needs_memory(f"a KV cache of {tokens:,} tokens (max_context, cache_tokens)", device, size):
        return [*map(cache, decoder.caches)], rope.table(limits.context).to(device)
