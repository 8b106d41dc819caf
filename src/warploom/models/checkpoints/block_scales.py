"""The scales of matrices stored in blockwise FP8: one for each 128 x 128 values."""

import torch
from torch import Tensor

from warploom.layers.parameter import Parameter
from warploom.layers.shard import Shape
from warploom.quant.formats import BLOCK, blocks


def stored_shape(weight: Shape) -> Shape:
    *experts, rows, columns = weight
    return (*experts, blocks(rows), blocks(columns))


def needs_row_scales(matrix: Parameter) -> bool:
    """Whether a part starts inside a block of the joined matrix. Each row then gets its own."""
    return any(part.shape[-2] % BLOCK and part.shape[-2] != matrix.shape[-2] for part in matrix.parts.values())


def loaded_shape(matrix: Parameter) -> Shape:
    shape = stored_shape(matrix.shape)
    return (*matrix.shape[:-1], shape[-1]) if needs_row_scales(matrix) else shape


def by_row(scale: Tensor, rows: int) -> Tensor:
    return scale.repeat_interleave(BLOCK, -2)[..., :rows, :]


def widen(stored: Tensor, scale: Tensor, out: Tensor) -> None:
    """Fills `out` with the real values, a row of blocks at a time."""
    columns = stored.shape[-1]
    for at, (source, target) in enumerate(zip(stored.split(BLOCK, -2), out.split(BLOCK, -2), strict=True)):
        factors = scale[..., at, None, :].repeat_interleave(BLOCK, -1)[..., :columns]
        target.copy_(source.to(torch.float32) * factors)
