"""One row of bfloat16 times weights that stream through shared memory, in Gluon.

Each SM has one program, which takes its share of *blocks* of 16 weight rows. A *step* is 1 KiB of
each row of a block. Blocks go along K together, in *batches*, so that x is prepared once for all of
them. A program's warps have roles:

| Partition | Warps | Work |
|---|---|---|
| `multiply_blocks` | 8 | Shares each step's K: see `units` |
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

from warploom.ops.grouped_gemm.weights import INT4, INT8
from warploom.ops.linear.matvec.hopper.multiplying import (
    BATCH,
    Finish,
    Share,
    Source,
    Stages,
    multiply_blocks,
)
from warploom.ops.linear.matvec.hopper.units import UNIT_BYTES
from warploom.ops.linear.pairs import ROWS
from warploom.primitives.gpu.pdl import pdl_launch_dependents
from warploom.primitives.gpu.pipeline import consumer_wait, make_pipeline, producer_acquire
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import tma_load

_BITS = {torch.bfloat16: 16, INT8: 8, INT4: 4}
_WARPS, _STEP_WORDS = 8, 256
_LEAST_SIDE = 4096  # For smaller bfloat16 weights, the portable kernel is as fast.
# Under way at once while the ring first fills. With more, the kernels ahead queue behind them for
# their inputs: on an H200 a layer of Llama-3.1-8B in int4 takes 1.4 us longer.
_EARLY_STEPS = gl.constexpr(2)


class Tiles(NamedTuple):
    stages: int
    registers: int  # Of a thread, on average over three warpgroups.


def choose(weight: Tensor, adds: bool) -> Tiles:
    """In a decoder, products that add take turns with products that do not.

    The first kind takes over half of an SM's registers, and the second over half of its shared
    memory. So an SM can hold one of each, but never gets two programs of one launch, which
    would leave another SM idle.
    """
    stages = (4, 6) if weight.dtype == INT4 else (6, 7)
    return Tiles(stages[0], 88) if adds else Tiles(stages[1], 80)


def declines(
    x: Tensor, weight: Tensor, _bias: Any, scale: Tensor | None, norm: Tensor | None, *rest: Any
) -> str | None:
    if weight.dtype not in _BITS:
        return f"it needs weights in bfloat16, int8 or int4, not {weight.dtype}"
    # A float32 result would show how x is rounded.
    if any(t is not None and t.dtype != torch.bfloat16 for t in (x, norm, rest[-1])):
        return "it needs x, the norm and the result in bfloat16"
    if weight.dtype == torch.bfloat16 and min(weight.shape) < _LEAST_SIDE:
        return f"it needs bfloat16 weights of at least {_LEAST_SIDE} by {_LEAST_SIDE}"
    if not weight.numel() or weight.shape[1] * weight.itemsize % UNIT_BYTES.value:
        return "it needs weights, in rows of a multiple of 16 bytes"
    copied = (weight, scale) if scale is not None and weight.dtype == INT4 else (weight,)
    if any(t.data_ptr() % 16 or t.stride(0) * t.itemsize % 16 or not t.stride(0) for t in copied):
        return "it needs rows of weights, and of int4's scales, that are aligned to 16 bytes"
    return None


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, w_scale: Tensor | None, norm: Tensor | None,
    eps: float, gated: bool, adds: bool, out: Tensor,
) -> None:  # fmt: skip
    (_, depth), (_, width) = x.shape, out.shape
    tiles, words, row_scale = choose(weight, adds), None, None
    if w_scale is not None and weight.dtype == INT4:
        words = _boxes(w_scale.view(torch.int32)[..., 0], _STEP_WORDS // 4)
    elif w_scale is not None:
        row_scale = (w_scale, w_scale.stride(0))
    _stream(
        (min(gpu(x.device).multiprocessors, triton.cdiv(width, ROWS.value)),),
        Source(x, norm, depth), _boxes(weight.view(torch.int32), _STEP_WORDS), words,
        Finish(row_scale, bias, out, eps), width,
        STAGES=tiles.stages, BITS=_BITS[weight.dtype], PARTS=2 if gated else 1, ADDS=adds,
        num_warps=_WARPS, maxnreg=tiles.registers,
    )  # fmt: skip


def _boxes(words: Tensor, width: int) -> TensorDescriptor:
    return TensorDescriptor.from_tensor(words, [ROWS.value, width], gl.NVMMASharedLayout(128, 32))


@gpu_kernel("finish", "width", language=gluon)
def _stream(
    source: Source, weight: tma.tensor_descriptor, words: tma.tensor_descriptor | None,
    finish: Finish, width: gl.tensor,
    STAGES: gl.constexpr, BITS: gl.constexpr, PARTS: gl.constexpr, ADDS: gl.constexpr,
) -> None:  # fmt: skip
    """A *band* of 16 results takes `PARTS` blocks: one, or one of gate rows and one of up rows."""
    pdl_launch_dependents()
    pipeline = make_pipeline(_allocate(weight, STAGES), STAGES, 1)
    stages = Stages(pipeline, () if words is None else _allocate(words, STAGES))
    fence_async_shared()  # TMA must see the barriers initialised.
    bands, program = gl.cdiv(width, ROWS), gl.program_id(0)
    each, rest = bands // gl.num_programs(0), bands % gl.num_programs(0)
    first = program * each + gl.minimum(program, rest)
    share = Share(first * ROWS, (each + (program < rest)) * PARTS, width)
    gl.warp_specialize(
        [
            (multiply_blocks, (stages, share, source, finish, BITS, PARTS, ADDS)),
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
    turn = 0
    for first in range(0, share.blocks, BATCH):
        for k in range(0, weight.shape[1], weight.block_shape[1]):
            for block in range(first, gl.minimum(first + BATCH, share.blocks)):
                row = share.first + block // PARTS * ROWS + block % PARTS * share.width
                _load_step(stages, turn, weight, words, row, k)
                turn += 1


@gluon.jit
def _load_step(
    stages: Stages, turn: gl.tensor, weight: tma.tensor_descriptor,
    words: tma.tensor_descriptor | None, row: gl.tensor, k: gl.tensor,
) -> None:  # fmt: skip
    """Past the weights' ends, TMA gives zeros."""
    WORD_BYTES: gl.constexpr = 0 if words is None else words.block_type.nbytes
    if (turn >= _EARLY_STEPS) & (turn < stages.pipeline.full.shape[0]):
        consumer_wait(stages.pipeline, turn - _EARLY_STEPS)
    stage = producer_acquire(stages.pipeline, turn)
    full = stages.pipeline.full.index(stage)
    mbarrier.expect(full, weight.block_type.nbytes + WORD_BYTES)
    tma_load(weight, [row, k], full, stages.pipeline.buffer.index(stage))
    if words is not None:
        tma_load(words, [row, k // 4], full, stages.words.index(stage))
