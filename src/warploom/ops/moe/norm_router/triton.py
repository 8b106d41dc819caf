"""`norm_router` in Triton. A program normalises a token's row for itself, and multiplies it by a few experts' rows."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import load_wide, narrow, widen
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait
from warploom.runtime.gpu_kernel import gpu_kernel

_WEIGHTS = 8192  # Of a program.


def norm_router(
    x: Tensor, residual: Tensor | None, norm: Tensor, eps: float, router: Tensor, bias: Tensor | None,
    stream: Tensor | None, normed: Tensor, logits: Tensor
) -> None:
    (experts, width), block = router.shape, triton.next_power_of_2(router.shape[1])
    rows = min(_WEIGHTS // block, triton.next_power_of_2(experts))
    _norm_router(
        (triton.cdiv(experts, rows), len(x)), x, x.stride(0), residual, 0 if residual is None else residual.stride(0),
        norm, eps, router, router.stride(0), bias, stream, normed, logits, EXPERTS=experts, WIDTH=width, ROWS=rows,
        BLOCK=block, num_warps=min(max(block // 256, 1), 8)
    )


@gpu_kernel()
def _norm_router(
    x: tl.tensor, x_stride: tl.tensor, residual: tl.tensor | None, residual_stride: tl.tensor, norm: tl.tensor,
    eps: float, router: tl.tensor, router_stride: tl.tensor, bias: tl.tensor | None, stream: tl.tensor | None,
    normed: tl.tensor, logits: tl.tensor, EXPERTS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr
) -> None:
    token, column = tl.program_id(1).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    expert = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    inside = column < WIDTH
    pdl_launch_dependents()
    weights = tl.load(router + expert * router_stride + column, inside & (expert < EXPERTS), other=0.0)
    gain = tl.load(norm + column, inside, other=0.0)
    if bias is not None:
        shift = load_wide(bias + expert, expert < EXPERTS)
    pdl_wait()

    values, is_stored = load_wide(x + token * x_stride + column,
                                  inside), column < tl.where(tl.program_id(0) == 0, WIDTH, 0)
    if residual is not None:
        total = narrow(values + load_wide(residual + token * residual_stride + column, inside), x.dtype.element_ty)
        tl.store(stream + token * WIDTH + column, total, is_stored)
        values = widen(total)
    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    rounded = narrow(values * scale * widen(gain), x.dtype.element_ty)
    tl.store(normed + token * WIDTH + column, rounded, is_stored)
    products = tl.sum(widen(weights) * widen(rounded), 1, keep_dims=True)
    if bias is not None:
        products += shift
    tl.store(logits + token * EXPERTS + expert, products, expert < EXPERTS)
