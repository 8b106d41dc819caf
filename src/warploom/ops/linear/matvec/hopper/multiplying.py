"""The partition that computes. Its warps share each step's K, and pool their sums once a batch."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from warploom.ops.linear.matvec.hopper import digits, floats, units
from warploom.ops.linear.matvec.hopper.units import Weights
from warploom.ops.linear.pairs import ROWS
from warploom.primitives.gpu.pdl import pdl_wait
from warploom.primitives.gpu.pipeline import consumer_release, consumer_wait
from warploom.runtime.renames import barrier

BATCH = gl.constexpr(16)  # Blocks.


class Stages(NamedTuple):
    pipeline: Any  # Its buffer holds a step's weights. Its barriers also stand for
    words: Any  # int4's scales and offsets.


class Share(NamedTuple):
    first: Any  # Result.
    blocks: Any
    width: Any  # Of all results.


class Source(NamedTuple):
    x: Any
    norm: Any
    depth: Any


class Finish(NamedTuple):
    row_scale: Any  # int8's, and its stride.
    bias: Any
    out: Any
    eps: Any


@gluon.jit
def multiply_blocks(
    stages: Stages, share: Share, source: Source, finish: Finish, BITS: gl.constexpr,
    PARTS: gl.constexpr, ADDS: gl.constexpr,
) -> None:  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    # Of [warps, rows, blocks]. A thread has every warp's sums for one result.
    met: gl.constexpr = gl.BlockedLayout([WARPS, 1, PARTS], [1, 16, 2], [1, 1, WARPS], [0, 1, 2])
    layout: gl.constexpr = gl.SliceLayout(0, met)
    by_warp: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(2, met))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, BATCH, gl.SliceLayout(0, layout))[None, :]
    gains: gl.tuple = ()
    if source.norm is not None:
        gains = units.load_x(source.norm, 0, source.depth, BITS)
    pdl_wait()
    xs = units.load_x(source.x, 0, source.depth, BITS)

    for first in range(0, share.blocks, BATCH):
        output = share.first + (first + column) // PARTS * ROWS + row
        inside = (first + column < share.blocks) & (output < share.width)
        weight_row, factor, shift = output.to(gl.int64) + column % PARTS * share.width, 1.0, 0.0
        if finish.row_scale is not None:
            factor = gl.load(finish.row_scale[0] + weight_row * finish.row_scale[1], inside)
        if finish.bias is not None:
            shift = gl.load(finish.bias + weight_row, inside)
        if ADDS:
            before = gl.load(finish.out + output, inside)
        sums, squares = _sum_batch(stages, share, first, source, xs, gains, BITS)
        if source.norm is not None:
            squares = gl.convert_layout(gl.sum(gl.sum(gl.sum(squares, 3), 2), 1), by_warp)
            factor *= gl.rsqrt(gl.sum(squares, 0) / source.depth + finish.eps)
        results = gl.sum(gl.convert_layout(sums, met), 0) * factor + shift
        if PARTS == 2:
            gate, up = results.reshape([ROWS, BATCH // 2, 2]).split()
            gated = gate / (1.0 + gl.exp(-gate)) * up
            twice = gl.join(gated, gated).reshape([ROWS, BATCH])
            results = gl.convert_layout(twice, layout, assert_trivial=True)
        if ADDS:
            results += before
        results = results.to(finish.out.dtype.element_ty)
        gl.store(finish.out + output, results, inside & (column % PARTS == 0))


@gluon.jit
def _sum_batch(
    stages: Stages, share: Share, first: gl.tensor, source: Source, xs: gl.tuple, gains: gl.tuple,
    BITS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each warp's sums for the blocks from `first` on, and each thread's of x's squares.

    `xs` and `gains` are those of the first step. Later ones are loaded a step ahead.
    """
    WARPS: gl.constexpr = gl.num_warps()
    STEP: gl.constexpr = stages.pipeline.buffer.shape[2] * 32 // BITS
    tile: gl.constexpr = xs[0].type.layout
    sums = gl.zeros([WARPS, 8, BATCH, 2], gl.float32, tile)
    squares = gl.zeros([WARPS, 8, 4, 1], gl.float32, tile)
    steps = gl.cdiv(source.depth, STEP)
    turn = first * steps
    for following in range(STEP, source.depth + STEP, STEP):
        wide: gl.tuple = ()
        for at in gl.static_range(len(xs)):
            x = xs[at].to(gl.float32)
            if source.norm is not None:
                squares += gl.sum(x * x, 3, keep_dims=True)
                x *= gains[at]
            wide += (x,)
        xs = units.load_x(source.x, following, source.depth, BITS)
        if source.norm is not None:
            gains = units.load_x(source.norm, following, source.depth, BITS)
        columns = floats.convert(wide) if BITS == 16 else digits.convert(wide)
        for block in range(gl.minimum(share.blocks - first, BATCH)):
            weights = _take_step(stages, turn, share.blocks * steps, BITS)
            if BITS == 16:
                added = sums + floats.multiply(weights, columns)
            else:
                added = sums + digits.multiply(weights, columns)
            sums = gl.where(units.along(2, BATCH) == block, added, sums)
            turn += 1
    return sums.permute(0, 3, 1, 2).reshape([WARPS, ROWS, BATCH]), squares


@gluon.jit
def _take_step(stages: Stages, turn: gl.tensor, turns: gl.tensor, BITS: gl.constexpr) -> Weights:
    stage = consumer_wait(stages.pipeline, turn)
    stored = stages.pipeline.buffer.index(stage)
    weights = units.read(stored, stages.words.index(stage) if BITS == 4 else None)
    if turn + stages.pipeline.full.shape[0] < turns:  # A later step needs the stage.
        fence_async_shared()  # TMA must not overtake those reads,
        barrier()  # by any warp.
        consumer_release(stages.pipeline, stage)
    return weights
