"""Argument checks that operators share. Those of shapes and dtypes trace under torch.compile."""

import math
import os
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from warploom.runtime import compat
from warploom.runtime.errors import InputError

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
FP8 = torch.float8_e4m3fn
OPERANDS = (*FLOATS, FP8)
FP8_MAX = 448.0
MIN_SCALE = 2.0**-60  # Of computed FP8 scales. A product of two is still a normal float32.
INDICES = (torch.int32, torch.int64)
MAX_HEAD_DIM = 256
MAX_KEY_DIM, MAX_VALUE_DIM = 576, 512  # Attention's own limits, which are the sizes of latent attention.
ONE_VALUE = (1,)  # The shape of a scale that a whole tensor shares.
_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max

# A number fixes an axis; a name leaves it free. A first entry of "..." admits any leading axes.
Shape = Sequence[int | str]
Scale = Tensor | float | None


def check_tensor(
    name: str, tensor: Tensor, shape: Shape, dtypes: torch.dtype | tuple[torch.dtype, ...],
    device: torch.device | None = None
) -> None:
    """Checks shape, dtype and device, and that the last axis is dense."""
    if not isinstance(tensor, Tensor):
        raise InputError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if not _fits(tensor.shape, shape):
        expected = ", ".join(str(size) for size in shape)
        raise InputError(f"{name}: expected shape [{expected}], got {list(tensor.shape)}")
    check_dtype_and_device(name, tensor, dtypes, device)
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel() > 0:
        raise InputError(
            f"{name}: expected a last axis of stride 1, got strides {list(tensor.stride())}; "
            "pass a .contiguous() copy"
        )


def check_output(
    name: str, tensor: Tensor, shape: Shape, dtypes: torch.dtype | tuple[torch.dtype, ...], device: torch.device
) -> None:
    """`check_tensor` for what a kernel writes. In an expanded tensor, rows would meet."""
    check_tensor(name, tensor, shape, dtypes, device)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel() > 0:
            raise InputError(
                f"{name}: expected a tensor that is not expanded, since it is written, "
                f"got strides {list(tensor.stride())}"
            )


