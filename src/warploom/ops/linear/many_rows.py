"""Many rows of bfloat16 times quantised weights, which first become bfloat16 in scratch memory.

That is done once. The portable product does it for every tile of rows, on the way into tensor
cores, which then idle for half of the time or more. It serves where there are few such tiles.
"""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.grouped_gemm import hopper, portable
from warploom.ops.grouped_gemm.product import Product
from warploom.ops.grouped_gemm.unpacking import load_int4
from warploom.ops.grouped_gemm.weights import INT4, INT8
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.checks import FP8
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_schedule

# Up to so many rows the portable product is faster, on an H200 with Llama-3.1-8B's weights.
_FEW_ROWS = {INT4: 128, INT8: 256, FP8: 128}
_SCRATCH_BYTES = 128 * 2**20
_TILE_ROWS = 256  # Of the weights, in the Hopper product's widest tile.
_ROWS, _COLUMNS = tl.constexpr(2), tl.constexpr(1024)


def declines(product: Product) -> str | None:
    x, weight, scale = product.x, product.weight, product.w_scale
    if weight.dtype == FP8 and scale is not None and scale.shape[1:] != (weight.shape[1], 1):
        return "under a float x, it needs FP8 weights to have a scale for each row"
    return hopper.declines_x(x, x, len(x)) if weight.numel() else "it needs weights"


def multiply(product: Product) -> None:
    def launch(unpacks: bool) -> None:
        (_multiply_unpacked if unpacks else portable.multiply)(product)

    x, weight = product.x, product.weight
    if declines(product):
        launch(False)
    else:
        key = (__name__, x.device, weight.shape, dtypes_of(*product[:9]))
        run_schedule(launch, len(x) > _FEW_ROWS[weight.dtype], (False, True), key)


def _multiply_unpacked(product: Product) -> None:
    """In equal parts, so that each fills the GPU."""
    x, weight, scale, bias = product.x, product.weight[0], product.w_scale, product.bias
    height, depth = len(weight), x.shape[1]
    parts = triton.cdiv(height * depth * x.itemsize, _SCRATCH_BYTES)
    each = triton.cdiv(height, parts * _TILE_ROWS) * _TILE_ROWS
    scratch = x.new_empty((min(each, height), depth))
    for first in range(0, height, each):
        rows, unpacked = slice(first, first + each), scratch[: height - first]
        words, row_scale = None, None if scale is None else scale[:, rows]
        if row_scale is not None and weight.dtype == INT4:
            words, row_scale = row_scale[0], None
        _launch(weight[rows], words, unpacked)
        part = product._replace(weight=unpacked[None], out=product.out[:, rows], w_scale=row_scale)
        hopper.multiply(part._replace(bias=None if bias is None else bias[rows]))


def _launch(stored: Tensor, words: Tensor | None, out: Tensor) -> None:
    height, depth = out.shape
    _unpack(
        (triton.cdiv(height, _ROWS.value) * triton.cdiv(depth, _COLUMNS.value),), stored,
        stored.stride(0), words, 0 if words is None else words.stride(0), out, height, depth,
    )  # fmt: skip


@gpu_kernel("height")
def _unpack(
    stored: tl.tensor, stride: tl.tensor, words: tl.tensor | None, words_stride: tl.tensor,
    out: tl.tensor, height: tl.tensor, depth: tl.tensor,
) -> None:  # fmt: skip
    """int4's real values, from the `words` with its scales. Other weights without their scale."""
    across = tl.cdiv(depth, _COLUMNS)
    top, start = tl.program_id(0) // across * _ROWS, tl.program_id(0) % across * _COLUMNS
    row = tl.minimum(top + tl.arange(0, _ROWS), height - 1).to(tl.int64)
    k = start + tl.arange(0, _COLUMNS)[None, :]
    stored += row * stride
    pdl_sync(LAUNCH_EARLY=False)
    if words is None:
        values = tl.load(stored[:, None] + k, k < depth).to(tl.bfloat16)
    else:
        values = load_int4(stored, words + row * words_stride, start, depth, tl.bfloat16, _COLUMNS)
    tl.store(out + row[:, None] * depth + k, values, k < depth)
