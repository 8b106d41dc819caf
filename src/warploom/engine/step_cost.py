"""How long a step takes on an H200, from the model's shape alone. No clock is read, so steps are repeatable."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from warploom.engine.cache_layout import state_bytes
from warploom.layers.parameter import Parameter
from warploom.layers.products import takes_fp8
from warploom.models.decoder import Decoder

# Weights times tokens, a second. At Llama-3.1-8B's shape, with 7.0e9 weights in its layers, an H200 prefills 43,000
# tokens a second in 16 bits or int4, and 65,000 in FP8.
_PRODUCTS, _FP8_PRODUCTS = 43_000 * 7.0e9, 65_000 * 7.0e9
_ATTENTION_FLOPS, READ_BYTES = 600e12, 4.2e12  # A second, in its prefill and its decode attention.
# Elements of recurrent states times tokens, a second. FLA's kernels, which are chunked as ours are, take 1.08 ms for
# 16,384 tokens and 32 heads of 128 x 128.
_STATE_UPDATES = 16_384 * 32 * 128 * 128 / 1.08e-3
_CASCADE_SCORES = 1.5  # How many times as long a score takes over shared pages as in prefill.
_ROW_SECONDS = 2.5e-6  # In its head and sampler.
_LINK_BYTES = 450e9  # A second, each way: NVLink's nominal rate.


class _Attention(NamedTuple):
    """All the layers that have one window."""

    window: float
    key_seconds: float  # To read a token's keys and values.
    score_seconds: float  # For a query to attend to them.

    def keys(self, lengths: list[int], shared: int) -> tuple[int, float]:
        """The keys that these requests read, and the time for a query of each to attend to the others.

        `shared` counts the tokens that they would read again, if each read its own.
        """
        keys = sum(length if length < self.window else int(self.window) for length in lengths)
        skipped = min(shared, keys - max(lengths)) if shared and lengths and self.window == math.inf else 0
        return keys - skipped, skipped * self.score_seconds * _CASCADE_SCORES


class StepCost(NamedTuple):
    """In seconds, for one rank."""

    fixed: float  # To read the experts that are another token's.
    token: float  # In the products, and between the ranks.
    row: float  # In the head and the sampler, and to read and write a request's recurrent states.
    attention: tuple[_Attention, ...]

    @classmethod
    def of(cls, decoder: Decoder, cache_bytes: Iterable[int], step_tokens: int) -> "StepCost":
        """`cache_bytes` is what a token takes in each layer's cache."""
        config, ranks, fixed, token = decoder.config, decoder.shard.ranks, 0.0, 0.0
        for matrix in layer_matrices(decoder):
            rate = _FP8_PRODUCTS if takes_fp8(matrix, step_tokens, decoder.dtype) else _PRODUCTS
            token += matrix.reach * math.prod(matrix.shape) / rate
            fixed += (1 - matrix.reach) * sum(tensor.nbytes for tensor in matrix.tensors) / READ_BYTES
        sent = 2 * (ranks - 1) / ranks * config.width * decoder.dtype.itemsize  # In one all-reduce.
        token += 2 * len(decoder.blocks) * sent / _LINK_BYTES
        token += sum(spec.elements for spec in decoder.states) / _STATE_UPDATES
        row = _ROW_SECONDS + 2 * sum(state_bytes(spec, decoder.dtype) for spec in decoder.states) / READ_BYTES

        read, flops = Counter[float](), Counter[float]()
        for spec, size in zip(decoder.caches, cache_bytes, strict=True):
            read[spec.window or math.inf] += size
            flops[spec.window or math.inf] += 4 * config.heads.queries * spec.head_dim // ranks
        layers = (_Attention(window, read[window] / READ_BYTES, flops[window] / _ATTENTION_FLOPS) for window in read)
        return cls(fixed, token, row, tuple(layers))

    def decoding(self, lengths: list[int], shared: int) -> float:
        """What rows of one token add to their tokens' cost. `shared` is as in `_Attention.keys`."""
        seconds = len(lengths) * self.row
        for layers in self.attention:
            read, cascade = layers.keys(lengths, shared)
            seconds += read * layers.key_seconds + cascade
        return seconds

    def chunk(self, start: int, end: int) -> float:
        """What a row of these tokens of a prompt adds to their cost."""
        seconds = self.row
        for window, key_seconds, score_seconds in self.attention:
            scores = (end - start) * min((start + end) / 2, window)
            seconds += max(key_seconds * min(end, window), score_seconds * scores)
        return seconds


def layer_matrices(decoder: Decoder) -> list[Parameter]:
    """All but the head, which only a row's last token meets."""
    return [each for each in decoder.parameters if each.is_matrix and each is not decoder.head.weight]
