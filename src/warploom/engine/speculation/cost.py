"""How long a step takes with drafts and without, from the model's shape alone. Only ratios are used."""

import functools
import math
from collections import Counter
from typing import NamedTuple

import torch

from warploom.engine.limits import Limits
from warploom.engine.step_cost import READ_BYTES
from warploom.models.decoder import Decoder
from warploom.ops.attention.select import SHORT_CONTEXT


class _Device(NamedTuple):
    """In the seconds of `StepCost`, in which reading takes as long as on an H200."""

    products: float  # Weights times tokens, a second.
    # From the second token on, products leave the GEMV. That costs a share of the time to read their weights, and a
    # share of the time that quantising those has saved.
    gemm: float
    unpacking: float
    layer: float  # Between a layer's kernels,
    unfused: float  # and more where a row has several tokens:
    query: float  # again so much for each of those.
    keys: float  # How many times as long such a row takes to read its keys,
    scores: float  # and how many times as long its queries take as those of an H200's prefill.
    updates: float  # Elements of recurrent states times tokens, a second.
    packed: float = 0  # What a layer takes longer with packed rows than in decode,
    packed_scores: float = 9  # and `scores` for those, whose blocks are small.
    mixer: float = 0  # What a recurrent layer's mixer waits for in a step with drafts, each time that it runs,
    mixer_token: float = 0  # and again for each token of a row.


# Fitted to decode steps of 1 to 128 requests at the 8B shape, and to `benchmarks.drafts --parts cost`. Those from
# `keys` on are estimates.
_H200 = _Device(
    2.9e14, gemm=0.03, unpacking=0.24, layer=10e-6, unfused=3e-6, query=0.9e-6, keys=1, scores=3, updates=2.5e12,
    packed=14e-6, packed_scores=6, mixer=7e-6, mixer_token=0.8e-6
)
# Fitted to steps of 1 to 16 tokens of SmolLM2-360M, on an AMD EPYC with products of 32 bfloat16 a register.
_EPYC = _Device(1.7e13, gemm=0.15, unpacking=0.6, layer=0.1e-6, unfused=0, query=0, keys=2, scores=9, updates=1.3e12)


def _device_of(decoder: Decoder) -> _Device:
    if decoder.device.type == "cuda":
        return _H200
    from warploom.primitives.cpu.tiles import HAS_PAIRS, REGISTER_LANES  # Imports Numba.

    lanes = REGISTER_LANES * (2 if HAS_PAIRS and decoder.dtype == torch.bfloat16 else 1)
    return _EPYC._replace(products=_EPYC.products * lanes / 32)


class DecodeCost:
    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.limits, self._device = limits, _device_of(decoder)
        self._layers, self._mixers = len(decoder.blocks), len(decoder.states)
        self._state_elements = sum(spec.elements for spec in decoder.states)
        # By the share of them that one token reads.
        self._elements, self._bytes = Counter[float](), Counter[float]()
        for matrix in (each for each in decoder.parameters if each.is_matrix or each is decoder.head.weight):
            self._elements[matrix.reach] += math.prod(matrix.shape)
            self._bytes[matrix.reach] += sum(tensor.nbytes for tensor in matrix.tensors)
        self.token = sum(reach * count for reach, count in self._elements.items()) / self._device.products
        self._products = functools.cache(self._uncached_products)

    def seconds(self, tokens: int, width: int, lengths: list[int], shared_pages: int = 0) -> float:
        """Of a step with so many tokens, padding included. `shared_pages` is as in `Rows`."""
        device, has_drafts = self._device, width > 1
        is_fused = len(lengths) == 1 and lengths[0] <= SHORT_CONTEXT  # Its queries then cost half as much.
        between = device.layer + has_drafts * (
            width * device.query / 2 if is_fused else device.unfused + width * device.query
        )
        seconds = self._layers * between + self._products(tokens)
        if self._mixers:  # With drafts they run twice.
            traffic = 2 * len(lengths) * self._state_elements * torch.float32.itemsize / READ_BYTES
            once = math.hypot(traffic, len(lengths) * width * self._state_elements / device.updates)
            seconds += 2 * (once + self._mixers * (device.mixer + width * device.mixer_token)) if has_drafts else once
        shared = self.limits.shared_tokens(shared_pages)
        for layers in self.limits.cost.attention:
            keys, cascade = layers.keys(lengths, shared)
            reading = layers.key_seconds * (device.keys if has_drafts else 1)
            seconds += keys * math.hypot(reading, width * layers.score_seconds * device.scores) + width * cascade
        return seconds

    def packed_seconds(self, tokens: int, plain_tokens: int, has_prompts: bool) -> float:
        """What packing drafts adds to a step, if it so grows to `tokens`. `drafted_token` comes on top."""
        unfused = 0 if has_prompts else self._layers * self._device.packed
        return self._products(tokens) - self._products(plain_tokens) + unfused

    def drafted_token(self, lengths: list[int], shared_pages: int) -> float:
        """The attention of a packed draft's token, in the mean of these requests."""
        seconds, shared = 0.0, self.limits.shared_tokens(shared_pages)
        for layers in self.limits.cost.attention:
            keys, cascade = layers.keys(lengths, shared)
            seconds += keys * layers.score_seconds * self._device.packed_scores + cascade
        return seconds / len(lengths)

    def _uncached_products(self, tokens: int) -> float:
        """Tokens that are routed at random reach more experts. Reading and multiplying overlap, but not wholly."""
        def reading(amounts: Counter[float]) -> float:
            return sum(amount * (1 - (1 - reach)**tokens) for reach, amount in amounts.items()) / READ_BYTES

        read = reading(self._bytes)
        if tokens > 1:
            read += self._device.gemm * read + self._device.unpacking * max(2 * reading(self._elements) - read, 0)
        return math.hypot(read, tokens * self.token)
