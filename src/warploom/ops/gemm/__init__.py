"""Matrix products. Each public call reduces to a `Gemm`, and on a GPU `select` says which kernel runs it."""

import functools
import math

import torch
from torch import Tensor

from warploom.ops.gemm import reference
from warploom.ops.gemm.call import NO_HINT, NORM_PART, Gemm
from warploom.ops.gemm.checks import (
    check_groups,
    checked_scale,
    checked_weight,
    make_result,
    result_dtypes,
    scale_of_rows,
    unpacks,
)
from warploom.ops.gemm.select import MAX_DEFERRED_ROWS, gemv_declines, sm90_declines, weights_decline
from warploom.primitives.activations import checked_activation
from warploom.primitives.integers import cdiv
from warploom.quant import Weight
from warploom.quant.formats import blocks
from warploom.runtime import backends
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    HALVES,
    INDICES,
    OPERANDS,
    Scale,
    as_rows,
    as_writable_rows,
    check_tensor,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_operator = functools.partial(Operator, writes=("out",), sm90_declines=sm90_declines)
_linear = _operator(reference.gemm, name="linear")
_grouped_gemm = _operator(reference.gemm, name="grouped_gemm", check_values=check_groups)
_fused_gemv = _operator(reference.fused_gemv, sm90_declines=gemv_declines, is_listed=False)
_fused_gemm = _operator(reference.fused_gemm, writes=("out", "out_scale", "next_x", "next_squares"), is_listed=False)


