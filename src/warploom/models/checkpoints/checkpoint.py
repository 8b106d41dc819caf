"""What every checkpoint format is reduced to."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.models.config import DecoderConfig


class StoredTensor(NamedTuple):
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]
    mapped: Callable[[], Tensor] | None = None  # Reads only what is used, if `read` may not.


@dataclass(frozen=True)
class Checkpoint:
    source: str  # The name or path, for messages.
    config: DecoderConfig
    tensors: Mapping[str, StoredTensor]
    # From a module's role to its name in `tensors`, with "{}" for the layer and for the expert,
    # and without the ".weight" or ".bias" that follows.
    names: Mapping[str, str]
    stop_ids: frozenset[int]
    tokenizer: str
    may_have_tokenizer: bool = False  # It is the model's own, and may name another stop id.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # For `SamplingParams`.
    plain_chatml: bool = False  # Chat turns take XingLing's form, not the tokenizer's template.
    blockwise_fp8: bool = False  # A matrix may be FP8, with its scales in "<its name>_scale_inv".
