"""The partition that computes.

Tensor cores want 8 columns of x (see `pairs`), and there is one row. So what meets a thread's
weights is cut into 8 *pieces*, a column each, and each piece has sums of its own in which only its
column counts. That way a warp reads x in whole lines, no two threads hold the same value of it,
and a step's products do not wait for each other.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from warploom.ops.linear import pairs
from warploom.ops.linear.pairs import COLUMNS, ROWS, along
from warploom.primitives.gpu.overlap import wait_for_earlier
from warploom.primitives.gpu.ring import release, wait_full
from warploom.runtime.renames import barrier


class Stages(NamedTuple):
    ring: Any  # Its buffer holds a step's weights. Its barriers also stand for
    words: Any  # int4's scales and offsets.


class Share(NamedTuple):
    first: Any  # Result.
    blocks: Any
    width: Any  # Of all results.


class Finish(NamedTuple):
    row_scale: Any  # int8's, and its stride.
    bias: Any
    out: Any
    eps: Any


@gluon.jit
def multiply_blocks(
    stages: Stages, share: Share, x: gl.tensor, norm: gl.tensor | None, finish: Finish,
    DEPTH: gl.constexpr, PARTS: gl.constexpr, ADDS: gl.constexpr,
) -> None:  # fmt: skip
    """Results are made for 8 blocks at a time, a column each, so that the warps seldom meet."""
    STEP: gl.constexpr = stages.ring.buffer.shape[2] * (2 if finish.row_scale is None else 1)
    layout: gl.constexpr = gl.SliceLayout(0, pairs.sums_layout(gl.num_warps()))
    row = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, layout))[None, :]
    if norm is not None:
        gains = _load_steps(norm, DEPTH, STEP)
    wait_for_earlier()
    xs = _load_steps(x, DEPTH, STEP)
    if norm is not None:
        xs, squares = _apply_gains(xs, gains)

    for first in range(0, share.blocks, COLUMNS):
        output = share.first + (first + column) // PARTS * ROWS + row
        inside = (first + column < share.blocks) & (output < share.width)
        source, factor, shift = output.to(gl.int64) + column % PARTS * share.width, 1.0, 0.0
        if finish.row_scale is not None:
            factor = gl.load(finish.row_scale[0] + source * finish.row_scale[1], inside)
        if finish.bias is not None:
            shift = gl.load(finish.bias + source, inside)
        if ADDS:
            before = gl.load(finish.out + output, inside)
        sums = _sum_blocks(stages, xs, first, gl.minimum(share.blocks - first, COLUMNS))
        if norm is not None:
            factor *= gl.rsqrt(squares / DEPTH + finish.eps)
        results = sums * pairs.SHRINK * factor + shift
        if PARTS == 2:
            gate, up = results.reshape([ROWS, COLUMNS // 2, 2]).split()
            gated = gate / (1.0 + gl.exp(-gate)) * up
            twice = gl.join(gated, gated).reshape([ROWS, COLUMNS])
            results = gl.convert_layout(twice, layout, assert_trivial=True)
        if ADDS:
            results += before
        results = results.to(finish.out.dtype.element_ty)
        gl.store(finish.out + output, results, inside & (column % PARTS == 0))


@gluon.jit
def _load_steps(x: gl.tensor, DEPTH: gl.constexpr, STEP: gl.constexpr) -> gl.tuple:
    """For each step, [warps, pieces, 4, a piece's values]."""
    WARPS: gl.constexpr = gl.num_warps()
    PIECE: gl.constexpr = STEP // (32 * WARPS)
    thread = along(0, WARPS, PIECE) * 4 + along(2, 4, PIECE)
    k = (thread * COLUMNS + along(1, COLUMNS, PIECE)) * PIECE + along(3, PIECE, PIECE)
    steps: gl.tuple = ()
    for start in gl.static_range(0, DEPTH, STEP):
        steps += (gl.load(x + start + k, k < DEPTH - start, 0.0),)
    return steps


@gluon.jit
def _apply_gains(xs: gl.tuple, gains: gl.tuple) -> gl.tuple:
    """x times the norm's weights, and the sum of x's squares."""
    scaled: gl.tuple = ()
    squares = 0.0
    for step in gl.static_range(len(xs)):
        wide = xs[step].to(gl.float32)
        squares += gl.sum(wide * wide, 3)
        scaled += ((wide * gains[step]).to(gl.bfloat16),)
    return scaled, gl.sum(gl.sum(gl.sum(squares, 2), 1), 0)


@gluon.jit
def _sum_blocks(stages: Stages, xs: gl.tuple, first: gl.tensor, count: gl.tensor) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    PIECE: gl.constexpr = xs[0].shape[3]
    mma: gl.constexpr = pairs.sums_layout(WARPS)
    column = gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, mma)))[None, :][:, None, :]
    warp = gl.arange(0, COLUMNS * WARPS, gl.SliceLayout(1, gl.SliceLayout(2, mma)))
    counts = (warp // WARPS)[:, None][:, :, None] == column
    totals = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, mma)
    for block in range(count):
        sums = gl.zeros([COLUMNS * WARPS, ROWS, COLUMNS], gl.float32, mma)  # By piece, then warp.
        for step in gl.static_range(len(xs)):
            weights = pairs.unpack(_take_step(stages, (first + block) * len(xs) + step))
            pieces = weights.reshape([WARPS, ROWS, 4, COLUMNS, PIECE]).permute(3, 0, 1, 2, 4)
            same = xs[step].reshape([1, WARPS, COLUMNS, 4, PIECE])
            same = same.broadcast_to([COLUMNS, WARPS, COLUMNS, 4, PIECE])
            sums = pairs.multiply(_as_warps(pieces), _as_warps(same), sums)
        by_warp = gl.sum(gl.where(counts, sums, -0.0).reshape([COLUMNS, WARPS, ROWS, COLUMNS]), 0)
        total = gl.sum(gl.convert_layout(by_warp, mma, assert_trivial=True), 2)
        totals = gl.where(column == block, total[:, :, None], totals)
    return gl.sum(totals, 0)


