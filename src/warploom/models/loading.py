"""Checks a checkpoint's tensors against its family's layers, and copies them into a `Decoder`."""

import copy
import math

import numpy as np
import torch
from torch import Tensor

from warploom.layers.parameter import Parameter, Part, Scope, StoredTensor, scale_name
from warploom.layers.shard import Cut, Shape, Shard
from warploom.models.checkpoints import block_scales
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.decoder import Decoder
from warploom.primitives.integers import cdiv
from warploom.quant import quantize_into
from warploom.quant.formats import BLOCK, blocks, format_named
from warploom.runtime.checks import FP8, as_rows
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError, InputError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Form = tuple[Shape, torch.dtype]


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, "auto") and str(dtype).removeprefix("torch.") not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(DTYPES)} or auto, got {dtype!r}")
    return DTYPES.get(str(dtype).removeprefix("torch."))


def declare(checkpoint: Checkpoint, quantize: str | None = None, shard: Shard | None = None) -> tuple[Decoder, Scope]:
    """A decoder without tensors. It refuses a format or a count of ranks that does not fit."""
    format = None if quantize is None else format_named("quantize", quantize)
    scope = Scope(checkpoint.source, checkpoint.tensors, shard or Shard(), format)
    return checkpoint.family(checkpoint.config, scope), scope


def load_decoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, quantize: str | None = None,
    shard: Shard | None = None
) -> Decoder:
    """Every check comes before the first copy. A dtype of None keeps the checkpoint's own.

    `quantize` is a format of `quantize_weight`. No matrix is ever whole on the device unquantised.
    """
    decoder, scope = declare(checkpoint, quantize)
    _check_tensors(checkpoint, scope)
    dtype = dtype or _own_dtype(checkpoint, decoder)
    if shard is not None:
        decoder = declare(checkpoint, quantize, shard)[0]
    what = f"the weights of {checkpoint.source}"
    _allocate(what, {parameter: _forms(parameter, dtype) for parameter in decoder.parameters}, device)
    with needs_memory(what, device):
        for parameter in decoder.parameters:
            (_quantize if parameter.quantizes else _fill)(checkpoint, parameter)
    return decoder


def move_decoder(decoder: Decoder, device: torch.device) -> Decoder:
    """A copy on another device. The original stays whole, whatever goes wrong."""
    copies = {parameter: copy.copy(parameter) for parameter in decoder.parameters}
    _allocate(
        "the model's weights", {new: [(tuple(t.shape), t.dtype) for t in old.tensors]
                                for old, new in copies.items()}, device
    )
    for old, new in copies.items():
        for source, target in zip(old.tensors, new.tensors, strict=True):
            target.copy_(source)
    return copy.deepcopy(decoder, {id(old): new for old, new in copies.items()})


def _own_dtype(checkpoint: Checkpoint, decoder: Decoder) -> torch.dtype:
    """That of the first block's first matrix or, if that is FP8, of the embedding."""
    first = next(each for each in decoder.parameters if each.is_matrix and each is not decoder.head.weight)
    matrix, embedding = (checkpoint.tensors[next(iter(each.parts))].dtype for each in (first, decoder.embedding.table))
    stored = embedding if matrix == FP8 else matrix
    return stored if stored in DTYPES.values() else torch.float32


