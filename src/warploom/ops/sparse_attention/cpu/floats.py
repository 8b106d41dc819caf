"""Tensors whose float dtype a kernel learns when it runs. These kernels compile slowly, so one variant serves all.

Such a tensor is two arguments: its address, and its *form*, which holds its first two strides and its dtype.
"""

from typing import Any

import torch
from numba.extending import intrinsic
from torch import Tensor

from warploom.primitives.cpu.vector import Vector, load_first, prefetch_bytes, store_first
from warploom.runtime.cpu.compiler import cpu_inline
from warploom.runtime.cpu.kernel import Typed
from warploom.runtime.cpu.pointer import Pointer

Form = tuple[int, int, int]

FLOAT32, _BFLOAT16, _FLOAT16 = range(3)
_CODES = {torch.float32: FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16}
_LINE_BYTES = 64
_ADDRESS = Pointer(torch.float32)


def any_float(x: Tensor) -> tuple[Typed, Form]:
    return Typed(x, _ADDRESS), (x.stride(0), x.stride(1), _CODES[x.dtype])


def _cast_to(dtype: torch.dtype) -> Any:
    kind = Pointer(dtype)
    return intrinsic(lambda _c, x: (kind(x), lambda _c, b, _s, args: b.bitcast(args[0], kind.stored.as_pointer())))


_as_bfloat16, _as_float16 = _cast_to(torch.bfloat16), _cast_to(torch.float16)


@cpu_inline
def load_any(x: Pointer, form: Form, at: int, count: int) -> Vector:
    if form[2] == FLOAT32:
        return load_first(x + at, count)
    if form[2] == _BFLOAT16:
        return load_first(_as_bfloat16(x) + at, count)
    return load_first(_as_float16(x) + at, count)


@cpu_inline
def store_any(x: Pointer, form: Form, at: int, count: int, values: Vector) -> None:
    if form[2] == FLOAT32:
        store_first(x + at, count, values)
    elif form[2] == _BFLOAT16:
        store_first(_as_bfloat16(x) + at, count, values)
    else:
        store_first(_as_float16(x) + at, count, values)


@cpu_inline
def prefetch(x: Pointer, form: Form, at: int, count: int) -> None:
    size = 4 if form[2] == FLOAT32 else 2
    for byte in range(at * size, (at + count) * size, _LINE_BYTES):
        prefetch_bytes(x, byte)
