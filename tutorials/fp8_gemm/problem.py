"""What every step computes: x @ w.T in bfloat16, for FP8 x and w with blockwise scales.

x is [rows, depth], with a scale for each 128 values of a row: x_scale is [depth / 128, rows].
w is [columns, depth], with a scale for each 128 x 128: w_scale is [columns / 128, depth / 128].
"""

import torch
from torch import Tensor

from tutorials.running import require

FP8 = torch.float8_e4m3fn
CASES = {"4096 x 7168 -> 4096": (4096, 7168, 4096), "8192 x 2048 -> 7168": (8192, 2048, 7168)}
UNIT = "FLOP"


def sizes_of(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> tuple[int, int, int]:
    """Rows, depth and columns. Refuses what the steps do not handle."""
    for name, matrix, tile in (("x", x, 128), ("w", w, 256)):
        if matrix.ndim != 2 or matrix.shape[0] % tile or matrix.shape[1] % 128:
            wanted = f"a matrix of whole {tile} x 128 tiles"
            raise ValueError(f"{name}: expected {wanted}, got {list(matrix.shape)}")
    (rows, depth), columns = x.shape, w.shape[0]
    require("x", x, (rows, depth), FP8)
    require("w", w, (columns, depth), FP8)
    require("x_scale", x_scale, (depth // 128, rows), torch.float32)
    require("w_scale", w_scale, (columns // 128, depth // 128), torch.float32)
    if rows * columns >= 2**31:
        raise ValueError(f"expected a result of under 2^31 elements, got {rows} x {columns}")
    return rows, depth, columns


def make(rows: int, depth: int, columns: int, device: str = "cuda") -> dict[str, Tensor]:
    return {
        "x": torch.randn(rows, depth, device=device).to(FP8),
        "w": torch.randn(columns, depth, device=device).to(FP8),
        "x_scale": 0.5 + torch.rand(depth // 128, rows, device=device),
        "w_scale": 0.5 + torch.rand(columns // 128, depth // 128, device=device),
    }


def reference(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    """In float64."""
    real_x = x.double() * x_scale.T.repeat_interleave(128, 1)
    real_w = w.double() * w_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return real_x @ real_w.T


def work(rows: int, depth: int, columns: int) -> int:
    return 2 * rows * depth * columns
