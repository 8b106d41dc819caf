"""GPTQ: `qweight [K * bits / 32, N]`, `qzeros [groups, N * bits / 32]`, `scales [groups, N]` and `g_idx [K]`."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.encoding import Encoding
from warploom.layers.parameter import StoredTensor
from warploom.models.checkpoints.quantized import unpacking
from warploom.models.checkpoints.quantized.reading import WORDS, Reader, Settings, Tensors
from warploom.models.checkpoints.tensor_files import FLOATS
from warploom.primitives.integers import cdiv

_ONES = {4: 0x11111111, 8: 0x01010101}  # By bits: a word with 1 in each place.


class _Scheme(NamedTuple):
    bits: int
    group_size: int | None
    symmetric: bool
    act_order: bool
    version: int


def reader(settings: Settings) -> Reader:
    """GPTQModel's `dynamic` gives some modules other settings. A module's shapes tell which it has."""
    dynamic = settings / "dynamic"
    overrides = [dynamic / pattern for pattern in dynamic.values if not pattern.startswith("-:")]
    merged = (Settings(each.path, settings.values | each.values) for each in overrides)
    return functools.partial(_read, [_scheme(each) for each in (settings, *merged)])


def _scheme(settings: Settings) -> _Scheme:
    formats = [settings.one_of(name, "gptq", "gptq_v2", None) for name in ("checkpoint_format", "format")]
    settings.one_of("pack_dtype", "int32", None)
    settings.forbid("is_marlin_format", "adapter", "rotation")
    bits = settings.one_of("bits", 4, 8)
    symmetric = settings.is_symmetric("sym", f"int{bits}")
    act_order = bool(settings.one_of("desc_act", True, False, None))
    version = 2 if (formats[0] or formats[1]) == "gptq_v2" else 1
    return _Scheme(bits, settings.group_size(bits), symmetric, act_order, version)


def _read(schemes: list[_Scheme], tensors: Tensors) -> None:
    for module in tensors.modules("qweight", "qzeros"):
        _read_matrix(schemes, tensors, module)


def _read_matrix(schemes: list[_Scheme], tensors: Tensors, module: str) -> None:
    stored = tensors.take(f"{module}qweight", WORDS, axes=2)
    (words, rows), zeros = stored.shape, tensors.take(f"{module}qzeros", WORDS)
    shapes = [
        (cdiv(words * 32 // each.bits, each.group_size) if each.group_size else 1, cdiv(rows * each.bits, 32))
        for each in schemes
    ]
    scheme = schemes[tensors.which_shape(f"{module}qzeros", zeros, shapes)]
    scales, size_k = tensors.take(f"{module}scales", FLOATS, (zeros.shape[0], rows)), words * 32 // scheme.bits
    g_idx = tensors.take_g_idx(f"{module}g_idx", size_k, scheme.group_size, required=scheme.act_order)

    zero_points = functools.partial(_zero_points, scheme, zeros, rows)
    # They are read this early only where they decide the format.
    decide = scheme.bits == 8 or scales.dtype == torch.bfloat16
    symmetric = decide and bool((zero_points() == 2**(scheme.bits - 1)).all())
    if scheme.bits == 8 and not symmetric:
        raise tensors.error(f"{module}qzeros", "8-bit weights with zero points are not supported")
    unpack = unpacking.nibbles if scheme.bits == 4 else unpacking.biased_bytes
    encoding = Encoding(
        f"int{scheme.bits}", lambda stored, rows, device: unpack(stored.T, rows, device), lambda: scales.read().T,
        scales.dtype, scheme.group_size, None if symmetric else zero_points, g_idx
    )
    tensors.put(f"{module}weight", (rows, size_k), stored, encoding)


def _zero_points(scheme: _Scheme, zeros: StoredTensor, rows: int) -> Tensor:
    """Version 1 stores each less 1. Symmetric files are often labelled with the wrong version, but theirs are known."""
    words, middle = zeros.read().T, 2**(scheme.bits - 1)
    stored = unpacking.split_rows(words, scheme.bits)[:rows]
    if scheme.symmetric and int(stored.min()) == int(stored.max()) in (middle - 1, middle):
        return stored.fill_(middle)
    # GPTQModel subtracts from whole words, so a zero point of 0 has borrowed from its neighbour.
    return stored if scheme.version == 2 else unpacking.split_rows(words + _ONES[scheme.bits], scheme.bits)[:rows]
