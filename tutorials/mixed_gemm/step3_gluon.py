"""Step 3: Gluon, with TMA and the weights as wgmma's register operand.

The tiles and the split-K are those of step 2. A group's weights go from shared memory to registers once, and are
unpacked where the tensor cores read them.

One warpgroup does everything. Shared memory: six stages of x, weights and scales, 48 KiB, so four programs fit an SM.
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

from tutorials.mixed_gemm import packing, problem
from tutorials.mixed_gemm.packing import GROUP, ROWS, TILE, UNPACK
from tutorials.running import prepared_by, run
from warploom.runtime.renames import barrier, tma_load

STAGES = 6
PROGRAMS = 4 * 132  # Split-K makes up to so many.
X_BYTES = gl.constexpr(ROWS * GROUP * 2)
W_BYTES = gl.constexpr(TILE * GROUP // 2 + TILE * 2)  # With the scales.

RESULT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16]))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, RESULT.value, 2))


@gluon.jit
def load_weights(smem: gl.shared_memory_descriptor) -> gl.tensor:
    """A group's 64 x 128 weights, without their scales, as the left operand of wgmma."""
    packed = smem.reshape([TILE, 32]).load(OPERAND)
    a, b, c, d = gl.inline_asm_elementwise(UNPACK, "=&r,=&r,=&r,=&r,r", [packed], (gl.bfloat16,) * 4, True, 2)
    weights = gl.join(gl.join(a, b), gl.join(c, d)).permute(0, 3, 2, 1).reshape([TILE, GROUP])
    return gl.convert_layout(weights, OPERAND, assert_trivial=True)


@gluon.jit
def epilogue(sums: gl.tensor, tile: gl.tensor, outputs: gl.tuple, SPLITS: gl.constexpr) -> None:
    """Stores a tile's results, after the split-K reduction of step 2."""
    out, partials, counters, columns = outputs
    column = gl.arange(0, TILE, gl.SliceLayout(1, RESULT))[:, None]
    row = gl.arange(0, ROWS, gl.SliceLayout(0, RESULT))[None, :]
    results = out + row * columns + tile * TILE + column
    if SPLITS == 1:
        gl.store(results, sums.to(gl.bfloat16))
    else:
        parts = partials + (tile * SPLITS * TILE + column) * ROWS + row
        gl.store(parts + gl.program_id(1) * TILE * ROWS, sums)
        barrier()  # One thread counts, so every warp must have stored by then.
        if gl.atomic_add(counters + tile, 1, sem="acq_rel") == SPLITS - 1:
            total = gl.load(parts, cache_modifier=".cg")
            for i in gl.static_range(1, SPLITS):
                total += gl.load(parts + i * TILE * ROWS, cache_modifier=".cg")
            gl.store(results, total.to(gl.bfloat16))
            gl.store(counters + tile, 0)


@gluon.jit
def _load_stage(inputs: gl.tuple, ring: gl.tuple, step: gl.tensor, steps: gl.tensor) -> None:
    """Starts to copy a step's group, if there is such a step."""
    x, w, scale = inputs
    x_smem, w_smem, scale_smem, full = ring
    stage, exists = step % full.shape[0], step < steps
    group = gl.program_id(1) * steps + step
    block = gl.program_id(0) * gl.num_programs(1) * steps + group
    mbarrier.expect(full.index(stage), X_BYTES + W_BYTES, pred=exists)
    tma_load(w, [block * 32, 0], full.index(stage), w_smem.index(stage), pred=exists)
    tma_load(scale, [block * TILE], full.index(stage), scale_smem.index(stage), pred=exists)
    tma_load(x, [0, group * GROUP], full.index(stage), x_smem.index(stage), pred=exists)


@gluon.jit(do_not_specialize=["steps"])  # Or a 1 would arrive as a constant.
def _matmul(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, scale: tma.tensor_descriptor, out: gl.tensor,
    partials: gl.tensor, counters: gl.tensor, steps: gl.tensor, SPLITS: gl.constexpr, STAGES: gl.constexpr
) -> None:
    x_smem = gl.allocate_shared_memory(gl.bfloat16, [STAGES, ROWS, GROUP], x.layout)
    w_smem = gl.allocate_shared_memory(gl.int16, [STAGES, 32, 64], w.layout)
    scale_smem = gl.allocate_shared_memory(gl.bfloat16, [STAGES, TILE], scale.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(STAGES):
        mbarrier.init(full.index(i), 1)
    fence_async_shared()  # TMA must see the barriers initialised,
    barrier()  # and so must every warp.
    inputs, ring = (x, w, scale), (x_smem, w_smem, scale_smem, full)
    for early in range(STAGES - 1):
        _load_stage(inputs, ring, early, steps)

    zeros = gl.zeros([TILE, ROWS], gl.float32, RESULT)
    sums = zeros
    for step in range(steps):
        stage = step % STAGES
        mbarrier.wait(full.index(stage), step // STAGES & 1)
        weights = load_weights(w_smem.index(stage))
        scales = scale_smem.index(stage).load(gl.SliceLayout(1, RESULT))
        product = warpgroup_mma(weights, x_smem.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)
        barrier()  # Every warp is done with the last step's stage, so it may be filled again.
        _load_stage(inputs, ring, step - 1 + STAGES, steps)
        product, weights = warpgroup_mma_wait(0, deps=[product, weights])
        sums += product * scales.to(gl.float32)[:, None]
    epilogue(sums, gl.program_id(0), (out, partials, counters, gl.num_programs(0) * TILE), SPLITS)


def describe(x: Tensor, w: Tensor, scale: Tensor) -> tuple[TensorDescriptor, ...]:
    """A box of each is one group. The weights' 4 KiB are copied as rows of 128 bytes, the width of the swizzle."""
    swizzled, plain = gl.NVMMASharedLayout(128, 16), gl.NVMMASharedLayout(0, 16, rank=1)
    return (
        TensorDescriptor.from_tensor(x, [ROWS.value, GROUP.value], swizzled),
        TensorDescriptor.from_tensor(w.view(-1, 64), [32, 64], swizzled),
        TensorDescriptor.from_tensor(scale.view(-1), [TILE.value], plain),
    )


@prepared_by(packing.repack)
def matmul(x: Tensor, w: Tensor, scale: Tensor, counters: Tensor) -> Tensor:
    tiles, groups = packing.sizes_of(x, w, scale, counters)
    splits = packing.count_splits(groups, PROGRAMS // tiles)
    out = x.new_empty((problem.ROWS, tiles * TILE.value))
    partials = x.new_empty(splits * out.numel(), dtype=torch.float32)
    _matmul[tiles, splits](
        *describe(x, w, scale), out, partials, counters, groups // splits, splits, STAGES, enable_fp_fusion=True,
        num_warps=4
    )
    return out


if __name__ == "__main__":
    run(matmul, problem)