def check_dtype_and_device(
    name: str, tensor: Tensor, dtypes: torch.dtype | tuple[torch.dtype, ...], device: torch.device | None
) -> None:
    dtypes = dtypes if isinstance(dtypes, tuple) else (dtypes,)
    if tensor.dtype not in dtypes:
        expected = " or ".join(dict.fromkeys(str(dtype) for dtype in dtypes))
        raise InputError(f"{name}: expected {expected}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise InputError(f"{name}: expected a tensor on {device}, got one on {tensor.device}")
    if type(tensor) is not Tensor and is_wrapper(tensor):
        raise InputError(f"{name}: expected a plain tensor, got a {type(tensor).__name__}")


def is_wrapper(tensor: Tensor) -> bool:
    """A subclass, such as DTensor, that keeps its data in other tensors. Its own address is 0."""
    return not torch.compiler.is_compiling() and hasattr(tensor, "__tensor_flatten__")


def _fits(actual: Sequence[int], shape: Shape) -> bool:
    if isinstance(shape[0], str) and shape[0] == "...":
        shape = shape[1:]
        actual = actual[-len(shape):]
    if len(actual) != len(shape):
        return False
    for size, expected in zip(actual, shape, strict=True):
        if not isinstance(expected, str) and size != expected:
            return False
    return True


def check_head_dim(name: str, tensor: Tensor, largest: int = MAX_HEAD_DIM) -> None:
    if not 1 <= tensor.shape[-1] <= largest:
        raise InputError(f"{name}: expected a head dim from 1 to {largest}, got {tensor.shape[-1]}")


def check_cos_sin(
    cos_sin: Tensor, head_dim: int, dtypes: torch.dtype | tuple[torch.dtype, ...], device: torch.device
) -> None:
    check_tensor("cos_sin", cos_sin, ("positions", "rotary_dim"), dtypes, device)
    if cos_sin.shape[1] % 2 or cos_sin.shape[1] > head_dim:
        raise InputError(f"cos_sin: expected an even width of at most {head_dim}, got shape {list(cos_sin.shape)}")


def whole_number(name: str, value: Any, low: int | None = None, high: int | None = None) -> int:
    is_whole = isinstance(value, (int, Integral)) and not isinstance(value, bool)
    if not is_whole or (low is not None and value < low) or (high is not None and value > high):
        bounds = ("" if low is None else f" from {low}") + ("" if high is None else f" to {high}")
        raise InputError(f"{name}: expected a whole number{bounds}, got {value!r}")
    return value if isinstance(value, int) else int(value)


def check_positive(name: str, number: object) -> None:
    if not (isinstance(number, int | float) and _SMALLEST <= number <= _LARGEST):
        raise InputError(f"{name}: expected a positive number in float32's range, or None, got {number!r}")


def as_eps(eps: float) -> float:
    if not (isinstance(eps, (float, Real)) and eps >= 0):
        raise InputError(f"eps: expected a number from 0, got {eps!r}")
    return float(eps)


def as_rows(tensor: Tensor) -> Tensor:
    """An input as [rows, last axis]: a view where its strides allow one, else a copy."""
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def as_writable_rows(name: str, tensor: Tensor) -> Tensor:
    """An output as [rows, last axis]. It must be a view: a write to a copy would be lost."""
    if tensor.ndim == 2:
        return tensor
    try:
        return tensor.view(math.prod(tensor.shape[:-1]), tensor.shape[-1])
    except RuntimeError:
        raise InputError(
            f"{name}: expected evenly spaced rows, got shape {list(tensor.shape)} "
            f"with strides {list(tensor.stride())}"
        ) from None


def as_scale(name: str, scale: Tensor | float, device: torch.device, *shapes: tuple[int, ...]) -> Tensor:
    """A float32 scale of one of `shapes`, with any strides. A number or `[]` counts as `[1]`."""
    if not isinstance(scale, (Tensor, int, float)):
        raise InputError(f"{name}: expected a tensor or a number, got {type(scale).__name__}")
    actual = tuple(scale.shape) if isinstance(scale, Tensor) and scale.ndim else ONE_VALUE
    if not any(actual == shape for shape in shapes):
        expected = " or ".join(_describe_scale(shape) for shape in shapes)
        raise InputError(f"{name}: expected {expected}, got {_describe_scale(actual)}")
    if not isinstance(scale, Tensor):
        if not scale > 0:
            raise InputError(f"{name}: expected a positive number, got {scale}")
        return torch.full(ONE_VALUE, scale, dtype=torch.float32, device=device)
    check_dtype_and_device(name, scale, torch.float32, device)
    return scale if scale.ndim else scale[None]


def _describe_scale(shape: tuple[int, ...]) -> str:
    return "one value" if shape == ONE_VALUE else f"shape {list(shape)}"


def make_output(out: Tensor | None, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """The caller's `out`, checked, or a new tensor. float32 may stand in for all but FP8."""
    if out is None:
        return like.new_empty(shape, dtype=dtype)
    check_output("out", out, shape, dtype if dtype == FP8 else (dtype, torch.float32), like.device)
    return out


def checks_values() -> bool:
    """Whether the user wants index values checked on a GPU too, at the cost of waiting for it."""
    return os.environ.get("WARPLOOM_CHECK") == "1"


def values_of(tensor: Tensor) -> Any:
    """As a NumPy array, which waits for the device. During a capture, the tensor itself."""
    is_captured = tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    return tensor if is_captured else tensor.numpy(force=True)


def refuse_any(name: str, wrong: Any, cause: Callable[[], str]) -> None:
    """`wrong` is computed from `values_of`. In a graph it becomes an assertion in every replay."""
    if isinstance(wrong, Tensor):
        compat.assert_async(~wrong.any(), f"{name}: a value is out of range")
    elif wrong.any():
        raise InputError(f"{name}: {cause()}")


def check_range(name: str, indices: Tensor, low: int, high: int, used: Any = True) -> None:
    """Checks that every index that is `used` lies in low..high, both included."""
    values = values_of(indices)
    wrong = ((values < low) | (values > high)) & used
    refuse_any(name, wrong, lambda: f"expected values from {low} to {high}, got {values[wrong][0]}")


def check_rising(name: str, offsets: Tensor, tokens: int) -> None:
    check_range(name, offsets, 0, tokens)
    values = values_of(offsets)
    for wrong in (values[:1] != 0, values[1:] < values[:-1]):
        refuse_any(name, wrong, lambda: f"expected offsets that rise from 0, got {values}")