@unpacks(weight="w_scale")
@forward_only
@planned
def linear(
    x: Tensor, weight: Weight, bias: Tensor | None = None, *, x_scale: Scale = None, w_scale: Scale = None,
    fast_accum: bool = False, out: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias`, summed in float32 and rounded once.

    Args:
        x: `[..., in_features]`, a float or FP8. The result has its dtype, or is bfloat16 if x is FP8.
        weight: `[out_features, in_features]`, in x's dtype or FP8, or from `quantize_weight`. A float x does not
            become FP8, and all other formats need one. Under a 16-bit x it may also be float32, as a router's is: it
            then keeps its precision, and the result is float32.
        bias: `[out_features]`, in x's dtype or float32; if x is FP8, in any dtype that `out` takes.
        x_scale: Of an FP8 x: one value, `[..., 1]`, or `[..., in_features / 128]`.
        w_scale: Of FP8 weights: one value, `[out_features, 1]`, `[out_features / 128, in_features / 128]` or
            `[out_features, in_features / 128]`. Block counts round up. For either scale, None stands for 1.
        fast_accum: With FP8 on both sides and no scales for blocks, Hopper's tensor cores may keep each whole sum in
            their accumulator of about 14 bits. That is faster. But it truncates: a long sum of terms with one sign may
            come out a fifth too small.
        out: `[..., out_features]`, filled and returned. It may be float32, which skips the rounding, or float16 if x is
            FP8. It must not overlap an input.
    """
    call, out = _checked_linear(x, weight, bias, x_scale, w_scale, out)
    _linear(call._replace(fast_accum=bool(fast_accum)))
    return out


@planned
def model_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, x_scale: Tensor | None = None,
    w_scale: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`linear` over a model's constants, which are read while earlier kernels may still run, as in `fused_gemv`."""
    call, out = _checked_linear(x, weight, bias, x_scale, w_scale, out)
    _linear(call._replace(weights_ready=True))
    return out


def _checked_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, x_scale: Scale, w_scale: Scale, out: Tensor | None,
    gated: bool = False, activation: str = "silu"
) -> tuple[Gemm, Tensor]:
    """The call, and its result in the shape that the caller gets."""
    call = _checked_operands(x, weight, bias, x_scale, w_scale, gated, activation)
    shape = (*x.shape[:-1], call.weight.shape[1] // (1 + gated))
    out = make_result(out, shape, x.dtype if call.weight.itemsize == 1 else call.weight.dtype, x)
    if out is x or out is weight:
        raise InputError("out: expected a tensor of its own, got one of the inputs")
    return call._replace(out=as_writable_rows("out", out)), out


def _checked_operands(
    x: Tensor, weight: Weight, bias: Tensor | None, x_scale: Scale, w_scale: Scale, gated: bool, activation: str
) -> Gemm:
    """A call whose `out` has yet to be replaced."""
    check_tensor("x", x, ("...", "in_features"), OPERANDS)
    dtypes = (x.dtype, torch.float32, FP8) if x.dtype in HALVES else (x.dtype, FP8)
    weight = checked_weight("weight", weight, w_scale, ("out_features",), x.shape[-1], dtypes, x)
    if gated and len(weight) % 2:
        raise InputError(f"weight: expected as many gate rows as up rows, got {len(weight)} in all")
    if bias is not None:
        check_tensor("bias", bias, weight.shape[:1], result_dtypes(x.dtype), x.device)
    x_scale, w_scale = scale_of_rows(x_scale, x), checked_scale("w_scale", w_scale, "weight", weight)
    w_scale = None if w_scale is None else w_scale[None]
    return Gemm(
        as_rows(x), weight[None], x, x_scale=x_scale, w_scale=w_scale, bias=bias, gated=gated,
        activation=checked_activation(activation)
    )


@unpacks(weight="w_scale")
@forward_only
@planned
def grouped_gemm(
    x: Tensor, weight: Weight, offsets: Tensor, *, counts: Tensor | None = None, x_scale: Scale = None,
    w_scale: Scale = None, expected_rows: float | None = None, out: Tensor | None = None
) -> Tensor:
    """`x[m] @ weight[g].T` for each row m of each group g, summed in float32: `[M, N]`.

    A row in no group is not written: it keeps its value in a given `out`, and holds anything in a new one. What x and
    x_scale hold in such a row does not matter.

    Args:
        x: `[M, K]`, a float or FP8. The result has its dtype, or is bfloat16 if x is FP8.
        weight: `[E, N, K]`, in x's dtype or FP8, or from `quantize_weight`. A float x is not quantised, and all formats
            but FP8 need one.
        offsets: `[E + 1]`. Group g has rows `offsets[g]` to `offsets[g + 1] - 1`. They never fall, and lie from 0 to M.
        counts: `[E]`. Group g uses only its first `counts[g]` rows.
        x_scale: Of an FP8 x: one value, `[M, 1]`, or `[M, K / 128]`. None stands for 1.
        w_scale: Of FP8 weights: one value, `[E]`, `[E, N, 1]`, `[E, N / 128, K / 128]` or `[E, N, K / 128]`. Block
            counts round up. None stands for 1.
        expected_rows: The mean rows of a group, by default `M / E`. It only chooses tiles.
        out: `[M, N]`, filled and returned. It may be float32, or float16 if x is FP8. It must not overlap an input.
    """
    check_tensor("x", x, ("M", "K"), OPERANDS)
    weight = checked_weight("weight", weight, w_scale, ("E", "N"), x.shape[1], (x.dtype, FP8), x)
    groups, columns, _ = weight.shape
    check_tensor("offsets", offsets, (groups + 1,), INDICES, x.device)
    if counts is not None:
        check_tensor("counts", counts, (groups,), INDICES, x.device)
    x_scale = scale_of_rows(x_scale, x)
    w_scale = checked_scale("w_scale", w_scale, "weight", weight)
    if expected_rows is None:
        expected_rows = NO_HINT
    elif not (isinstance(expected_rows, int | float) and 0 <= expected_rows < math.inf):
        raise InputError(f"expected_rows: expected a number from 0, or None, got {expected_rows!r}")
    out = make_result(out, (x.shape[0], columns), x.dtype, x)
    if out is x:
        raise InputError("out: expected a tensor of its own, got one of the inputs")
    _grouped_gemm(Gemm(x, weight, out, offsets, counts, x_scale, w_scale, rows_hint=float(expected_rows)))
    return out


def fused_gemv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, w_scale: Tensor | None = None, norm: Tensor | None = None,
    eps: float = 1e-6, gated: bool = False, activation: str = "silu", accumulate: bool = False,
    out: Tensor | None = None
) -> Tensor:
    """`linear` of one row, with what stands before and after it in a decoder's layer, in one launch.

    Sums are float32 until `out` is written.

    All but x and `out` are a model's constants, and are read while earlier kernels may still run. Whatever wrote them
    must have finished. The Hopper kernel rounds x, after the norm's weights.

    Args:
        x: `[1, in_features]`, a float.
        weight: As in `linear`, like `bias` and `w_scale`.
        norm: `[in_features]`, the weight of an `rms_norm` that x passes first.
        eps: Its epsilon.
        gated: Whether the product is gate and up, and passes `silu_mul`.
        activation: As in `silu_mul`.
        accumulate: Whether the result is added to what `out` holds.
        out: `[1, out_features]`, half as wide if `gated`, in x's dtype or float32. It must not overlap an input.
    """
    check_tensor("x", x, (1, "in_features"), FLOATS)
    if norm is not None:
        check_tensor("norm", norm, x.shape[1:], (x.dtype, torch.float32), x.device)
    if accumulate and out is None:
        raise InputError("out: expected a tensor to add to, got None")
    call, out = _checked_linear(x, weight, bias, None, w_scale, out, gated, activation)
    _fused_gemv(call._replace(weights_ready=True, norm=norm, eps=eps, accumulate=accumulate))
    return out


def has_fused_gemm(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether `fused_gemm` and `accumulating_gemm` take a model's matrix, under an x of this dtype."""
    fits = dtype in HALVES and weight.itemsize <= 2 and len(weight) % 16 == 0 and not weights_decline(weight[None])
    return fits and backends.allows("hopper", weight.device, dtype)


@planned
def fused_gemm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, x_scale: Tensor | None = None,
    w_scale: Tensor | None = None, squares: Tensor | None = None, eps: float = 0.0, gated: bool = False,
    activation: str = "silu", out: Tensor | None = None
) -> Tensor:
    """`model_linear` of `[rows, in_features]`. It may end an RMSNorm, and pass `silu_mul` as in `fused_gemv`.

    `squares` comes with its x from `accumulating_gemm`, and `eps` is that norm's.
    """
    call, out = _checked_linear(x, weight, bias, x_scale, w_scale, out, gated, activation)
    if squares is not None:
        _check_deferred_rows(x)
        check_tensor("squares", squares, _squares_shape(x), torch.float32, x.device)
    _fused_gemm(call._replace(weights_ready=True, squares=squares, eps=eps))
    return out


@planned
def gated_gemm_fp8(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, x_scale: Tensor, w_scale: Tensor | None,
    activation: str = "silu"
) -> tuple[Tensor, Tensor]:
    """`quantize_fp8(..., "block")` of a gated `fused_gemm`'s float32 result."""
    call, width = _checked_operands(x, weight, bias, x_scale, w_scale, True, activation), len(weight) // 2
    stored, scale = x.new_empty((len(x), width), dtype=FP8), x.new_empty((len(x), blocks(width)), dtype=torch.float32)
    _fused_gemm(call._replace(out=stored, out_scale=scale, weights_ready=True))
    return stored, scale


@planned
def accumulating_gemm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, w_scale: Tensor | None = None, stream: Tensor,
    norm: Tensor, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """Adds `model_linear`'s result to `stream`, and starts that sum's RMSNorm: see `deferred_norm`.

    Gives the x and the `squares` for `fused_gemm`, as those of `stream * scale`. That keeps a float16 x, which has yet
    to be divided by its RMS, in range. The norm's epsilon must be multiplied by its square.
    """
    _check_deferred_rows(x)
    check_tensor("stream", stream, (len(x), "out_features"), x.dtype, x.device)
    check_tensor("norm", norm, stream.shape[1:], (x.dtype, torch.float32), x.device)
    call, _ = _checked_linear(x, weight, bias, None, w_scale, stream)
    next_x, squares = x.new_empty(stream.shape), x.new_empty(_squares_shape(stream), dtype=torch.float32)
    call = call._replace(next_norm=norm, next_x=next_x, next_squares=squares, next_scale=scale)
    _fused_gemm(call._replace(weights_ready=True, accumulate=True))
    return next_x, squares


def _check_deferred_rows(x: Tensor) -> None:
    check_tensor("x", x, ("rows", "in_features"), HALVES)
    if len(x) > MAX_DEFERRED_ROWS:
        raise InputError(f"x: expected at most {MAX_DEFERRED_ROWS} rows, got {len(x)}")


def _squares_shape(x: Tensor) -> tuple[int, int]:
    """Rows are padded, to be loaded in vectors."""
    return len(x), cdiv(x.shape[1], 16 * NORM_PART) * 16
