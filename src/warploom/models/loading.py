"""Checks a checkpoint's tensors against its config, and copies them into a `Decoder`."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError, InputError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Shape = tuple[int, ...]


class Stack(NamedTuple):
    """One of the decoder's weights: these stored tensors, one on top of the other."""

    parts: dict[str, Shape]

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype is not None and str(dtype).removeprefix("torch.") not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(DTYPES)}, got {dtype!r}")
    return DTYPES.get(str(dtype).removeprefix("torch."))


def load_decoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
) -> Decoder:
    """Every check comes before the first copy. A dtype of None keeps the checkpoint's own."""
    stacks = _plan(checkpoint)
    _check_tensors(checkpoint, stacks)
    if dtype is None:
        stored = checkpoint.tensors[next(iter(stacks["0.qkv"].parts))].dtype
        dtype = stored if stored in DTYPES.values() else torch.float32
    shapes = {name: stack.shape for name, stack in stacks.items()}
    weights = _allocate(f"the weights of {checkpoint.source}", shapes, device, dtype)
    for name, stack in stacks.items():
        targets = weights[name].split([shape[0] for shape in stack.parts.values()])
        for part, target in zip(stack.parts, targets, strict=True):
            target.copy_(checkpoint.tensors[part].read())
            narrowed = dtype == torch.float16 != checkpoint.tensors[part].dtype
            if narrowed and any(extreme.isinf() for extreme in target.aminmax()):
                raise CheckpointError(f"{checkpoint.source}: {part} overflows float16")
    return Decoder(checkpoint.config, weights)


def move_decoder(decoder: Decoder, device: torch.device) -> Decoder:
    """A copy on another device. The original stays whole, whatever goes wrong."""
    shapes = {name: tuple(weight.shape) for name, weight in decoder.weights.items()}
    weights = _allocate("the model's weights", shapes, device, decoder.dtype)
    return Decoder(
        decoder.config, {name: w.copy_(decoder.weights[name]) for name, w in weights.items()}
    )


def _plan(checkpoint: Checkpoint) -> dict[str, Stack]:
    config, names = checkpoint.config, checkpoint.names
    width, mlp_width = config.width, config.mlp_width
    q_rows, kv_rows = config.q_heads * config.head_dim, config.kv_heads * config.head_dim
    norms = {"attention_norm": width, "mlp_norm": width}
    if config.qk_norm:
        norms |= {"q_norm": config.head_dim, "k_norm": config.head_dim}
    products = {  # Each one's parts with their rows, its columns, and whether it has a bias.
        "qkv": ({"q": q_rows, "k": kv_rows, "v": kv_rows}, width, config.qkv_bias),
        "o": ({"o": width}, q_rows, config.o_bias),
        "gate_up": ({"gate": mlp_width, "up": mlp_width}, width, config.mlp_bias),
        "down": ({"down": width}, mlp_width, config.mlp_bias),
    }

    tables = _vocabulary_tables(checkpoint)
    stacks = {role: Stack({name: (config.vocabulary, width)}) for role, name in tables.items()}
    stacks["norm"] = Stack({f"{names['norm']}.weight": (width,)})
    for layer in range(config.layers):
        for role, size in norms.items():
            stacks[f"{layer}.{role}"] = Stack({f"{names[role].format(layer)}.weight": (size,)})
        for role, (parts, columns, has_bias) in products.items():
            rows = {names[part].format(layer): count for part, count in parts.items()}
            stacks[f"{layer}.{role}"] = Stack(
                {f"{m}.weight": (n, columns) for m, n in rows.items()}
            )
            if has_bias:
                stacks[f"{layer}.{role}_bias"] = Stack({f"{m}.bias": (n,) for m, n in rows.items()})
    return stacks


def _vocabulary_tables(checkpoint: Checkpoint) -> dict[str, str]:
    """The stored names of the embedding and, unless that serves as the head too, of the head.

    As in transformers, a tied pair may be stored under either name, and is untied if both are
    stored and differ.
    """
    tables = _stored_tables(checkpoint)
    if not checkpoint.config.tied_head:
        return tables
    stored = [name for name in tables.values() if name in checkpoint.tensors]
    if len(stored) == 2 and not torch.equal(*(checkpoint.tensors[name].read() for name in stored)):
        return tables
    return {"embedding": stored[0] if stored else tables["embedding"]}


def _stored_tables(checkpoint: Checkpoint) -> dict[str, str]:
    roles = [role for role in ("embedding", "head") if role in checkpoint.names]
    return {role: f"{checkpoint.names[role]}.weight" for role in roles}


def _check_tensors(checkpoint: Checkpoint, stacks: dict[str, Stack]) -> None:
    source, tensors = checkpoint.source, checkpoint.tensors
    expected = {name: shape for stack in stacks.values() for name, shape in stack.parts.items()}
    if missing := [name for name in expected if name not in tensors]:
        raise CheckpointError(f"{source} lacks the tensor {_first_of(missing)}")
    if unused := sorted(tensors.keys() - expected - set(_stored_tables(checkpoint).values())):
        raise CheckpointError(
            f"{source} holds the tensor {_first_of(unused)}, which its config has no place for"
        )
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{source}: {name}: expected shape {list(shape)}, got {list(tensors[name].shape)}"
            )


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _allocate(
    what: str, shapes: dict[str, Shape], device: torch.device, dtype: torch.dtype
) -> dict[str, Tensor]:
    """Views of one block, each aligned to 256 bytes."""
    sizes = [-(-math.prod(shape) * dtype.itemsize // 256) * 256 for shape in shapes.values()]
    with needs_memory(what, device, sum(sizes)):
        if device.type == "cpu":  # numpy asks Linux for huge pages, which speed up streaming.
            block = torch.from_numpy(np.empty(sum(sizes) + 256, np.uint8))
            block = block[-block.data_ptr() % 256 :][: sum(sizes)]
        else:
            block = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    return {
        name: piece.view(dtype)[: math.prod(shape)].view(shape)
        for (name, shape), piece in zip(shapes.items(), block.split(sizes), strict=True)
    }
