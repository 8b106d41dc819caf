"""The cache's tensors on the device, from what each layer has declared."""

import math

import torch
from torch import Tensor

from warploom.engine.cache_layout import PAGE_SIZE, SCALES, Place, state_bytes, stored_width
from warploom.engine.limits import Limits
from warploom.layers.cache import CacheSpec, KVCache, State, StateSpec
from warploom.models.decoder import Decoder
from warploom.runtime.device import needs_memory


def allocate_caches(decoder: Decoder, limits: Limits) -> tuple[list[KVCache], Tensor]:
    """And the table of RoPE. Only the null page is written: on the CPU, untouched ones cost no memory."""
    rope, device, layout = decoder.config.rope, decoder.device, limits.layout
    pages = limits.pages + layout.has_windows
    scale_dtype, scale_shape = SCALES.get(limits.kv_dtype, (None, ()))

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
        keys, values = planes(stored[place.column], spec, place.part, stored_width(spec.head_dim, limits.kv_dtype))
        own_scales = planes(scales[place.column], spec, place.part, *scale_shape) if scales else (None, None)
        return KVCache(keys, values[..., :spec.latent_dim], *own_scales)

    size = pages * layout.page_bytes(limits.kv_dtype) + rope.table_bytes(limits.context)
    with needs_memory(f"a KV cache of {limits.cache_tokens:,} tokens (max_context, cache_tokens)", device, size):
        stored = columns(stored_width(layout.width, limits.kv_dtype), limits.kv_dtype)
        scales = columns(layout.heads * math.prod(scale_shape), scale_dtype) if scale_dtype else []
        return [*map(cache, decoder.caches, layout.places)], rope.table(limits.context).to(device)


def allocate_states(decoder: Decoder, limits: Limits) -> list[State]:
    """Nothing is written to them: a request's first step starts from zeros without reading any."""
    def state(spec: StateSpec) -> State:
        conv = torch.empty((limits.states, spec.taps, spec.channels), dtype=decoder.dtype, device=decoder.device)
        matrices = conv.new_empty((limits.states, spec.heads, spec.key_dim, spec.value_dim), dtype=torch.float32)
        updates = matrices.new_empty((limits.states, spec.heads, most, spec.update_width)) if most else None
        return State(conv, matrices, updates)

    most = limits.policy.state_period - 1
    size = limits.states * sum(state_bytes(spec, decoder.dtype, most) for spec in decoder.states)
    with needs_memory(f"the recurrent states of {limits.policy.max_batch:,} requests (max_batch)", decoder.device,
                      size):
        return [*map(state, decoder.states)]
