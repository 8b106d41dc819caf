"""Checks a checkpoint's tensors against its config, and copies them into a `Decoder`."""

import math

import numpy as np
import torch
from torch import Tensor

from warploom.models import block_scales
from warploom.models.block_scales import scale_name
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.models.sharding import Shard
from warploom.models.stacks import Shape, Stack, plan_stacks, table_names, with_quantization
from warploom.ops.grouped_gemm.weights import INT4, scale_form
from warploom.ops.quantize_weight import quantize_into, stored_dtype
from warploom.runtime.checks import FP8, as_rows
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError, InputError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Form = tuple[Shape, torch.dtype]


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, "auto") and str(dtype).removeprefix("torch.") not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(DTYPES)} or auto, got {dtype!r}")
    return DTYPES.get(str(dtype).removeprefix("torch."))


def load_decoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None,
    quantize: str | None = None, shard: Shard | None = None,
) -> Decoder:  # fmt: skip
    """Every check comes before the first copy. A dtype of None keeps the checkpoint's own.

    `quantize` is a format of `quantize_weight`. No matrix is ever whole on the device unquantised.
    """
    stored = None if quantize is None else stored_dtype("quantize", quantize)
    stacks = plan_stacks(checkpoint)
    _check_tensors(checkpoint, stacks)
    dtype = dtype or _own_dtype(checkpoint, stacks)
    if shard is not None:
        checkpoint, stacks = shard.take(checkpoint, stacks, stored)
    if stored is not None:
        stacks = with_quantization(stacks, stored)
    what = f"the weights of {checkpoint.source}"
    weights = _allocate(what, _forms(stacks, dtype), device)
    with needs_memory(what, device):
        for name, stack in stacks.items():
            if stack.rounded:
                _fill_rounded(checkpoint, stack, weights[name], weights[f"{name}_scale"])
                continue
            _fill(checkpoint, stack, weights[name])
            if stack.dtype == FP8:
                _fill_scales(checkpoint, stack, weights[f"{name}_scale"])
    return Decoder(checkpoint.config, weights)


def move_decoder(decoder: Decoder, device: torch.device) -> Decoder:
    """A copy on another device. The original stays whole, whatever goes wrong."""
    forms = {name: (tuple(w.shape), w.dtype) for name, w in decoder.weights.items()}
    weights = _allocate("the model's weights", forms, device)
    return Decoder(
        decoder.config, {name: w.copy_(decoder.weights[name]) for name, w in weights.items()}
    )


def _own_dtype(checkpoint: Checkpoint, stacks: dict[str, Stack]) -> torch.dtype:
    """That of the first matrix or, if that is FP8, of the embedding."""
    matrix, embedding = (
        checkpoint.tensors[next(iter(stacks[name].parts))].dtype for name in ("0.qkv", "embedding")
    )
    stored = embedding if matrix == FP8 else matrix
    return stored if stored in DTYPES.values() else torch.float32


