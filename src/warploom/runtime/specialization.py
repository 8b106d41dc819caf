"""Specialisation: the traits of a kernel's arguments that decide which compiled code serves them.

Triton tells apart a tensor's dtype and alignment; an integer's width, and whether it is 1 or a multiple of 16; a
descriptor's dtype, block and layout; and the values of constants. Asking it takes several times as long as a launch, so
`specialize` makes a key that tells apart the same.
"""

import itertools
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
from torch import Tensor

# A parameter's role. Triton may rely on all its traits, only on its type, or on its value.
FREE, VARYING, FIXED = range(3)


@dataclass(frozen=True)
class _Unaligned:
    """Stands in for a tensor while Triton chooses the code for it."""

    dtype: torch.dtype

    def data_ptr(self) -> int:
        return 1


def as_compiled(argument: Any, role: int) -> Any:
    """The argument, without the traits that Triton must not rely on."""
    if isinstance(argument, Tensor):
        if role == VARYING or not _has_aligned_rows(argument):
            return _Unaligned(argument.dtype)
    elif isinstance(argument, tuple):
        kind = type(argument) if hasattr(argument, "_fields") else tuple
        return tuple.__new__(kind, [as_compiled(part, role) for part in argument])
    elif role == VARYING and type(argument) is int:
        return argument | 3  # As wide, and neither 1 nor a multiple of 16.
    return argument


def specialize(arguments: tuple, roles: Iterable[int]) -> tuple[Hashable, tuple]:
    """A key for the code that Triton chooses, and the arguments with addresses for tensors."""
    traits: list[Any] = []
    values = []
    for value, role in zip(arguments, roles, strict=False):
        kind = type(value)
        if role == FIXED or value is None:
            traits.append(value)
        elif kind is int:
            if -(2**31) <= value < 2**31:
                traits.append(3 if role else 1 if value == 1 else 3 if value % 16 else 16)
            else:
                traits.append((value >> 63 > 0, not role and value % 16 == 0))
        elif kind is Tensor or isinstance(value, Tensor):
            address = value.data_ptr()
            is_aligned = not role and address % 16 == 0 and _has_aligned_rows(value)
            traits.append((value.dtype, is_aligned, value.is_cuda))
            value = address
        elif isinstance(value, tuple):
            inner, value = specialize(value, itertools.repeat(role))
            traits.append((kind, inner))
        elif kind is float or kind is bool:
            traits.append(kind)
        elif hasattr(value, "block_shape"):  # A TMA descriptor. Only Gluon's has a layout.
            layout = repr(getattr(value, "layout", None))
            traits.append((kind, value.base.dtype, layout, *value.block_shape))
        else:
            traits.append((kind, value))
        values.append(value)
    return tuple(traits), tuple(values)


def _has_aligned_rows(tensor: Tensor) -> bool:
    """A tensor with unaligned rows never counts as aligned, so that its slices share a kernel."""
    return gcd(*tensor.stride()[:-1]) * tensor.itemsize % 16 == 0
