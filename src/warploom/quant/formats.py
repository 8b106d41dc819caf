"""The formats of quantised weights, and their PyTorch side. Each is the same bytes on every device, row-major.

        Stored             Scale                                          Real value
fp8     FP8 [N, K]         float32, by row or by blocks of 128            stored * scale
int8    int8 [N, K]        float32 [N, 1], or [N, groups] of 128          stored * scale
int4    uint8 [N, K / 2]   bfloat16 [N, groups, 2]: scale, offset         nibble * scale + offset
                           or int32 [N, groups]: scale and zero point     (nibble - zero) * scale
mxfp4   uint8 [N, K / 2]   uint8 [N, groups, up to a multiple of 4]       E2M1(nibble) * 2 ** (scale - 127)

Each 32 weights of 4 bits are a chunk of 16 bytes, whatever the group size. Byte j holds weight j in its low nibble, and
weight j + 16 in its high one. A zero point is the last 4 bits of a word whose other bits are a float32 scale. So rows
of scales always consist of 32-bit words, which is the least that a GPU copies asynchronously.

A format in `FORMATS` runs in every operator and model. Until kernels unpack it, it is dequantised in each call.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.primitives.integers import cdiv
from warploom.primitives.reference import narrow, widen
from warploom.runtime.checks import FP8, FP8_MAX, MIN_SCALE
from warploom.runtime.errors import InputError

BLOCK = 128  # The side of a block that shares an FP8 scale, in weights and in activations.
CHUNK = 32  # Weights of 4 bits whose nibbles share 16 bytes.
INT4_GROUP_SIZES = (32, 64, 128)
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))  # By nibble.

_TOP = 15  # The largest nibble.
_REFITS = 2
_E8M0_NAN = 255


@dataclass(frozen=True, eq=False)
class Format:
    name: str
    dtype: torch.dtype  # Of the stored tensor.
    bits: int
    quantize: Callable[[Tensor, Tensor, Tensor], None]  # float32 rows, into `stored` and `scale`.
    dequantize: Callable[[Tensor, Tensor], Tensor]  # A matrix's real values, in float32.
    group_size: int | None = None  # The weights of a row that share a scale, if not all do.
    has_offset: bool = False  # Whether each scale has one beside it.
    has_zero_point: bool = False  # Whether each scale has one within it.
    scale_dtype: torch.dtype = torch.float32
    has_kernels: bool = False

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return self.name + groups + (" with zero points" if self.has_zero_point else "")

    @property
    def packing(self) -> int:
        """The weights in one stored element."""
        return 8 * self.dtype.itemsize // self.bits

    def fits(self, size_k: int) -> bool:
        return size_k % (self.group_size or self.packing) == 0

    def scale_shape(self, rows: Sequence[int], size_k: int) -> tuple[int, ...]:
        groups = size_k // self.group_size if self.group_size else 1
        if self.has_offset:
            return (*rows, groups, 2)
        return (*rows, cdiv(groups, 4) * 4 if self.scale_dtype.itemsize == 1 else groups)


def blocks(size: int) -> int:
    return (size + BLOCK - 1) // BLOCK


def _quantize_bytes(rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    # By a number, a GPU would multiply with its reciprocal, and so round ties otherwise than a CPU.
    limit = torch.full_like(scale, FP8_MAX if stored.dtype == FP8 else 127)
    scale.copy_((rows.abs().amax(-1, keepdim=True) / limit).clamp(min=MIN_SCALE))
    stored.copy_(narrow(rows, FP8, scale) if stored.dtype == FP8 else (rows / scale).round_())


def _quantize_byte_groups(rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    _quantize_bytes(rows.unflatten(1, (-1, BLOCK)), stored.unflatten(1, (-1, BLOCK)), scale[..., None])


def _dequantize_bytes(stored: Tensor, scale: Tensor) -> Tensor:
    height, width = stored.shape
    if scale.shape[0] != height:
        scale = scale.repeat_interleave(BLOCK, 0)[:height]
    if scale.shape[1] != 1:
        scale = scale.repeat_interleave(BLOCK, 1)[:, :width]
    return widen(stored) * scale


def pack_nibbles(nibbles: Tensor) -> Tensor:
    """Whole numbers from 0 to 15, `[..., K]`, as they are stored."""
    first, second = nibbles.unflatten(-1, (-1, 2, CHUNK // 2)).unbind(-2)
    return first.add(second, alpha=_TOP + 1).flatten(-2).to(torch.uint8)


def unpack_nibbles(stored: Tensor) -> Tensor:
    chunks = stored.unflatten(-1, (-1, CHUNK // 2))
    return torch.cat([chunks & _TOP, chunks >> 4], -1).flatten(-2)


def with_zero_points(scale: Tensor, zero: Tensor) -> Tensor:
    """Their words. A scale keeps 20 bits, which is more than float16 or bfloat16 has."""
    return scale.float().view(torch.int32) & ~_TOP | zero.int()


def _fit(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Each group's step and offset. Starts from its range. Then it rounds, and fits a line to the nibbles, in turn."""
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
    return step, mean + low


def _nibbles(groups: Tensor, step: Tensor, low: Tensor) -> Tensor:
    return (groups - low).div_(step.clamp(min=MIN_SCALE)).round_().clamp_(0, _TOP)


def _step_and_offset(scale: Tensor) -> tuple[Tensor, ...]:
    """int4's, with or without zero points, each as `[N, groups, 1]`."""
    if scale.is_floating_point():
        return widen(scale).split(1, 2)
    step = (scale & ~_TOP).view(torch.float32)[..., None]
    return step, -step * (scale & _TOP)[..., None]


