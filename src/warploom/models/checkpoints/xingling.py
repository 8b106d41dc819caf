"""XingLing's checkpoints: a state dict, or a folder with one file of raw float32 a tensor.

Neither holds a config, so the sizes come from the tensors.
"""

import dataclasses
import functools
import math
import re
import statistics
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from warploom.layers.parameter import Scope, StoredTensor
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.checkpoints.tensor_files import list_tensors
from warploom.models.config import Config
from warploom.models.xingling import HEAD_DIM, XingLing, config_for
from warploom.runtime.errors import CheckpointError

IM_START, IM_END, NEWLINE, USER, ASSISTANT = 151644, 151645, 198, 872, 77091
TOKENIZER = "Qwen/Qwen3-8B"

_RELEASED_WIDTHS, _RELEASED_LAYERS, _RELEASED_VOCABULARY = (1536, 4096), 16, 151669


def open_state_dict(path: Path) -> Checkpoint:
    tensors = {name.removeprefix("module."): t for name, t in list_tensors(path).items()}
    sizes = {name: math.prod(tensor.shape) for name, tensor in tensors.items()}
    return _checkpoint(path, _config(path, sizes), tensors)


def open_export(folder: Path) -> Checkpoint:
    _check_whole(folder)
    files = {
        ".".join(file.relative_to(folder).with_suffix("").parts): file
        for file in [*folder.glob("*/**/weight.bin"), *folder.glob("*/**/bias.bin")]
    }
    config = _config(folder, {name: file.stat().st_size // 4 for name, file in files.items()})
    if (len(config.windows), (config.width, config.mlp_width)) == (_RELEASED_LAYERS, _RELEASED_WIDTHS):
        # An embedding cut between two rows would otherwise pass for a smaller vocabulary.
        vocabulary = max(config.vocabulary, _RELEASED_VOCABULARY)
        config = dataclasses.replace(config, vocabulary=vocabulary)
    tensors = {}
    for name, file in files.items():
        shape, size = _exported_shape(name, config), file.stat().st_size
        if size != 4 * math.prod(shape):
            raise CheckpointError(
                f"{file} is truncated or damaged: expected {4 * math.prod(shape):,} bytes, "
                f"for float32 {list(shape)}, got {size:,}"
            )
        tensors[name] = StoredTensor(shape, torch.float32, functools.partial(_map, file, shape))
    return _checkpoint(folder, config, tensors)


def _check_whole(folder: Path) -> None:
    """Each numbered folder in blocks/ counts as a layer, even an empty one."""
    layers = sum(block.name.isdecimal() for block in folder.glob("blocks/*"))
    whole = XingLing(config_for(1, HEAD_DIM, 1, max(1, layers)), Scope("", {}))
    for name in (name for parameter in whole.parameters for name in parameter.parts):
        if not (folder / (file := f"{name.replace('.', '/')}.bin")).is_file():
            raise _not_whole(folder, file)


def _not_whole(source: Path, missing: str) -> CheckpointError:
    return CheckpointError(f"{source} is no whole XingLing model: it lacks {missing}")


def _map(file: Path, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.memmap(file, np.float32, "c", shape=shape))


def _exported_shape(name: str, config: Config) -> tuple[int, ...]:
    if name == "embedding.weight":
        return config.vocabulary, config.width
    rows = config.mlp_width if re.search(r"ffn\.(W1|V)\.", name) else config.width
    if name.endswith(".bias") or "norm" in name:
        return (rows,)
    return rows, config.mlp_width if ".W2." in name else config.width


def _config(source: Path, sizes: Mapping[str, int]) -> Config:
    """`sizes` holds each tensor's element count. Several vote, so one cut file is outvoted."""
    for name in ("embedding.weight", "norm.weight", "blocks.0.ffn.W1.weight"):
        if name not in sizes:
            raise _not_whole(source, name)
    width = statistics.mode(size for name, size in sizes.items() if "norm" in name)
    if width == 0 or width % HEAD_DIM:
        raise CheckpointError(f"{source}: expected heads of {HEAD_DIM}, got a width of {width}")
    mlp_sizes = [size for name, size in sizes.items() if re.search(r"ffn\.\w+\.weight", name)]
    mlp_width = max(1, statistics.mode(mlp_sizes) // width)
    numbers = [re.match(r"blocks\.(\d+)\.", name) for name in sizes]
    blocks = {int(number[1]) for number in numbers if number}
    if (width, mlp_width) == _RELEASED_WIDTHS and (absent := {*range(_RELEASED_LAYERS)} - blocks):
        raise _not_whole(
            source, f"blocks.{min(absent)}, and has {len(blocks)} of the {_RELEASED_LAYERS} layers "
            f"that go with a width of {width} and an MLP of {mlp_width}"
        )
    return config_for(max(1, math.ceil(sizes["embedding.weight"] / width)), width, mlp_width, len(blocks))


def _checkpoint(source: Path, config: Config, tensors: dict[str, StoredTensor]) -> Checkpoint:
    stop_ids = frozenset({IM_END})
    return Checkpoint(str(source), XingLing, config, tensors, stop_ids, TOKENIZER, plain_chatml=True)
