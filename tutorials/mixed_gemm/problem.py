"""What every step computes: x @ w.T in bfloat16, for 16 rows of x and int4 weights in groups of 128.

w is int32 [columns, depth / 8], with eight codes to a word, low nibble first. scale is [columns, depth / 128].
A weight is (code - 8) * scale.
"""

import torch
from torch import Tensor

from tutorials.running import require

ROWS, GROUP = 16, 128
CASES = {"4096 -> 28672": (4096, 28672), "14336 -> 4096": (14336, 4096)}  # The MLP of Llama-3.1-8B.
UNIT = "B"


def sizes_of(x: Tensor, w: Tensor, scale: Tensor) -> tuple[int, int]:
    """Depth and columns. Refuses what the steps do not handle."""
    if w.ndim != 2 or w.shape[0] % 128 or w.shape[1] % 16:
        raise ValueError(f"w: expected a matrix of whole 128 x 16 tiles of words, got {list(w.shape)}")
    columns, depth = w.shape[0], 8 * w.shape[1]
    require("w", w, (columns, depth // 8), torch.int32)
    require("x", x, (ROWS, depth), torch.bfloat16)
    require("scale", scale, (columns, depth // GROUP), torch.bfloat16)
    if columns * depth >= 2**31:
        raise ValueError(f"w: expected under 2^31 weights, got {columns} x {depth}")
    return depth, columns


def make(depth: int, columns: int, device: str = "cuda") -> dict[str, Tensor]:
    return {
        "x": torch.randn(ROWS, depth, device=device).bfloat16(),
        "w": torch.randint(256, (columns, depth // 2), dtype=torch.uint8, device=device).view(torch.int32),
        "scale": (0.5 + torch.rand(columns, depth // GROUP, device=device)).bfloat16(),
    }


def codes_of(w: Tensor) -> Tensor:
    """uint8 [columns, depth], from 0 to 15."""
    pairs = w.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 2).flatten(1)


def dequantize(w: Tensor, scale: Tensor) -> Tensor:
    """In float32, which is exact."""
    return ((codes_of(w).float() - 8).unflatten(1, (-1, GROUP)) * scale[:, :, None]).flatten(1)


def reference(x: Tensor, w: Tensor, scale: Tensor) -> Tensor:
    """In float64."""
    return x.double() @ dequantize(w, scale).double().T


def work(depth: int, columns: int) -> int:
    """The bytes of the weights and their scales."""
    return columns * (depth // 2 + 2 * depth // GROUP)
