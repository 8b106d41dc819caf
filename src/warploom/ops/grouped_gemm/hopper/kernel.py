"""The grouped product on tensor cores.

Persistent programs take *tiles* of one or two *halves* (64 rows of x) by one or two *panels* (128
rows of the weights), and walk K in *steps* of 128 bytes. Their warps have roles, joined by rings:

| Partition | Warps | Registers | Work |
|---|---|---|---|
| `multiply_tiles`, one a half | 4 each | The rest | Products, scales, activation, output |
| `load_tiles` | 4 | 40 or 80 | Finds tiles; copies weights, scales, and x (by TMA or by row) |

A half that has no rows is neither copied nor multiplied. So a group of a few rows costs what its
weights take to read, while a large one in the same launch runs at the tensor cores' speed.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warploom.ops.grouped_gemm.hopper.loading import load_tiles
from warploom.ops.grouped_gemm.hopper.multiplying import multiply_tiles
from warploom.ops.grouped_gemm.hopper.operands import (
    HALF_ROWS,
    ONE_EACH,
    PANEL,
    STEP_BYTES,
    Finish,
    Form,
    Groups,
    Pace,
    Sizes,
    allocate_stages,
    view_of,
)
from warploom.ops.grouped_gemm.product import Product
from warploom.primitives.gpu.layouts import View
from warploom.primitives.gpu.pdl import fence_acquire, pdl_sync, prefetch
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import gpu_kernel


class Tiles(NamedTuple):
    halves: int
    panels: int
    stages: int
    programs: int = 1  # On an SM.


class Schedule(NamedTuple):
    tiles: Tiles
    splits: int = 0  # If above 0, K is cut into so many parts, and a second kernel finishes.
    claims: bool = True  # Whether programs claim tiles as they go, rather than take turns.
    in_pairs: bool = False  # Whether tiles of one half load two steps at a time.
    fetches: bool = False  # See `scaling`.
    gathers: bool = False  # See `Form`.


def launch(product: Product, schedule: Schedule) -> None:
    """If `product.out` has a third axis in front, each entry gets the sums of one part of K."""
    x, weight, out, w_scale = product.x, product.weight, product.out, view_of(product.w_scale)
    count, _, depth = weight.shape
    rows, width = out.shape[-2:]
    tiles, form = schedule.tiles, _form_of(product, schedule)
    splits = out.shape[0] if out.ndim == 3 else 1
    most_blocks = triton.cdiv(rows, tiles.halves * HALF_ROWS.value) + count - 1
    most_tiles = min(most_blocks, rows) * triton.cdiv(width, form.columns) * splits
    pace = Pace(
        schedule.claims, _counter_for(product, schedule), schedule.in_pairs, product.settled
    )
    stages_out = out.itemsize <= 2 and is_aligned(out) and tiles.programs == 1
    panel_scale, row_scale = (w_scale, None) if form.scales_w else (None, w_scale)
    step = STEP_BYTES.value // x.itemsize
    _products(
        (min(gpu(x.device).multiprocessors * tiles.programs, most_tiles),),
        View(out, (out.stride(-2),)),
        _boxes(out, [HALF_ROWS.value, PANEL.value]) if stages_out else None,
        View(x, (x.stride(0),)) if form.gathers else _boxes(x, [HALF_ROWS.value, step]),
        _boxes(weight, [1, PANEL.value, step]),
        view_of(product.x_scale), panel_scale,
        Groups(product.offsets, product.counts, count, product.sources),
        Finish(row_scale, product.bias, view_of(product.out_scale)),
        depth, rows, width, splits, pace, form,
        num_warps=4, maxnreg=168 if tiles.programs == 1 else 128,
    )  # fmt: skip


def _form_of(product: Product, schedule: Schedule) -> Form:
    (count, height, _), tiles = product.weight.shape, schedule.tiles
    return Form(
        tiles.halves, tiles.panels, tiles.stages,
        groups=max(triton.next_power_of_2(count), 128),
        gathers=schedule.gathers or product.sources is not None,
        scales_x=product.x_scale is not None,
        scales_w=product.w_scale is not None and product.w_scale.shape[1] != height,
        fetches=schedule.fetches,
        gated=product.gated,
        computes_scale=product.computes_scale,
    )  # fmt: skip


def _counter_for(product: Product, schedule: Schedule) -> Tensor:
    if product.counter is not None:
        return product.counter
    if not schedule.claims:  # Any address will do, and this one costs the host no allocation.
        return product.x[0, :4].view(torch.int32)
    counter = product.x.new_empty(1, dtype=torch.int32)
    _clear((1,), counter, num_warps=1)
    return counter


@gpu_kernel(language=gluon)
def _clear(counter: gl.tensor) -> None:
    pdl_sync()
    gl.store(counter, 0)


def is_aligned(x: Tensor) -> bool:
    """Whether x can be copied 16 bytes at a time. Triton only sees multiples of 16 elements."""
    steps = (*x.stride()[:-1], x.shape[-1])
    return x.data_ptr() % 16 == 0 and all(step > 0 and step % 16 == 0 for step in steps)


def _boxes(x: Tensor, shape: list[int]) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * x.itemsize, rank=len(shape))
    return TensorDescriptor.from_tensor(x, shape, layout)


@gpu_kernel("x_scale", "w_scale", "groups", "finish", "rows", "splits", "pace", language=gluon)
def _products(
    out: View, out_boxes: tma.tensor_descriptor | None, x: tma.tensor_descriptor | View,
    weight: tma.tensor_descriptor, x_scale: View | None, w_scale: View | None, groups: Groups,
    finish: Finish, depth: gl.tensor, rows: gl.tensor, width: gl.tensor, splits: gl.tensor,
    pace: Pace, FORM: gl.constexpr,
) -> None:  # fmt: skip
    stages = allocate_stages(weight.dtype, out_boxes, FORM)
    sizes = Sizes(depth, rows, width, splits)
    fence_async_shared()  # TMA must see the barriers initialised.
    if groups.offsets is not None:
        group = gl.arange(0, 128, ONE_EACH) * 8
        prefetch(groups.offsets + group, group <= groups.count)
    if pace.starts_early:
        fence_acquire()
    else:
        pdl_sync(LAUNCH_EARLY=False)
    if FORM.halves == 2:
        gl.warp_specialize(
            [
                (multiply_tiles, (stages, out, out_boxes, finish, sizes, FORM, 0)),
                (multiply_tiles, (stages, out, out_boxes, finish, sizes, FORM, 1)),
                (load_tiles, (stages, x, weight, x_scale, w_scale, groups, sizes, pace, FORM)),
            ],
            [4, 4],
            [232, 40],
        )
    else:
        gl.warp_specialize(
            [
                (multiply_tiles, (stages, out, out_boxes, finish, sizes, FORM, 0)),
                (load_tiles, (stages, x, weight, x_scale, w_scale, groups, sizes, pace, FORM)),
            ],
            [4],
            [80],
        )