@gluon.jit
def _as_warps(pieces: gl.tensor) -> gl.tensor:
    return pieces.reshape([COLUMNS * pieces.shape[1], pieces.shape[2], 4, pieces.shape[4]])


@gluon.jit
def _take_step(stages: Stages, turn: gl.tensor) -> gl.tuple:
    stage = wait_full(stages.ring, turn)
    loaded: gl.tuple = (_read(stages.ring.buffer.index(stage), 1),)
    if loaded[0].dtype == gl.uint8:
        loaded += (_read(stages.words.index(stage), 16),)
    fence_async_shared()  # TMA must not overtake those reads,
    barrier()  # by any warp.
    release(stages.ring, stage)
    return loaded


@gluon.jit
def _read(stage: gl.shared_memory_descriptor, REPEATS: gl.constexpr) -> gl.tensor:
    """As a tile, in which each value stands `REPEATS` times.

    A thread takes 32 bytes of each of its weight rows. With 16, two would meet in each bank.
    """
    WARPS: gl.constexpr = gl.num_warps()
    EACH: gl.constexpr = stage.shape[1] // (4 * WARPS)
    layout: gl.constexpr = gl.BlockedLayout([1, EACH, REPEATS], [8, 4, 1], [1, WARPS, 1], [2, 1, 0])
    values = stage.load(gl.SliceLayout(2, layout))[:, :, None]
    values = values.broadcast_to([ROWS, stage.shape[1], REPEATS])
    tile = values.reshape([ROWS, WARPS, 4, EACH * REPEATS]).permute(1, 0, 2, 3)
    return gl.convert_layout(tile, pairs.tile_layout(WARPS, EACH * REPEATS), assert_trivial=True)
