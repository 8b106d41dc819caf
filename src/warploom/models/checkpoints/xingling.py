"""XingLing's checkpoints: a state dict, or a folder with one file of raw float32 a tensor.

Neither holds a config, so the sizes come from the tensors. The model is a Llama with a bias on
every product, heads of 64 and a tied head, whose RoPE turns the other way.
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

from warploom.models.checkpoints.checkpoint import Checkpoint, StoredTensor
from warploom.models.checkpoints.tensor_files import list_tensors
from warploom.models.config import DecoderConfig, Rope
from warploom.runtime.errors import CheckpointError

IM_START, IM_END, NEWLINE, USER, ASSISTANT = 151644, 151645, 198, 872, 77091
TOKENIZER = "Qwen/Qwen3-8B"

_HEAD_DIM, _CONTEXT, _ROPE_THETA = 64, 768, 10000.0
_NORM_EPS = 2.0**-23  # What it was trained with: torch's default in float32.
_RELEASED_WIDTHS, _RELEASED_LAYERS, _RELEASED_VOCABULARY = (1536, 4096), 16, 151669

_NAMES = {
    "embedding": "embedding",
    "norm": "norm",
    "attention_norm": "blocks.{}.norm1",
    "q": "blocks.{}.attn.Q",
    "k": "blocks.{}.attn.K",
    "v": "blocks.{}.attn.V",
    "o": "blocks.{}.attn.W",
    "mlp_norm": "blocks.{}.norm2",
    "gate": "blocks.{}.ffn.W1",
    "up": "blocks.{}.ffn.V",
    "down": "blocks.{}.ffn.W2",
}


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
    if (config.layers, (config.width, config.mlp_width)) == (_RELEASED_LAYERS, _RELEASED_WIDTHS):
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
    for layer in range(max(1, layers)):
        for module in _NAMES.values():
            has_bias = ".attn." in module or ".ffn." in module
            for leaf in ("weight.bin", "bias.bin") if has_bias else ("weight.bin",):
                name = f"{module.format(layer).replace('.', '/')}/{leaf}"
                if not (folder / name).is_file():
                    raise _not_whole(folder, name)


def _not_whole(source: Path, missing: str) -> CheckpointError:
    return CheckpointError(f"{source} is no whole XingLing model: it lacks {missing}")


def _map(file: Path, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(np.memmap(file, np.float32, "c", shape=shape))


def _exported_shape(name: str, config: DecoderConfig) -> tuple[int, ...]:
    if name == "embedding.weight":
        return config.vocabulary, config.width
    rows = config.mlp_width if re.search(r"ffn\.(W1|V)\.", name) else config.width
    if name.endswith(".bias") or "norm" in name:
        return (rows,)
    return rows, config.mlp_width if ".W2." in name else config.width


def _config(source: Path, sizes: Mapping[str, int]) -> DecoderConfig:
    """`sizes` holds each tensor's element count. Several vote, so one cut file is outvoted."""
    for name in ("embedding.weight", "norm.weight", "blocks.0.ffn.W1.weight"):
        if name not in sizes:
            raise _not_whole(source, name)
    width = statistics.mode(size for name, size in sizes.items() if "norm" in name)
    if width == 0 or width % _HEAD_DIM:
        raise CheckpointError(f"{source}: expected heads of {_HEAD_DIM}, got a width of {width}")
    mlp_sizes = [size for name, size in sizes.items() if re.search(r"ffn\.\w+\.weight", name)]
    mlp_width = max(1, statistics.mode(mlp_sizes) // width)
    numbers = [re.match(r"blocks\.(\d+)\.", name) for name in sizes]
    blocks = {int(number[1]) for number in numbers if number}
    if (width, mlp_width) == _RELEASED_WIDTHS and (absent := {*range(_RELEASED_LAYERS)} - blocks):
        raise _not_whole(
            source,
            f"blocks.{min(absent)}, and has {len(blocks)} of the {_RELEASED_LAYERS} layers "
            f"that go with a width of {width} and an MLP of {mlp_width}",
        )
    vocabulary = max(1, math.ceil(sizes["embedding.weight"] / width))

    frequencies = Rope.plain(_ROPE_THETA, _HEAD_DIM).frequencies
    return DecoderConfig(
        vocabulary=vocabulary,
        width=width,
        mlp_width=mlp_width,
        q_heads=width // _HEAD_DIM,
        kv_heads=width // _HEAD_DIM,
        head_dim=_HEAD_DIM,
        windows=(None,) * len(blocks),
        context=_CONTEXT,
        rope=Rope(tuple(-frequency for frequency in frequencies)),
        norm_eps=_NORM_EPS,
        tied_head=True,
        qkv_bias=True,
        o_bias=True,
        mlp_bias=True,
    )


def _checkpoint(
    source: Path, config: DecoderConfig, tensors: dict[str, StoredTensor]
) -> Checkpoint:
    stop_ids = frozenset({IM_END})
    return Checkpoint(str(source), config, tensors, _NAMES, stop_ids, TOKENIZER, plain_chatml=True)
