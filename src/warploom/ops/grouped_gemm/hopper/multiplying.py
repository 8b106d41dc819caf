"""The partitions that compute. Each owns one half of every tile's rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from warploom.ops.grouped_gemm.hopper import tiles
from warploom.ops.grouped_gemm.hopper.operands import HALF_ROWS, PANEL, Finish, Sizes, Stages
from warploom.ops.grouped_gemm.hopper.storing import store_half
from warploom.primitives.gpu.layouts import View, accumulator
from warploom.primitives.gpu.pipeline import consumer_release, consumer_wait, stage_of
from warploom.runtime.renames import reinterpret


@gluon.jit
def multiply_tiles(
    stages: Stages, out: View, out_boxes: tma.tensor_descriptor | None, finish: Finish,
    sizes: Sizes, FORM: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    turn, step = 0, 0
    tile = tiles.receive(stages.tiles, turn)
    while tile.rows > 0:
        if tile.rows > HALF * HALF_ROWS:
            if stages.x.dtype.is_fp8():
                sums = _sum_fp8(stages, step, tile.steps, FORM, HALF)
            else:
                sums = _sum_16_bits(stages, step, tile.steps, FORM, HALF)
            store_half(stages, out, out_boxes, finish, sizes, tile, sums, FORM, HALF)
        else:
            for unused in range(step, step + tile.steps):
                consumer_release(stages.pipeline, consumer_wait(stages.pipeline, unused))
        turn, step = turn + 1, step + tile.steps
        tile = tiles.receive(stages.tiles, turn)
    if out_boxes is not None:
        tma.store_wait(0)  # No copy may still be under way when the program ends.


@gluon.jit
def _sum_16_bits(
    stages: Stages, first: gl.tensor, steps: gl.tensor, FORM: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """The sums of each panel. One instruction spans all panels, and two steps are under way."""
    WIDTH: gl.constexpr = FORM.panels * PANEL
    STAGES: gl.constexpr = FORM.stages
    DEPTH: gl.constexpr = stages.x.shape[2]
    layout: gl.constexpr = stages.pipeline.buffer.layout
    weights = reinterpret(stages.pipeline.buffer, stages.x.dtype, [STAGES, WIDTH, DEPTH], layout)
    sums = warpgroup_mma_init(
        gl.zeros(
            [HALF_ROWS, WIDTH], gl.float32, accumulator(WIDTH, stages.x.dtype.primitive_bitwidth)
        )
    )
    for step in range(first, first + steps):
        stage = consumer_wait(stages.pipeline, step)
        x, w = stages.x.index(stage * FORM.halves + HALF), weights.index(stage).permute((1, 0))
        sums = warpgroup_mma(x, w, sums, is_async=True)
        sums = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[sums]))
        if step > first:
            consumer_release(stages.pipeline, stage_of(stages.pipeline, step - 1))
    done = warpgroup_mma_wait(0, deps=[sums])
    consumer_release(stages.pipeline, stage_of(stages.pipeline, first + steps - 1))
    if FORM.panels == 1:
        return (done,)
    else:
        both = done.reshape([HALF_ROWS, 2, PANEL]).permute(0, 2, 1).split()
        return [gl.convert_layout(one, accumulator(PANEL, 16), True) for one in both]


@gluon.jit
def _sum_fp8(
    stages: Stages, first: gl.tensor, steps: gl.tensor, FORM: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """The sums of each panel. FP8 tensor cores keep about 14 bits, so they sum one step at a time.

    While one half scales a product and adds it in float32, the other half has the tensor cores.
    All else, from waiting for a stage to the loop's own jump, happens while a product is under way.
    """
    layout: gl.constexpr = accumulator(PANEL, 8)
    PANELS: gl.constexpr = FORM.panels
    zeros = gl.zeros([HALF_ROWS, PANEL], gl.float32, layout)
    sums, stage = (zeros,) * PANELS, consumer_wait(stages.pipeline, first)
    pending = _start(stages, stage, 0, zeros, FORM, HALF)
    scales = _scales(stages, stage, layout, FORM, HALF)
    for step in range(first + 1, first + steps):
        earlier, pending = _up_to_last_panel(stages, stage, pending, sums, scales, FORM, HALF)
        done, stage = stage, consumer_wait(stages.pipeline, step)
        following = _scales(stages, stage, layout, FORM, HALF)
        last, product = _add(pending, sums, scales, FORM.panels - 1)
        pending = _start(stages, stage, 0, product, FORM, HALF)
        consumer_release(stages.pipeline, done)
        sums, scales = earlier + (last,), following  # noqa: RUF005 (Gluon has no *)
    earlier, pending = _up_to_last_panel(stages, stage, pending, sums, scales, FORM, HALF)
    last = _add(pending, sums, scales, FORM.panels - 1)[0]
    consumer_release(stages.pipeline, stage)
    return earlier + (last,)  # noqa: RUF005


@gluon.jit
def _start(
    stages: Stages, stage: gl.tensor, panel: gl.constexpr, registers: gl.tensor, FORM: gl.constexpr,
    HALF: gl.constexpr,
) -> gl.base_value:  # fmt: skip
    x = stages.x.index(stage * FORM.halves + HALF)
    weights = stages.pipeline.buffer.index(stage * FORM.panels + panel).permute((1, 0))
    return warpgroup_mma(x, weights, registers, use_acc=False, is_async=True)


@gluon.jit
def _add(pending: gl.base_value, sums: gl.tuple, scales: gl.tuple, panel: gl.constexpr) -> gl.tuple:
    """A panel's new sums, and the product, whose registers are free again."""
    product = warpgroup_mma_wait(0, deps=[pending])
    of_rows, of_panels = scales
    index = gl.arange(0, of_panels.shape[0], of_panels.type.layout)
    factors = of_rows * gl.sum(gl.where(index == panel, of_panels, -0.0), 0)
    total = sums[panel] + product * factors[:, None]
    # Empty assembly pins that sum here. Put off, it would need a second set of registers.
    return gl.inline_asm_elementwise("", "=f,0", [total], gl.float32, False, 1), product


@gluon.jit
def _up_to_last_panel(
    stages: Stages, stage: gl.tensor, pending: gl.base_value, sums: gl.tuple, scales: gl.tuple,
    FORM: gl.constexpr, HALF: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """The new sums of the panels before a step's last, and the last one's product under way."""
    earlier: gl.tuple = ()
    for panel in gl.static_range(FORM.panels - 1):
        total, product = _add(pending, sums, scales, panel)
        earlier += (total,)
        pending = _start(stages, stage, panel + 1, product, FORM, HALF)
    return earlier, pending


@gluon.jit
def _scales(
    stages: Stages, stage: gl.tensor, layout: gl.constexpr, FORM: gl.constexpr, HALF: gl.constexpr
) -> gl.tuple:
    """A step's scales: of the half's rows, and of the panels."""
    PANELS: gl.constexpr = FORM.panels
    rows: gl.constexpr = gl.SliceLayout(1, layout)
    if FORM.scales_x:
        of_rows = stages.x_scales.index(stage).slice(HALF * HALF_ROWS, HALF_ROWS).load(rows)
    else:
        of_rows = gl.full([HALF_ROWS], 1.0, gl.float32, rows)
    every_thread: gl.constexpr = gl.BlockedLayout([PANELS], [32], [4], [0])
    if FORM.scales_w:
        return of_rows, stages.w_scales.index(stage).load(every_thread)
    else:
        return of_rows, gl.full([PANELS], 1.0, gl.float32, every_thread)
