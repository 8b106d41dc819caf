"""Step 2: unpacking by bit tricks, swapped operands, and split-K.

A program owns 64 columns of the result over a part of the depth, and computes their transpose, `w @ x.T`. The last of
a tile's programs to finish adds up their partial sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tutorials.mixed_gemm import packing, problem
from tutorials.mixed_gemm.packing import GROUP, ROWS, TILE, UNPACK
from tutorials.running import prepared_by, run

STAGES = 4
PROGRAMS = 4 * 132  # Split-K makes up to so many.


@triton.jit
def unpack(packed: tl.tensor) -> tl.tuple:
    """From int16, four bfloat16 tensors of the same shape: each nibble, less 8."""
    return tl.inline_asm_elementwise(UNPACK, "=&r,=&r,=&r,=&r,r", [packed], (tl.bfloat16,) * 4, is_pure=True, pack=2)


@triton.jit
def _matmul(
    x: tl.tensor, w: tl.tensor, scale: tl.tensor, out: tl.tensor, partials: tl.tensor, counters: tl.tensor,
    groups: tl.tensor, SPLITS: tl.constexpr
) -> None:
    tile, split, steps = tl.program_id(0), tl.program_id(1), groups // SPLITS
    column, row, lane = tl.arange(0, TILE)[:, None], tl.arange(0, ROWS)[None, :], tl.arange(0, 32)
    first, last = split * steps, (split + 1) * steps - 1
    x_tile = x + row * groups * GROUP + lane[:, None]
    w_tile = w + (tile * groups * TILE + column) * 32 + lane[None, :]
    scale_tile = scale + tile * groups * TILE + column

    sums, scales = tl.zeros([TILE, ROWS], tl.float32), tl.load(scale_tile + first * TILE)
    for group in range(first, last + 1):
        following = tl.load(scale_tile + tl.minimum(group + 1, last) * TILE)  # Triton loads only operands ahead.
        quarters = unpack(tl.load(w_tile + group * TILE * 32))
        product = tl.zeros([TILE, ROWS], tl.float32)
        for i in tl.static_range(4):
            product = tl.dot(quarters[i], tl.load(x_tile + group * GROUP + 32 * i), product)
        sums += product * scales.to(tl.float32)
        scales = following

    results = out + row * tl.num_programs(0) * TILE + tile * TILE + column
    if SPLITS == 1:
        tl.store(results, sums.to(tl.bfloat16))
    else:
        parts = partials + (tile * SPLITS * TILE + column) * ROWS + row
        tl.store(parts + split * TILE * ROWS, sums)
        tl.debug_barrier()  # One thread counts, so every warp must have stored by then.
        if tl.atomic_add(counters + tile, 1, sem="acq_rel") == SPLITS - 1:
            total = tl.load(parts, cache_modifier=".cg")  # From L2, where other SMs' stores are.
            for i in tl.static_range(1, SPLITS):
                total += tl.load(parts + i * TILE * ROWS, cache_modifier=".cg")
            tl.store(results, total.to(tl.bfloat16))
            tl.store(counters + tile, 0)  # For the next launch.


@prepared_by(packing.repack)
def matmul(x: Tensor, w: Tensor, scale: Tensor, counters: Tensor) -> Tensor:
    tiles, groups = packing.sizes_of(x, w, scale, counters)
    splits = packing.count_splits(groups, PROGRAMS // tiles)
    out = x.new_empty((problem.ROWS, tiles * TILE.value))
    partials = x.new_empty(splits * out.numel(), dtype=torch.float32)
    _matmul[tiles, splits](
        x, w, scale, out, partials, counters, groups, splits, enable_fp_fusion=True, num_warps=4, num_stages=STAGES
    )
    return out


if __name__ == "__main__":
    run(matmul, problem)
