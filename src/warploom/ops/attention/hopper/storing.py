"""How `prefill` writes out half a tile."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
)

from warploom.ops.attention.hopper import softmax
from warploom.ops.attention.hopper.operands import Batch, at, lse_at
from warploom.ops.attention.hopper.stages import HALF_ROWS, Stages, as_boxes
from warploom.ops.attention.hopper.weighing import (
    Rows,
    each_row,
)
from warploom.ops.attention.hopper.worklist import Tile
from warploom.primitives.gpu.arithmetic import LOG2_E
from warploom.primitives.gpu.layouts import View
from warploom.runtime.renames import barrier, tma_store


@gluon.jit
def store_half(
    stages: Stages, out: View, boxes: tma.tensor_descriptor, lse: gl.tensor | None, batch: Batch,
    tile: Tile, rows: Rows, sums: gl.tensor, FORM: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    mass = gl.sum(rows.mass, 1)
    if lse is not None:
        row = gl.arange(0, HALF_ROWS, mass.type.layout)
        pointers = lse_at(lse, batch, tile.q_item, tile.token + row, tile.head)
        gl.store(pointers, (rows.top + gl.log2(mass)) / LOG2_E, row < tile.rows)
    results = (sums * each_row(softmax.inverse(mass) * rows.gain, sums)).to(boxes.dtype)
    # TMA would write a half that is not full over the next request's rows.
    if not FORM.stages_out or tile.rows < HALF_ROWS:
        _store_from_registers(out, tile, results)
    else:
        COLUMNS: gl.constexpr = FORM.head_dim // boxes.block_shape[3]
        tma.store_wait(0)  # The last tile's copy may still be reading this memory,
        barrier()  # and only one thread has waited.
        stages.out.index(HALF).store(results)
        fence_async_shared()  # TMA must see that store,
        barrier()  # from every warp.
        for column in gl.static_range(COLUMNS):
            box = as_boxes(stages.out, boxes).index(HALF * COLUMNS + column)
            tma_store(boxes, [tile.q_item, tile.token, tile.head, column * box.shape[3]], box)


@gluon.jit
def _store_from_registers(out: View, tile: Tile, results: gl.tensor) -> None:
    layout: gl.constexpr = gl.DotOperandLayout(0, results.type.layout, 4)  # Whole 32-byte sectors.
    row = gl.arange(0, HALF_ROWS, gl.SliceLayout(1, layout))[:, None]
    feature = gl.arange(0, results.shape[1], gl.SliceLayout(0, layout))[None, :]
    pointers = at(out, tile.q_item, tile.token + row, tile.head) + feature
    gl.store(pointers, gl.convert_layout(results, layout), row < tile.rows)
