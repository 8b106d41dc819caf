"""Step 4: a producer warp, two consumers, and programmatic dependent launch (PDL).

One warp only copies, and starts on the weights while the launch before this one still runs. Two warpgroups each own
64 columns, and share the copies of x. Their unpacking and their epilogue are those of step 3.

Shared memory: eight stages of x and of both consumers' weights and scales, 98 KiB, so two programs fit an SM.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from tutorials.mixed_gemm import packing, problem
from tutorials.mixed_gemm.packing import GROUP, ROWS, TILE
from tutorials.mixed_gemm.step3_gluon import RESULT, W_BYTES, X_BYTES, describe, epilogue, load_weights
from tutorials.running import prepared_by, run
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.runtime.renames import tma_load

STAGES = 8
PROGRAMS = 2 * 132  # Split-K makes up to so many.


@gluon.jit
def _copy_weights(
    w: tma.tensor_descriptor, scale: tma.tensor_descriptor, ring: gl.tuple, step: gl.tensor, steps: gl.tensor
) -> None:
    """The stage's barrier also expects x, so it is not full until that has been copied too."""
    _, w_smem, scale_smem, full, _ = ring
    stage = step % full.shape[0]
    mbarrier.expect(full.index(stage), X_BYTES + 2 * W_BYTES)
    for i in gl.static_range(2):
        tile, slot = 2 * gl.program_id(0) + i, 2 * stage + i
        block = (tile * gl.num_programs(1) + gl.program_id(1)) * steps + step
        tma_load(w, [block * 32, 0], full.index(stage), w_smem.index(slot))
        tma_load(scale, [block * TILE], full.index(stage), scale_smem.index(slot))


@gluon.jit
def _producer(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, scale: tma.tensor_descriptor, ring: gl.tuple, steps: gl.tensor
) -> None:
    x_smem, _, _, full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    for early in range(gl.minimum(steps, STAGES)):
        _copy_weights(w, scale, ring, early, steps)
    pdl_wait()  # The launch before may be writing x.
    for step in range(steps):
        stage = step % STAGES
        if step >= STAGES:
            mbarrier.wait(empty.index(stage), (step // STAGES & 1) ^ 1)  # For the readers of the lap before.
            _copy_weights(w, scale, ring, step, steps)
        group = gl.program_id(1) * steps + step
        tma_load(x, [0, group * GROUP], full.index(stage), x_smem.index(stage))


@gluon.jit
def _consumer(outputs: gl.tuple, ring: gl.tuple, steps: gl.tensor, SPLITS: gl.constexpr, HALF: gl.constexpr) -> None:
    x_smem, w_smem, scale_smem, full, empty = ring
    STAGES: gl.constexpr = full.shape[0]
    zeros = gl.zeros([TILE, ROWS], gl.float32, RESULT)
    sums = zeros
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        weights = load_weights(w_smem.index(2 * stage + HALF))
        scales = scale_smem.index(2 * stage + HALF).load(gl.SliceLayout(1, RESULT))
        product = warpgroup_mma(weights, x_smem.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)
        product, weights = warpgroup_mma_wait(0, deps=[product, weights])
        mbarrier.arrive(empty.index(stage))
        sums += product * scales.to(gl.float32)[:, None]
    epilogue(sums, 2 * gl.program_id(0) + HALF, outputs, SPLITS)  # x has come, so the launch before is over.


@gluon.jit(do_not_specialize=["steps"])  # Or a 1 would arrive as a constant.
def _matmul(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, scale: tma.tensor_descriptor, out: gl.tensor,
    partials: gl.tensor, counters: gl.tensor, steps: gl.tensor, SPLITS: gl.constexpr, STAGES: gl.constexpr
) -> None:
    pdl_launch_dependents()
    x_smem = gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, GROUP], x.layout)
    w_smem = gl.allocate_shared_memory(gl.int16, [2 * STAGES, 32, 64], w.layout)
    scale_smem = gl.allocate_shared_memory(gl.bfloat16, [2 * STAGES, TILE], scale.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)  # The producer's `expect`, and then its bytes.
        mbarrier.init(empty.index(stage), 2)  # Both consumers.
    fence_async_shared()  # TMA must see the barriers initialised.
    ring = (x_smem, w_smem, scale_smem, full, empty)
    outputs = (out, partials, counters, gl.num_programs(0) * 2 * TILE)
    gl.warp_specialize(
        [
            (_consumer, (outputs, ring, steps, SPLITS, 0)),  # On the warps of the launch.
            (_consumer, (outputs, ring, steps, SPLITS, 1)),
            (_producer, (x, w, scale, ring, steps)),
        ],
        [4, 1],  # The warps of the other two partitions,
        [80, 24]  # and the registers of each of their threads.
    )


@prepared_by(packing.repack)
def matmul(x: Tensor, w: Tensor, scale: Tensor, counters: Tensor) -> Tensor:
    tiles, groups = packing.sizes_of(x, w, scale, counters)
    splits = packing.count_splits(groups, PROGRAMS // (tiles // 2))
    out = x.new_empty((problem.ROWS, tiles * TILE.value))
    partials = x.new_empty(splits * out.numel(), dtype=torch.float32)
    # Three warpgroups start with 64 registers a thread, and share them out as 88, 80 and 24.
    _matmul[tiles // 2, splits](
        *describe(x, w, scale), out, partials, counters, groups // splits, splits, STAGES, enable_fp_fusion=True,
        num_warps=4, maxnreg=64, launch_pdl=True
    )
    return out


if __name__ == "__main__":
    run(matmul, problem)
