"""AWQ's GEMM layout: `qweight [K, N / 8]`, `qzeros [groups, N / 8]` and `scales [groups, N]`."""

import functools

import torch
from torch import Tensor

from warploom.layers.encoding import Encoding
from warploom.models.checkpoints.quantized.reading import WORDS, Reader, Settings, Tensors
from warploom.models.checkpoints.quantized.unpacking import on_device, split_rows
from warploom.models.checkpoints.tensor_files import FLOATS
from warploom.primitives.integers import cdiv

_PLACES = (0, 4, 1, 5, 2, 6, 3, 7)  # The nibble of each of a word's 8 outputs.


def reader(settings: Settings) -> Reader:
    settings.one_of("bits", 4)
    settings.one_of("zero_point", True, None)
    for name in ("version", "format", "checkpoint_format"):
        settings.one_of(name, "gemm", None)
    if settings.values.get("backend") == "llm-awq":
        raise settings.refusal("backend", "AutoAWQ's layout")
    return functools.partial(_read, settings.group_size(4))


def _read(group_size: int | None, tensors: Tensors) -> None:
    for module in tensors.modules("qweight", "qzeros"):
        _read_matrix(group_size, tensors, module)


def _read_matrix(group_size: int | None, tensors: Tensors, module: str) -> None:
    stored = tensors.take(f"{module}qweight", WORDS, axes=2)
    size_k, words = stored.shape
    groups = cdiv(size_k, group_size or size_k)
    scales = tensors.take(f"{module}scales", FLOATS, (groups, 8 * words))
    zeros = tensors.take(f"{module}qzeros", WORDS, (groups, words))
    encoding = Encoding(
        "int4", _unpack, lambda: scales.read().T, scales.dtype, group_size,
        lambda: split_rows(zeros.read().T, 4, _PLACES)
    )
    tensors.put(f"{module}weight", (8 * words, size_k), stored, encoding)


def _unpack(stored: Tensor, rows: slice | Tensor, device: torch.device) -> Tensor:
    assert isinstance(rows, slice)  # Only act order picks single rows.
    words = on_device(stored.T[rows.start // 8:cdiv(rows.stop, 8)], device)
    return split_rows(words, 4, _PLACES)[rows.start % 8:][:rows.stop - rows.start]
