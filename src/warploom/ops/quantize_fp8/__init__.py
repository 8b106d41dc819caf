"""Rounding activations to FP8, with a scale for the tensor, for each row or for each block."""

from typing import Literal

import torch
from torch import Tensor

from warploom.ops.quantize_fp8 import reference
from warploom.ops.quantize_fp8.groups import groups_per_row
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    FP8_MAX,
    as_rows,
    as_scale,
    as_writable_rows,
    check_tensor,
    make_output,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator

_operator = Operator(reference.run, writes=("computed", "out"))


@forward_only
def quantize_fp8(
    x: Tensor,
    granularity: Literal["tensor", "token", "block"] = "tensor",
    *,
    scale: Tensor | float | None = None,
    limit: float = FP8_MAX,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(stored, scale)`: `x / scale` in FP8, rounded to nearest even, saturating at +-448.

    Args:
        x: `[..., width]`.
        granularity: Which values share a float32 scale. "tensor": all, `[1]`. "token": a row,
            `[..., 1]`. "block": 128 columns of a row, `[..., ceil(width / 128)]`.
        scale: Used as it is, and returned. Without it, each scale is `amax / limit`, where amax
            is the largest magnitude that shares it, but at least `2 ** -60`. NaN does not count
            towards amax, and is stored as NaN. An infinity makes the scale infinite.
        limit: What amax is stored as. Under 448 it leaves headroom.
        out: FP8, shaped like x; filled and returned as `stored`.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    if granularity not in ("tensor", "token", "block"):
        raise InputError(f"granularity: expected 'tensor', 'token' or 'block', got {granularity!r}")
    if not 0 < limit <= FP8_MAX:
        raise InputError(f"limit: expected a number above 0, up to 448, got {limit}")
    leading = () if granularity == "tensor" else x.shape[:-1]
    shape = (*leading, groups_per_row(granularity, x.shape[-1]))
    if scale is None:
        scale = x.new_empty(shape, dtype=torch.float32)
        given, computed = None, as_rows(scale)
    else:
        scale = as_scale("scale", scale, x.device, shape)
        given, computed = as_rows(scale), None
    out = make_output(out, x.shape, FP8, x)
    _operator(as_rows(x), granularity, float(limit), given, computed, as_writable_rows("out", out))
    return out, scale
