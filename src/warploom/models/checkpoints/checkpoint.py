"""What every checkpoint format is reduced to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from warploom.layers.parameter import StoredTensor
from warploom.models.config import Config
from warploom.models.decoder import Decoder


@dataclass(frozen=True)
class Checkpoint:
    source: str  # The name or path, for messages.
    family: type[Decoder]
    config: Config
    tensors: Mapping[str, StoredTensor]
    stop_ids: frozenset[int]
    tokenizer: str
    may_have_tokenizer: bool = False  # It is the model's own, and may name another stop id.
    sampling_defaults: Mapping[str, float] = field(default_factory=dict)  # For `SamplingParams`.
    plain_chatml: bool = False  # Chat turns take XingLing's form, not the tokenizer's template.
