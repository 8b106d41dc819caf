"""The GEMM on Hopper, for `linear`, `grouped_gemm` and `fused_moe`: persistent, warp-specialised, TMA and `wgmma`.

A tile is 64 rows of x for each of one or two consumers, by one or two panels of 128 weight rows. The mainloop walks K
in steps of 128 bytes.

| Partition | Warps | Registers | Work |
|---|---|---|---|
| `_consumer`, once or twice | 4 each | The rest | The mainloop, FP8 scales, and the `epilogue` |
| `_producer` | 4 | 40 or 80 | Asks the `tile_scheduler`; copies weights, scales, and x (by TMA or by row) |

A consumer that has no rows in a tile gets no x and multiplies nothing. So a group of a few rows costs what its weights
take to read, while a large one in the same launch runs at the tensor cores' speed.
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

from warploom.ops.gemm import select, tile_scheduler
from warploom.ops.gemm.call import Gemm, is_aligned
from warploom.ops.gemm.epilogue import PANEL, Epilogue, run_epilogue
from warploom.ops.gemm.select import Sm90Gemm
from warploom.ops.gemm.tile_scheduler import FIELDS, ONE_EACH, WGMMA_M, Groups, Scheduler, Sizes, Tile
from warploom.primitives.gpu.layouts import UNSWIZZLED, View, accumulator, allocate_matrices, boxes_of
from warploom.primitives.gpu.pdl import fence_acquire, pdl_sync, prefetch
from warploom.primitives.gpu.pipeline import (
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
    stage_of,
)
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, barrier, reinterpret, tma_load

STEP_BYTES = gl.constexpr(select.STEP_BYTES)  # Of each row, along K.


@dataclass(frozen=True)
class Traits:
    """What is fixed when the kernel is compiled, besides dtypes and which arguments are None."""

    consumers: int
    panels: int
    stages: int
    groups: int  # See `tile_scheduler.count_keys`.
    gathers: bool  # Whether the producer's threads copy x row by row, rather than TMA.
    scales_x: bool
    scales_w: bool  # By panel. Scales of the weights' rows are applied at the end.
    # Whether the producer loads each FP8 scale into a register a step ahead, rather than by `cp.async`. That is about
    # 3% faster while the tensor cores set the pace, but the producer then waits for each miss in L1.
    prefetches_scales: bool
    gated: bool
    activation: str
    computes_scale: bool

    @property
    def threads_copy(self) -> bool:
        """Whether the producer's threads make asynchronous copies of their own."""
        return self.gathers or ((self.scales_x or self.scales_w) and not self.prefetches_scales)

    @property
    def arrivals(self) -> int:
        """The signals that fill a stage: TMA's, each copying thread's, and one for plain stores."""
        return 1 + 128 * self.threads_copy + self.prefetches_scales

    @property
    def rows(self) -> int:
        return self.consumers * WGMMA_M.value

    @property
    def columns(self) -> int:
        """Of the output, in a tile."""
        return PANEL.value * (1 if self.gated else self.panels)


class SharedStorage(NamedTuple):
    pipeline: Any  # Its buffer holds a step's weights. Its barriers also stand for
    x: Any  # the step's rows of x,
    x_scales: Any  # their scales,
    w_scales: Any  # and the panels'.
    tiles: Any  # A pipeline of its own.
    out: Any  # A panel for each consumer, on its way out.


def _view_of(x: Tensor | None) -> View | None:
    """An axis of one entry gets stride 0: it applies to every index."""
    if x is None:
        return None
    return View(x, tuple(0 if size == 1 else by for size, by in zip(x.shape, x.stride(), strict=True)))


