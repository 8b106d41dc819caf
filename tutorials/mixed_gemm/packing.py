"""What steps 2 to 4 share: the weights' offline order, the PTX that unpacks it, and the number of splits."""

import torch
import triton.language as tl
from torch import Tensor

from tutorials.mixed_gemm import problem
from tutorials.running import require

ROWS, GROUP = tl.constexpr(problem.ROWS), tl.constexpr(problem.GROUP)
TILE = tl.constexpr(64)  # Columns of the result: the height of a wgmma.

# $4 holds two int16, and $i gets nibble i of both as a pair of bfloat16. 0x4300 is 128 and 0x4308 is 136.
_NIBBLE = "shr.b32 t, $4, {shift}; lop3.b32 t, t, 0x000F000F, 0x43004300, 0xEA; sub.rn.bf16x2 ${i}, t, bias;"
_NIBBLES = "".join(_NIBBLE.format(i=i, shift=4 * i) for i in range(4))
UNPACK = tl.constexpr("{.reg .b32 t, bias; mov.b32 bias, 0x43084308;" + _NIBBLES + "}")


def repack(x: Tensor, w: Tensor, scale: Tensor) -> dict[str, Tensor]:
    """A step's arguments. Nibble i of `w[tile, group, column, j]` is weight 32 i + j of that column's group."""
    depth, columns = problem.sizes_of(x, w, scale)
    tiles, groups = columns // 64, depth // 128
    codes = problem.codes_of(w).view(tiles, 64, groups, 4, 32).transpose(1, 2)
    a, b, c, d = codes.to(torch.int16).unbind(3)
    w = (a | b << 4 | c << 8 | d << 12).contiguous()
    scale = scale.view(tiles, 64, groups).transpose(1, 2).contiguous()
    # This launch comes last: step 4 reads w and scale while the launch before it may still run.
    counters = torch.zeros(tiles, dtype=torch.int32, device=w.device)
    return {"x": x, "w": w, "scale": scale, "counters": counters}


def sizes_of(x: Tensor, w: Tensor, scale: Tensor, counters: Tensor) -> tuple[int, int]:
    """Tiles and groups. Refuses what `repack` cannot have made."""
    if w.ndim != 4 or w.shape[0] % 2:
        raise ValueError(f"w: expected what `repack` makes, with an even number of tiles, got {list(w.shape)}")
    tiles, groups = w.shape[:2]
    require("w", w, (tiles, groups, 64, 32), torch.int16)
    require("x", x, (problem.ROWS, groups * problem.GROUP), torch.bfloat16)
    require("scale", scale, (tiles, groups, 64), torch.bfloat16)
    require("counters", counters, (tiles,), torch.int32)
    return tiles, groups


def count_splits(groups: int, most: int) -> int:
    """The largest number of equal parts of the depth, up to `most` and to 16."""
    return max((splits for splits in range(1, min(most, 16) + 1) if groups % splits == 0), default=1)
