"""The cache's tensors on the device, from what each layer has declared."""

import math

import torch
from torch import Tensor

from warploom.engine.cache_layout import PAGE_SIZE, Place, state_bytes
from warploom.engine.limits import Limits
from warploom.layers.cache import CacheSpec, KVCache, State, StateSpec
from warploom.models.decoder import Decoder
from warploom.runtime.checks import FP8
from warploom.runtime.device import needs_memory


def allocate_caches(decoder: Decoder, limits: Limits) -> tuple[list[KVCache], Tensor]:
    """And the table of RoPE. Only the null page is written: on the CPU, untouched ones cost no memory."""
    rope, device, layout = decoder.config.rope, decoder.device, limits.layout
    pages = limits.pages + layout.has_windows

    def columns(width: int, dtype: torch.dtype) -> list[Tensor]:
        shape = (layout.planes, pages, PAGE_SIZE * width)
        made = [torch.empty(shape, dtype=dtype, device=device) for _ in range(layout.columns)]
        for column in made:
            column[:, limits.null_page:].view(torch.uint8).zero_()
        return made

    def planes(column: Tensor, spec: CacheSpec, part: int, *features: int) -> tuple[Tensor, Tensor]:
        """For keys and for values. A head's tokens lie together in a page."""
        size = math.prod(shape := (spec.kv_heads, PAGE_SIZE, *features))
        own = column[:spec.planes, :, part * size:(part + 1) * size].unflatten(2, shape).transpose(2, 3)
        return own[0], own[-1]

    def cache(spec: CacheSpec, place: Place) -> KVCache:
        keys, values = planes(stored[place.column], spec, place.part, spec.head_dim)
        own_scales = planes(scales[place.column], spec, place.part) if scales else (None, None)
        return KVCache(keys, values[..., :spec.latent_dim], *own_scales)

    size = pages * layout.page_bytes(limits.kv_dtype) + rope.table_bytes(limits.context)
    with needs_memory(f"a KV cache of {limits.cache_tokens:,} tokens (max_context, cache_tokens)", device, size):
        stored = columns(layout.width, limits.kv_dtype)
        scales = columns(layout.heads, torch.float32) if limits.kv_dtype == FP8 else []
        return [*map(cache, decoder.caches, layout.places)], rope.table(limits.context).to(device)


def allocate_states(decoder: Decoder, limits: Limits) -> list[State]:
    """Nothing is written to them: a request's first step starts from zeros without reading any."""
    def state(spec: StateSpec) -> State:
        conv = torch.empty((limits.states, spec.taps, spec.channels), dtype=decoder.dtype, device=decoder.device)
        return State(
            conv, conv.new_empty((limits.states, spec.heads, spec.key_dim, spec.value_dim), dtype=torch.float32)
        )

    size = limits.states * sum(state_bytes(spec, decoder.dtype) for spec in decoder.states)
    with needs_memory(f"the recurrent states of {limits.policy.max_batch:,} requests (max_batch)", decoder.device,
                      size):
        return [*map(state, decoder.states)]
