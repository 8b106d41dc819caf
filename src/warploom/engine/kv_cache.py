"""The tensors of the paged KV cache."""

import torch
from torch import Tensor

from warploom.engine.limits import PAGE_SIZE, Limits, token_bytes
from warploom.models.decoder import Cache, Decoder
from warploom.runtime.checks import FP8
from warploom.runtime.device import needs_memory


def allocate_cache(decoder: Decoder, limits: Limits) -> Cache:
    """Nothing is written to the pages: on the CPU, untouched ones cost no memory."""
    config, device, tokens = decoder.config, decoder.device, limits.pages * PAGE_SIZE

    def pages(dtype: torch.dtype, *features: int) -> list[tuple[Tensor, ...]]:
        """Each layer's, for keys and for values. A head's tokens lie together in a page."""
        shape = (2, config.layers, limits.pages, config.kv_heads, PAGE_SIZE, *features)
        both = torch.empty(shape, dtype=dtype, device=device).transpose(3, 4)
        return [half.unbind() for half in both]

    what = f"a KV cache of {tokens:,} tokens (max_context, cache_tokens)"
    size = tokens * token_bytes(decoder, limits.kv_dtype) + config.rope.table_bytes(limits.context)
    with needs_memory(what, device, size):
        keys, values = pages(limits.kv_dtype, config.head_dim)
        scales = tuple(zip(*pages(torch.float32), strict=True)) if limits.kv_dtype == FP8 else None
        return Cache(keys, values, config.rope.table(limits.context).to(device), scales)
