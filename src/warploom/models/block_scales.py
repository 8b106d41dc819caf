"""The scales of matrices stored in blockwise FP8: one for each 128 x 128 values."""

import torch
from torch import Tensor

from warploom.models.stacks import Shape, Stack
from warploom.ops.grouped_gemm.scales import BLOCK, blocks


def scale_name(weight_name: str) -> str:
    """Despite the "inv", real value = stored value x this scale."""
    return f"{weight_name}_scale_inv"


def stored_shape(weight: Shape) -> Shape:
    *experts, rows, columns = weight
    return (*experts, blocks(rows), blocks(columns))


def needs_row_scales(stack: Stack) -> bool:
    """Whether a part starts inside a block of the joined matrix. Each row then gets its own."""
    return any(shape[-2] % BLOCK and shape[-2] != stack.shape[-2] for shape in stack.parts.values())


def loaded_shape(stack: Stack) -> Shape:
    shape = stored_shape(stack.shape)
    return (*stack.shape[:-1], shape[-1]) if needs_row_scales(stack) else shape


def by_row(scale: Tensor, rows: int) -> Tensor:
    return scale.repeat_interleave(BLOCK, -2)[..., :rows, :]


def widen(stored: Tensor, scale: Tensor, out: Tensor) -> None:
    """Fills `out` with the real values, a row of blocks at a time."""
    columns = stored.shape[-1]
    for at, (source, target) in enumerate(
        zip(stored.split(BLOCK, -2), out.split(BLOCK, -2), strict=True)
    ):
        factors = scale[..., at, None, :].repeat_interleave(BLOCK, -1)[..., :columns]
        target.copy_(source.to(torch.float32) * factors)
