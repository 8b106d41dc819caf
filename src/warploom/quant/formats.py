"""The formats of quantised weights, and their PyTorch side. Each is the same bytes on every device, row-major.

       Stored             Scale                                    Real value
fp8    FP8 [N, K]         float32, by row or by blocks of 128      stored * scale
int8   int8 [N, K]        float32 [N, 1]                           stored * scale
int4   uint8 [N, K / 2]   bfloat16 [N, K / 32, 2]: scale, offset   nibble * scale + offset

An int4 group is 32 weights in 16 bytes. Byte j holds weight j in its low nibble, and weight j + 16 in its high one.

A format in `FORMATS` runs in every operator and model. Until `gpu` and `cpu` unpack it, it is dequantised in each call.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.primitives.reference import narrow, widen
from warploom.runtime.checks import FP8, FP8_MAX, MIN_SCALE
from warploom.runtime.errors import InputError

BLOCK = 128  # The side of a block that shares an FP8 scale, in weights and in activations.
INT4_GROUP = 32

_TOP = 15  # The largest nibble.
_REFITS = 2


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    dtype: torch.dtype  # Of the stored tensor.
    bits: int
    quantize: Callable[[Tensor, Tensor, Tensor], None]  # float32 rows, into `stored` and `scale`.
    dequantize: Callable[[Tensor, Tensor], Tensor]  # A matrix's real values, in float32.
    group_size: int | None = None  # The weights of a row that share a scale, if not all do.
    has_offset: bool = False  # Whether each scale comes with one, for a zero point.
    scale_dtype: torch.dtype = torch.float32
    has_kernels: bool = False

    @property
    def packing(self) -> int:
        """The weights in one stored element."""
        return 8 * self.dtype.itemsize // self.bits

    def fits(self, size_k: int) -> bool:
        return size_k % (self.group_size or self.packing) == 0

    def scale_shape(self, rows: Sequence[int], size_k: int) -> tuple[int, ...]:
        groups = size_k // self.group_size if self.group_size else 1
        return (*rows, groups, 2) if self.has_offset else (*rows, groups)


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _quantize_bytes(rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    limit = FP8_MAX if stored.dtype == FP8 else 127
    scale.copy_((rows.abs().amax(1, keepdim=True) / limit).clamp(min=MIN_SCALE))
    stored.copy_(narrow(rows, FP8, scale) if stored.dtype == FP8 else (rows / scale).round_())


def _dequantize_bytes(stored: Tensor, scale: Tensor) -> Tensor:
    height, width = stored.shape
    if scale.shape[0] != height:
        scale = scale.repeat_interleave(BLOCK, 0)[:height]
    if scale.shape[1] != 1:
        scale = scale.repeat_interleave(BLOCK, 1)[:, :width]
    return widen(stored) * scale


def _quantize_int4(rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    """Starts from each group's range. Then it rounds, and fits a line to the nibbles, in turn."""
    groups = rows.unflatten(1, (-1, INT4_GROUP))
    mean = groups.mean(2, keepdim=True)
    centred = groups - mean
    low = centred.amin(2, keepdim=True)
    step = (centred.amax(2, keepdim=True) - low) / _TOP
    for _ in range(_REFITS):
        nibbles = _nibbles(centred, step, low)
        middle = nibbles.mean(2, keepdim=True)
        spread = nibbles.sub_(middle).square().sum(2, keepdim=True)  # 0 if all are the same.
        step = nibbles.mul_(centred).sum(2, keepdim=True) / spread.clamp(min=0.5)
        low = -step * middle
    scale.copy_(torch.cat([step, mean + low], 2))
    first, second = _nibbles(groups, *scale.float().split(1, 2)).chunk(2, 2)
    stored.unflatten(1, (-1, INT4_GROUP // 2)).copy_(first.add(second, alpha=_TOP + 1))


def _nibbles(groups: Tensor, step: Tensor, low: Tensor) -> Tensor:
    return (groups - low).div_(step.clamp(min=MIN_SCALE)).round_().clamp_(0, _TOP)


def _dequantize_int4(stored: Tensor, scale: Tensor) -> Tensor:
    groups, (step, offset) = stored.reshape(*scale.shape[:2], INT4_GROUP // 2), widen(scale).split(1, 2)
    return (torch.cat([groups & 15, groups >> 4], 2) * step + offset).flatten(1)


E4M3 = Format("fp8", FP8, 8, _quantize_bytes, _dequantize_bytes, has_kernels=True)
INT8 = Format("int8", torch.int8, 8, _quantize_bytes, _dequantize_bytes, has_kernels=True)
INT4 = Format(
    "int4", torch.uint8, 4, _quantize_int4, _dequantize_int4, group_size=INT4_GROUP, has_offset=True,
    scale_dtype=torch.bfloat16, has_kernels=True
)
FORMATS = {format.name: format for format in (E4M3, INT8, INT4)}


def format_named(argument: str, name: str) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise InputError(f"{argument}: expected one of {', '.join(FORMATS)}, got {name!r}")
    return FORMATS[name]


def format_of(stored: Tensor, scale: object) -> Format | None:
    """The format whose tensors these are, or None for plain floats. Formats with one dtype differ in their scales."""
    formats = [format for format in FORMATS.values() if format.dtype == stored.dtype]
    for format in formats[1:]:
        shape = format.scale_shape(stored.shape[:-1], stored.shape[-1] * format.packing)
        if isinstance(scale, Tensor) and scale.dtype == format.scale_dtype and scale.shape == shape:
            return format
    return formats[0] if formats else None


def dequantize(stored: Tensor, scale: Tensor | None) -> Tensor:
    """The real values of a matrix, of weights or activations, in float32 at least."""
    format = format_of(stored, scale)
    return widen(stored) if format is None or scale is None else format.dequantize(stored, scale)
