"""Step 3: warp roles and wider tiles, in a program that stays on its SM.

One warp only copies. Two warpgroups each own 64 rows of a 128 x 256 tile, as a left and a right
half. While one scales a product and adds it, the other has the tensor cores.

Shared memory: four stages of x and w, and 64 x 128 results for each warpgroup, 224 KiB.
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
from tutorials.running import multiprocessors, run
from warploom.runtime.renames import barrier, tma_load, tma_store

BLOCK = gl.constexpr(128)  # The side of a block of scales. A tile is one high and two wide.
ROWS = gl.constexpr(64)  # Of a warpgroup.
STAGES = gl.constexpr(4)


@gluon.jit
def _locate(tile: gl.tensor, rows: gl.tensor) -> gl.tuple:
    """A tile's first row and column. Neighbours share their weights, and find them in L2."""
    return tile % (rows // BLOCK) * BLOCK, tile // (rows // BLOCK) * 2 * BLOCK


@gluon.jit
def _load(x: tma.tensor_descriptor, w: tma.tensor_descriptor, ring: gl.tuple, sizes: gl.tuple) -> None:
    x_smem, w_smem, full, empty = ring
    tiles, rows, steps = sizes
    count = 0  # Of steps. It runs on from tile to tile, as the phases of the barriers do.
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = _locate(tile, rows)
        for step in range(steps):
            stage = count % STAGES
            # Waits for the readers of the lap before. In the first lap, that passes at once.
            mbarrier.wait(empty.index(stage), (count // STAGES & 1) ^ 1)
            mbarrier.expect(full.index(stage), 2 * (ROWS + BLOCK) * BLOCK)
            for i in gl.static_range(2):
                at, slot = step * BLOCK, 2 * stage + i
                tma_load(x, [row + i * ROWS, at], full.index(stage), x_smem.index(slot))
                tma_load(w, [column + i * BLOCK, at], full.index(stage), w_smem.index(slot))
            count += 1


@gluon.jit
def _store(out: tma.tensor_descriptor, corner: gl.tuple, smem: gl.shared_memory_descriptor, sums: gl.tensor) -> None:
    tma.store_wait(0)  # The last copy may still be reading smem,
    barrier()  # and only one thread has waited. This joins just the warps of this role.
    smem.store(sums.to(gl.bfloat16))
    fence_async_shared()  # TMA must see that store,
    barrier()  # from every warp.
    tma_store(out, corner, smem)


@gluon.jit
def _multiply(
    x_scale: gl.tensor, w_scale: gl.tensor, out: tma.tensor_descriptor, out_smem: gl.shared_memory_descriptor,
    ring: gl.tuple, sizes: gl.tuple, HALF: gl.constexpr
) -> None:
    x_smem, w_smem, full, empty = ring
    tiles, rows, steps = sizes
    result: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32])
    zeros = gl.zeros([ROWS, BLOCK], gl.float32, result)
    count = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column = _locate(tile, rows)
        row += HALF * ROWS
        x_scales = x_scale + row + gl.arange(0, ROWS, gl.SliceLayout(1, result))
        w_scales = w_scale + column // BLOCK * steps
        of_x, of_left, of_right = gl.load(x_scales), gl.load(w_scales), gl.load(w_scales + steps)
        left, right, product = zeros, zeros, zeros  # 64 registers a thread, each.
        for step in range(steps):
            stage = count % STAGES
            mbarrier.wait(full.index(stage), count // STAGES & 1)
            inputs = x_smem.index(2 * stage + HALF)
            left_scale, right_scale = of_x * of_left, of_x * of_right

            weights = w_smem.index(2 * stage).permute((1, 0))
            pending = warpgroup_mma(inputs, weights, product, use_acc=False, is_async=True)
            following = gl.minimum(step + 1, steps - 1)  # Its scales load under the product.
            of_x = gl.load(x_scales + following * rows)
            of_left, of_right = gl.load(w_scales + following), gl.load(w_scales + steps + following)
            product = warpgroup_mma_wait(0, deps=[pending])
            left += product * left_scale[:, None]
            # Empty assembly pins that sum here. Put off, it would need a fourth set of registers.
            left = gl.inline_asm_elementwise("", "=f,0", [left], gl.float32, is_pure=False, pack=1)

            weights = w_smem.index(2 * stage + 1).permute((1, 0))
            pending = warpgroup_mma(inputs, weights, product, use_acc=False, is_async=True)
            product = warpgroup_mma_wait(0, deps=[pending])
            mbarrier.arrive(empty.index(stage))
            right += product * right_scale[:, None]
            count += 1
        _store(out, (row, column), out_smem.index(HALF), left)
        _store(out, (row, column + BLOCK), out_smem.index(HALF), right)
    tma.store_wait(0)  # Shared memory must outlive the copy.


@gluon.jit(do_not_specialize=["tiles", "steps"])  # Or a 1 would arrive as a constant.
def _matmul(
    x: tma.tensor_descriptor, w: tma.tensor_descriptor, x_scale: gl.tensor, w_scale: gl.tensor,
    out: tma.tensor_descriptor, tiles: gl.tensor, rows: gl.tensor, steps: gl.tensor
) -> None:
    x_smem = gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, ROWS, BLOCK], x.layout)
    w_smem = gl.allocate_shared_memory(gl.float8e4nv, [2 * STAGES, BLOCK, BLOCK], w.layout)
    out_smem = gl.allocate_shared_memory(gl.bfloat16, [2, ROWS, BLOCK], out.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 1)  # The loader's `expect`, and then its bytes.
        mbarrier.init(empty.index(stage), 2)  # Both warpgroups.
    fence_async_shared()  # TMA must see the barriers initialised.
    ring, sizes = (x_smem, w_smem, full, empty), (tiles, rows, steps)
    gl.warp_specialize(
        [
            (_multiply, (x_scale, w_scale, out, out_smem, ring, sizes, 0)),  # The launch's warps.
            (_multiply, (x_scale, w_scale, out, out_smem, ring, sizes, 1)),
            (_load, (x, w, ring, sizes)),
        ],
        [4, 1],  # The warps of the other two roles,
        [240, 24]  # and the registers of each of their threads.
    )


def _describe(matrix: Tensor, rows: gl.constexpr) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8 * matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [rows.value, BLOCK.value], layout)


def matmul(x: Tensor, w: Tensor, x_scale: Tensor, w_scale: Tensor) -> Tensor:
    rows, depth, columns = problem.sizes_of(x, w, x_scale, w_scale)
    out = x.new_empty((rows, columns), dtype=torch.bfloat16)
    tiles = rows * columns // (2 * BLOCK.value**2)
    # Three warpgroups start with 168 registers a thread, and share them out as 240, 240 and 24.
    _matmul[(min(multiprocessors(), tiles),)](
        _describe(x, ROWS), _describe(w, BLOCK), x_scale, w_scale, _describe(out, ROWS), tiles, rows,
        depth // BLOCK.value, num_warps=4, maxnreg=168, enable_fp_fusion=True
    )
    return out


if __name__ == "__main__":
    run(matmul, problem)
