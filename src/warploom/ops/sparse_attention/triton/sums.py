"""Adds up, in a fixed order, the parts that programs left of parameters' gradients."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel


def sum_parts(parts: Tensor, count: int, outs: tuple[Any, ...], sizes: tuple[int, ...]) -> None:
    """For each of the contiguous `outs` in turn, `parts` holds `count` arrays of its size. All are float32."""
    largest = max(sizes)
    block = 8 if largest <= 1024 else 64  # Short results get more programs, since they may have many parts.
    _sum_parts(
        (-(-largest // block), len(outs)), parts, count, outs, sizes, BLOCK=block, BLOCK_PARTS=4096 // block,
        signature=len(outs)
    )


@gpu_kernel("parts", "count", "outs", "sizes")
def _sum_parts(
    parts: tl.tensor, count: tl.tensor, outs: tl.tuple, sizes: tl.tuple, BLOCK: tl.constexpr, BLOCK_PARTS: tl.constexpr
) -> None:
    which, at = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    size = pick(sizes, which)
    for earlier in tl.static_range(len(sizes) - 1):
        parts += tl.where(earlier < which, count, 0).to(tl.int64) * sizes[earlier]
    pdl_sync()

    if tl.program_id(0) * BLOCK < size:
        acc = tl.full([BLOCK_PARTS, BLOCK], 0.0, tl.float32)
        for start in range(0, count, BLOCK_PARTS):
            part = start + tl.arange(0, BLOCK_PARTS)[:, None]
            acc += tl.load(parts + part.to(tl.int64) * size + at[None, :], (part < count) & (at < size), other=0.0)
        tl.store(pick(outs, which) + at, tl.sum(acc, 0), at < size)


@triton.jit
def pick(choices: tl.tuple, which: tl.tensor) -> tl.tensor:
    chosen = choices[0]
    for at in tl.static_range(1, len(choices)):
        if which == at:
            chosen = choices[at]
    return chosen
