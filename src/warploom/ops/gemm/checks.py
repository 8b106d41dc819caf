"""Checks of a GEMM's dtypes, weights and scales.

A scale comes in several forms, and leaves in the one that kernels see. That is a view, so making it launches nothing.
An axis that shares a scale has stride 0.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from warploom.ops.gemm.call import Gemm
from warploom.quant import QuantizedWeight
from warploom.quant.formats import E4M3, Format, blocks, format_of, formats_stored_as
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    HALVES,
    ONE_VALUE,
    Scale,
    as_rows,
    as_scale,
    check_output,
    check_range,
    check_tensor,
    refuse_any,
    values_of,
)
from warploom.runtime.errors import InputError


def result_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """What the product of such an x may be stored as. The first is the default."""
    return (*HALVES, torch.float32) if dtype == FP8 else (dtype, torch.float32)


def make_result(out: Tensor | None, shape: Sequence[int], dtype: torch.dtype, x: Tensor) -> Tensor:
    """The caller's `out`, checked against `result_dtypes(dtype)`, or a new tensor."""
    if out is None:
        return x.new_empty(shape, dtype=result_dtypes(dtype)[0])
    check_output("out", out, shape, result_dtypes(dtype), x.device)
    return out


def check_unscaled(name: str, scale: Scale, owner: str, dtype: torch.dtype) -> None:
    """Refuses a scale for a tensor that is not FP8."""
    if scale is not None and dtype != FP8:
        raise InputError(f"{name}: expected None, since {owner} is {dtype} and not FP8")


def checked_x_scale(scale: Tensor | float, x: Tensor) -> Tensor:
    """The scale of `x [..., K]` as it came: `[1]`, `[..., 1]` or `[..., K blocks]`."""
    *leading, size_k = x.shape
    forms = _distinct(ONE_VALUE, (*leading, 1), (*leading, blocks(size_k)))
    return as_scale("x_scale", scale, x.device, *forms)


def scale_of_rows(scale: Scale, x: Tensor) -> Tensor | None:
    """The scale of `x [..., K]`, checked, as `[rows, 1 or K blocks]`."""
    if scale is None:
        return None
    check_unscaled("x_scale", scale, "x", x.dtype)
    scale = checked_x_scale(scale, x)
    return scale.expand(math.prod(x.shape[:-1]), -1) if scale.ndim == 1 else as_rows(scale)


def _fp8_scale(name: str, scale: Scale, owner: str, weight: Tensor) -> Tensor | None:
    """The scale of `weight [..., N, K]`, checked, as `[..., N or N blocks, 1 or K blocks]`."""
    if scale is None:
        return None
    check_unscaled(name, scale, owner, weight.dtype)
    *groups, height, size_k = weight.shape
    forms = _distinct(
        ONE_VALUE,
        tuple(groups) or ONE_VALUE, (*groups, height, 1), (*groups, blocks(height), blocks(size_k)),
        (*groups, height, blocks(size_k))
    )
    scale = as_scale(name, scale, weight.device, *forms)
    if scale.ndim > 1:
        return scale
    return (scale[:, None, None] if groups else scale).expand(*groups, blocks(height), 1)


