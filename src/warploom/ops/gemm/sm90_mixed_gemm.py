"""The mixed-input GEMM on Hopper: persistent, warp-specialised and fed by TMA, with the operands swapped.

It computes `weight @ x.T`. Weights are the left operand, which tensor cores take from registers, so they are unpacked
on their way there. Rows of x lie along the instruction's N, so a tile may have as few as 8. That also suits few rows
over weights that need no unpacking.

| Partition | Warps | Work |
|---|---|---|
| `_consumer`, one to three | 4 each | 64 or 128 weight rows: unpacks a slice of K, multiplies it; the epilogue |
| `_producer` | 4 | Asks the `tile_scheduler` or `stream_k`; copies weights, scales, and x (by TMA or by row) |

While one consumer unpacks, another has the tensor cores, in the same program or in another on its SM. Unpacking ahead
within a consumer, `mma.sync` for few rows, and prefetching weights into L2 all gain nothing on an H200.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warploom.ops.gemm import deferred_norm, stream_k, tile_scheduler
from warploom.ops.gemm.call import Gemm, row_steps, weight_steps
from warploom.ops.gemm.deferred_norm import Norms
from warploom.ops.gemm.mixed_tiles import Operands
from warploom.ops.gemm.select import Sm90MixedGemm
from warploom.ops.gemm.stream_k import StreamK
from warploom.ops.gemm.tile_scheduler import FIELDS, ONE_EACH, Groups, Scheduler, Sizes, Tile
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.layouts import UNSWIZZLED, View, accumulator, allocate_matrices, boxes_of
from warploom.primitives.gpu.pdl import fence_acquire, pdl_launch_dependents, pdl_sync, pdl_wait, prefetch
from warploom.primitives.gpu.pipeline import consumer_release, consumer_wait, make_pipeline, producer_acquire, stage_of
from warploom.primitives.gpu.warpgroups import pass_turn, wait_turn
from warploom.quant.formats import BLOCK
from warploom.quant.sm90 import block_scales, read_scales, read_words, shrinkage, split_tile, unpack
from warploom.runtime.checks import FP8
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, reinterpret, tma_load

_BLOCK = gl.constexpr(BLOCK)
_RESULTS = gl.constexpr(accumulator(8, 16))
_ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, FP8: gl.float8e4nv}


@dataclass(frozen=True)
class Traits:
    """What is fixed when the kernel is compiled, besides the dtypes of pointers and which arguments are None."""

    rows: int  # These eight are those of a `MixedTile`.
    consumers: int
    height: int
    block_k: int
    stages: int
    registers: int
    producer_registers: int
    staging: int
    groups: int  # See `tile_scheduler.count_keys`.
    gathers: bool  # Whether the producer's threads copy x row by row, rather than TMA.
    gated: bool
    activation: str
    dtype: Any  # Of x.
    element: str | None  # The name of the format to unpack, if any.
    bits: int
    zero_points: bool
    w_span: int  # The weights of a row that share a word of scales. 0 if all do: the epilogue then applies it.
    x_span: int  # Likewise.
    promotes: bool  # See `Operands`.

    @property
    def parts(self) -> gl.constexpr:
        """Gluon's sizes are powers of two, so a tile's rows come in up to three parts."""
        return gl.constexpr(self.rows.bit_count())

    @property
    def columns(self) -> int:
        """Of the output, in a tile."""
        return self.consumers * self.height // (1 + self.gated)

    @property
    def from_registers(self) -> bool:
        """Whether weights pass through registers. From shared memory, each part of the rows would read them again."""
        return self.element is not None or self.rows.bit_count() > 1

    @property
    def under_way(self) -> int:
        """The steps whose product goes on while the next begins. From registers, ptxas would serialise them."""
        return int(not self.from_registers and not self.promotes)

    @property
    def ping_pongs(self) -> bool:
        """Whether barriers make consumers take turns. Left alone, those of a tile in parts may fall into step.

        They then all unpack at once while the tensor cores idle, which costs up to 20%. Low tiles lose by the barriers.
        """
        return self.consumers > 1 and self.rows > 64 and not self.under_way

    @property
    def overlaps(self) -> bool:
        """Whether `_overlapping_mainloop` applies. Several consumers overlap with each other."""
        return self.promotes and self.consumers == 1 and not self.from_registers and self.block_k > BLOCK

    @property
    def threads_copy(self) -> bool:
        return self.gathers or self.w_span > 0 or self.x_span > 0


class SharedStorage(NamedTuple):
    pipeline: Any  # Its buffer holds a step's weights for each consumer. Its barriers also stand for
    w_scales: Any  # their scales,
    x: Any  # each part of the step's rows of x,
    x_scales: Any  # and theirs.
    tiles: Any  # A pipeline of its own.


class Epilogue(NamedTuple):
    """Where results go, and what is applied to them. All but `out` may be None."""

    out: Any
    x_scale: Any
    w_scale: Any
    bias: Any
    norms: Any


def launch(call: Gemm, config: Sm90MixedGemm) -> None:
    x, out, format, tile, w_scale = call.x, call.out, call.format, config.tile, call.scale_words
    (count, height, _), (rows, width) = call.weight.shape, out.shape[-2:]
    operands, zero_points = Operands.of(call), format is not None and format.has_zero_point
    # A zero point takes the multiply-add that would scale a weight. A low tile has fewer sums to scale instead.
    scales_sums = zero_points and operands.w_span == BLOCK and tile.rows <= 32
    traits = Traits(
        *tile[:8], groups=tile_scheduler.count_keys(call), gathers=config.gathers, gated=call.gated,
        activation=call.activation, dtype=_DTYPES[x.dtype],
        element=format.name if format and operands.unpacks else None, bits=operands.bits, zero_points=zero_points,
        w_span=operands.w_span, x_span=operands.x_span, promotes=operands.promotes or scales_sums
    )
    words, box = call.weight.view(torch.int32), [1, tile.height, tile.block_k * traits.bits // 32]
    if call.gated:  # 8 gate rows take turns with their 8 up rows, so that a thread gets the sums of both.
        words, box = words.unflatten(1, (2, -1, 8)).transpose(1, 2), [1, tile.height // 16, 2, 8, box[2]]
    parts: list[Any] = [View(x, (x.stride(0),)), None, None]
    if not traits.gathers:
        parts[:traits.parts] = [_halves_of(x[:rows], _size(tile.rows, at), tile.block_k) for at in range(traits.parts)]
    most_tiles = min(triton.cdiv(rows, tile.rows) + count - 1, rows) * triton.cdiv(width, traits.columns)
    programs = config.runs.programs or min(gpu(x.device).multiprocessors * tile.programs, most_tiles)
    _sm90_mixed_gemm(
        (programs,), View(out, (out.stride(-2),)), *parts,
        None if call.x_scale is None else View(call.x_scale, row_steps(call.x_scale)), boxes_of(words, box),
        None if w_scale is None else View(w_scale, weight_steps(w_scale, height)), call.bias,
        deferred_norm.arguments(call), tile_scheduler.groups_of(call), x.shape[1], rows, width,
        stream_k.arguments(call, config),
        Scheduler(call.counter is not None, words if call.counter is None else call.counter, call.weights_ready),
        traits, num_warps=4,
        maxnreg=triton.cdiv(tile.consumers * tile.registers + tile.producer_registers, 8 * (tile.consumers + 1)) * 8
    )


def _halves_of(x: Tensor, rows: int, block_k: int) -> TensorDescriptor:
    """Boxes of x as two halves. TMA is slow past the end of x, so they overlap if x has fewer than `rows`."""
    half = rows // 2
    gap = min(len(x) - half, half) if len(x) > half else 0
    view = x.as_strided((1 + (gap > 0), len(x) - gap, x.shape[1]), (max(gap, 1) * x.stride(0), *x.stride()))
    return boxes_of(view, [2, half, block_k])


@gpu_kernel("x_scale", "w_scale", "bias", "groups", "rows", "stream", "scheduler", language=gluon)
def _sm90_mixed_gemm(
    out: View, x: tma.tensor_descriptor | View, second_x: tma.tensor_descriptor | None,
    third_x: tma.tensor_descriptor | None, x_scale: View | None, weight: tma.tensor_descriptor, w_scale: View | None,
    bias: gl.tensor | None, norms: Norms, groups: Groups, size_k: gl.tensor, rows: gl.tensor, width: gl.tensor,
    stream: StreamK, scheduler: Scheduler, TRAITS: gl.constexpr
) -> None:
    """Each part of a tile has a descriptor of x. `weight` is int32."""
    if groups.offsets is None and groups.ids is None:
        pdl_launch_dependents()
    parts: gl.tuple = (x,)
    if second_x is not None:
        parts += (second_x,)
    if third_x is not None:
        parts += (third_x,)
    smem, sizes = _allocate(TRAITS), Sizes(size_k, rows, width)
    epilogue = Epilogue(out, x_scale, w_scale, bias, norms)
    fence_async_shared()  # TMA must see the barriers initialised.
    if TRAITS.consumers == 1:
        gl.warp_specialize(
            [
                (_consumer, (smem, epilogue, groups, sizes, stream, TRAITS, 0)),
                (_producer, (smem, parts, x_scale, weight, w_scale, groups, sizes, stream, scheduler, TRAITS)),
            ], [4], [TRAITS.producer_registers]
        )
    elif TRAITS.consumers == 3:
        gl.warp_specialize(
            [
                (_consumer, (smem, epilogue, groups, sizes, stream, TRAITS, 0)),
                (_consumer, (smem, epilogue, groups, sizes, stream, TRAITS, 1)),
                (_consumer, (smem, epilogue, groups, sizes, stream, TRAITS, 2)),
                (_producer, (smem, parts, x_scale, weight, w_scale, groups, sizes, stream, scheduler, TRAITS)),
            ], [4, 4, 4], [TRAITS.registers, TRAITS.registers, TRAITS.producer_registers]
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (smem, epilogue, groups, sizes, stream, TRAITS, 0)),
                (_consumer, (smem, epilogue, groups, sizes, stream, TRAITS, 1)),
                (_producer, (smem, parts, x_scale, weight, w_scale, groups, sizes, stream, scheduler, TRAITS)),
            ], [4, 4], [TRAITS.registers, TRAITS.producer_registers]
        )


@gluon.jit
def _allocate(TRAITS: gl.constexpr) -> SharedStorage:
    STAGES: gl.constexpr = TRAITS.stages
    COUNT: gl.constexpr = STAGES * TRAITS.consumers
    HEIGHT: gl.constexpr = TRAITS.height
    BLOCK_K: gl.constexpr = TRAITS.block_k
    weights = allocate_matrices(gl.int32, COUNT, HEIGHT, BLOCK_K * TRAITS.bits // 32)
    w_scales: gl.tuple = ()
    x: gl.tuple = ()
    x_scales: gl.tuple = ()
    if TRAITS.w_span > 0:
        w_scales = gl.allocate_shared_memory(gl.int32, [COUNT, HEIGHT, max(BLOCK_K // TRAITS.w_span, 1)], _ROW_MAJOR)
    for part in gl.static_range(TRAITS.parts):
        x += (allocate_matrices(TRAITS.dtype, STAGES, _size(TRAITS.rows, part), BLOCK_K),)
        if TRAITS.x_span > 0:
            blocks = gl.allocate_shared_memory(gl.float32, [STAGES, BLOCK_K // _BLOCK, x[part].shape[1]], _ROW_MAJOR)
            x_scales += (blocks,)
    return SharedStorage(
        make_pipeline(weights, STAGES, TRAITS.consumers, 1 + 128 * TRAITS.threads_copy), w_scales, x, x_scales,
        make_pipeline(gl.allocate_shared_memory(gl.int32, [2, FIELDS], UNSWIZZLED), 2, TRAITS.consumers)
    )


@gluon.constexpr_function
def _size(rows: int, part: int) -> int:
    return [1 << bit for bit in range(rows.bit_length(), -1, -1) if rows >> bit & 1][part]


@gluon.constexpr_function
def _stacked(count: int, shape: list[int]) -> list[int]:
    return [count, *shape]


@gluon.constexpr_function
def _along_rows(width: int, vector: int) -> gl.BlockedLayout:
    """Of a matrix that a warpgroup copies. A row's neighbouring lanes cover 128 bytes at most."""
    lanes = min(width // vector, 8)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.constexpr_function
def _left_operand(sums: gl.NVMMADistributedLayout, dtype: gl.dtype) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, sums, 32 // dtype.primitive_bitwidth)


@gluon.jit
def _weight_rows(
    tile: Tile, sizes: Sizes, layout: gl.constexpr, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tensor:
    """A consumer's, as a column. Past the end, the last is repeated."""
    EACH: gl.constexpr = TRAITS.columns // TRAITS.consumers
    row = gl.arange(0, TRAITS.height, gl.SliceLayout(1, layout))[:, None]
    first = tile.column + CONSUMER * EACH
    if TRAITS.gated:
        return gl.minimum(first + row // 16 * 8 + row % 8, sizes.width - 1) + row // 8 % 2 * sizes.width
    else:
        return gl.minimum(first + row, sizes.width - 1)


@gluon.jit
def _x_rows(tile: Tile, sizes: Sizes, index: gl.tensor, PART: gl.constexpr, TRAITS: gl.constexpr) -> gl.tensor:
    """Which of the tile's rows lie at these places of a part. Some may lie outside it, or come twice."""
    HALF: gl.constexpr = _size(TRAITS.rows, PART) // 2
    top = TRAITS.rows & -4 * HALF
    if TRAITS.gathers:
        return top + index
    else:  # See `_halves_of`.
        gap = gl.where(sizes.rows > HALF, gl.minimum(sizes.rows - HALF, HALF), HALF)
        return gl.minimum(top, gl.maximum(sizes.rows - 2 * HALF, 0) - tile.row) + index % HALF + index // HALF * gap


@gluon.jit
def _first_scales(w_scale: View, tile: Tile, rows: gl.tensor) -> gl.tensor:
    by_group, by_row, _, shift = w_scale.strides
    return w_scale.pointer + tile.group.to(gl.int64) * by_group + (rows >> shift).to(gl.int64) * by_row


# The producer.


@gluon.jit
def _producer(
    smem: SharedStorage, x: gl.tuple, x_scale: View | None, weight: tma.tensor_descriptor, w_scale: View | None,
    groups: Groups, sizes: Sizes, stream: StreamK, scheduler: Scheduler, TRAITS: gl.constexpr
) -> None:
    if scheduler.weights_ready:
        fence_acquire()
    elif groups.offsets is not None or groups.ids is not None:
        pdl_sync(LAUNCH_EARLY=False)
    keys, blocks = tile_scheduler.index_groups(groups, sizes, TRAITS)
    steps, count = gl.cdiv(sizes.size_k, TRAITS.block_k), blocks * tile_scheduler.tiles_a_block(sizes, TRAITS)
    taken, step, number = 0, 0, gl.program_id(0)
    first, left, length = 0, steps, steps
    if stream.team > 0:
        number, first, left, length = stream_k.run_of(stream, count, steps)
    while (number < count) & (left > 0):
        whole = tile_scheduler.look_up(groups, keys, sizes, number, steps, TRAITS)
        own = gl.minimum(steps - first, left)
        tile = Tile(whole.rows, whole.row, whole.column, whole.group, own, first, gl.cdiv(steps - own, length))
        tile_scheduler.post(smem.tiles, taken, tile)
        _load_tile(smem, x, x_scale, weight, w_scale, groups, sizes, tile, step, scheduler.weights_ready, TRAITS)
        taken, step = taken + 1, step + own
        if stream.team > 0:
            number, first, left = number + stream.team, 0, left - own
        else:
            number = gl.num_programs(0) + tile_scheduler.claim(number, scheduler)
    tile_scheduler.finish(smem.tiles, taken)


@gluon.jit
def _load_tile(
    smem: SharedStorage, x: gl.tuple, x_scale: View | None, weight: tma.tensor_descriptor, w_scale: View | None,
    groups: Groups, sizes: Sizes, tile: Tile, step: gl.tensor, weights_ready: gl.tensor, TRAITS: gl.constexpr
) -> None:
    """Fills the stages from `step` on with the tile's steps. Ready weights go ahead of the PDL wait."""
    scales: gl.tuple = ()
    for consumer in gl.static_range(gl.constexpr(TRAITS.consumers * (TRAITS.w_span > 0))):
        rows = _weight_rows(tile, sizes, _along_rows(smem.w_scales.shape[2], 1), TRAITS, consumer)
        scales += (_first_scales(w_scale, tile, rows).to(gl.pointer_type(gl.int32)),)
    ahead = 0
    if step == 0:
        ahead = gl.minimum(tile.steps, TRAITS.stages) * weights_ready
        for stage in range(ahead):
            _copy_weights(smem, stage, weight, w_scale, scales, sizes, tile, tile.first + stage, TRAITS)
        if w_scale is not None:
            for consumer in gl.static_range(len(scales)):
                word = tile.first * TRAITS.block_k // TRAITS.w_span
                prefetch(scales[consumer] + word.to(gl.int64) * w_scale.strides[2], ahead == 0)
        pdl_sync(LAUNCH_EARLY=False)
    sources: gl.tuple = ()
    for part in gl.static_range(TRAITS.parts):
        sources += (_sources(groups, tile, sizes, part, TRAITS),)
    for k in range(tile.steps):
        stage = producer_acquire(smem.pipeline, step + k)
        if k >= ahead:
            _copy_weights(smem, stage, weight, w_scale, scales, sizes, tile, tile.first + k, TRAITS)
        for part in gl.static_range(TRAITS.parts):
            _copy_x(smem, stage, x, x_scale, sources[part], sizes, tile, tile.first + k, part, TRAITS)
        if TRAITS.threads_copy:
            async_copy.mbarrier_arrive(smem.pipeline.full.index(stage), increment_count=False)


@gluon.jit
def _copy_weights(
    smem: SharedStorage, stage: gl.tensor, weight: tma.tensor_descriptor, w_scale: View | None, scales: gl.tuple,
    sizes: Sizes, tile: Tile, k: gl.tensor, TRAITS: gl.constexpr
) -> None:
    """Also tells the stage's barrier of the bytes that TMA will bring of x. Past K's end, all copies give zeros."""
    BOX: gl.constexpr = weight.block_shape
    X_BYTES: gl.constexpr = 0 if TRAITS.gathers else TRAITS.rows * TRAITS.block_k * TRAITS.dtype.primitive_bitwidth // 8
    COUNT: gl.constexpr = smem.pipeline.buffer.shape[0]
    targets = reinterpret(smem.pipeline.buffer, gl.int32, _stacked(COUNT, BOX), weight.layout)
    full = smem.pipeline.full.index(stage)
    mbarrier.expect(full, TRAITS.consumers * weight.block_type.nbytes + X_BYTES)
    for consumer in gl.static_range(gl.constexpr(TRAITS.consumers)):
        top, word = tile.column + consumer * (TRAITS.columns // TRAITS.consumers), k * smem.pipeline.buffer.shape[2]
        corner = [tile.group, top // 8, 0, 0, word] if TRAITS.gated else [tile.group, top, word]
        tma_load(weight, corner, full, targets.index(stage * TRAITS.consumers + consumer))
    if w_scale is not None:
        for consumer in gl.static_range(len(scales)):
            word = gl.arange(0, smem.w_scales.shape[2], gl.SliceLayout(0, scales[consumer].type.layout))[None, :]
            word += k * TRAITS.block_k // TRAITS.w_span
            pointers = scales[consumer] + word.to(gl.int64) * w_scale.strides[2]
            target = smem.w_scales.index(stage * TRAITS.consumers + consumer)
            async_load(target, pointers, word * TRAITS.w_span < sizes.size_k)


@gluon.jit
def _sources(groups: Groups, tile: Tile, sizes: Sizes, PART: gl.constexpr, TRAITS: gl.constexpr) -> gl.tuple:
    """Where a part's rows lie in x: as the threads need them to gather x, and to copy its scales."""
    ROWS: gl.constexpr = _size(TRAITS.rows, PART)
    by_row: gl.constexpr = gl.SliceLayout(1, _along_rows(TRAITS.block_k, 128 // TRAITS.dtype.primitive_bitwidth))
    by_column: gl.constexpr = gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))
    of_x = _x_rows(tile, sizes, gl.arange(0, ROWS, by_row)[:, None], PART, TRAITS)
    of_scales = _x_rows(tile, sizes, gl.arange(0, ROWS, by_column)[None, :], PART, TRAITS)
    return tile_scheduler.source(groups, tile, of_x), tile_scheduler.source(groups, tile, of_scales)


@gluon.jit
def _copy_x(
    smem: SharedStorage, stage: gl.tensor, x: gl.tuple, x_scale: View | None, sources: gl.tuple, sizes: Sizes,
    tile: Tile, k: gl.tensor, PART: gl.constexpr, TRAITS: gl.constexpr
) -> None:
    BLOCK_K: gl.constexpr = TRAITS.block_k
    ROWS: gl.constexpr = _size(TRAITS.rows, PART)
    if TRAITS.gathers:
        at = k * BLOCK_K + gl.arange(0, BLOCK_K, gl.SliceLayout(0, sources[0].type.layout))[None, :]
        row = _x_rows(tile, sizes, gl.arange(0, ROWS, gl.SliceLayout(1, sources[0].type.layout))[:, None], PART, TRAITS)
        pointers = x[0].pointer + at + sources[0].to(gl.int64) * x[0].strides[0]
        async_load(smem.x[PART].index(stage), pointers, (at < sizes.size_k) & (row < tile.rows))
    else:
        halves = reinterpret(smem.x[PART], x[PART].dtype, _stacked(TRAITS.stages, x[PART].block_shape), x[PART].layout)
        corner = [0, tile.row + _x_rows(tile, sizes, 0, PART, TRAITS), k * BLOCK_K]
        tma_load(x[PART], corner, smem.pipeline.full.index(stage), halves.index(stage))
    if x_scale is not None and TRAITS.x_span > 0:
        BLOCKS: gl.constexpr = BLOCK_K // _BLOCK
        block = k * BLOCKS + gl.arange(0, BLOCKS, gl.SliceLayout(1, sources[1].type.layout))[:, None]
        places = sources[1].to(gl.int64) * x_scale.strides[0] + block.to(gl.int64) * x_scale.strides[1]
        async_load(smem.x_scales[PART].index(stage), x_scale.pointer + places, block * _BLOCK < sizes.size_k)


# The consumers.


@gluon.jit
def _consumer(
    smem: SharedStorage, epilogue: Epilogue, groups: Groups, sizes: Sizes, stream: StreamK, TRAITS: gl.constexpr,
    CONSUMER: gl.constexpr
) -> None:
    taken, step = 0, 0
    tile = tile_scheduler.receive(smem.tiles, taken)
    if TRAITS.ping_pongs and TRAITS.consumers == CONSUMER + 1:
        pass_turn(CONSUMER, TRAITS.consumers)
    pdl_wait()
    while tile.rows > 0:
        loaded = _load_epilogue(epilogue, groups, sizes, tile, TRAITS, CONSUMER)
        if TRAITS.overlaps:
            acc = _overlapping_mainloop(smem, sizes, tile, step, TRAITS, CONSUMER)
        else:
            acc = _mainloop(smem, sizes, tile, step, TRAITS, CONSUMER)
        if tile.first > 0:
            stream_k.send(stream, acc, TRAITS, CONSUMER)
        else:
            residuals = _load_residuals(epilogue, sizes, tile, TRAITS, CONSUMER)  # They come while the peers' sums do.
            sums = stream_k.collect(stream, acc, tile.peers, TRAITS, CONSUMER)
            for part in gl.static_range(TRAITS.parts):
                results = _results(epilogue, loaded, sums[part], part, TRAITS).permute(1, 0)
                _write(epilogue, sizes, tile, results, residuals[part], loaded.gains, 0, part, TRAITS, CONSUMER)
        taken, step = taken + 1, step + tile.steps
        tile = tile_scheduler.receive(smem.tiles, taken)


@gluon.jit
def _zeros(TRAITS: gl.constexpr) -> gl.tuple:
    """For the sums of each part, as [weight rows, rows of x]."""
    HEIGHT: gl.constexpr = TRAITS.height
    BITS: gl.constexpr = TRAITS.dtype.primitive_bitwidth
    acc: gl.tuple = ()
    for part in gl.static_range(TRAITS.parts):
        acc += (gl.zeros([HEIGHT, _size(TRAITS.rows, part)], gl.float32, accumulator(_size(TRAITS.rows, part), BITS)),)
    return acc


@gluon.jit
def _mainloop(
    smem: SharedStorage, sizes: Sizes, tile: Tile, first: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    acc, k, end = _zeros(TRAITS), tile.first - first, first + tile.steps
    for step in range(first, end):
        acc = _multiply_stage(smem, consumer_wait(smem.pipeline, step), k + step, sizes, acc, TRAITS, CONSUMER)
        if step - TRAITS.under_way >= first:
            consumer_release(smem.pipeline, stage_of(smem.pipeline, step - TRAITS.under_way))
    if TRAITS.under_way:
        acc = [warpgroup_mma_wait(0, deps=[warpgroup_mma_init(each)]) for each in acc]
        consumer_release(smem.pipeline, stage_of(smem.pipeline, end - 1))
    return acc


@gluon.jit
def _overlapping_mainloop(
    smem: SharedStorage, sizes: Sizes, tile: Tile, first: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """For FP8 on both sides: a block is promoted while the next one's product is under way.

    After the last block, a product is made and dropped. That spares a copy of the loop.
    """
    BLOCKS: gl.constexpr = TRAITS.block_k // _BLOCK
    zeros, end, stage = _zeros(TRAITS)[0], first + tile.steps, consumer_wait(smem.pipeline, first)
    acc, pending = zeros, _issue_block(smem, stage, 0, zeros, TRAITS, CONSUMER)
    for step in range(first, end):
        scales, current = _stage_scales(smem, stage, tile.first + step - first, sizes, BLOCKS, TRAITS, CONSUMER), stage
        for at in gl.static_range(BLOCKS):
            if at == BLOCKS - 1:
                stage = consumer_wait(smem.pipeline, gl.minimum(step + 1, end - 1))
            product = warpgroup_mma_wait(0, deps=[pending])  # With two under way, ptxas would serialise them.
            pending = _issue_block(smem, stage, (at + 1) % BLOCKS, zeros, TRAITS, CONSUMER)
            acc = _promote(smem, current, acc, product, scales[at], at, 0, TRAITS)
        consumer_release(smem.pipeline, current)
    warpgroup_mma_wait(0, deps=[pending])
    return (acc,)


@gluon.jit
def _issue_block(
    smem: SharedStorage, stage: gl.tensor, AT: gl.constexpr, zeros: gl.tensor, TRAITS: gl.constexpr,
    CONSUMER: gl.constexpr
) -> gl.base_value:
    weights = _float_weights(smem, stage * TRAITS.consumers + CONSUMER).slice(AT * _BLOCK, _BLOCK, 1)
    x = smem.x[0].index(stage).slice(AT * _BLOCK, _BLOCK, 1).permute((1, 0))
    return warpgroup_mma(weights, x, zeros, use_acc=False, is_async=True)


@gluon.jit
def _float_weights(smem: SharedStorage, own: gl.tensor) -> gl.shared_memory_descriptor:
    """A consumer's weights of a stage, in x's dtype."""
    words, x = smem.pipeline.buffer, smem.x[0]
    return reinterpret(words, x.dtype, [words.shape[0], words.shape[1], x.shape[2]], x.layout).index(own)


@gluon.jit
def _stage_scales(
    smem: SharedStorage, stage: gl.tensor, k: gl.tensor, sizes: Sizes, SLICES: gl.constexpr, TRAITS: gl.constexpr,
    CONSUMER: gl.constexpr
) -> gl.tuple:
    """The weights' scales, for each slice of step k."""
    if TRAITS.w_span > 0:
        words = smem.w_scales.index(stage * TRAITS.consumers + CONSUMER)
        BLOCK_K: gl.constexpr = TRAITS.block_k
        ELEMENT: gl.constexpr = TRAITS.element
        return split_tile(read_scales(words, k, sizes.size_k, BLOCK_K, gl.constexpr(TRAITS.bits), ELEMENT), SLICES)
    else:
        return (k,) * SLICES  # Unused.


@gluon.jit
def _multiply_stage(
    smem: SharedStorage, stage: gl.tensor, k: gl.tensor, sizes: Sizes, acc: gl.tuple, TRAITS: gl.constexpr,
    CONSUMER: gl.constexpr
) -> gl.tuple:
    """Adds step k, in slices of up to 128 along K. Weights to unpack are read 128 bytes of a row at a time."""
    BLOCK_K: gl.constexpr = TRAITS.block_k
    ELEMENT: gl.constexpr = TRAITS.element
    SLICES: gl.constexpr = 1 if TRAITS.under_way else max(BLOCK_K // _BLOCK, 1)
    buffer, own = smem.pipeline.buffer, stage * TRAITS.consumers + CONSUMER
    scales = _stage_scales(smem, stage, k, sizes, SLICES, TRAITS, CONSUMER)
    if ELEMENT is None:
        for at in gl.static_range(SLICES):
            weights = _float_weights(smem, own).slice(at * (BLOCK_K // SLICES), BLOCK_K // SLICES, 1)
            if TRAITS.from_registers:
                weights = weights.load(_left_operand(acc[0].type.layout, weights.dtype))
            acc = _multiply(smem, stage, weights, scales[at], acc, at, TRAITS, CONSUMER)
    else:
        WORDS: gl.constexpr = min(buffer.shape[2], 32)
        EACH: gl.constexpr = SLICES * WORDS // buffer.shape[2]  # The slices of one read.
        for at in gl.static_range(SLICES):
            if at % EACH == 0:
                words = split_tile(read_words(buffer.index(own).slice(at // EACH * WORDS, WORDS, 1), ELEMENT), EACH)
            weights = unpack(
                words[at % EACH], scales[at], gl.constexpr(TRAITS.dtype), ELEMENT, gl.constexpr(TRAITS.zero_points),
                gl.constexpr(not TRAITS.promotes)
            )
            acc = _multiply(smem, stage, weights, scales[at], acc, at, TRAITS, CONSUMER)
    return acc


@gluon.jit
def _multiply(
    smem: SharedStorage, stage: gl.tensor, weights: gl.base_value, w_scales: gl.tensor, acc: gl.tuple, AT: gl.constexpr,
    TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """Adds the product of a stage's slice `AT`."""
    pending: gl.tuple = ()
    if TRAITS.ping_pongs:
        wait_turn(CONSUMER)
    for part in gl.static_range(TRAITS.parts):
        x = smem.x[part].index(stage).slice(AT * weights.shape[1], weights.shape[1], 1).permute((1, 0))
        if TRAITS.from_registers:
            weights = gl.convert_layout(
                weights, _left_operand(acc[part].type.layout, weights.dtype), assert_trivial=True
            )
        pending += (warpgroup_mma(weights, x, acc[part], use_acc=not TRAITS.promotes, is_async=True),)
    if TRAITS.ping_pongs:
        pass_turn(CONSUMER, TRAITS.consumers)
    totals: gl.tuple = ()
    for part in gl.static_range(TRAITS.parts):
        total = warpgroup_mma_wait(TRAITS.under_way * TRAITS.parts, deps=[pending[part]])
        if TRAITS.promotes:
            total = _promote(smem, stage, acc[part], total, w_scales, AT, part, TRAITS)
        totals += (total,)
    return totals


@gluon.jit
def _promote(
    smem: SharedStorage, stage: gl.tensor, acc: gl.tensor, product: gl.tensor, w_scales: gl.tensor, AT: gl.constexpr,
    PART: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    """Adds a block's product, with its scales. FP8 tensor cores keep about 14 bits, so they sum no more than that."""
    layout: gl.constexpr = product.type.layout
    if TRAITS.x_span > 0:
        blocks = smem.x_scales[PART].index(stage)
        flat = reinterpret(blocks, gl.float32, [blocks.shape[0], blocks.shape[1]], UNSWIZZLED)
        product *= flat.index(AT).load(gl.SliceLayout(0, layout))[None, :]
    if TRAITS.w_span > 0:
        by_row = block_scales(w_scales, gl.constexpr(TRAITS.element))
        product *= gl.convert_layout(by_row, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]
    # Empty assembly pins that sum here. Put off, it would need another set of registers.
    return gl.inline_asm_elementwise("", "=f,0", [acc + product], gl.float32, False, 1)


# The epilogue.


class Loaded(NamedTuple):
    """What the epilogue applies, loaded ahead of the mainloop. What a call lacks is ()."""

    w_scales: Any
    x_scales: Any  # For each part.
    bias: Any
    gains: Any  # The next norm's weights.


@gluon.jit
def _load_epilogue(
    epilogue: Epilogue, groups: Groups, sizes: Sizes, tile: Tile, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> Loaded:
    rows = _weight_rows(tile, sizes, _RESULTS, TRAITS, CONSUMER)
    w_scales, bias, gains = (), (), ()
    x_scales: gl.tuple = ()
    if epilogue.w_scale is not None and TRAITS.w_span == 0:
        w_scales = gl.load(_first_scales(epilogue.w_scale, tile, rows))
    if epilogue.bias is not None:
        if groups.offsets is not None or groups.ids is not None:
            rows += tile.group * (sizes.width * (1 + TRAITS.gated))
        bias = gl.load(epilogue.bias + rows)
    if epilogue.norms.next_norm is not None:
        column = _columns(tile, TRAITS.height, _along_rows(TRAITS.height, 8), CONSUMER)
        gains = gl.load(epilogue.norms.next_norm + column, column < sizes.width)
    for part in gl.static_range(TRAITS.parts):  # A thread keeps few, which leaves its registers to the mainloop.
        if epilogue.x_scale is not None and TRAITS.x_span == 0:
            source = _part_sources(groups, sizes, tile, ONE_EACH, part, TRAITS).to(gl.int64)
            x_scales += (gl.load(epilogue.x_scale.pointer + source * epilogue.x_scale.strides[0]),)
        elif epilogue.norms.squares is not None:
            source = _part_sources(groups, sizes, tile, deferred_norm.BY_ROWS, part, TRAITS)
            scales = deferred_norm.inverse_rms(epilogue.norms, source, sizes.size_k)
            x_scales += (gl.convert_layout(scales, gl.SliceLayout(0, _RESULTS)) if TRAITS.rows <= 32 else scales,)
    return Loaded(w_scales, x_scales, bias, gains)


@gluon.jit
def _part_sources(
    groups: Groups, sizes: Sizes, tile: Tile, layout: gl.constexpr, PART: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    rows = _x_rows(tile, sizes, gl.arange(0, _size(TRAITS.rows, PART), layout), PART, TRAITS)
    return tile_scheduler.source(groups, tile, rows)


@gluon.jit
def _load_residuals(
    epilogue: Epilogue, sizes: Sizes, tile: Tile, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """What `out` holds for each part, if results are added to that. All is read first, since rows may come twice."""
    layout: gl.constexpr = _along_rows(TRAITS.height, 8)
    residuals: gl.tuple = ()
    for part in gl.static_range(TRAITS.parts):
        if epilogue.norms.next_norm is None:
            residuals += ((),)
        else:
            row, is_row = _out_rows(tile, sizes, 0, _size(TRAITS.rows, part), layout, part, TRAITS)
            column = _columns(tile, TRAITS.height, layout, CONSUMER)
            pointers = epilogue.out.pointer + row * epilogue.out.strides[0] + column
            residuals += (gl.load(pointers, is_row & (column < sizes.width)),)
    return residuals


@gluon.jit
def _results(
    epilogue: Epilogue, loaded: Loaded, sums: gl.tensor, PART: gl.constexpr, TRAITS: gl.constexpr
) -> gl.tensor:
    results = gl.convert_layout(sums, _RESULTS, True) * shrinkage(TRAITS.element, TRAITS.dtype)
    if epilogue.w_scale is not None and TRAITS.w_span == 0:
        results *= loaded.w_scales
    if len(loaded.x_scales) > 0:
        results *= gl.convert_layout(loaded.x_scales[PART], gl.SliceLayout(0, _RESULTS))[None, :]
    if epilogue.bias is not None:
        results += loaded.bias
    if TRAITS.gated:
        gate, up = results.reshape([results.shape[0] // 16, 2, 8, results.shape[1]]).permute(0, 2, 3, 1).split()
        ACTIVATION: gl.constexpr = TRAITS.activation
        results = activate(gate, up, ACTIVATION).reshape([results.shape[0] // 2, results.shape[1]])
    return results.to(epilogue.out.pointer.dtype.element_ty)


@gluon.jit
def _out_rows(
    tile: Tile, sizes: Sizes, top: gl.tensor, ROWS: gl.constexpr, layout: gl.constexpr, PART: gl.constexpr,
    TRAITS: gl.constexpr
) -> gl.tuple:
    """Where a part's rows from `top` on lie in the output, as a column, and whether they are the tile's."""
    row = _x_rows(tile, sizes, top + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None], PART, TRAITS)
    return (tile.row + row).to(gl.int64), (row >= 0) & (row < tile.rows)


@gluon.jit
def _first_column(tile: Tile, WIDTH: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    return (tile.column // WIDTH + CONSUMER) * WIDTH  # So written, it shows the compiler its alignment.


@gluon.jit
def _columns(tile: Tile, WIDTH: gl.constexpr, layout: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    return _first_column(tile, WIDTH, CONSUMER) + gl.arange(0, WIDTH, gl.SliceLayout(0, layout))[None, :]


@gluon.jit
def _halves(rows: gl.tensor) -> gl.tuple:
    return rows.reshape([2, rows.shape[0] // 2, rows.shape[1]]).permute(1, 2, 0).split()


@gluon.jit
def _write(
    epilogue: Epilogue, sizes: Sizes, tile: Tile, values: gl.tensor, residual: gl.base_value, gains: gl.base_value,
    top: gl.tensor, PART: gl.constexpr, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    """Unless they are few, a part's rows from `top` on pass through shared memory, in pieces, to leave in vectors."""
    ROWS: gl.constexpr = values.shape[0]
    WIDTH: gl.constexpr = values.shape[1]
    BITS: gl.constexpr = values.dtype.primitive_bitwidth
    ADDS: gl.constexpr = epilogue.norms.next_norm is not None
    if 8 * TRAITS.staging < ROWS * WIDTH * BITS:
        pieces, residuals = _halves(values), _halves(residual) if ADDS else ((), ())
        for at in gl.static_range(2):
            _write(
                epilogue, sizes, tile, pieces[at], residuals[at], gains, top + at * ROWS // 2, PART, TRAITS, CONSUMER
            )
    else:
        if ROWS > 8 or ADDS:
            swizzled: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], values.dtype)
            staged = gl.allocate_shared_memory(values.dtype, [ROWS, WIDTH], swizzled, values)
            values = staged.load(_along_rows(WIDTH, 128 // BITS))
        layout: gl.constexpr = values.type.layout
        row, is_row = _out_rows(tile, sizes, top, ROWS, layout, PART, TRAITS)
        if ADDS:
            values += gl.convert_layout(residual, layout, assert_trivial=True)
            first = _first_column(tile, WIDTH, CONSUMER)
            deferred_norm.start_next(epilogue.norms, values, gains, row, is_row, first, sizes.width)
        column = _columns(tile, WIDTH, layout, CONSUMER)
        gl.store(epilogue.out.pointer + row * epilogue.out.strides[0] + column, values, is_row & (column < sizes.width))
