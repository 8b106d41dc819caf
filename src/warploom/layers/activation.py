"""The forms in which a dense layer takes its x: in FP8, or with a norm that its GEMM has yet to finish."""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.runtime.checks import HALVES
from warploom.runtime.device import gpu

# Up to so many rows, reading the weights is what takes time, so rounding x would lose accuracy for nothing.
MAX_16_BIT_ROWS = 32


def prefers_fp8(rows: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a product over FP8 weights should run on FP8 tensor cores. `rows` counts a step's padding too."""
    return rows > MAX_16_BIT_ROWS and dtype in HALVES and device.type == "cuda" and gpu(device).capability >= 89


def runs_as_gemv(x: Tensor) -> bool:
    """Whether a product of x is a `fused_gemv`."""
    return x.is_cuda and x.shape[0] == 1


class QuantizedActivation(NamedTuple):
    """As `quantize_fp8` gives it by blocks, with the model's dtype, which its product gets."""

    stored: Tensor
    scale: Tensor
    dtype: torch.dtype


class DeferredNorm(NamedTuple):
    """A GEMV applies the norm's `weight` itself. For a GEMM, x has that already, and comes with its `squares`."""

    x: Tensor
    weight: Tensor | None
    squares: Tensor | None
    eps: float


Activation = Tensor | QuantizedActivation | DeferredNorm
