"""Up to 8 rows of bfloat16 times int8 or int4 weights, in Gluon.

Weights go from memory to registers, and on to tensor cores: see `pairs`. A program takes 16 weight
rows, and its warps share K. In a *step*, a thread takes a *vector* of 16 bytes from each of its
rows. A *round* is the steps whose loads are issued together.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.grouped_gemm.weights import INT4
from warploom.ops.linear import pairs
from warploom.ops.linear.pairs import COLUMNS, ROWS, along
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

MAX_ROWS = COLUMNS.value
_VECTOR = gl.constexpr(16)
_MOST_STEPS = 8  # In a round.


def declines(x: Tensor, weight: Tensor) -> str | None:
    if x.dtype != torch.bfloat16:
        return f"it needs bfloat16 over int8 or int4, not {x.dtype}"
    if not (len(x) and weight.numel()) or weight.shape[1] % _VECTOR.value:
        return "it needs a row of x, and weight rows of a multiple of 16 bytes"
    return None


def launch(
    x: Tensor, weight: Tensor, bias: Tensor | None, _x_scale: None, w_scale: Tensor, out: Tensor
) -> None:
    """It takes the arguments of `linear`'s backends."""
    (height, length), is_int4 = weight.shape, weight.dtype == INT4
    warps = 2 if height > 8192 else 8  # From a sweep on an H200.
    steps = triton.cdiv(length, 4 * _VECTOR.value * warps)
    steps = triton.cdiv(steps, triton.cdiv(steps, _MOST_STEPS))
    _few_rows(
        (triton.cdiv(height, ROWS.value),), x, x.stride(0), x.shape[0], weight, weight.stride(0),
        w_scale, w_scale.stride(0) // (2 if is_int4 else 1), bias, out, out.stride(0), height,
        VECTORS=length // _VECTOR.value, STEPS=steps, num_warps=warps,
        maxnreg=steps * (10 if is_int4 else 8) + 48,  # With no limit, ptxas fills all with x.
    )  # fmt: skip


@gpu_kernel("x_rows", "scale", "scale_stride", "bias", "out", "out_stride", language=gluon)
def _few_rows(
    x: gl.tensor, x_stride: gl.tensor, x_rows: gl.tensor, weight: gl.tensor, stride: gl.tensor,
    scale: gl.tensor, scale_stride: gl.tensor, bias: gl.tensor | None, out: gl.tensor,
    out_stride: gl.tensor, height: gl.tensor, VECTORS: gl.constexpr, STEPS: gl.constexpr,
) -> None:  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    VALUES: gl.constexpr = _VECTOR * (1 if weight.dtype.element_ty == gl.int8 else 2)
    mma: gl.constexpr = pairs.sums_layout(WARPS)
    by_result: gl.constexpr = gl.SliceLayout(0, mma)
    first = gl.program_id(0).to(gl.int64) * ROWS
    row = gl.minimum(first + along(1, ROWS, _VECTOR), height - 1)
    weight += row * stride
    packs = scale.to(gl.pointer_type(gl.int32)) + row * scale_stride
    lane = along(1, COLUMNS, VALUES)
    x += lane.to(gl.int64) * x_stride + along(3, VALUES, VALUES)
    pdl_sync()

    output = first + gl.arange(0, ROWS, gl.SliceLayout(1, by_result))[:, None]
    factor, shift = 1.0, 0.0
    if weight.dtype.element_ty == gl.int8:
        factor = gl.load(scale + output * scale_stride, output < height)
    if bias is not None:
        shift = gl.load(bias + output, output < height)
    sums = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, mma)
    for start in range(0, VECTORS, 4 * WARPS * STEPS):
        loaded = _load_round(weight, packs, start, VECTORS, STEPS)
        for step in gl.static_range(STEPS):
            vector, inside = _vectors(start, step, VECTORS, STEPS, VALUES)
            xs = gl.load(x + vector * VALUES, inside & (lane < x_rows), 0.0)
            sums = pairs.multiply(pairs.unpack(loaded[step]), xs, sums)

    results = gl.sum(sums, 0) * pairs.SHRINK * factor + shift
    x_row = gl.arange(0, COLUMNS, gl.SliceLayout(0, by_result))[None, :]
    out += x_row.to(gl.int64) * out_stride + output
    gl.store(out, results.to(out.dtype.element_ty), (x_row < x_rows) & (output < height))


@gluon.jit
def _vectors(
    start: gl.tensor, step: gl.constexpr, VECTORS: gl.constexpr, STEPS: gl.constexpr,
    VALUES: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Each thread's vector, and whether a row has it. With whole rounds, that is a constant."""
    WARPS: gl.constexpr = gl.num_warps()
    vector = start + (step * WARPS + along(0, WARPS, VALUES)) * 4 + along(2, 4, VALUES)
    return vector, (vector < VECTORS) | (VECTORS % (4 * WARPS * STEPS) == 0)


@gluon.jit
def _load_round(
    rows: gl.tensor, packs: gl.tensor, start: gl.tensor, VECTORS: gl.constexpr, STEPS: gl.constexpr
) -> gl.tuple:
    """For each step, the bytes; and for int4, each vector's scale and offset as one word."""
    steps: gl.tuple = ()
    for step in gl.static_range(STEPS):
        vector, inside = _vectors(start, step, VECTORS, STEPS, _VECTOR)
        pointers = rows + vector * _VECTOR + along(3, _VECTOR, _VECTOR)
        stored = gl.load(pointers, inside, 0, eviction_policy="evict_first")
        if stored.dtype == gl.uint8:
            steps += ((stored, gl.load(packs + vector, inside, 0, eviction_policy="evict_first")),)
        else:
            steps += ((stored,),)
    return steps
