"""What distinguishes one decoder from another."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

_POSITIONS_AT_ONCE = 4096  # They pass through float64, at several times the table's size.


@dataclass(frozen=True)
class Rope:
    """Rotary embedding: pair j of a head turns by `position * frequencies[j]`."""

    frequencies: tuple[float, ...] = field(repr=False)
    gain: float = 1.0  # YaRN also scales the rotated vector.

    @classmethod
    def plain(cls, theta: float, head_dim: int) -> "Rope":
        return cls(tuple(theta ** (-at / head_dim) for at in range(0, head_dim, 2)))

    def table(self, positions: int) -> Tensor:
        """The `cos_sin` argument of `rope_store_kv`."""
        table = np.empty((positions, 2 * len(self.frequencies)), np.float32)
        for first in range(0, positions, _POSITIONS_AT_ONCE):
            rows = table[first : first + _POSITIONS_AT_ONCE]
            angles = np.outer(first + np.arange(len(rows)), self.frequencies)
            rows[:] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.gain
        return torch.from_numpy(table)

    def table_bytes(self, positions: int) -> int:
        return positions * 2 * len(self.frequencies) * torch.float32.itemsize


@dataclass(frozen=True)
class Experts:
    """The mixture of experts that some layers have in place of their MLP."""

    count: int
    per_token: int
    width: int
    renormalize: bool  # A token's routing weights add up to 1.
    layers: frozenset[int]
    shared: bool = False  # Those layers keep their MLP too, as an expert that every token takes.
    first: int = 0  # Of those that this rank holds.


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    q_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # One entry a layer: its sliding window, or None.
    context: int
    rope: Rope
    norm_eps: float
    tied_head: bool  # The embedding is also the output head.
    qkv_bias: bool = False
    o_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    attention_scale: float | None = None  # By default `head_dim ** -0.5`.
    # Loading multiplies these into the embedding and into the last norm's weight.
    embedding_gain: float = 1.0
    logits_gain: float = 1.0

    @property
    def layers(self) -> int:
        return len(self.windows)

    def experts_of(self, layer: int) -> Experts | None:
        return self.experts if self.experts and layer in self.experts.layers else None
