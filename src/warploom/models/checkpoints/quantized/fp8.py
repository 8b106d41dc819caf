"""`quant_method: "fp8"`: an FP8 `weight`, with a scale for each block of 128 x 128 or for all of it."""

import functools

from warploom.layers.encoding import Encoding
from warploom.models.checkpoints.quantized import unpacking
from warploom.models.checkpoints.quantized.reading import Reader, Settings, Tensors, by_row, scale_shapes
from warploom.models.checkpoints.tensor_files import FLOATS
from warploom.quant.formats import BLOCK, E4M3


def reader(settings: Settings) -> Reader:
    settings.one_of("fmt", "e4m3", None)
    settings.one_of("activation_scheme", "dynamic", "static", None)
    settings.one_of("scale_fmt", "float", "ue8m0", None)  # DeepSeek-V3.1's are powers of two, stored as floats.
    settings.one_of("expert_dtype", "fp8", None)
    return functools.partial(_read, "block" if settings.one_of("weight_block_size", [BLOCK, BLOCK], None) else "tensor")


def _read(strategy: str, tensors: Tensors) -> None:
    for name, tensor in list(tensors.by_name.items()):
        if tensor.dtype == E4M3.dtype and len(tensor.shape) in (2, 3) and name in tensors.by_name:
            _read_matrix(strategy, tensors, name)


def _read_matrix(strategy: str, tensors: Tensors, name: str) -> None:
    stored = tensors.by_name.pop(name)
    # Despite the "inv", real value = stored value x scale under either name.
    is_inv = strategy == "block" or f"{name}_scale_inv" in tensors.by_name
    scale = tensors.take(f"{name}_scale{'_inv' * is_inv}", FLOATS, *scale_shapes(stored.shape, strategy))
    encoding = Encoding(
        E4M3.name, unpacking.as_bytes, lambda: by_row(scale.read(), stored.shape, strategy), scale.dtype,
        BLOCK if strategy == "block" else None
    )
    tensors.put(name, stored.shape, stored, encoding)