@gluon.jit
def _allocate(dtype: gl.constexpr, out: tma.tensor_descriptor | None, TRAITS: gl.constexpr) -> SharedStorage:
    BLOCK_K: gl.constexpr = STEP_BYTES * 8 // dtype.primitive_bitwidth
    STAGES: gl.constexpr = TRAITS.stages
    CONSUMERS: gl.constexpr = TRAITS.consumers
    PANELS: gl.constexpr = TRAITS.panels
    weights = allocate_matrices(dtype, STAGES * PANELS, PANEL, BLOCK_K)
    return SharedStorage(
        make_pipeline(weights, STAGES, CONSUMERS, TRAITS.arrivals),
        allocate_matrices(dtype, STAGES * CONSUMERS, WGMMA_M, BLOCK_K),
        gl.allocate_shared_memory(gl.float32, [STAGES, CONSUMERS * WGMMA_M], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [STAGES, PANELS], UNSWIZZLED),
        make_pipeline(gl.allocate_shared_memory(gl.int32, [4, FIELDS], UNSWIZZLED), 4, CONSUMERS),
        () if out is None else allocate_matrices(out.dtype, CONSUMERS, WGMMA_M, PANEL)
    )


def launch(call: Gemm, config: Sm90Gemm) -> None:
    x, weight, out, w_scale, tile = call.x, call.weight, call.out, _view_of(call.w_scale), config.tile
    (count, height, size_k), (rows, width) = weight.shape, out.shape
    by_panel = call.w_scale is not None and call.w_scale.shape[1] != height
    gathers = call.sources is not None
    traits = Traits(
        tile.consumers, tile.panels, tile.stages, groups=tile_scheduler.count_keys(call), gathers=gathers,
        scales_x=call.x_scale is not None, scales_w=by_panel, prefetches_scales=config.prefetches_scales,
        gated=call.gated, activation=call.activation, computes_scale=call.computes_scale
    )
    most_blocks = triton.cdiv(rows, tile.consumers * WGMMA_M.value) + count - 1
    most_tiles = min(most_blocks, rows) * triton.cdiv(width, traits.columns)
    stores_by_tma = out.itemsize <= 2 and is_aligned(out)
    panel_scale, row_scale = (w_scale, None) if traits.scales_w else (None, w_scale)
    bias_stride = None if call.bias is None or call.is_dense else height
    block_k = STEP_BYTES.value // x.itemsize
    _sm90_gemm(
        (min(gpu(x.device).multiprocessors, most_tiles),), View(out, (out.stride(0),)),
        boxes_of(out, [WGMMA_M.value, PANEL.value]) if stores_by_tma else None,
        View(x, (x.stride(0),)) if traits.gathers else boxes_of(x, [WGMMA_M.value, block_k]),
        boxes_of(weight, [1, PANEL.value, block_k]), _view_of(call.x_scale),
        panel_scale, tile_scheduler.groups_of(call),
        Epilogue(row_scale, call.bias, bias_stride, _view_of(call.out_scale)), size_k, rows, width,
        Scheduler(config.dynamic, _counter_for(call, config), call.weights_ready), traits, num_warps=4, maxnreg=168
    )


def _counter_for(call: Gemm, config: Sm90Gemm) -> Tensor:
    if call.counter is not None:
        return call.counter
    if not config.dynamic:  # Any address will do, and this one costs the host no allocation.
        return call.x[0, :4].view(torch.int32)
    counter = call.x.new_empty(1, dtype=torch.int32)
    _clear_counter((1,), counter, num_warps=1)
    return counter


@gpu_kernel(language=gluon)
def _clear_counter(counter: gl.tensor) -> None:
    pdl_sync()
    gl.store(counter, 0)


@gpu_kernel("x_scale", "w_scale", "groups", "epilogue", "rows", "scheduler", language=gluon)
def _sm90_gemm(
    out: View, out_boxes: tma.tensor_descriptor | None, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor,
    x_scale: View | None, w_scale: View | None, groups: Groups, epilogue: Epilogue, size_k: gl.tensor, rows: gl.tensor,
    width: gl.tensor, scheduler: Scheduler, TRAITS: gl.constexpr
) -> None:
    smem = _allocate(weight.dtype, out_boxes, TRAITS)
    sizes = Sizes(size_k, rows, width)
    fence_async_shared()  # TMA must see the barriers initialised.
    if groups.offsets is not None:
        group = gl.arange(0, 128, ONE_EACH) * 8
        prefetch(groups.offsets + group, group <= groups.count)
    if scheduler.weights_ready:
        fence_acquire()
    else:
        pdl_sync(LAUNCH_EARLY=False)
    if TRAITS.consumers == 2:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, out_boxes, epilogue, sizes, TRAITS, 0)),
                (_consumer, (smem, out, out_boxes, epilogue, sizes, TRAITS, 1)),
                (_producer, (smem, x, weight, x_scale, w_scale, groups, sizes, scheduler, TRAITS)),
            ], [4, 4], [232, 40]
        )
    else:
        gl.warp_specialize(
            [
                (_consumer, (smem, out, out_boxes, epilogue, sizes, TRAITS, 0)),
                (_producer, (smem, x, weight, x_scale, w_scale, groups, sizes, scheduler, TRAITS)),
            ], [4], [80]
        )