def _quantize_int4(group_size: int, rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    groups = rows.unflatten(1, (-1, group_size))
    if scale.is_floating_point():
        scale.copy_(torch.cat(_fit(groups), 2))
    else:  # The range must hold 0. A scale of bfloat16 loses nothing in a kernel.
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        step = ((high - low) / _TOP).bfloat16().float()
        scale.copy_(with_zero_points(step, _nibbles(torch.zeros_like(low), step, low).nan_to_num_()))
    stored.copy_(pack_nibbles(_nibbles(groups, *_step_and_offset(scale)).flatten(1)))


def _dequantize_int4(group_size: int, stored: Tensor, scale: Tensor) -> Tensor:
    step, offset = _step_and_offset(scale)
    return (unpack_nibbles(stored).unflatten(1, (-1, group_size)) * step + offset).flatten(1)


def _quantize_mxfp4(rows: Tensor, stored: Tensor, scale: Tensor) -> None:
    """As OCP's specification converts: a group's largest weight gets E2M1's top exponent, and ties go to even."""
    groups = rows.unflatten(1, (-1, CHUNK))
    largest = groups.abs().amax(2)
    exponents = torch.where(largest.isfinite(), ((largest.view(torch.int32) >> 23) - 2).clamp(min=1), _E8M0_NAN)
    scale[:, :exponents.shape[1]] = exponents
    sizes = groups.abs() / _powers_of_two(exponents)[..., None]
    codes = torch.where(sizes < 2, 2 * sizes, torch.where(sizes < 4, sizes + 2, sizes / 2 + 4)).round_().clamp_(max=7)
    stored.copy_(pack_nibbles((codes + 8 * groups.signbit()).flatten(1)))


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.to(torch.uint8).view(torch.float8_e8m0fnu).float()


def _dequantize_mxfp4(stored: Tensor, scale: Tensor) -> Tensor:
    table = torch.tensor(E2M1, device=stored.device)
    groups = table[unpack_nibbles(stored).int()].unflatten(1, (-1, CHUNK))
    return (groups * _powers_of_two(scale[:, :groups.shape[1], None])).flatten(1)


def _int4(group_size: int, zero_points: bool) -> Format:
    return Format(
        "int4", torch.uint8, 4, functools.partial(_quantize_int4, group_size),
        functools.partial(_dequantize_int4, group_size), group_size, has_offset=not zero_points,
        has_zero_point=zero_points, scale_dtype=torch.int32 if zero_points else torch.bfloat16, has_kernels=True
    )


E4M3 = Format("fp8", FP8, 8, _quantize_bytes, _dequantize_bytes, has_kernels=True)
INT8 = Format("int8", torch.int8, 8, _quantize_bytes, _dequantize_bytes, has_kernels=True)
INT8_GROUPS = Format("int8", torch.int8, 8, _quantize_byte_groups, _dequantize_bytes, BLOCK, has_kernels=True)
MXFP4 = Format(
    "mxfp4", torch.uint8, 4, _quantize_mxfp4, _dequantize_mxfp4, CHUNK, scale_dtype=torch.uint8, has_kernels=True
)
# Of those with one name, or with one stored dtype, the first is the default.
FORMATS = [
    E4M3, INT8, INT8_GROUPS, *(_int4(size, zeros) for zeros in (False, True) for size in INT4_GROUP_SIZES), MXFP4
]


def format_named(argument: str, name: str, group_size: int | None = None, zero_points: bool = False) -> Format:
    named = [format for format in FORMATS if isinstance(name, str) and format.name == name]
    if not named:
        names = dict.fromkeys(format.name for format in FORMATS)
        raise InputError(f"{argument}: expected one of {', '.join(names)}, got {name!r}")
    formats = [format for format in named if format.has_zero_point is zero_points]
    if not formats:
        allowed = " or ".join(dict.fromkeys(str(format.has_zero_point) for format in named))
        raise InputError(f"zero_points: expected {allowed} for {name}, got {zero_points!r}")
    for format in formats:
        if group_size is None or (type(group_size) is int and group_size == format.group_size):
            return format
    allowed = " or ".join(str(format.group_size) for format in formats)
    raise InputError(f"group_size: expected {allowed} for {name}, got {group_size!r}")


INT4 = format_named("format", "int4")


def formats_stored_as(dtype: torch.dtype) -> list[Format]:
    return [format for format in FORMATS if format.dtype == dtype]


def format_of(stored: Tensor, scale: object) -> Format | None:
    """The format whose tensors these are, or None for plain floats.

    Formats with one dtype differ in their scales. Where they do not, as in int8 rows of one group, it is the first.
    """
    formats = formats_stored_as(stored.dtype)
    if len(formats) > 1 and isinstance(scale, Tensor) and stored.ndim:
        for format in formats:
            size_k = stored.shape[-1] * format.packing
            shape = format.scale_shape(stored.shape[:-1], size_k)
            if scale.dtype == format.scale_dtype and scale.shape == shape and format.fits(size_k):
                return format
    return formats[0] if formats else None


def dequantize(stored: Tensor, scale: Tensor | None) -> Tensor:
    """The real values of a matrix, of weights or activations, in float32 at least."""
    format = format_of(stored, scale)
    return widen(stored) if format is None or scale is None else format.dequantize(stored, scale)
