"""How the loader brings a step's FP8 scales into its stage.

By default it copies them asynchronously. But a warp then reads 32 lines in each step, through the
port that feeds the tensor cores. So for wide tiles it fetches several steps' scales at once into
its registers, and stores them from there.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.runtime.renames import async_load


class Scales(NamedTuple):
    """The scales of a tile's rows of x, or of its panels."""

    pointers: Any  # At step 0.
    stride: Any  # From step to step.
    fetched: Any  # [rows or panels, steps], if they pass through registers.


@gluon.jit
def open_scales(
    pointers: gl.tensor, stride: gl.tensor, k: gl.tensor, STEPS: gl.constexpr
) -> Scales:
    if STEPS:
        return Scales(pointers, stride, gl.load(_addresses(pointers, stride, k, STEPS)))
    else:
        return Scales(pointers, stride, ())


@gluon.jit
def _addresses(
    pointers: gl.tensor, stride: gl.tensor, k: gl.tensor, STEPS: gl.constexpr
) -> gl.tensor:
    """Of the `STEPS` steps around step k. Several lie side by side, aligned."""
    layout: gl.constexpr = gl.BlockedLayout([1, STEPS], [32, 1], [4, 1], [1, 0])
    column = gl.convert_layout(pointers, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    if STEPS == 1:
        return column + k.to(gl.int64) * stride
    else:
        together = column + (k & -STEPS) + gl.arange(0, STEPS, gl.SliceLayout(0, layout))[None, :]
        return gl.max_contiguous(gl.multiple_of(together, [16, 16]), [1, STEPS])


@gluon.jit
def put(
    target: gl.shared_memory_descriptor, scales: Scales, k: gl.tensor, is_last: gl.tensor,
    STEPS: gl.constexpr,
) -> Scales:  # fmt: skip
    """Starts step k's scales on their way to `target`. Returns `scales` for the next step."""
    if STEPS:
        step = gl.arange(0, STEPS, gl.SliceLayout(0, scales.fetched.type.layout))[None, :]
        target.store(gl.sum(gl.where(step == k % STEPS, scales.fetched, -0.0), 1))
        addresses = _addresses(scales.pointers, scales.stride, k + 1, STEPS)
        fetched = gl.load(addresses, ~is_last & ((k + 1) % STEPS == 0), scales.fetched)
        return Scales(scales.pointers, scales.stride, fetched)
    else:
        async_load(target, scales.pointers + k.to(gl.int64) * scales.stride)
        return scales