# The producer.


@gluon.jit
def _producer(
    smem: SharedStorage, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor, x_scale: View | None,
    w_scale: View | None, groups: Groups, sizes: Sizes, scheduler: Scheduler, TRAITS: gl.constexpr
) -> None:
    keys, blocks = tile_scheduler.index_groups(groups, sizes, TRAITS)
    steps = gl.cdiv(sizes.size_k, weight.block_shape[2])
    taken, step = 0, 0
    count = blocks * tile_scheduler.tiles_a_block(sizes, TRAITS)
    number = gl.program_id(0)
    while number < count:
        tile = tile_scheduler.look_up(groups, keys, sizes, number, steps, TRAITS)
        tile_scheduler.post(smem.tiles, taken, tile)
        if taken == 0:
            pdl_sync(LAUNCH_EARLY=False)  # For a program that started early.
        _load_steps(smem, x, weight, x_scale, w_scale, groups, sizes, tile, step, TRAITS)
        taken, step = taken + 1, step + tile.steps
        number = gl.num_programs(0) + tile_scheduler.claim(number, scheduler)
    tile_scheduler.finish(smem.tiles, taken)


@gluon.jit
def _load_steps(
    smem: SharedStorage, x: tma.tensor_descriptor | View, weight: tma.tensor_descriptor, x_scale: View | None,
    w_scale: View | None, groups: Groups, sizes: Sizes, tile: Tile, step: gl.tensor, TRAITS: gl.constexpr
) -> None:
    """Fills the stages from `step` on with the tile's steps of K."""
    if TRAITS.gathers:
        row = gl.arange(0, WGMMA_M, gl.SliceLayout(1, _gather_layout(weight.block_shape[2])))
        sources = (tile_scheduler.source(groups, tile, row), tile_scheduler.source(groups, tile, row + WGMMA_M))
    if x_scale is not None:
        slot = gl.arange(0, TRAITS.consumers * WGMMA_M, ONE_EACH)
        if TRAITS.gathers:
            source = tile_scheduler.source(groups, tile, slot)
        else:
            source = tile_scheduler.origin(tile.row + (slot & WGMMA_M), sizes, TRAITS) + slot % WGMMA_M
            source = gl.minimum(source, sizes.rows - 1)
        pointers = x_scale.pointer + source.to(gl.int64) * x_scale.strides[0]
        of_x = _first_scales(pointers, x_scale.strides[1], TRAITS)
    if w_scale is not None:
        top = tile.column + gl.arange(0, TRAITS.panels, ONE_EACH) * _panel_stride(sizes, TRAITS)
        block = (gl.minimum(top, weight.shape[1] - 1) // PANEL).to(gl.int64)
        offsets = tile.group.to(gl.int64) * w_scale.strides[0] + block * w_scale.strides[1]
        of_w = _first_scales(w_scale.pointer + offsets, w_scale.strides[2], TRAITS)

    last = tile.steps - 1
    for k in range(tile.steps):
        if TRAITS.consumers == 1:  # Two steps that are asked for together share their DRAM pages.
            producer_acquire(smem.pipeline, step + gl.minimum(k | 1, last))
        stage = producer_acquire(smem.pipeline, step + k)
        _copy_weights(smem, stage, weight, sizes, tile, k, TRAITS)
        if TRAITS.gathers:
            _gather(smem, stage, x, sources, sizes, tile, k, TRAITS)
        else:
            _copy_x(smem, stage, x, sizes, tile, k, TRAITS)
        if x_scale is not None:
            of_x = _stage_scales(smem.x_scales.index(stage), of_x, k < last, TRAITS)
        if w_scale is not None:
            of_w = _stage_scales(smem.w_scales.index(stage), of_w, k < last, TRAITS)
        if TRAITS.threads_copy:
            async_copy.mbarrier_arrive(smem.pipeline.full.index(stage), increment_count=False)
        if TRAITS.prefetches_scales:
            barrier()  # One thread signals for the stores of all.
            producer_commit(smem.pipeline, stage)


@gluon.jit
def _copy_weights(
    smem: SharedStorage, stage: gl.tensor, weight: tma.tensor_descriptor, sizes: Sizes, tile: Tile, k: gl.tensor,
    TRAITS: gl.constexpr
) -> None:
    """Also tells the stage's barrier of the bytes that `_copy_x` will bring."""
    BLOCK_K: gl.constexpr = weight.block_shape[2]
    COUNT: gl.constexpr = smem.pipeline.buffer.shape[0]
    CONSUMERS: gl.constexpr = 0 if TRAITS.gathers else TRAITS.consumers
    PANELS: gl.constexpr = TRAITS.panels
    layout: gl.constexpr = weight.layout
    boxes = reinterpret(smem.pipeline.buffer, weight.dtype, [COUNT, 1, PANEL, BLOCK_K], layout)
    full = smem.pipeline.full.index(stage)
    used = gl.minimum(gl.cdiv(tile.rows, WGMMA_M), CONSUMERS)
    for consumers in gl.static_range(min(CONSUMERS, 1), CONSUMERS + 1):  # The count must be a constant.
        mbarrier.expect(full, (PANELS * PANEL + consumers * WGMMA_M) * STEP_BYTES, used == consumers)
    for panel in gl.static_range(PANELS):
        corner = [tile.group, tile.column + panel * _panel_stride(sizes, TRAITS), k * BLOCK_K]
        tma_load(weight, corner, full, boxes.index(stage * PANELS + panel))


@gluon.jit
def _copy_x(
    smem: SharedStorage, stage: gl.tensor, x: tma.tensor_descriptor, sizes: Sizes, tile: Tile, k: gl.tensor,
    TRAITS: gl.constexpr
) -> None:
    CONSUMERS: gl.constexpr = TRAITS.consumers
    full = smem.pipeline.full.index(stage)
    for consumer in gl.static_range(CONSUMERS):
        corner = [tile_scheduler.origin(tile.row + consumer * WGMMA_M, sizes, TRAITS), k * x.block_shape[1]]
        target = smem.x.index(stage * CONSUMERS + consumer)
        tma_load(x, corner, full, target, pred=consumer * WGMMA_M < tile.rows)


@gluon.jit
def _panel_stride(sizes: Sizes, TRAITS: gl.constexpr) -> gl.tensor:
    """From one panel's first row to the next's."""
    return sizes.width if TRAITS.gated else PANEL


@gluon.constexpr_function
def _gather_layout(size_k: int) -> gl.BlockedLayout:
    """Gives each thread 16 bytes of a step's row."""
    return gl.BlockedLayout([1, size_k // 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def _gather(
    smem: SharedStorage, stage: gl.tensor, x: View, sources: gl.tuple, sizes: Sizes, tile: Tile, k: gl.tensor,
    TRAITS: gl.constexpr
) -> None:
    BLOCK_K: gl.constexpr = smem.x.shape[2]
    at = k * BLOCK_K + gl.arange(0, BLOCK_K, gl.SliceLayout(0, _gather_layout(BLOCK_K)))[None, :]
    row = gl.arange(0, WGMMA_M, gl.SliceLayout(1, _gather_layout(BLOCK_K)))[:, None]
    CONSUMERS: gl.constexpr = TRAITS.consumers
    for consumer in gl.static_range(CONSUMERS):
        if tile.rows > consumer * WGMMA_M:
            pointers = x.pointer + at + sources[consumer].to(gl.int64)[:, None] * x.strides[0]
            inside = at < sizes.size_k
            if CONSUMERS == 1:  # Most of its rows do not exist, and would cost what weights do.
                inside &= row < tile.rows
            async_load(smem.x.index(stage * CONSUMERS + consumer), pointers, inside)


class Scales(NamedTuple):
    """The scales of a tile's rows of x, or of its panels, at one step."""

    pointers: Any
    stride: Any  # From step to step.
    prefetched: Any


@gluon.jit
def _first_scales(pointers: gl.tensor, stride: gl.tensor, TRAITS: gl.constexpr) -> Scales:
    return Scales(pointers, stride, gl.load(pointers) if TRAITS.prefetches_scales else ())


@gluon.jit
def _stage_scales(
    target: gl.shared_memory_descriptor, scales: Scales, has_next: gl.tensor, TRAITS: gl.constexpr
) -> Scales:
    """Sends a step's scales on their way to `target`. Returns the next step's."""
    following = scales.pointers + scales.stride
    if TRAITS.prefetches_scales:
        target.store(scales.prefetched)
        return Scales(following, scales.stride, gl.load(following, has_next, scales.prefetched))
    else:
        async_load(target, scales.pointers)
        return Scales(following, scales.stride, ())


# The consumers.


@gluon.jit
def _consumer(
    smem: SharedStorage, out: View, out_boxes: tma.tensor_descriptor | None, epilogue: Epilogue, sizes: Sizes,
    TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> None:
    taken, step = 0, 0
    tile = tile_scheduler.receive(smem.tiles, taken)
    while tile.rows > 0:
        if tile.rows > CONSUMER * WGMMA_M:
            if smem.x.dtype.is_fp8():
                acc = _fp8_mainloop(smem, step, tile.steps, TRAITS, CONSUMER)
            else:
                acc = _mainloop(smem, step, tile.steps, TRAITS, CONSUMER)
            run_epilogue(smem.out, out, out_boxes, epilogue, sizes, tile, acc, TRAITS, CONSUMER)
        else:
            for unused in range(step, step + tile.steps):
                consumer_release(smem.pipeline, consumer_wait(smem.pipeline, unused))
        taken, step = taken + 1, step + tile.steps
        tile = tile_scheduler.receive(smem.tiles, taken)
    if out_boxes is not None:
        tma.store_wait(0)  # No copy may still be under way when the program ends.


@gluon.jit
def _mainloop(
    smem: SharedStorage, first: gl.tensor, steps: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """The sums of each panel. One instruction spans all panels, and two steps are under way."""
    WIDTH: gl.constexpr = TRAITS.panels * PANEL
    STAGES: gl.constexpr = TRAITS.stages
    BLOCK_K: gl.constexpr = smem.x.shape[2]
    layout: gl.constexpr = smem.pipeline.buffer.layout
    weights = reinterpret(smem.pipeline.buffer, smem.x.dtype, [STAGES, WIDTH, BLOCK_K], layout)
    acc = warpgroup_mma_init(
        gl.zeros([WGMMA_M, WIDTH], gl.float32, accumulator(WIDTH, smem.x.dtype.primitive_bitwidth))
    )
    for step in range(first, first + steps):
        stage = consumer_wait(smem.pipeline, step)
        x, w = smem.x.index(stage * TRAITS.consumers + CONSUMER), weights.index(stage).permute((1, 0))
        acc = warpgroup_mma(x, w, acc, is_async=True)
        acc = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[acc]))
        if step > first:
            consumer_release(smem.pipeline, stage_of(smem.pipeline, step - 1))
    done = warpgroup_mma_wait(0, deps=[acc])
    consumer_release(smem.pipeline, stage_of(smem.pipeline, first + steps - 1))
    if TRAITS.panels == 1:
        return (done,)
    else:
        both = done.reshape([WGMMA_M, 2, PANEL]).permute(0, 2, 1).split()
        return [gl.convert_layout(one, accumulator(PANEL, 16), True) for one in both]


@gluon.jit
def _fp8_mainloop(
    smem: SharedStorage, first: gl.tensor, steps: gl.tensor, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """The sums of each panel. FP8 tensor cores keep about 14 bits, so they sum one step at a time.

    While one consumer scales a product and adds it in float32, the other has the tensor cores. All else, from waiting
    for a stage to the loop's own jump, happens while a product is under way.
    """
    layout: gl.constexpr = accumulator(PANEL, 8)
    PANELS: gl.constexpr = TRAITS.panels
    zeros = gl.zeros([WGMMA_M, PANEL], gl.float32, layout)
    acc, stage = (zeros,) * PANELS, consumer_wait(smem.pipeline, first)
    pending = _issue_wgmma(smem, stage, 0, zeros, TRAITS, CONSUMER)
    scales = _scales(smem, stage, layout, TRAITS, CONSUMER)
    for step in range(first + 1, first + steps):
        earlier, pending = _up_to_last_panel(smem, stage, pending, acc, scales, TRAITS, CONSUMER)
        done, stage = stage, consumer_wait(smem.pipeline, step)
        following = _scales(smem, stage, layout, TRAITS, CONSUMER)
        last, product = _promote(pending, acc, scales, TRAITS.panels - 1)
        pending = _issue_wgmma(smem, stage, 0, product, TRAITS, CONSUMER)
        consumer_release(smem.pipeline, done)
        acc, scales = earlier + (last,), following  # noqa: RUF005 (Gluon has no *)
    earlier, pending = _up_to_last_panel(smem, stage, pending, acc, scales, TRAITS, CONSUMER)
    last = _promote(pending, acc, scales, TRAITS.panels - 1)[0]
    consumer_release(smem.pipeline, stage)
    return earlier + (last,)  # noqa: RUF005


@gluon.jit
def _issue_wgmma(
    smem: SharedStorage, stage: gl.tensor, panel: gl.constexpr, registers: gl.tensor, TRAITS: gl.constexpr,
    CONSUMER: gl.constexpr
) -> gl.base_value:
    x = smem.x.index(stage * TRAITS.consumers + CONSUMER)
    weights = smem.pipeline.buffer.index(stage * TRAITS.panels + panel).permute((1, 0))
    return warpgroup_mma(x, weights, registers, use_acc=False, is_async=True)


@gluon.jit
def _promote(pending: gl.base_value, acc: gl.tuple, scales: gl.tuple, panel: gl.constexpr) -> gl.tuple:
    """A panel's new sums, and the product, whose registers are free again."""
    product = warpgroup_mma_wait(0, deps=[pending])
    of_rows, of_panels = scales
    index = gl.arange(0, of_panels.shape[0], of_panels.type.layout)
    factors = of_rows * gl.sum(gl.where(index == panel, of_panels, -0.0), 0)
    total = acc[panel] + product * factors[:, None]
    # Empty assembly pins that sum here. Put off, it would need a second set of registers.
    return gl.inline_asm_elementwise("", "=f,0", [total], gl.float32, False, 1), product


@gluon.jit
def _up_to_last_panel(
    smem: SharedStorage, stage: gl.tensor, pending: gl.base_value, acc: gl.tuple, scales: gl.tuple,
    TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """The new sums of the panels before a step's last, and the last one's product under way."""
    earlier: gl.tuple = ()
    for panel in gl.static_range(TRAITS.panels - 1):
        total, product = _promote(pending, acc, scales, panel)
        earlier += (total,)
        pending = _issue_wgmma(smem, stage, panel + 1, product, TRAITS, CONSUMER)
    return earlier, pending


@gluon.jit
def _scales(
    smem: SharedStorage, stage: gl.tensor, layout: gl.constexpr, TRAITS: gl.constexpr, CONSUMER: gl.constexpr
) -> gl.tuple:
    """A step's scales: of the consumer's rows, and of the panels."""
    PANELS: gl.constexpr = TRAITS.panels
    rows: gl.constexpr = gl.SliceLayout(1, layout)
    if TRAITS.scales_x:
        of_rows = smem.x_scales.index(stage).slice(CONSUMER * WGMMA_M, WGMMA_M).load(rows)
    else:
        of_rows = gl.full([WGMMA_M], 1.0, gl.float32, rows)
    every_thread: gl.constexpr = gl.BlockedLayout([PANELS], [32], [4], [0])
    if TRAITS.scales_w:
        return of_rows, smem.w_scales.index(stage).load(every_thread)
    else:
        return of_rows, gl.full([PANELS], 1.0, gl.float32, every_thread)
