"""GEMMs on the CPU, in three kernels. Each group takes the one that suits its size.

Few rows are bound by memory, and take `gemv`. Many are bound by arithmetic, and take `tiled`. Those of a step that
verifies drafts lie between, and take `skinny`.

Sizes are read when a kernel runs, so a launch cannot count its work. Its units are equal parts of whatever work there
then is.
"""

from warploom.ops.gemm.call import Gemm, row_steps, weight_steps
from warploom.ops.gemm.cpu import gemv, skinny, tiled
from warploom.ops.gemm.cpu.operands import GEMV_MAX_ROWS
from warploom.quant.cpu import group_scales_of
from warploom.runtime import modes


def gemm(call: Gemm, *, small_m: bool = False) -> None:
    """Any GEMM that is not gated and has no `out_scale`.

    `small_m` says that no group is likely to pass `GEMV_MAX_ROWS`, so `gemv` takes all.
    """
    assert not call.gated
    assert call.out_scale is None
    call = call.for_kernels()
    x, weight, out, offsets = call[:4]
    (groups, columns, _), rows = weight.shape, out.shape[0]
    if rows == 0:
        return
    small_m = small_m or rows <= GEMV_MAX_ROWS
    inputs = (x, x.stride(0), call.sources, call.x_scale, row_steps(call.x_scale))
    group_scales = group_scales_of(call.format, call.w_scale)
    scales = (call.w_scale if group_scales is None else None, group_scales)
    operands = (
        offsets, call.counts, groups, weight, weight.stride()[:2], *scales, weight_steps(call.w_scale,
                                                                                         columns), call.bias, out,
        out.stride(0), rows, columns, x.shape[1]
    )
    if modes.verifying.get() and skinny.takes(call):
        skinny.launch(call, operands)
        return
    if small_m or offsets is not None:
        gemv.launch(call, rows if small_m else GEMV_MAX_ROWS, group_scales, inputs, operands)
    if not small_m:
        tiled.launch(call, inputs, operands)
