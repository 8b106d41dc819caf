"""A checkpoint with a model's shape and random weights, for measuring speed with no download."""

import dataclasses
import functools
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from warploom.models.checkpoints import families
from warploom.models.checkpoints.checkpoint import Checkpoint, StoredTensor
from warploom.models.stacks import plan_stacks
from warploom.runtime.errors import CheckpointError


def read_config(file: Path) -> dict[str, Any]:
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {file} as JSON: {error}") from error
    if not isinstance(settings, dict):
        raise CheckpointError(f"{file}: expected a JSON object, got a {type(settings).__name__}")
    return settings


def random_checkpoint(settings: dict[str, Any], device: torch.device, source: str) -> Checkpoint:
    """`settings` is the content of a config.json. Each bfloat16 tensor is made as it is read."""
    config = families.decoder_config(settings)
    names = families.FAMILIES[settings["model_type"]].spellings[-1]
    empty = Checkpoint(source, config, {}, names, frozenset(), tokenizer=source)
    shapes = [part for stack in plan_stacks(empty).values() for part in stack.parts.items()]
    tensors = {
        name: StoredTensor(shape, torch.bfloat16, functools.partial(_make, name, shape, device, at))
        for at, (name, shape) in enumerate(shapes)
    }
    return dataclasses.replace(empty, tensors=tensors)


def _make(name: str, shape: tuple[int, ...], device: torch.device, seed: int) -> Tensor:
    """Scaled so that activations stay near 1, however deep the model is."""
    tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
    generator = torch.Generator(device).manual_seed(seed)
    return tensor.normal_(float("norm" in name), shape[-1] ** -0.5, generator=generator)
