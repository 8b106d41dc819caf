"""Grouped products in Gluon, for Hopper. `schedules` chooses the tiles that `kernel` runs."""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.grouped_gemm.hopper import finishing, kernel, schedules
from warploom.ops.grouped_gemm.hopper.kernel import Schedule
from warploom.ops.grouped_gemm.product import Product
from warploom.runtime.device import gpu
from warploom.runtime.gpu_kernel import dtypes_of, run_schedule

MAX_GROUPS = 1024  # The loader keeps a key for each in its registers,
MAX_ROWS = 2**26  # and a key has 32 bits.


def declines(
    x: Tensor, weight: Tensor, _offsets: Tensor, _counts: Tensor | None, _x_scale: Tensor | None,
    w_scale: Tensor | None, *_: Any,
) -> str | None:  # fmt: skip
    return declines_x(x, weight, x.shape[0]) or declines_weight(weight, w_scale)


def declines_x(x: Tensor, weight: Tensor, rows: int) -> str | None:
    if x.dtype != weight.dtype or x.itemsize > 2:
        return f"it needs bfloat16, float16 or FP8 on both sides, not {x.dtype} and {weight.dtype}"
    if not 1 <= rows <= MAX_ROWS:
        return f"it needs 1 to {MAX_ROWS} rows, not {rows}"
    return None if kernel.is_aligned(x) else f"x needs {_ALIGNED}"


def declines_weight(weight: Tensor, scale: Tensor | None) -> str | None:
    groups, height, _ = weight.shape
    if not (1 <= groups <= MAX_GROUPS and height):
        return f"it needs 1 to {MAX_GROUPS} groups, with at least one weight row"
    if scale is not None and scale.shape[1] == height and scale.shape[2] > 1:
        return "it needs weight scales for whole rows, or for blocks of 128 x 128"
    return None if kernel.is_aligned(weight) else f"the weight needs {_ALIGNED}"


_ALIGNED = "an address aligned to 16 bytes, and a width and strides of multiples of 16"


def run(
    x: Tensor, weight: Tensor, offsets: Tensor, counts: Tensor | None, x_scale: Tensor | None,
    w_scale: Tensor | None, expected_rows: float, out: Tensor,
) -> None:  # fmt: skip
    multiply(
        Product(x, weight, out, offsets, counts, x_scale, w_scale, expected_rows=expected_rows)
    )


def multiply(product: Product) -> None:
    x, weight, out, w_scale = product.x, product.weight, product.out, product.w_scale
    chosen = schedules.choose(product, gpu(x.device).multiprocessors)
    scales = (w_scale is not None and w_scale.shape[1], product.computes_scale)
    dtypes = dtypes_of(*product[:9], product.out_scale)
    key = (__name__, x.device, weight.shape, dtypes, scales, kernel.is_aligned(out))

    def launch_or_compile(schedule: Schedule) -> None:
        # The others only compile, for which they need not allocate the parts of every row.
        launch(product if schedule is chosen else product._replace(out=out[:1]), schedule)

    run_schedule(launch_or_compile, chosen, schedules.all_for(product), key)


def launch(product: Product, schedule: Schedule) -> None:
    if not schedule.splits:
        kernel.launch(product, schedule)
        return
    shape = (schedule.splits, product.out.shape[0], product.weight.shape[1])
    parts = product.x.new_empty(shape, dtype=torch.float32)
    unfinished = product._replace(out=parts, bias=None, gated=False, out_scale=None)
    kernel.launch(unfinished, schedule)
    finishing.launch(product, parts)
