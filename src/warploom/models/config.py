"""What distinguishes one decoder from another."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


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
        angles = np.outer(np.arange(positions), self.frequencies)
        table = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.gain
        return torch.from_numpy(table.astype(np.float32))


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

    @property
    def layers(self) -> int:
        return len(self.windows)
