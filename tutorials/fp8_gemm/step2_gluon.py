"""Step 2: Gluon, with TMA and an asynchronous product.

The tiles are those of step 1. All that a step needs besides its product and its sum, which is
starting a later step's copies and loading the next scales, now happens while the product runs.

Eight warps do everything. Shared memory: five stages of x and w, and the result, 192 KiB.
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from tutorials.fp8_gemm import problem
from tutorials.running import run
from warploom.runtime.renames import barrier, tma_load, tma_store

BLOCK = gl.constexpr(128)  # The side of a tile, and of a block of scales.
STAGES = gl.constexpr(5)


@gluon.jit
def _fetch(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, ring: gl.tuple, row: gl.tensor, column: gl.tensor,
    step: gl.tensor, steps: gl.tensor
) -> None:
    """Starts to copy a step's tiles, if there is such a step."""
    x_smem, w_smem, full = ring
    stage, exists = step % STAGES, step < steps
    mbarrier.expect(full.index(stage), 2 * BLOCK * BLOCK, pred=exists)
    tma_load(x, [row, step * BLOCK], full.index(stage), x_smem.index(stage), pred=exists)
    tma_load(w, [column, step * BLOCK], full.index(stage), w_smem.index(stage), pred=exists)


@gluon.jit(do_not_specialize=["steps"])  # Or a 1 would arrive as a constant.
def _matmul(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, x_scale: gl.tensor, w_scale: gl.tensor,
    out: tma.tensor_descriptor, rows: gl.tensor, steps: gl.tensor
) -> None:
    row, column = gl.program_id(0) * BLOCK, gl.program_id(1) * BLOCK
    x_smem = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK, BLOCK], x.layout)
    w_smem = gl.allocate_shared_memory(gl.float8e4nv, [STAGES, BLOCK, BLOCK], w.layout)
    out_smem = gl.allocate_shared_memory(gl.bfloat16, [BLOCK, BLOCK], out.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), 1)
    fence_async_shared()  # TMA must see the barriers initialised,
    barrier()  # and so must every warp.
    ring = (x_smem, w_smem, full)
    for early in range(STAGES - 1):
        _fetch(x, w, ring, row, column, early, steps)

    # 8 warps of 16 rows each. An FP8 instruction is 32 deep.
    result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 32])
    x_scales = x_scale + row + gl.arange(0, BLOCK, gl.SliceLayout(1, result))
    w_scales = w_scale + gl.program_id(1) * steps
    of_x, of_w = gl.load(x_scales), gl.load(w_scales)
    zeros = gl.zeros([BLOCK, BLOCK], gl.float32, result)
    sums = zeros
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)  # The phase flips each lap.
        weights = w_smem.index(stage).permute((1, 0))
        product = warpgroup_mma(x_smem.index(stage), weights, zeros, use_acc=False, is_async=True)
        barrier()  # Every warp is done with the last step's stage, so it may be filled again.
        _fetch(x, w, ring, row, column, step - 1 + STAGES, steps)
        scale, following = of_x * of_w, gl.minimum(step + 1, steps - 1)
        of_x, of_w = gl.load(x_scales + following * rows), gl.load(w_scales + following)
        sums += warpgroup_mma_wait(0, deps=[product]) * scale[:, None]

    out_smem.store(sums.to(gl.bfloat16))
    fence_async_shared()  # TMA must see that store,
    barrier()  # from every warp.
    tma_store(out, [row, column], out_smem)
    tma.store_wait(0)  # Shared memory must outlive the copy.


def _describe(matrix: Tensor) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [BLOCK.value, BLOCK.value], layout)


def matmul(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    rows, depth, columns = problem.sizes_of(x, w, x_scale, w_scale)
    out = x.new_empty((rows, columns), dtype=torch.bfloat16)
    _matmul[rows // BLOCK.value, columns // BLOCK.value](
        _describe(x), _describe(w), x_scale, w_scale, _describe(out), rows, depth // BLOCK.value, num_warps=8,
        enable_fp_fusion=True
    )
    return out


if __name__ == "__main__":
    run(matmul, problem)
