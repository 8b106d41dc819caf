"""The shared memory of a `prefill` program."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from warploom.ops.attention.hopper import worklist
from warploom.ops.attention.hopper.operands import widened
from warploom.primitives.gpu.layouts import UNSWIZZLED, allocate_matrices
from warploom.primitives.gpu.pipeline import Pipeline, consumer_wait, make_pipeline
from warploom.runtime.renames import reinterpret

HALF_ROWS = gl.constexpr(worklist.BLOCK_ROWS.value // 2)


class Stages(NamedTuple):
    q: Any  # A stage is a tile's two halves,
    tiles: Any  # and its fields.
    k: Any  # As the products take them.
    v: Any
    stored_k: Any  # As TMA copies them: the same rings, unless they have to be widened.
    stored_v: Any
    scales: Any  # A step's per-token scales, k's and then v's, if there are any.
    out: Any  # A tile's two halves on their way out, if there is room.


@gluon.jit
def allocate_stages(
    q_dtype: gl.constexpr, kv_dtype: gl.constexpr, out_dtype: gl.constexpr,
    FORM: gl.constexpr, KEYS: gl.constexpr,
) -> Stages:  # fmt: skip
    WIDTH: gl.constexpr = FORM.head_dim
    TILES: gl.constexpr = 1 if WIDTH * q_dtype.primitive_bitwidth > 2048 else 2  # What fits.
    STORED: gl.constexpr = 1 if FORM.widens_k else 2
    k = make_pipeline(
        allocate_matrices(widened(q_dtype) if FORM.widens_k else kv_dtype, 2, KEYS, WIDTH), 2, 2
    )
    v = make_pipeline(allocate_matrices(widened(kv_dtype), 2, KEYS, WIDTH), 2, 2)
    CONSUMERS: gl.constexpr = 4 if FORM.widens_v else 3  # Every partition but `load_keys`.
    return Stages(
        make_pipeline(allocate_matrices(q_dtype, 2 * TILES, HALF_ROWS, WIDTH), TILES, CONSUMERS),
        gl.allocate_shared_memory(gl.int32, [TILES, worklist.FIELDS], UNSWIZZLED),
        k,
        v,
        make_pipeline(allocate_matrices(kv_dtype, STORED, KEYS, WIDTH), STORED, 1)
        if FORM.widens_k
        else k,
        make_pipeline(allocate_matrices(kv_dtype, STORED, KEYS, WIDTH), STORED, 1)
        if FORM.widens_v
        else v,
        _scales_pipeline(KEYS) if FORM.per_token else (),
        allocate_matrices(out_dtype, 2, HALF_ROWS, WIDTH) if FORM.stages_out else (),
    )


@gluon.jit
def _scales_pipeline(KEYS: gl.constexpr) -> Pipeline:
    return make_pipeline(gl.allocate_shared_memory(gl.float32, [4, KEYS], UNSWIZZLED), 2, 2)


@gluon.jit
def next_tile(stages: Stages, number: gl.tensor) -> gl.tensor:
    """Waits for the queries of this program's `number`-th tile, and returns its fields."""
    fields = stages.tiles.index(consumer_wait(stages.q, number))
    return fields.load(worklist.every_thread(gl.num_warps()))


@gluon.jit
def as_boxes(
    buffer: gl.shared_memory_descriptor, boxes: tma.tensor_descriptor
) -> gl.shared_memory_descriptor:
    """A buffer as TMA's boxes. A matrix lies as columns of 128 bytes, each from top to bottom."""
    ROWS: gl.constexpr = boxes.block_shape[1]
    WIDTH: gl.constexpr = boxes.block_shape[3]
    COUNT: gl.constexpr = buffer.numel // (ROWS * WIDTH)
    layout: gl.constexpr = boxes.layout
    return reinterpret(buffer, buffer.dtype, [COUNT, 1, ROWS, 1, WIDTH], layout)


@gluon.jit
def clear_rows(matrix: gl.shared_memory_descriptor, first: gl.tensor) -> None:
    """Zeroes a matrix from row `first` on. Such values have no weight, but 0 times NaN is NaN."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    ROWS: gl.constexpr = matrix.shape[0]
    for top in gl.static_range(0, ROWS, 32):
        if first < top + 32:
            rows, row = matrix.slice(top, 32), top + gl.arange(0, 32, gl.SliceLayout(1, layout))
            rows.store(gl.where((row < first)[:, None], rows.load(layout), 0.0))