def _forms(stacks: dict[str, Stack], dtype: torch.dtype) -> dict[str, Form]:
    """Each weight's, followed by that of its scale."""
    forms: dict[str, Form] = {}
    for name, stack in stacks.items():
        *rows, depth = stack.shape
        stored = stack.dtype or dtype
        forms[name] = (*rows, depth // 2 if stored == INT4 else depth), stored
        if stack.rounded:
            forms[f"{name}_scale"] = scale_form(rows, depth, stored)
        elif stored == FP8:
            forms[f"{name}_scale"] = block_scales.loaded_shape(stack), torch.float32
    return forms


def _fill_rounded(checkpoint: Checkpoint, stack: Stack, weight: Tensor, scale: Tensor) -> None:
    heights = [math.prod(shape[:-1]) for shape in stack.parts.values()]
    pieces = (tensor.flatten(0, weight.ndim - 2).split(heights) for tensor in (weight, scale))
    for name, *targets in zip(stack.parts, *pieces, strict=True):
        values = checkpoint.tensors[name].read()
        if values.dtype == FP8:
            stored, values = values, torch.empty(values.shape, dtype=torch.float32)
            block_scales.widen(stored, checkpoint.tensors[scale_name(name)].read(), values)
        quantize_into(as_rows(values), *targets)


def _fill(checkpoint: Checkpoint, stack: Stack, weight: Tensor) -> None:
    pieces = weight.view(-1).split([math.prod(shape) for shape in stack.parts.values()])
    for (name, shape), piece in zip(stack.parts.items(), pieces, strict=True):
        stored, target = checkpoint.tensors[name], piece.view(shape)
        if stored.dtype == FP8 != target.dtype:
            block_scales.widen(stored.read(), checkpoint.tensors[scale_name(name)].read(), target)
        else:
            target.copy_(stored.read())
        if stack.gain != 1:
            target *= stack.gain
        may_overflow = target.dtype == torch.float16 and (
            stored.dtype != torch.float16 or stack.gain != 1
        )
        if may_overflow and any(extreme.isinf() for extreme in target.aminmax()):
            raise CheckpointError(f"{checkpoint.source}: {name} overflows float16")


def _fill_scales(checkpoint: Checkpoint, stack: Stack, scales: Tensor) -> None:
    by_row, pieces = block_scales.needs_row_scales(stack), []
    for name, shape in stack.parts.items():
        scale = checkpoint.tensors[scale_name(name)].read().float()
        pieces.append((block_scales.by_row(scale, shape[-2]) if by_row else scale).flatten())
    scales.view(-1).copy_(torch.cat(pieces))


def _check_tensors(checkpoint: Checkpoint, stacks: dict[str, Stack]) -> None:
    source, tensors = checkpoint.source, checkpoint.tensors
    expected = {name: shape for stack in stacks.values() for name, shape in stack.parts.items()}
    expected |= _expected_scales(checkpoint, stacks)
    if missing := [name for name in expected if name not in tensors]:
        raise CheckpointError(f"{source} lacks the tensor {_first_of(missing)}")
    if unused := sorted(tensors.keys() - expected - set(table_names(checkpoint).values())):
        raise CheckpointError(
            f"{source} holds the tensor {_first_of(unused)}, which its config has no place for"
        )
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise CheckpointError(
                f"{source}: {name}: expected shape {list(shape)}, got {list(tensors[name].shape)}"
            )


def _expected_scales(checkpoint: Checkpoint, stacks: dict[str, Stack]) -> dict[str, Shape]:
    """Every FP8 tensor needs its scale. One that cannot have any is refused."""
    parts = [(name, shape, s) for s in stacks.values() for name, shape in s.parts.items()]
    matrices = {name: shape for name, shape, stack in parts if stack.takes_fp8}
    others = {name for name, _, stack in parts if not stack.takes_fp8}
    others |= {scale_name(name) for name in matrices}
    scales = {}
    for name in (name for name, tensor in checkpoint.tensors.items() if tensor.dtype == FP8):
        stored_as = f"{checkpoint.source}: {name} is stored as F8_E4M3"
        if not checkpoint.blockwise_fp8:
            raise CheckpointError(f"{stored_as}, but no quantization_config says how it is scaled")
        if name in others:
            raise CheckpointError(f"{stored_as}, which only the matrix of a product may be")
        if name in matrices:
            scales[scale_name(name)] = block_scales.stored_shape(matrices[name])
    return scales


def _first_of(names: list[str]) -> str:
    return names[0] + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def _allocate(what: str, forms: dict[str, Form], device: torch.device) -> dict[str, Tensor]:
    """Views of one block, each aligned to 256 bytes."""
    sizes = [-(-math.prod(shape) * dtype.itemsize // 256) * 256 for shape, dtype in forms.values()]
    with needs_memory(what, device, sum(sizes)):
        if device.type == "cpu":  # numpy asks Linux for huge pages, which speed up streaming.
            block = torch.from_numpy(np.empty(sum(sizes) + 256, np.uint8))
            block = block[-block.data_ptr() % 256 :][: sum(sizes)]
        else:
            block = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    return {
        name: piece.view(dtype)[: math.prod(shape)].view(shape)
        for (name, (shape, dtype)), piece in zip(forms.items(), block.split(sizes), strict=True)
    }
