"""One row of bfloat16 times int8 or int4 weights in Gluon, which stream through shared memory.

Each SM has one program. It takes its share of *blocks* of 16 weight rows, and walks each along K in
*steps* of 1 KiB a row. Its warps have roles:

| Partition | Warps | Work |
|---|---|---|
| `multiply_blocks` | 8 | Keeps x in registers, and shares each step's K |
| `_load_blocks` | 1 | Keeps a ring of steps full, from before the kernel ahead has finished |

Two such kernels share an SM, so memory stays busy for the next one while this one waits for x.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warploom.ops.grouped_gemm.weights import INT4, INT8, INTEGERS
from warploom.ops.linear.matvec.hopper.multiplying import Finish, Share, Stages, multiply_blocks
from warploom.ops.linear.pairs import ROWS
from warploom.primitives.gpu.overlap import let_next_start
from warploom.primitives.gpu.ring import make_ring, wait_empty, wait_full
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import tma_load

MAX_DEPTH = 32768  # x then takes 64 registers of each thread.
_WARPS, _STEP_BYTES = 8, 1024
# Under way at once while the ring first fills. With more, the kernels ahead queue behind them for
# their inputs: on an H200 a layer of Llama-3.1-8B in int4 takes 2 us longer.
_EARLY_STEPS = gl.constexpr(2)


class Tiles(NamedTuple):
    stages: int
    registers: int  # Of a thread, on average over three warpgroups.


def choose(weight: Tensor, depth: int, adds: bool) -> Tiles:
    """In a decoder, products that add take turns with products that do not.

    The first kind takes over half of an SM's registers, and the second over half of its shared
    memory. So an SM can hold one of each, but never gets two programs of one launch, which
    would leave another SM idle.
    """
    stages = (4, 6) if weight.dtype == INT4 else (6, 7)
    registers = 168 if depth > MAX_DEPTH // 2 else 88 if adds else 80
    return Tiles(stages[0] if adds else stages[1], registers)


def declines(
    x: Tensor, weight: Tensor, _bias: Any, scale: Tensor, norm: Tensor | None, *_: Any
) -> str | None:
    if x.dtype != torch.bfloat16 or weight.dtype not in INTEGERS:
        return f"it needs bfloat16 over int8 or int4, not {x.dtype} over {weight.dtype}"
    if norm is not None and norm.dtype != x.dtype:
        return f"it needs a norm in bfloat16, not {norm.dtype}"
    if not weight.numel() or x.shape[1] > MAX_DEPTH:
        return f"it needs weights, in rows of up to {MAX_DEPTH}"
    copied = (weight, scale) if weight.dtype == INT4 else (weight,)
    if any(t.data_ptr() % 16 or t.stride(0) * t.itemsize % 16 or not t.stride(0) for t in copied):
        return "it needs rows of weights, and of int4's scales, that are aligned to 16 bytes"
    return None


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, w_scale: Tensor, norm: Tensor | None,
    eps: float, gated: bool, adds: bool, out: Tensor,
) -> None:  # fmt: skip
    (_, depth), (_, width) = x.shape, out.shape
    tiles, words, row_scale = choose(weight, depth, adds), None, None
    if weight.dtype == INT8:
        row_scale = (w_scale, w_scale.stride(0))
    else:
        words = _boxes(w_scale.view(torch.int32)[..., 0], _STEP_BYTES // 16)
    _stream(
        (min(gpu(x.device).multiprocessors, triton.cdiv(width, ROWS.value)),), x, norm,
        _boxes(weight, _STEP_BYTES), words, Finish(row_scale, bias, out, eps), width,
        DEPTH=depth, STAGES=tiles.stages, PARTS=2 if gated else 1, ADDS=adds,
        num_warps=_WARPS, maxnreg=tiles.registers,
    )  # fmt: skip


def _boxes(matrix: Tensor, width: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * matrix.itemsize)
    return TensorDescriptor.from_tensor(matrix, [ROWS.value, width], layout)


@gpu_kernel("finish", "width", language=gluon)
def _stream(
    x: gl.tensor, norm: gl.tensor | None, weight: tma.tensor_descriptor,
    words: tma.tensor_descriptor | None, finish: Finish, width: gl.tensor, DEPTH: gl.constexpr,
    STAGES: gl.constexpr, PARTS: gl.constexpr, ADDS: gl.constexpr,
) -> None:  # fmt: skip
    """A *band* of 16 results takes `PARTS` blocks: one, or one of gate rows and one of up rows."""
    let_next_start()
    ring = make_ring(_allocate(weight, STAGES), STAGES, 1)
    stages = Stages(ring, () if words is None else _allocate(words, STAGES))
    fence_async_shared()  # TMA must see the barriers initialised.
    bands, program = gl.cdiv(width, ROWS), gl.program_id(0)
    each, rest = bands // gl.num_programs(0), bands % gl.num_programs(0)
    first = program * each + gl.minimum(program, rest)
    share = Share(first * ROWS, (each + (program < rest)) * PARTS, width)
    gl.warp_specialize(
        [
            (multiply_blocks, (stages, share, x, norm, finish, DEPTH, PARTS, ADDS)),
            (_load_blocks, (stages, share, weight, words, PARTS)),
        ],
        [1],
        [24],
    )


@gluon.jit
def _allocate(boxes: tma.tensor_descriptor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    WIDTH: gl.constexpr = boxes.block_shape[1]
    return gl.allocate_shared_memory(boxes.dtype, [STAGES, ROWS, WIDTH], boxes.layout)


@gluon.jit
def _load_blocks(
    stages: Stages, share: Share, weight: tma.tensor_descriptor,
    words: tma.tensor_descriptor | None, PARTS: gl.constexpr,
) -> None:  # fmt: skip
    """Past the weights' ends, TMA gives zeros."""
    WORD_BYTES: gl.constexpr = 0 if words is None else words.block_type.nbytes
    turn = 0
    for block in range(share.blocks):
        row = share.first + block // PARTS * ROWS + block % PARTS * share.width
        for k in range(0, weight.shape[1], weight.block_shape[1]):
            if (turn >= _EARLY_STEPS) & (turn < stages.ring.full.shape[0]):
                wait_full(stages.ring, turn - _EARLY_STEPS)
            stage = wait_empty(stages.ring, turn)
            full = stages.ring.full.index(stage)
            mbarrier.expect(full, weight.block_type.nbytes + WORD_BYTES)
            tma_load(weight, [row, k], full, stages.ring.buffer.index(stage))
            if words is not None:
                tma_load(words, [row, k // 16], full, stages.words.index(stage))
            turn += 1
