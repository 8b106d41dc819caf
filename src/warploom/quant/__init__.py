"""Quantised weights. `formats` defines them in PyTorch; `gpu` and `cpu` unpack them inside kernels."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from warploom.quant.formats import Format, format_named
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import FLOATS, as_rows, check_tensor
from warploom.runtime.errors import InputError

# Weights rounded at once. Their float32 copies fit a CPU's cache, and hide a GPU's launches.
_CPU_CHUNK, _GPU_CHUNK = 2**17, 2**23


class QuantizedWeight(NamedTuple):
    """What `quantize_weight` gives. It stands for a weight and that weight's scale."""

    stored: Tensor
    scale: Tensor

    def to(self, device: torch.device | str) -> "QuantizedWeight":
        """The same weight on another device."""
        device = torch.device(device)
        return QuantizedWeight(self.stored.to(device), self.scale.to(device))


Weight = Tensor | QuantizedWeight


@forward_only
def quantize_weight(
    weight: Tensor, format: Literal["fp8", "int8", "int4", "mxfp4"], *, group_size: int | None = None,
    zero_points: bool = False
) -> QuantizedWeight:
    """A weight for `linear`, `grouped_gemm` and `fused_moe`, on the same device.

    A row that holds NaN or an infinity gives results that are not finite, as it did before.

    Args:
        weight: `[..., N, K]`, a float.
        format: "fp8" and "int8" have a scale for each row, which keeps its largest weight. "int4" has a scale and an
            offset for each group of a row's weights, fitted to them by least squares. "mxfp4" is OCP's: E2M1, with a
            power of two for each group of 32. Groups must divide K.
        group_size: Of "int4": 32, which is the default, 64 or 128. With 128, "int8" has a scale for each group.
        zero_points: Whether "int4" has a whole number of steps in place of its offset, as GPTQ and AWQ do.
    """
    check_tensor("weight", weight, ("...", "N", "K"), FLOATS)
    chosen, (*rows, size_k) = format_named("format", format, group_size, zero_points), weight.shape
    if not chosen.fits(size_k):
        multiple = chosen.group_size or chosen.packing
        raise InputError(f"weight: expected a K that is a multiple of {multiple} for {format}, got {size_k}")
    stored = weight.new_empty((*rows, size_k // chosen.packing), dtype=chosen.dtype)
    scale = weight.new_ones(chosen.scale_shape(rows, size_k), dtype=chosen.scale_dtype)
    quantize_into(chosen, as_rows(weight), as_rows(stored), scale.flatten(0, len(rows) - 1))
    return QuantizedWeight(stored, scale)


@torch.no_grad()
def quantize_into(format: Format, rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    """Fills `stored` and `scale`. `rows [N, K]` may lie on another device: it moves in chunks."""
    if rows.numel():
        step = max((_CPU_CHUNK if stored.is_cpu else _GPU_CHUNK) // rows.shape[1], 1)
        for chunk, *results in zip(*(t.split(step) for t in (rows, stored, scale)), strict=True):
            format.quantize(chunk.to(stored.device).float(), *results)