def _distinct(*forms: tuple[int, ...]) -> list[tuple[int, ...]]:
    """A set would hash the sizes, which torch.compile cannot do to symbolic ones."""
    return [form for at, form in enumerate(forms) if not any(form == seen for seen in forms[:at])]


Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def unpacks(**scale_names: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Decorates a `planned` call, which then sees a `QuantizedWeight` as two plain tensors.

    Each keyword is an argument that may be one, and gives the keyword of that argument's scale.
    """
    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        names = list(inspect.signature(function).parameters)
        weights = [(names.index(name), name, scale) for name, scale in scale_names.items()]

        @functools.wraps(inspect.unwrap(function))
        def call(*args: Any, **kwargs: Any) -> Result:
            for at, name, scale in weights:
                weight = args[at] if at < len(args) else kwargs.get(name)
                if isinstance(weight, QuantizedWeight):
                    if kwargs.get(scale) is not None:
                        raise InputError(f"{scale}: expected None, since {name} has its own")
                    kwargs[scale] = weight.scale
                    if at < len(args):
                        args = (*args[:at], weight.stored, *args[at + 1:])
                    else:
                        kwargs[name] = weight.stored
            return function(*args, **kwargs)

        return call

    return decorate


def checked_weight(
    name: str, weight: Any, scale: Scale, axes: Sequence[int | str], size_k: int, dtypes: tuple[torch.dtype, ...],
    x: Tensor
) -> Tensor:
    """Stored weights `[*axes, size_k]`, in one of `dtypes` or, under a float x, in any format but FP8."""
    format = format_of(weight, scale) if isinstance(weight, Tensor) and x.dtype in FLOATS else None
    if format is not None and format is not E4M3:
        if format.packing > 1 and not (format.fits(size_k) and weight.shape[-1:] == (size_k // format.packing,)):
            raise InputError(
                f"{name}: expected rows of {size_k} weights, which {format.name} stores {format.packing} a byte in "
                f"groups of {format.group_size or format.packing}, got bytes of shape {list(weight.shape)}"
            )
        dtypes, size_k = (format.dtype,), size_k // format.packing
    check_tensor(name, weight, (*axes, size_k), dtypes, x.device)
    return weight


def checked_scale(name: str, scale: Scale, owner: str, weight: Tensor) -> Tensor | None:
    """The scale of checked weights, in the form in which kernels see it."""
    format = format_of(weight, scale)
    if format is None or format is E4M3:
        return _fp8_scale(name, scale, owner, weight)
    if not isinstance(scale, Tensor):
        raise InputError(f"{owner}: expected what quantize_weight returns, got {weight.dtype} with no tensor in {name}")
    shape = format.scale_shape(weight.shape[:-1], weight.shape[-1] * format.packing)
    if scale.dtype != format.scale_dtype or scale.shape != shape:
        raise InputError(
            f"{name}: expected {_scales_for(weight, scale)}, got {scale.dtype} of shape {list(scale.shape)}"
        )
    check_tensor(name, scale, shape, format.scale_dtype, weight.device)
    if format.bits == 4 and format.has_kernels:
        _check_words(owner, weight, True)
        _check_words(name, scale, not format.has_offset or scale.stride(-2) == 2)
    return scale


def _scales_for(weight: Tensor, scale: Tensor) -> str:
    """The scales that these stored weights may have: those in `scale`'s dtype, if there are any."""
    *rows, length = weight.shape
    formats = [format for format in formats_stored_as(weight.dtype) if format.fits(length * format.packing)]

    def describe(format: Format) -> str:
        return f"{format.scale_dtype} of shape {list(format.scale_shape(rows, length * format.packing))} for {format}"

    return ", or ".join(map(describe, [format for format in formats if format.scale_dtype == scale.dtype] or formats))


def _check_words(name: str, tensor: Tensor, dense: bool) -> None:
    """Kernels load nibbles, and their scales, as 32-bit words."""
    even = dense and all(stride * tensor.itemsize % 4 == 0 for stride in tensor.stride()[:-1])
    address = 0 if torch.compiler.is_compiling() else tensor.data_ptr()
    if address % 4 or not (even or tensor.is_contiguous()):
        raise InputError(
            f"{name}: expected dense rows that are aligned to 4 bytes, got strides "
            f"{list(tensor.stride())} from element {tensor.storage_offset()}"
        )


def check_groups(call: Gemm) -> None:
    """Checks the values of offsets and counts. Waits for the device."""
    x, offsets, counts = call.x, call.offsets, call.counts
    assert offsets is not None
    check_range("offsets", offsets, 0, x.shape[0])
    values = values_of(offsets)
    sizes = values[1:] - values[:-1]
    refuse_any("offsets", sizes < 0, lambda: f"expected offsets that never fall, got {values}")
    if counts is not None:
        used = values_of(counts)
        wrong = (used < 0) | (used > sizes)
        refuse_any(
            "counts", wrong, lambda:
            (f"expected 0 to {sizes[wrong][0]} rows in group {wrong.argmax()}, "
             f"got {used[wrong][0]}")
        )