def _forms(parameter: Parameter, dtype: torch.dtype) -> list[Form]:
    """That of its value, followed by that of its scale."""
    (*rows, size_k), format = parameter.shape, parameter.format
    if format is None:
        return [(parameter.shape, parameter.dtype or dtype)]
    scale = format.scale_shape(rows, size_k) if parameter.quantizes else block_scales.loaded_shape(parameter)
    return [((*rows, size_k // format.packing), format.dtype), (scale, format.scale_dtype)]


def _read(tensor: StoredTensor, cut: Cut | None) -> Tensor:
    if cut is None:
        return tensor.read()
    whole = (tensor.mapped or tensor.read)()
    pieces = [whole.narrow(cut.axis, span.start, len(span)) for span in cut.spans]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces, cut.axis)


def _read_scale(checkpoint: Checkpoint, name: str, part: Part) -> Tensor:
    cut = part.cut
    if cut is not None and len(part.whole) == 2:  # Otherwise it runs between experts.
        cut = Cut(cut.axis, tuple(range(span.start // BLOCK, blocks(span.stop)) for span in cut.spans))
    return _read(checkpoint.tensors[scale_name(name)], cut)


def _quantize(checkpoint: Checkpoint, matrix: Parameter) -> None:
    assert matrix.format is not None
    heights = [math.prod(part.shape[:-1]) for part in matrix.parts.values()]
    pieces = (tensor.flatten(0, len(matrix.shape) - 2).split(heights) for tensor in matrix.tensors)
    for (name, part), *targets in zip(matrix.parts.items(), *pieces, strict=True):
        values = _read(checkpoint.tensors[name], part.cut)
        if values.dtype == FP8:
            stored, values = values, torch.empty(values.shape, dtype=torch.float32)
            block_scales.widen(stored, _read_scale(checkpoint, name, part), values)
        quantize_into(matrix.format, as_rows(values), *targets)


def _fill(checkpoint: Checkpoint, parameter: Parameter) -> None:
    parts, gain = parameter.parts, parameter.gain
    pieces = parameter.value.view(-1).split([math.prod(part.shape) for part in parts.values()])
    for (name, part), piece in zip(parts.items(), pieces, strict=True):
        stored, target = _read(checkpoint.tensors[name], part.cut), piece.view(part.shape)
        if stored.dtype == FP8 != target.dtype:
            block_scales.widen(stored, _read_scale(checkpoint, name, part), target)
        else:
            target.copy_(stored)
        if gain != 1:
            target *= gain
        may_overflow = target.dtype == torch.float16 and (stored.dtype != torch.float16 or gain != 1)
        if may_overflow and any(extreme.isinf() for extreme in target.aminmax()):
            raise CheckpointError(f"{checkpoint.source}: {name} overflows float16")
        del stored  # Before the next is read.
    if parameter.scale is not None:
        by_row, scales = block_scales.needs_row_scales(parameter), []
        for name, part in parts.items():
            scale = _read_scale(checkpoint, name, part).float()
            scales.append((block_scales.by_row(scale, part.shape[-2]) if by_row else scale).flatten())
        parameter.scale.view(-1).copy_(torch.cat(scales))


def _check_tensors(checkpoint: Checkpoint, scope: Scope) -> None:
    source, tensors = checkpoint.source, checkpoint.tensors
    expected = {name: part.whole for parameter in scope.parameters for name, part in parameter.parts.items()}
    expected |= _expected_scales(checkpoint, scope.parameters)
    if missing := [name for name in expected if name not in tensors]:
        raise CheckpointError(f"{source} lacks the tensor {_first_of(missing)}")
    if unused := sorted(tensors.keys() - expected - scope.optional):
        raise CheckpointError(f"{source} holds the tensor {_first_of(unused)}, which its config has no place for")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise CheckpointError(f"{source}: {name}: expected shape {list(shape)}, got {list(tensors[name].shape)}")


def _expected_scales(checkpoint: Checkpoint, parameters: list[Parameter]) -> dict[str, Shape]:
    """Every FP8 tensor needs its scale. One that cannot have any is refused."""
    matrices = {name: part.whole for each in parameters if each.is_matrix for name, part in each.parts.items()}
    others = {name for each in parameters if not each.is_matrix for name in each.parts}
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


def _allocate(what: str, forms: dict[Parameter, list[Form]], device: torch.device) -> None:
    """Gives the parameters views of one block, each aligned to 256 bytes."""
    sizes = [cdiv(math.prod(shape) * dtype.itemsize, 256) * 256 for each in forms.values() for shape, dtype in each]
    with needs_memory(what, device, sum(sizes)):
        if device.type == "cpu":  # numpy asks Linux for huge pages, which speed up streaming.
            block = torch.from_numpy(np.empty(sum(sizes) + 256, np.uint8))
            block = block[-block.data_ptr() % 256:][:sum(sizes)]
        else:
            block = torch.empty(sum(sizes), dtype=torch.uint8, device=device)
    pieces = iter(block.split(sizes))
    for parameter, each in forms.items():
        parameter.value, *scale = (next(pieces).view(dtype)[:math.prod(shape)].view(shape) for shape, dtype in each)
        parameter.scale = scale[0] if scale else None
