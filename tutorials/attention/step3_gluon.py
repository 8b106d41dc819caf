"""Step 3: Gluon, with the softmax running while the tensor cores do.

The tiles are those of step 2, but shared memory, copies and waits are now written out. That lets
a turn of the loop start two products, this block's scores and the last block's weighted values,
and compute the softmax of the first while the second runs.

Eight warps do everything. Shared memory: the queries, and three stages of keys and values, 224 KiB.
"""

import math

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

from tutorials.attention import problem
from tutorials.running import run
from warploom.runtime.renames import barrier, tma_load, tma_store

BLOCK = gl.constexpr(128)  # Queries a program, and keys a step.
DIM = gl.constexpr(128)
SCALE = gl.constexpr(128**-0.5 * math.log2(math.e))
STAGES = gl.constexpr(3)
TILE_BYTES = gl.constexpr(128 * 128 * 2)


@gluon.jit
def _fetch(
    k: tma.tensor_descriptor, v: tma.tensor_descriptor, ring: gl.tuple, row: gl.tensor, column: gl.tensor,
    step: gl.tensor, last: gl.tensor
) -> None:
    """Starts to copy a step's keys and values, if there is such a step. Step 0 is the diagonal."""
    k_smem, v_smem, k_full, v_full = ring
    if step <= last:
        stage, key = step % STAGES, row - step * BLOCK
        mbarrier.expect(k_full.index(stage), TILE_BYTES)
        tma_load(k, [key, column], k_full.index(stage), k_smem.index(stage))
        mbarrier.expect(v_full.index(stage), TILE_BYTES)
        tma_load(v, [key, column], v_full.index(stage), v_smem.index(stage))


@gluon.jit
def _attention(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, out: tma.tensor_descriptor,
    length: gl.tensor
) -> None:
    block = gl.num_programs(0) - 1 - gl.program_id(0)
    row, column = gl.program_id(2) * length + block * BLOCK, gl.program_id(1) * DIM

    q_smem = gl.allocate_shared_memory(gl.bfloat16, [BLOCK, DIM], q.layout)
    k_smem = gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK, DIM], k.layout)
    v_smem = gl.allocate_shared_memory(gl.bfloat16, [STAGES, BLOCK, DIM], v.layout)
    q_full = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    k_full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    v_full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    mbarrier.init(q_full, 1)  # One arrival, which is `expect`, and then its bytes.
    for i in gl.static_range(STAGES):
        mbarrier.init(k_full.index(i), 1)
        mbarrier.init(v_full.index(i), 1)
    fence_async_shared()  # TMA must see the barriers initialised,
    barrier()  # and so must every warp.

    mbarrier.expect(q_full, TILE_BYTES)
    tma_load(q, [row, column], q_full, q_smem)
    ring = (k_smem, v_smem, k_full, v_full)
    for early in range(STAGES):
        _fetch(k, v, ring, row, column, early, block)

    # Which thread holds which element: 8 warps, one below the other, of 16 rows each.
    result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, result, 2)
    zeros = gl.zeros([BLOCK, 128], gl.float32, result)

    # The diagonal goes first, so that the loop has weights to start with, and needs no mask.
    mbarrier.wait(q_full, 0)
    mbarrier.wait(k_full.index(0), 0)
    qk = warpgroup_mma(q_smem, k_smem.index(0).permute((1, 0)), zeros, use_acc=False, is_async=True)
    scores = warpgroup_mma_wait(0, deps=[qk])
    query = gl.arange(0, BLOCK, gl.SliceLayout(1, result))
    key = gl.arange(0, BLOCK, gl.SliceLayout(0, result))
    scores = gl.where(query[:, None] >= key[None, :], scores, -float("inf"))
    top = gl.max(scores, 1) * SCALE
    fresh = gl.exp2(scores * SCALE - top[:, None])
    mass, sums = gl.sum(fresh, 1), zeros
    weights = gl.convert_layout(fresh.to(gl.bfloat16), operand)
    mbarrier.wait(v_full.index(0), 0)

    for step in range(1, block + 1):
        stage, phase = step % STAGES, step // STAGES & 1  # A barrier's phase flips each lap.
        mbarrier.wait(k_full.index(stage), phase)
        keys, values = k_smem.index(stage).permute((1, 0)), v_smem.index((step - 1) % STAGES)
        qk = warpgroup_mma(q_smem, keys, zeros, use_acc=False, is_async=True)
        pv = warpgroup_mma(weights, values, sums, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[qk])  # pv runs on, under the softmax.
        new_top = gl.maximum(top, gl.max(scores, 1) * SCALE)
        fresh = gl.exp2(scores * SCALE - new_top[:, None])
        decay = gl.exp2(top - new_top)
        top, mass = new_top, mass * decay + gl.sum(fresh, 1)
        # For the next turn. Its branch also keeps ptxas from waiting for pv before the softmax.
        mbarrier.wait(v_full.index(stage), phase)
        # pv reads the registers of `weights` until here, and `fresh` is to be ready by here.
        sums, weights, fresh = warpgroup_mma_wait(0, deps=[pv, weights, fresh])
        sums *= decay[:, None]
        weights = gl.convert_layout(fresh.to(gl.bfloat16), operand)
        barrier()  # Every warp is done with the last step's stage, so it may be filled again.
        _fetch(k, v, ring, row, column, step - 1 + STAGES, block)

    pv = warpgroup_mma(weights, v_smem.index(block % STAGES), sums, is_async=True)
    sums, weights = warpgroup_mma_wait(0, deps=[pv, weights])
    barrier()  # Every warp is done with the queries, so the result can leave through their memory.
    q_smem.store((sums * (1.0 / mass)[:, None]).to(gl.bfloat16))
    fence_async_shared()  # TMA must see that store,
    barrier()  # from every warp.
    tma_store(out, [row, column], q_smem)
    tma.store_wait(0)  # Shared memory must outlive the copy.


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, length, heads = problem.sizes_of(q, k, v)
    out = torch.empty_like(q)
    tile = [BLOCK.value, DIM.value]
    layout = gl.NVMMASharedLayout.get_default_for(tile, gl.bfloat16)  # Swizzled, as wgmma reads it.
    matrices = (x.view(batch * length, -1) for x in (q, k, v, out))
    descriptors = (TensorDescriptor.from_tensor(x, tile, layout) for x in matrices)
    _attention[length // BLOCK.value, heads, batch](*descriptors, length, num_warps=8, enable_fp_fusion=True)
    return out


if __name__ == "__main__":
    run(attention, problem)
