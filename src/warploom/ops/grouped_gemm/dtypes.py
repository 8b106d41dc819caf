"""Which dtypes may meet in a product, and what it then gives."""

from collections.abc import Sequence

import torch
from torch import Tensor

from warploom.runtime.checks import FLOATS, FP8, check_output

HALVES = (torch.bfloat16, torch.float16)
OPERANDS = (*FLOATS, FP8)


def result_dtypes(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """What the product of such an x may be stored as. The first is the default."""
    return (*HALVES, torch.float32) if dtype == FP8 else (dtype, torch.float32)


def make_result(out: Tensor | None, shape: Sequence[int], dtype: torch.dtype, x: Tensor) -> Tensor:
    """The caller's `out`, checked against `result_dtypes(dtype)`, or a new tensor."""
    if out is None:
        return x.new_empty(shape, dtype=result_dtypes(dtype)[0])
    check_output("out", out, shape, result_dtypes(dtype), x.device)
    return out
