"""compressed-tensors: an FP8 or int8 `weight`, or `weight_packed [N, K * bits / 32]`, beside `weight_scale`.

Packed integers are stored plus 2 ** (bits - 1), and so are their zero points, which are packed along N. MXFP4 has two
weights in a byte.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.encoding import Encoding, Unpack
from warploom.layers.parameter import StoredTensor
from warploom.layers.shard import Shape
from warploom.models.checkpoints.quantized import unpacking
from warploom.models.checkpoints.quantized.reading import (
    INTEGERS,
    WORDS,
    Reader,
    Settings,
    Tensors,
    by_row,
    scale_shapes,
)
from warploom.models.checkpoints.tensor_files import FLOATS
from warploom.primitives.integers import cdiv
from warploom.quant.formats import BLOCK, CHUNK
from warploom.runtime.checks import FP8

_FORMATS = (
    "pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp4-pack-quantized", "mixed-precision",
    "dense", None
)
_NAMES = {("int", 4): "int4", ("int", 8): "int8", ("float", 8): "fp8", ("float", 4): "mxfp4"}
_STRATEGIES = {
    "int4": ("group", "channel", "tensor"), "int8": ("group", "channel", "tensor"),
    "fp8": ("channel", "tensor", "block"), "mxfp4": ("group",)
}
_BYTES = {FP8: "fp8", torch.int8: "int8"}


class _Scheme(NamedTuple):
    name: str
    strategy: str
    group_size: int | None
    symmetric: bool
    act_order: bool


def reader(settings: Settings) -> Reader:
    """A module's tensors tell which of the `config_groups` it is in."""
    settings.one_of("format", *_FORMATS)
    settings.forbid("transform_config", "moe_sparsity_config")
    (settings / "sparsity_config").one_of("format", "dense", None)
    groups = settings / "config_groups"
    for name in groups.values:
        (groups / name).one_of("format", *_FORMATS)
    weights = (groups / name / "weights" for name in groups.values)
    return functools.partial(_read, [_scheme(each) for each in weights if each.values])


def _scheme(weights: Settings) -> _Scheme:
    kind, bits = weights.one_of("type", "int", "float", None) or "int", weights.one_of("num_bits", 4, 8)
    name, group_size = _NAMES[kind, bits], None
    if (strategy := weights.values.get("strategy")) not in _STRATEGIES[name]:
        raise weights.refusal("strategy", f"with {name}, {' or '.join(_STRATEGIES[name])}")
    if strategy == "group":
        group_size = weights.one_of("group_size", CHUNK) if name == "mxfp4" else weights.group_size(bits)
    elif strategy == "block":
        group_size = weights.one_of("block_structure", [BLOCK, BLOCK])[1]
    weights.forbid("dynamic")
    symmetric = weights.is_symmetric("symmetric", name)
    act_order = weights.one_of("actorder", "group", "dynamic", "weight", "static", True, False, None)
    return _Scheme(
        name, strategy, group_size, symmetric, strategy == "group" and act_order in ("group", "dynamic", True)
    )


def _read(schemes: list[_Scheme], tensors: Tensors) -> None:
    for module in tensors.modules("weight_packed", "weight_scale"):
        _read_matrix(schemes, tensors, f"{module}weight")
    for name, tensor in list(tensors.by_name.items()):
        if tensor.dtype in _BYTES and name.endswith(".weight") and tensor.encoding is None:
            tensors.take(f"{name}_scale", FLOATS)  # It is missing.


def _read_matrix(schemes: list[_Scheme], tensors: Tensors, name: str) -> None:
    stored, shape, element, unpack = _take_weights(tensors, name)
    choices = [
        (scheme, form) for scheme in schemes if scheme.name == element
        for form in scale_shapes(shape, scheme.strategy, scheme.group_size)
    ]
    if not choices:
        raise tensors.error(name, f"it is stored as {element}, which none of the config_groups has")
    scale = tensors.take(
        f"{name}_scale", (torch.uint8,) if element == "mxfp4" else FLOATS, *(form for _, form in choices)
    )
    fitting = [scheme for scheme, form in choices if form == scale.shape]
    strategy, group_size = fitting[0].strategy, fitting[0].group_size

    zero = g_idx = None
    if f"{name}_zero_point" in tensors.by_name or not any(scheme.symmetric for scheme in fitting):
        zero = _take_zero_points(tensors, f"{name}_zero_point", element, scale.shape)
    if element in ("int4", "int8") and len(shape) == 2:
        g_idx = tensors.take_g_idx(f"{name}_g_idx", shape[1], group_size, all(scheme.act_order for scheme in fitting))
    encoding = Encoding(
        element, lambda stored, rows, device: unpack(stored, rows, device)[:, :shape[-1]],
        lambda: by_row(scale.read(), shape, strategy), scale.dtype, group_size,
        None if zero is None else lambda: by_row(zero(), shape, strategy), g_idx
    )
    tensors.put(name, shape, stored, encoding)


def _take_weights(tensors: Tensors, name: str) -> tuple[StoredTensor, Shape, str, Unpack]:
    """The tensor, the matrix's shape, the name of its elements, and what unpacks them."""
    is_packed = f"{name}_packed" in tensors.by_name or name not in tensors.by_name
    stored_name = f"{name}_packed" if is_packed else name
    stored = tensors.take(stored_name, (*WORDS, torch.uint8) if is_packed else _BYTES)
    if len(stored.shape) not in (2, 3) or 0 in stored.shape:
        raise tensors.error(stored_name, f"expected a matrix, got shape {list(stored.shape)}")
    *rows, width = stored.shape
    if not is_packed:
        return stored, stored.shape, _BYTES[stored.dtype], unpacking.as_bytes
    if stored.dtype == torch.uint8:
        if 2 * width % CHUNK:
            raise tensors.error(stored_name, f"expected whole groups of {CHUNK} weights, got {2 * width}")
        return stored, (*rows, 2 * width), "mxfp4", unpacking.nibbles
    shape = tuple(tensors.take(f"{name}_shape", INTEGERS, (len(stored.shape),)).read().tolist())
    if tensors.which_shape(stored_name, stored, [(*shape[:-1], cdiv(shape[-1] * bits, 32)) for bits in (4, 8)]):
        return stored, shape, "int8", unpacking.biased_bytes
    return stored, shape, "int4", unpacking.nibbles


def _take_zero_points(tensors: Tensors, name: str, element: str, shape: Shape) -> Callable[[], Tensor] | None:
    """In the scales' `shape`. Early versions stored them unpacked, and also for symmetric weights."""
    if element != "int4":
        if tensors.by_name.pop(name).read().float().any():
            raise tensors.error(name, f"{element} weights with zero points are not supported")
        return None
    if len(shape) < 2 or (name in tensors.by_name and tensors.by_name[name].dtype == torch.int8):
        signed = tensors.take(name, (torch.int8,), shape).read()
        if signed.min() < -8 or signed.max() > 7:
            raise tensors.error(name, "expected zero points from -8 to 7")
        return (lambda: (signed + 8).to(torch.uint8)) if signed.any() else None
    *experts, rows, groups = shape
    packed = tensors.take(name, WORDS, (*experts, cdiv(rows, 8), groups))
    return lambda: unpacking.split_rows(packed.read(), 4)[..., :rows, :]
