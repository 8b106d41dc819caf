"""What the engine needs of a model. A family is a subclass, in a file of its own in this package."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from warploom.layers.cache import Batch
from warploom.layers.embedding import Embedding, Head
from warploom.layers.norm import Residual, RMSNorm
from warploom.layers.parameter import Scope, StoredTensor
from warploom.models.config import Config
from warploom.runtime import modes

_FAMILIES: dict[str, type["Decoder"]] = {}


class Decoder:
    """Making one declares its layers. It has no tensors until `load_decoder` gives it them."""

    architecture: ClassVar[str]
    wrapped_in: ClassVar[str]
    windows = "none"  # How transformers reads `sliding_window`: so, for "all layers", or "by layer".
    other_layer_types: tuple[str, ...] = ()  # Those of `layer_types` that it has besides attention.
    hidden_acts: tuple[str, ...] = ("silu", "swish")
    # What transformers reads of RoPE's settings only in some families: "partial", "by layer type", "ntk alpha"
    # and "proportional".
    rope_features: tuple[str, ...] = ()
    per_layer_settings: tuple[str, ...] = ()  # Those in which `per_layer_config` may tell the types of layer apart.
    released_with_code = False  # Whether its configs name their own copy of transformers' class in `auto_map`.

    embedding: Embedding
    blocks: Sequence[Callable[[Residual, Batch], None]]
    norm: RMSNorm
    head: Head

    def __init_subclass__(cls, model_type: str = "", wrapped_in: str = "") -> None:
        """Checkpoints with this `model_type` then load as the class, whose name is transformers' less "ForCausalLM".

        So does the text model of a vision model whose `model_type` is `wrapped_in`.
        """
        if model_type:
            _FAMILIES[model_type], cls.wrapped_in = cls, wrapped_in
            cls.architecture = f"{cls.__name__}ForCausalLM"

    @classmethod
    def arrange(cls, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        """A checkpoint's tensors, as its layers declare them."""
        return tensors

    def __init__(self, config: Config, at: Scope) -> None:
        self.config, self.shard, self.parameters, self.caches = config, at.shard, at.parameters, at.caches
        self.states = at.states

    @property
    def device(self) -> torch.device:
        return self.embedding.table.value.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.table.value.dtype

    def __call__(self, batch: Batch) -> Tensor:
        """Runs the new tokens, storing their keys and values. Returns `[tokens, width]`, for `head`."""
        x = self.embedding(batch.ids)
        blocks = list(self.blocks)
        if modes.compiled_only.get() is not None:  # The others have the same kernels, or else compile when they run.
            del blocks[2:-2]
        for block in blocks:
            block(x, batch)
        return self.norm(x).compute()


@functools.cache
def families() -> dict[str, type[Decoder]]:
    """By `model_type`."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _FAMILIES
