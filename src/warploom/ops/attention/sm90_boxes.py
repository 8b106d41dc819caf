"""TMA's copies of heads into shared memory. A *box* is some tokens of one head, and at most 128 bytes of each."""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warploom.primitives.gpu.layouts import boxes_of
from warploom.primitives.gpu.pipeline import Pipeline
from warploom.runtime.renames import reinterpret, tma_load


def head_boxes(x: Tensor, tokens: int) -> TensorDescriptor:
    return boxes_of(x, [1, tokens, 1, min(x.shape[3], 128 // x.itemsize)])


@gluon.jit
def as_boxes(buffer: gl.shared_memory_descriptor, boxes: tma.tensor_descriptor) -> gl.shared_memory_descriptor:
    """A buffer as TMA's boxes. A matrix lies as columns of 128 bytes, each from top to bottom."""
    ROWS: gl.constexpr = boxes.block_shape[1]
    WIDTH: gl.constexpr = boxes.block_shape[3]
    COUNT: gl.constexpr = buffer.numel // (ROWS * WIDTH)
    layout: gl.constexpr = boxes.layout
    return reinterpret(buffer, buffer.dtype, [COUNT, 1, ROWS, 1, WIDTH], layout)


@gluon.jit
def copy_boxes(
    pipeline: Pipeline, tails: gl.tuple, stage: gl.tensor, x: tma.tensor_descriptor, places: gl.tuple, head: gl.tensor
) -> None:
    """Fills a stage with a row of boxes from each place. A tail is one box wide."""
    ROWS: gl.constexpr = x.block_shape[1]
    WIDTH: gl.constexpr = x.block_shape[3]
    COLUMNS: gl.constexpr = pipeline.buffer.shape[2] // WIDTH
    HEIGHT: gl.constexpr = pipeline.buffer.shape[1] // ROWS  # Of one matrix, in boxes.
    boxes, full = as_boxes(pipeline.buffer, x), pipeline.full.index(stage)
    mbarrier.expect(full, len(places) * (COLUMNS + len(tails)) * ROWS * WIDTH * x.dtype.primitive_bitwidth // 8)
    for row in gl.static_range(len(places)):
        for column in gl.static_range(COLUMNS):
            box = (row // HEIGHT * COLUMNS + column) * HEIGHT + row % HEIGHT
            corner = [places[row][0], places[row][1], head, column * WIDTH]
            tma_load(x, corner, full, boxes.index(stage * (len(places) * COLUMNS) + box))
        if len(tails):
            corner = [places[row][0], places[row][1], head, COLUMNS * WIDTH]
            tma_load(x, corner, full, as_boxes(tails[0], x).index(stage * len(places) + row))
