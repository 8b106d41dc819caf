"""`linear` of one row, in Triton. It is bound by memory: a program streams a few weight rows."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.grouped_gemm import scales
from warploom.primitives.gpu.arithmetic import load_wide, store_narrow, widen
from warploom.primitives.gpu.overlap import wait_for_inputs
from warploom.runtime.checks import FP8
from warploom.runtime.gpu_kernel import gpu_kernel

# The best tile of a sweep on an H200, for a decode step at XingLing's shape: 569 us, against 666
# with 4 x 512. Prefetching the weights into L2 before `wait_for_inputs` made the step 35 us slower.
_COLUMNS, _DEPTH = 2, 1024
_FP8_COLUMNS = 2 * _COLUMNS  # As many bytes a program.

_BLOCK = tl.constexpr(scales.BLOCK)


def run(
    x: Tensor, weight: Tensor, bias: Tensor | None, x_scale: Tensor | None, w_scale: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    columns, depth = weight.shape
    operands = (x, weight, bias, out, weight.stride(0), columns)
    steps = min(max(triton.cdiv(depth, _DEPTH), 1), 8)
    if weight.dtype != FP8:
        _matvec((triton.cdiv(columns, _COLUMNS),), *operands, depth, _COLUMNS, _DEPTH, steps)
        return
    w_steps = scales.weight_steps(None if w_scale is None else w_scale[None], columns)
    _matvec_fp8(
        (triton.cdiv(columns, _FP8_COLUMNS),), *operands, x_scale, scales.row_steps(x_scale),
        w_scale, w_steps, depth, _FP8_COLUMNS, _DEPTH // scales.BLOCK, steps,
    )  # fmt: skip


@gpu_kernel()
def _matvec(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    weight_stride: tl.tensor, columns: tl.tensor, DEPTH: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_rows = weight + tl.minimum(column, columns - 1).to(tl.int64)[:, None] * weight_stride
    wait_for_inputs()

    if bias is not None:
        offset = load_wide(bias + column, column < columns)
    sums = tl.zeros([BLOCK_N, BLOCK_K], tl.float32)
    for start in range(0, DEPTH, STEPS * BLOCK_K):
        for step in tl.static_range(STEPS):  # Unrolled, so that these loads are in flight together.
            k = start + step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
            w = tl.load(weight_rows + k, k < DEPTH, other=0.0, eviction_policy="evict_first")
            sums += w.to(tl.float32) * load_wide(x + k, k < DEPTH)
    result = tl.sum(sums, 1)
    if bias is not None:
        result += offset
    store_narrow(out + column, result, column < columns)


@gpu_kernel("x_scale", "x_steps", "w_scale", "w_steps")
def _matvec_fp8(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor | None, out: tl.tensor,
    weight_stride: tl.tensor, columns: tl.tensor, x_scale: tl.tensor | None, x_steps: tl.tuple,
    w_scale: tl.tensor | None, w_steps: tl.tuple, DEPTH: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCKS: tl.constexpr, STEPS: tl.constexpr,
) -> None:  # fmt: skip
    """A step is [BLOCK_N, BLOCKS, 128], so that a thread's weights share their scales."""
    column = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    w_row = tl.minimum(column, columns - 1).to(tl.int64)[:, None, None]
    wait_for_inputs()

    if bias is not None:
        offset = load_wide(bias + column, column < columns)
    sums = tl.zeros([BLOCK_N, BLOCKS, _BLOCK], tl.float32)
    for start in range(0, tl.cdiv(DEPTH, _BLOCK), STEPS * BLOCKS):
        for step in tl.static_range(STEPS):  # Unrolled, so that these loads are in flight together.
            block = start + step * BLOCKS + tl.arange(0, BLOCKS)[None, :, None]
            k = block * _BLOCK + tl.arange(0, _BLOCK)[None, None, :]
            ws = weight + w_row * weight_stride + k
            ws = widen(tl.load(ws, k < DEPTH, other=0.0, eviction_policy="evict_first"))
            xs = load_wide(x + k, k < DEPTH)
            if x_scale is not None:
                xs *= load_wide(x_scale + block.to(tl.int64) * x_steps[1], block * _BLOCK < DEPTH)
            if w_scale is not None:
                place = (w_row >> w_steps[3]) * w_steps[1] + block.to(tl.int64) * w_steps[2]
                ws *= load_wide(w_scale + place, block * _BLOCK < DEPTH)
            sums += ws * xs
    result = tl.sum(tl.sum(sums, 2), 1)
    if bias is not None:
        result += offset
    store_narrow(out + column, result, column < columns)
