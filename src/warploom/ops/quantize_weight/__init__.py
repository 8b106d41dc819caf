"""Rounding a weight matrix to 8 or 4 bits. It runs once a weight, so it is plain PyTorch."""

from typing import Literal

import torch
from torch import Tensor

from warploom.ops.grouped_gemm.weights import INT4, INT8, PACK, QuantizedWeight, scale_form
from warploom.ops.quantize_weight.rounding import round_rows
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FLOATS, FP8, as_rows, check_tensor
from warploom.runtime.errors import InputError

FORMATS = {"fp8": FP8, "int8": INT8, "int4": INT4}

# Weights rounded at once. Their float32 copies fit a CPU's cache, and hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**23


@forward_only
def quantize_weight(weight: Tensor, format: Literal["fp8", "int8", "int4"]) -> QuantizedWeight:
    """A weight for `linear`, `grouped_gemm` and `fused_moe`, on the same device.

    A row that holds NaN or an infinity gives results that are not finite, as it did before.

    Args:
        weight: `[..., N, K]`, a float.
        format: "fp8" and "int8" have a scale for each row, which keeps its largest weight. "int4"
            has a scale and an offset for each 32 weights of a row, fitted to them by least
            squares. It needs a K that is a multiple of 32.
    """
    check_tensor("weight", weight, ("...", "N", "K"), FLOATS)
    dtype, (*rows, depth) = stored_dtype("format", format), weight.shape
    if dtype == INT4 and depth % PACK:
        raise InputError(f"weight: expected a K that is a multiple of {PACK} for int4, got {depth}")
    shape, scale_dtype = scale_form(rows, depth, dtype)
    stored = weight.new_empty((*rows, depth // 2 if dtype == INT4 else depth), dtype=dtype)
    scale = weight.new_ones(shape, dtype=scale_dtype)
    quantize_into(as_rows(weight), as_rows(stored), scale.flatten(0, len(rows) - 1))
    return QuantizedWeight(stored, scale)


def stored_dtype(name: str, format: str) -> torch.dtype:
    if not isinstance(format, str) or format not in FORMATS:
        raise InputError(f"{name}: expected one of {', '.join(FORMATS)}, got {format!r}")
    return FORMATS[format]


@torch.no_grad()
def quantize_into(rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    """Fills `stored` and `scale`. `rows [N, K]` may lie on another device: it moves in chunks."""
    if rows.numel():
        step = max((_CPU_CHUNK if stored.is_cpu else _GPU_CHUNK) // rows.shape[1], 1)
        for chunk, *results in zip(*(t.split(step) for t in (rows, stored, scale)), strict=True):
            round_rows(chunk.to(stored.device).float(), *results)
