"""A model's sizes, and how a setting is refused."""

import math
import reprlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from warploom.layers.attention import Heads
from warploom.runtime.errors import CheckpointError

_POSITIONS_AT_ONCE = 4096  # They pass through float64, at several times the table's size.
INT32, _FLOAT32 = 2**31 - 1, torch.finfo(torch.float32)
_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxdict, _BRIEF.maxlevel = 80, 8, 2


@dataclass(frozen=True)
class Rope:
    """Rotary embedding: pair j of a head turns by `position * frequencies[j]`."""

    frequencies: tuple[float, ...] = field(repr=False)
    gain: float = 1.0  # YaRN also scales the rotated vector.
    # LongRoPE's, for contexts of up to `short_context` tokens.
    short_frequencies: tuple[float, ...] = field(default=(), repr=False)
    short_context: int = 0

    @classmethod
    def plain(cls, theta: float, head_dim: int) -> "Rope":
        return cls(tuple(theta**(-at / head_dim) for at in range(0, head_dim, 2)))

    def table(self, positions: int) -> Tensor:
        """The `cos_sin` argument of `rope_store_kv`."""
        frequencies = self.short_frequencies if positions <= self.short_context else self.frequencies
        table = np.empty((positions, 2 * len(self.frequencies)), np.float32)
        for first in range(0, positions, _POSITIONS_AT_ONCE):
            rows = table[first:first + _POSITIONS_AT_ONCE]
            angles = np.outer(first + np.arange(len(rows)), frequencies)
            rows[:] = np.concatenate([np.cos(angles), np.sin(angles)], axis=1) * self.gain
        return torch.from_numpy(table)


@dataclass(frozen=True)
class RopeTable:
    """A model's one table. Where layers with a window have a RoPE of their own, its columns follow the others'."""

    full: Rope
    sliding: Rope | None = None

    def columns(self, window: int | None) -> slice:
        """Those of a layer with this window."""
        border = 2 * len(self.full.frequencies)
        return slice(border, None) if window and self.sliding else slice(border)

    def table(self, positions: int) -> Tensor:
        table = self.full.table(positions)
        return torch.cat([table, self.sliding.table(positions)], 1) if self.sliding else table

    def table_bytes(self, positions: int) -> int:
        pairs = sum(len(rope.frequencies) for rope in (self.full, self.sliding) if rope)
        return positions * 2 * pairs * torch.float32.itemsize


@dataclass(frozen=True)
class Config:
    """What every family has. It reads the rest from `hf`, transformers' own config."""

    vocabulary: int
    width: int
    mlp_width: int
    heads: Heads
    windows: tuple[int | None, ...]  # One entry a layer: its sliding window, or None.
    context: int
    rope: RopeTable
    norm_eps: float
    tied_head: bool  # The embedding is also the output head.
    hf: Any = None
    full_heads: Heads | None = None  # Of the layers with no window, if they have their own.

    def size(self, name: str) -> int:
        """A setting of `hf` that counts something. transformers allows it to be 0, negative or None."""
        check_size(name, value := getattr(self.hf, name))
        return value

    def number(self, name: str) -> float:
        check_number(name, value := getattr(self.hf, name))
        return float(value)

    def expect(self, name: str, *allowed: object) -> None:
        """Refuses any other value of a setting that is there."""
        if (value := getattr(self.hf, name, allowed[0])) not in allowed:
            raise unsupported(name, value, allowed[0])

    def routing(self, experts_name: str = "num_local_experts",
                top_k_name: str = "num_experts_per_tok") -> dict[str, Any]:
        """The counts of an `MoE`."""
        experts, top_k = self.size(experts_name), self.size(top_k_name)
        if top_k > experts:
            raise unsupported(top_k_name, top_k, f"up to the {experts} experts")
        return {"experts": experts, "top_k": top_k}


def unsupported(name: str, value: object, supported: object = None) -> CheckpointError:
    hint = "" if supported is None else f" (supported: {supported})"
    return CheckpointError(f"{name} = {_BRIEF.repr(value)} is not supported{hint}")


def check_size(name: str, value: object, most: float = INT32) -> None:
    if type(value) is not int or not 1 <= value <= most:
        bound = "" if most == math.inf else f" to {most:,}"
        raise unsupported(name, value, f"a whole number from 1{bound}")


def check_number(name: str, value: Any) -> None:
    if type(value) not in (int, float) or not _FLOAT32.tiny <= value <= _FLOAT32.max:
        raise unsupported(name, value, "a number above 0, in float32's range")


def check_positive(settings: dict[str, Any], *names: str) -> None:
    """Settings that are left out are for transformers to judge."""
    for name in names:
        if settings.get(name) is not None:
            check_number(name, settings[name])
