"""gpt-oss's `quant_method: "mxfp4"`: `*_blocks [experts, N, K / 32, 16]`, with an E8M0 byte for each in `*_scales`."""

import torch

from warploom.layers.encoding import Encoding
from warploom.models.checkpoints.quantized import unpacking
from warploom.models.checkpoints.quantized.reading import Reader, Settings, Tensors
from warploom.quant.formats import CHUNK, MXFP4

_BYTES = (torch.uint8,)


def reader(_settings: Settings) -> Reader:
    return _read


def _read(tensors: Tensors) -> None:
    for name in [name.removesuffix("_blocks") for name in tensors.by_name if name.endswith("_blocks")]:
        blocks = tensors.take(f"{name}_blocks", _BYTES, axes=4)
        experts, rows, groups, _ = blocks.shape
        tensors.which_shape(f"{name}_blocks", blocks, [(experts, rows, groups, CHUNK // 2)])
        scale = tensors.take(f"{name}_scales", _BYTES, (experts, rows, groups))
        encoding = Encoding(MXFP4.name, unpacking.nibbles, scale.read, scale.dtype, CHUNK)
        tensors.put(name, (experts, rows, groups * CHUNK), blocks, encoding)
