"""Checks a checkpoint's tensors against its family's layers, and copies them into a `Decoder`."""

import copy
import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from warploom.layers.parameter import Parameter, Scope, StoredTensor
from warploom.layers.shard import Part, Shape, Shard
from warploom.models.checkpoints.checkpoint import Checkpoint
from warploom.models.checkpoints.tensor_files import FLOATS, dtype_name
from warploom.models.decoder import Decoder
from warploom.models.repacking import real_rows, repack
from warploom.primitives.integers import cdiv
from warploom.quant import formats, quantize_into
from warploom.quant.formats import INT4_GROUP_SIZES, Format, format_named
from warploom.runtime.device import needs_memory
from warploom.runtime.errors import CheckpointError, InputError

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}

Form = tuple[Shape, torch.dtype]


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype | None:
    if dtype not in (None, "auto") and str(dtype).removeprefix("torch.") not in DTYPES:
        raise InputError(f"dtype: expected one of {', '.join(DTYPES)} or auto, got {dtype!r}")
    return DTYPES.get(str(dtype).removeprefix("torch."))


def resolve_format(quantize: str) -> Format:
    """A format's name, or int4's with a group size, as in "int4-g128"."""
    named = {format.name: format_named("quantize", format.name) for format in formats.FORMATS}
    named |= {f"int4-g{size}": format_named("quantize", "int4", size) for size in INT4_GROUP_SIZES}
    if not isinstance(quantize, str) or quantize not in named:
        raise InputError(f"quantize: expected one of {', '.join(named)}, got {quantize!r}")
    return named[quantize]


def declare(checkpoint: Checkpoint, quantize: str | None = None, shard: Shard | None = None) -> tuple[Decoder, Scope]:
    """A decoder without tensors. It refuses a format or a count of ranks that does not fit."""
    format = None if quantize is None else resolve_format(quantize)
    scope = Scope(checkpoint.source, checkpoint.tensors, shard or Shard(), format)
    return checkpoint.family(checkpoint.config, scope), scope


def load_decoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, quantize: str | None = None,
    shard: Shard | None = None
) -> Decoder:
    """Every check comes before the first copy. A dtype of None keeps the checkpoint's own.

    `quantize` is a name for `resolve_format`. No matrix is ever whole on the device unquantised.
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
            if parameter.layout is None:
                _fill(checkpoint, parameter)
            elif parameter.quantizes:
                _quantize(checkpoint, parameter)
            else:
                repack(parameter, [checkpoint.tensors[name] for name in parameter.parts])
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
    """That of the first block's first matrix or, if that is quantised, of the embedding."""
    first = next(each for each in decoder.parameters if each.is_matrix and each is not decoder.head.weight)
    matrix, embedding = (checkpoint.tensors[next(iter(each.parts))] for each in (first, decoder.embedding.table))
    stored = (embedding if matrix.encoding else matrix).dtype
    return stored if stored in DTYPES.values() else torch.float32


def _forms(parameter: Parameter, dtype: torch.dtype) -> list[Form]:
    """Those of `Parameter.tensors`."""
    if parameter.layout is None:
        return [(parameter.shape, parameter.dtype or dtype)]
    format, (*rows, size_k), scale_shape, orders = parameter.layout
    forms = [((*rows, size_k // format.packing), format.dtype), (scale_shape, format.scale_dtype)]
    return forms if orders is None else [*forms, (tuple(orders.shape), orders.dtype)]


def _real_values(tensor: StoredTensor, part: Part, device: torch.device) -> Iterator[Tensor]:
    """In the order of memory: at once, or in pieces of rows if they must be dequantised."""
    if tensor.encoding:
        yield from real_rows(tensor, part, device)
    else:
        yield tensor.read() if part.cut is None else part.cut.take(tensor.read_for(part.cut))


def _quantize(checkpoint: Checkpoint, matrix: Parameter) -> None:
    assert matrix.format is not None
    targets, row = [tensor.flatten(0, len(matrix.shape) - 2) for tensor in matrix.tensors], 0
    for name, part in matrix.parts.items():
        for values in _real_values(checkpoint.tensors[name], part, matrix.value.device):
            height = math.prod(values.shape[:-1])
            quantize_into(matrix.format, values.flatten(0, -2), *(target[row:row + height] for target in targets))
            row += height
            del values  # Before the next is read.


def _fill(checkpoint: Checkpoint, parameter: Parameter) -> None:
    rest, gain = parameter.value.view(-1), parameter.gain
    for name, part in parameter.parts.items():
        for values in _real_values(checkpoint.tensors[name], part, rest.device):
            target, rest = rest[:values.numel()].view(values.shape), rest[values.numel():]
            target.copy_(values)
            if parameter.offset:
                target += parameter.offset
            if gain != 1:
                target *= gain
            may_overflow = target.dtype == torch.float16 and (values.dtype != torch.float16 or gain != 1)
            if may_overflow and any(extreme.isinf() for extreme in target.aminmax()):
                raise CheckpointError(f"{checkpoint.source}: {name} overflows float16")
            del values  # Before the next is read.


def _check_tensors(checkpoint: Checkpoint, scope: Scope) -> None:
    source, tensors = checkpoint.source, checkpoint.tensors
    expected = {name: part.whole for parameter in scope.parameters for name, part in parameter.parts.items()}
    plain = {name for parameter in scope.parameters if not parameter.is_matrix for name in parameter.parts}
    for name, tensor in tensors.items():
        if tensor.encoding and name in plain:
            stored_as = f"{source}: {name} is stored as {tensor.encoding.name}"
            raise CheckpointError(f"{stored_as}, which only the matrix of a product may be")
        if not tensor.encoding and tensor.dtype not in FLOATS:
            stored_as = f"{source}: {name} is stored as {dtype_name(tensor.dtype)}"
            raise CheckpointError(f"{stored_as}, but no quantization_config says how to read it")
    if missing := [name for name in expected if name not in tensors]:
        raise CheckpointError(f"{source} lacks the tensor {_first_of(missing)}")
    extra = tensors.keys() - expected - scope.optional
    if unused := sorted(name for name in extra if not _is_empty_bias(checkpoint, name)):
        raise CheckpointError(f"{source} holds the tensor {_first_of(unused)}, which its config has no place for")
    for name, shape in expected.items():
        if tensors[name].shape != shape:
            raise CheckpointError(f"{source}: {name}: expected shape {list(shape)}, got {list(tensors[name].shape)}")


def _is_empty_bias(checkpoint: Checkpoint, name: str) -> bool:
    """AutoGPTQ stores zeros for a quantised module that has no bias."""
    module, _, kind = name.rpartition(".")
    weight = checkpoint.tensors.get(f"{module}.weight")
    return kind == "bias" and bool(weight and weight.encoding) and not checkpoint.tensors[name].read().any()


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
        parameter.value, *others = (next(pieces).view(dtype)[:math.prod(shape)].view(shape) for shape, dtype in each)
        parameter.scale, parameter.orders = (*others, None, None)[:2]
