"""Step 4: warp roles, in a program that stays on its SM.

One warp only copies. Two warpgroups, of four warps, each attend with half of a tile's 128 queries.
They meet only at the barriers of the rings, so one can multiply while the other is in its softmax,
and the copies for the next tile start before this one is finished.

Shared memory: two stages of keys, three of values, and a tile of queries and of results, 224 KiB.
"""

import math
from typing import Any, NamedTuple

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
from tutorials.running import multiprocessors, run
from warploom.runtime.renames import barrier, tma_load, tma_store

BLOCK = gl.constexpr(128)  # Queries a tile, and keys a step.
ROWS = gl.constexpr(64)  # Queries a warpgroup.
DIM = gl.constexpr(128)
SCALE = gl.constexpr(128**-0.5 * math.log2(math.e))


class Ring(NamedTuple):
    """Stages of shared memory. Both sides count steps from 0; step n uses stage n % stages."""

    smem: Any
    full: Any  # A barrier a stage: its bytes have come.
    empty: Any  # A barrier a stage: its readers are done.


@gluon.jit
def _make_ring(source: tma.tensor_descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    HEIGHT: gl.constexpr = source.block_shape[0]
    smem = gl.allocate_shared_memory(gl.bfloat16, [STAGES, HEIGHT, DIM], source.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)
        mbarrier.init(empty.index(stage), READERS)
    return Ring(smem, full, empty)


@gluon.jit
def _fill(ring: Ring, step: gl.tensor, source: tma.tensor_descriptor, corner: gl.tuple) -> None:
    stage, lap = step % ring.smem.shape[0], step // ring.smem.shape[0]
    mbarrier.wait(ring.empty.index(stage), (lap & 1) ^ 1)  # In lap 0, this passes at once.
    mbarrier.expect(ring.full.index(stage), ring.smem.shape[1] * DIM * 2)
    tma_load(source, corner, ring.full.index(stage), ring.smem.index(stage))


@gluon.jit
def _take(ring: Ring, step: gl.tensor) -> gl.shared_memory_descriptor:
    stage, lap = step % ring.smem.shape[0], step // ring.smem.shape[0]
    mbarrier.wait(ring.full.index(stage), lap & 1)
    return ring.smem.index(stage)


@gluon.jit
def _release(ring: Ring, step: gl.tensor) -> None:
    mbarrier.arrive(ring.empty.index(step % ring.smem.shape[0]))


@gluon.jit
def _locate(tile: gl.tensor, blocks: gl.tensor, heads: gl.tensor) -> gl.tuple:
    """The row and column of one of this program's tiles, and which block of its request it is.

    Tiles come in pairs, a long walk and its short mirror image, so that all pairs cost the same.
    """
    pair = gl.program_id(0) + tile // 2 * gl.num_programs(0)
    short, sequence = pair % (blocks // 2), pair // (blocks // 2)
    block = gl.where(tile % 2 == 0, blocks - 1 - short, short)
    return (sequence // heads * blocks + block) * BLOCK, sequence % heads * DIM, block


@gluon.jit
def _load(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, rings: gl.tuple, sizes: gl.tuple
) -> None:
    q_ring, k_ring, v_ring = rings
    tiles, blocks, heads = sizes
    step = 0  # It runs on from tile to tile, as the phases of the barriers do.
    for tile in range(tiles):
        row, column, block = _locate(tile, blocks, heads)
        for half in gl.static_range(2):  # Each warpgroup has a stage of this ring to itself.
            _fill(q_ring, 2 * tile + half, q, (row + half * ROWS, column))
        for back in range(block + 1):  # From the diagonal to the first key.
            _fill(k_ring, step, k, (row - back * BLOCK, column))
            _fill(v_ring, step, v, (row - back * BLOCK, column))
            step += 1


@gluon.jit
def _attend(
    out: tma.tensor_descriptor, out_smem: gl.shared_memory_descriptor, rings: gl.tuple, sizes: gl.tuple,
    HALF: gl.constexpr
) -> None:
    q_ring, k_ring, v_ring = rings
    tiles, blocks, heads = sizes
    result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16])
    operand: gl.constexpr = gl.DotOperandLayout(0, result, 2)
    query = gl.arange(0, ROWS, gl.SliceLayout(1, result)) + HALF * ROWS
    key = gl.arange(0, BLOCK, gl.SliceLayout(0, result))
    zeros = gl.zeros([ROWS, 128], gl.float32, result)
    step = 0
    for tile in range(tiles):
        row, column, block = _locate(tile, blocks, heads)
        queries = _take(q_ring, 2 * tile + HALF)
        keys = _take(k_ring, step).permute((1, 0))
        qk = warpgroup_mma(queries, keys, zeros, use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(0, deps=[qk])
        _release(k_ring, step)
        scores = gl.where(query[:, None] >= key[None, :], scores, -float("inf"))
        top = gl.max(scores, 1) * SCALE
        fresh = gl.exp2(scores * SCALE - top[:, None])
        mass, sums = gl.sum(fresh, 1), zeros
        weights = gl.convert_layout(fresh.to(gl.bfloat16), operand)
        values = _take(v_ring, step)

        for _ in range(block):  # The loop of step 3, without its copies and its `barrier`.
            keys = _take(k_ring, step + 1).permute((1, 0))
            qk = warpgroup_mma(queries, keys, zeros, use_acc=False, is_async=True)
            pv = warpgroup_mma(weights, values, sums, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[qk])
            _release(k_ring, step + 1)
            new_top = gl.maximum(top, gl.max(scores, 1) * SCALE)
            fresh = gl.exp2(scores * SCALE - new_top[:, None])
            decay = gl.exp2(top - new_top)
            top, mass = new_top, mass * decay + gl.sum(fresh, 1)
            values = _take(v_ring, step + 1)
            sums, weights, fresh = warpgroup_mma_wait(0, deps=[pv, weights, fresh])
            _release(v_ring, step)
            sums *= decay[:, None]
            weights = gl.convert_layout(fresh.to(gl.bfloat16), operand)
            step += 1

        _release(q_ring, 2 * tile + HALF)
        pv = warpgroup_mma(weights, values, sums, is_async=True)
        sums, weights = warpgroup_mma_wait(0, deps=[pv, weights])
        _release(v_ring, step)
        step += 1

        tma.store_wait(0)  # The last tile's copy may still be reading out_smem,
        barrier()  # and only one thread has waited. This joins just the warps of this role.
        out_smem.index(HALF).store((sums * (1.0 / mass)[:, None]).to(gl.bfloat16))
        fence_async_shared()  # TMA must see that store,
        barrier()  # from every warp.
        tma_store(out, [row + HALF * ROWS, column], out_smem.index(HALF))
    tma.store_wait(0)  # Shared memory must outlive the copy.


@gluon.jit(do_not_specialize=["pairs", "heads"])  # Or a 1 would arrive as a constant.
def _attention(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor, out: tma.tensor_descriptor,
    pairs: gl.tensor, blocks: gl.tensor, heads: gl.tensor
) -> None:
    rings = (
        _make_ring(q, STAGES=2, READERS=1),
        _make_ring(k, STAGES=2, READERS=2),
        _make_ring(v, STAGES=3, READERS=2),  # Values are held a turn longer than their keys.
    )
    out_smem = gl.allocate_shared_memory(gl.bfloat16, [2, ROWS, DIM], out.layout)
    fence_async_shared()  # TMA must see the barriers initialised.
    sizes = (2 * gl.cdiv(pairs - gl.program_id(0), gl.num_programs(0)), blocks, heads)
    gl.warp_specialize(
        [
            (_attend, (out, out_smem, rings, sizes, 0)),  # On the warps of the launch.
            (_attend, (out, out_smem, rings, sizes, 1)),
            (_load, (q, k, v, rings, sizes)),
        ],
        [4, 1],  # The warps of the other two roles,
        [240, 24],  # and the registers of each of their threads.
    )


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    batch, length, heads = problem.sizes_of(q, k, v)
    out = torch.empty_like(q)

    def describe(x: Tensor, rows: gl.constexpr) -> TensorDescriptor:
        tile = [rows.value, DIM.value]
        layout = gl.NVMMASharedLayout.get_default_for(tile, gl.bfloat16)
        return TensorDescriptor.from_tensor(x.view(batch * length, -1), tile, layout)

    blocks = length // BLOCK.value
    pairs = batch * heads * blocks // 2
    # Three warpgroups start with 168 registers a thread, and share them out as 240, 240 and 24.
    _attention[(min(multiprocessors(), pairs),)](
        describe(q, ROWS), describe(k, BLOCK), describe(v, BLOCK), describe(out, ROWS), pairs, blocks, heads,
        num_warps=4, maxnreg=168, enable_fp_fusion=True
    )
    return out


if __name__ == "__main__":
    run(attention, problem)
