"""Checks of the arguments that both attention calls share."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from warploom.ops.attention.call import Call
from warploom.runtime.checks import FP8, INDICES, check_dtype_and_device, check_range, check_tensor
from warploom.runtime.errors import InputError

Scale = Tensor | float | None

SINK_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_SMALLEST, _LARGEST = torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max


def key_dtypes(q: Tensor) -> tuple[torch.dtype, ...]:
    """What k may be, beside this q."""
    return (q.dtype, FP8) if q.dtype in (torch.bfloat16, torch.float16) else (q.dtype,)


def check_offsets(cu_seqlens_q: Tensor, length: int | str, device: torch.device) -> None:
    check_tensor("cu_seqlens_q", cu_seqlens_q, (length,), INDICES, device)
    if cu_seqlens_q.shape[0] == 0:
        raise InputError("cu_seqlens_q: expected batch + 1 offsets, got none")


def check_window(window: int, causal: bool) -> None:
    if not (isinstance(window, int) and window >= 1):
        raise InputError(f"window: expected a whole number from 1, or None, got {window!r}")
    if not causal:
        raise InputError("causal: expected True, since a window is given, got False")


def check_positive(name: str, number: object) -> None:
    if not (isinstance(number, int | float) and _SMALLEST <= number <= _LARGEST):
        raise InputError(
            f"{name}: expected a positive number in float32's range, or None, got {number!r}"
        )


def scale_of(
    name: str, scale: Tensor | float, x: Tensor, shape: tuple[int, ...], *, per_head: bool
) -> Tensor:
    """Checks a scale of x, and gives it the three axes of `shape`. A shared axis has stride 0."""
    if x.dtype != FP8:
        raise InputError(f"{name}: expected None, since its tensor is {x.dtype} and not FP8")
    if not isinstance(scale, Tensor):
        check_positive(name, scale)
        return x.new_full((), scale, dtype=torch.float32).expand(shape)
    check_dtype_and_device(name, scale, torch.float32, x.device)
    if scale.shape == x.shape[:-1]:
        return scale if scale.ndim == 3 else scale.view(shape)
    batch, length, heads = shape
    if scale.shape in ((), (1,)) or (per_head and scale.shape == (heads,)):
        # `expand` leaves a stride on an axis of size 1, which would pass for a scale per token.
        return scale.expand(batch, 2, heads)[:, :1] if length == 1 else scale.expand(shape)
    forms = f"[], [1], [{heads}]" if per_head else "[], [1]"
    raise InputError(
        f"{name}: expected shape {forms} or {list(x.shape[:-1])}, got {list(scale.shape)}"
    )


def check_indices(*args: Any) -> None:
    """Checks the values in a `Call`'s index tensors. Waits for the device."""
    call = Call(*args)
    for name, offsets, x in (
        ("cu_seqlens_q", call.cu_seqlens_q, call.q),
        ("cu_seqlens_k", call.cu_seqlens_k, call.k),
    ):
        if offsets is not None:
            check_range(name, offsets, 0, x.shape[1])
            values = offsets.numpy(force=True)
            if values[0] != 0 or (np.diff(values) < 0).any():
                raise InputError(f"{name}: expected offsets that rise from 0, got {values}")
    if call.page_table is not None and call.kv_lens is not None:
        check_range("kv_lens", call.kv_lens, 0, call.max_keys)
        (pages, page_size), table = call.k.shape[:2], call.page_table.numpy(force=True)
        used = np.arange(table.shape[1]) * page_size < call.kv_lens.numpy(force=True)[:, None]
        check_range("page_table", torch.from_numpy(table[used]), 0, pages - 1)
