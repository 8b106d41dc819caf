"""The small-M mixed-input GEMM on Hopper: up to 8 rows of bfloat16 times int8 or int4 weights.

Weights go from memory to registers, and on to `mma.sync`. A program takes 16 weight rows, and its warps split K. In a
step, a thread takes a vector of 16 bytes from each of its rows. The loop is unrolled by `STEPS`, whose loads are issued
together.

Tiles are [warps, rows, 4, n]. Weights are the left operand. x is the right one, and its 8 rows are the accumulator's
columns. The order within K does not matter as long as both sides have the same, so no value leaves its thread.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

from warploom.ops.gemm.call import Gemm
from warploom.ops.gemm.select import Sm90MixedGemm
from warploom.primitives.gpu.layouts import along
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.quant.formats import INT4
from warploom.quant.gpu import SHRINK, unpack_fragment
from warploom.runtime.gpu_kernel import gpu_kernel

ROWS, COLUMNS = gl.constexpr(16), gl.constexpr(8)
_VECTOR = gl.constexpr(16)


def launch(call: Gemm, config: Sm90MixedGemm) -> None:
    x, weight, scale, out, is_int4 = call.x, call.weight[0], call.w_scale, call.out, call.format is INT4
    assert scale is not None
    registers = config.steps * (10 if is_int4 else 8) + 48  # With no limit, ptxas fills all with x.
    _sm90_mixed_gemm(
        (triton.cdiv(len(weight), ROWS.value),), x, x.stride(0), x.shape[0], weight, weight.stride(0), scale,
        scale.stride(1) // (2 if is_int4 else 1), call.bias, out, out.stride(0), len(weight),
        VECTORS=weight.shape[1] // _VECTOR.value, STEPS=config.steps, num_warps=config.warps, maxnreg=registers
    )


@gpu_kernel("x_rows", "scale", "scale_stride", "bias", "out", "out_stride", language=gluon)
def _sm90_mixed_gemm(
    x: gl.tensor, x_stride: gl.tensor, x_rows: gl.tensor, weight: gl.tensor, stride: gl.tensor, scale: gl.tensor,
    scale_stride: gl.tensor, bias: gl.tensor | None, out: gl.tensor, out_stride: gl.tensor, height: gl.tensor,
    VECTORS: gl.constexpr, STEPS: gl.constexpr
) -> None:
    WARPS: gl.constexpr = gl.num_warps()
    VALUES: gl.constexpr = _VECTOR * (1 if weight.dtype.element_ty == gl.int8 else 2)
    mma: gl.constexpr = _acc_layout(WARPS)
    by_result: gl.constexpr = gl.SliceLayout(0, mma)
    first = gl.program_id(0).to(gl.int64) * ROWS
    row = gl.minimum(first + along(1, ROWS, _VECTOR), height - 1)
    weight += row * stride
    int4_scales = scale.to(gl.pointer_type(gl.int32)) + row * scale_stride
    lane = along(1, COLUMNS, VALUES)
    x += lane.to(gl.int64) * x_stride + along(3, VALUES, VALUES)
    pdl_sync()

    output = first + gl.arange(0, ROWS, gl.SliceLayout(1, by_result))[:, None]
    factor, shift = 1.0, 0.0
    if weight.dtype.element_ty == gl.int8:
        factor = gl.load(scale + output * scale_stride, output < height)
    if bias is not None:
        shift = gl.load(bias + output, output < height)
    acc = gl.zeros([WARPS, ROWS, COLUMNS], gl.float32, mma)
    for start in range(0, VECTORS, 4 * WARPS * STEPS):
        loaded = _load_steps(weight, int4_scales, start, VECTORS, STEPS)
        for step in gl.static_range(STEPS):
            vector, inside = _vectors(start, step, VECTORS, STEPS, VALUES)
            xs = gl.load(x + vector * VALUES, inside & (lane < x_rows), 0.0)
            acc = _mma(unpack_fragment(loaded[step]), xs, acc)

    results = gl.sum(acc, 0) * SHRINK * factor + shift
    x_row = gl.arange(0, COLUMNS, gl.SliceLayout(0, by_result))[None, :]
    out += x_row.to(gl.int64) * out_stride + output
    gl.store(out, results.to(out.dtype.element_ty), (x_row < x_rows) & (output < height))


@gluon.jit
def _vectors(
    start: gl.tensor, step: gl.constexpr, VECTORS: gl.constexpr, STEPS: gl.constexpr, VALUES: gl.constexpr
) -> gl.tuple:
    """Each thread's vector, and whether a row has it. If the unrolled loop divides K, that is a constant."""
    WARPS: gl.constexpr = gl.num_warps()
    vector = start + (step * WARPS + along(0, WARPS, VALUES)) * 4 + along(2, 4, VALUES)
    return vector, (vector < VECTORS) | (VECTORS % (4 * WARPS * STEPS) == 0)


@gluon.jit
def _load_steps(
    rows: gl.tensor, int4_scales: gl.tensor, start: gl.tensor, VECTORS: gl.constexpr, STEPS: gl.constexpr
) -> gl.tuple:
    """For each step, the bytes; and for int4, each vector's scale and offset as one word."""
    steps: gl.tuple = ()
    for step in gl.static_range(STEPS):
        vector, inside = _vectors(start, step, VECTORS, STEPS, _VECTOR)
        pointers = rows + vector * _VECTOR + along(3, _VECTOR, _VECTOR)
        stored = gl.load(pointers, inside, 0, eviction_policy="evict_first")
        if stored.dtype == gl.uint8:
            steps += ((stored, gl.load(int4_scales + vector, inside, 0, eviction_policy="evict_first")),)
        else:
            steps += ((stored,),)
    return steps


@gluon.constexpr_function
def _acc_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Of [warps, `ROWS`, `COLUMNS`]."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def _mma(weights: gl.tensor, xs: gl.tensor, acc: gl.tensor) -> gl.tensor:
    """Adds to `acc`. The weights are in the order of `unpack_fragment`, and x in that of K."""
    fours = xs.reshape([xs.shape[0], COLUMNS, xs.shape[3], 2, 2])
    xs = fours.permute(0, 1, 2, 4, 3).reshape(xs.shape)
    left: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 2)
    right: gl.constexpr = gl.DotOperandLayout(1, acc.type.layout, 2)
    a = gl.convert_layout(_interleaved(weights), left, assert_trivial=True)
    b = gl.convert_layout(_interleaved(xs).permute(0, 2, 1), right, assert_trivial=True)
    return mma_v2(a, b, acc)


@gluon.jit
def _interleaved(tile: gl.tensor) -> gl.tensor:
    """[warps, rows, 4 * n], in the order of tensor cores: the threads take turns with pairs."""
    WARPS: gl.constexpr = tile.shape[0]
    VALUES: gl.constexpr = tile.shape[3]
    turns = tile.reshape([WARPS, tile.shape[1], 4, VALUES // 2, 2]).permute(0, 1, 3, 2, 4)
    return turns.reshape([WARPS, tile.shape[1], 4 * VALUES])
