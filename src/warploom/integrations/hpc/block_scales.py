"""HPC-Ops' padded layouts of blockwise scales, converted on the device.

Its `x_scale` is transposed, `[K / 128, columns]`. The groups' rows lie side by side there, each group padded to whole
tiles, and `num_seq_per_group_avg` chooses the tile.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from warploom.integrations.hpc.layouts import locate_rows
from warploom.quant.formats import blocks
from warploom.runtime.checks import FP8, INDICES, check_tensor
from warploom.runtime.errors import InputError

# The tile for a hint up to each bound. Beyond the last it is the widest.
_TILES = ((8, 8), (16, 16), (32, 32), (48, 48), (64, 64), (96, 48), (128, 32), (144, 48))
_WIDEST_TILE = 64


def tile_for(hint: int) -> int:
    if not (isinstance(hint, int | float) and 0 <= hint < math.inf):
        raise InputError(f"num_seq_per_group_avg: expected a number from 0, got {hint!r}")
    for bound, tile in _TILES:
        if hint <= bound:
            return tile
    return _WIDEST_TILE


def check_groups(seqlens: Tensor, cu_seqlens: Tensor, device: torch.device) -> None:
    check_tensor("seqlens", seqlens, ("groups",), INDICES, device)
    if seqlens.shape[0] == 0:
        raise InputError("seqlens: expected at least one group, got none")
    check_tensor("cu_seqlens", cu_seqlens, (seqlens.shape[0] + 1,), INDICES, device)


def pad_row_scales(scale: Tensor, seqlens: Tensor, cu_seqlens: Tensor, tile: int, out: Tensor) -> Tensor:
    """`[M, K / 128]` to HPC-Ops' layout, in `out`. The padding holds zeros."""
    starts = _group_starts("output", seqlens, tile, out.shape[1])
    if scale.shape[0] == 0:
        return out.zero_()
    group, place = locate_rows(starts, out.shape[1])
    is_row = place < seqlens[group]
    return out.copy_(scale[(cu_seqlens[group] + place) * is_row].T.where(is_row, 0.0))


def unpad_row_scales(scale: Tensor, seqlens: Tensor, cu_seqlens: Tensor, tile: int, rows: int) -> Tensor:
    """The reverse of `pad_row_scales`. A row whose column lies past the end gets NaN."""
    width = scale.shape[1]
    starts = _group_starts("x_scale", seqlens, tile, width)
    group, place = locate_rows(cu_seqlens, rows)
    column = (starts[group] + place).clamp(0, width)
    return pad(scale, (0, 1), value=math.nan).T.index_select(0, column)


def unpad_weight_scales(name: str, scale: Tensor, owner: str, weight: Tensor) -> Tensor:
    """A view without the columns that pad `[E, N / 128, K / 128]` to a multiple of four."""
    check_tensor(owner, weight, ("E", "N", "K"), FP8)
    experts, height, depth = weight.shape
    check_tensor(name, scale, (experts, blocks(height), "padded K / 128"), torch.float32)
    if scale.shape[2] < blocks(depth):
        raise InputError(f"{name}: expected {blocks(depth)} columns or more, got {list(scale.shape)}")
    return scale[..., :blocks(depth)]


def _group_starts(name: str, seqlens: Tensor, tile: int, width: int) -> Tensor:
    """Each group's first column, and the last one's end. The CPU checks that they fit `width`."""
    starts = pad(((seqlens + (tile - 1)) // tile * tile).cumsum(0), (1, 0))
    if seqlens.is_cpu and not torch.compiler.is_compiling():
        needed = int(((starts[:-1] + seqlens) * (seqlens > 0)).max())
        if needed > width:
            raise InputError(
                f"{name}: expected {needed} columns or more, since num_seq_per_group_avg pads "
                f"each group to a multiple of {tile}, got {width}"
            )
    return starts
