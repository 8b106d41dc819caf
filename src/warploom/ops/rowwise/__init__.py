"""Operators that work on each row by itself."""

import math
from typing import Literal

import torch
from torch import Tensor

from warploom.ops.rowwise import reference
from warploom.primitives.activations import checked_activation
from warploom.quant.formats import blocks
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FLOATS,
    FP8,
    FP8_MAX,
    INDICES,
    ONE_VALUE,
    as_eps,
    as_rows,
    as_scale,
    as_writable_rows,
    check_head_dim,
    check_output,
    check_range,
    check_tensor,
    make_output,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned


def _check_ids(table: Tensor, ids: Tensor, out: Tensor) -> None:
    check_range("ids", ids, 0, table.shape[0] - 1)


_embed = Operator(reference.embed, writes=("out",), check_values=_check_ids)


@forward_only
def embed(ids: Tensor, table: Tensor) -> Tensor:
    """`table[ids]`, for `ids [tokens]` and `table [vocabulary, width]`. Unlike torch's, a CPU `Graph` replays it."""
    check_tensor("table", table, ("vocabulary", "width"), FLOATS)
    check_tensor("ids", ids, ("tokens",), INDICES, table.device)
    out = table.new_empty((ids.shape[0], table.shape[1]))
    _embed(table, ids, out)
    return out


_rms_norm = Operator(reference.rms_norm, writes=("residual", "out"))


@forward_only
@planned
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, *, residual: Tensor | None = None,
    out_scale: Tensor | float | None = None, out: Tensor | None = None
) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, computed in float32.

    Args:
        x: `[..., width]`.
        weight: `[width]`, in x's dtype or float32.
        eps: Added under the root.
        residual: Like x. If given, x is added into it **in place**, and the sum, as stored there, is what gets
            normalised.
        out_scale: One value. If given, the result is FP8, and holds the norm divided by it.
        out: Filled and returned. Without `out_scale` it may also be float32.
    """
    residual = checked_residual(x, weight, residual)
    if out_scale is not None:
        out_scale = as_scale("out_scale", out_scale, x.device, ONE_VALUE)
    out = make_output(out, x.shape, x.dtype if out_scale is None else FP8, x)
    _rms_norm(as_rows(x), weight, as_eps(eps), residual, out_scale, as_writable_rows("out", out))
    return out


_rms_norm_fp8 = Operator(reference.rms_norm_fp8, writes=("residual", "scale", "out"), is_listed=False)


@planned
def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float = 1e-6, *,
                 residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`quantize_fp8(..., "block")` of `rms_norm`'s float32 result. On a GPU it is one launch."""
    residual = checked_residual(x, weight, residual)
    out, scale = _empty_blocks(x, x.shape[-1])
    _rms_norm_fp8(as_rows(x), weight, as_eps(eps), residual, as_rows(scale), as_rows(out))
    return out, scale


_post_norm = Operator(reference.post_norm, writes=("residual", "out"), is_listed=False)


@planned
def post_norm(
    x: Tensor, weight: Tensor, eps: float, *, residual: Tensor, next_norm: Tensor | None = None, next_eps: float = 0.0,
    scale: Tensor | None = None
) -> Tensor:
    """Adds the `rms_norm` of x, `[rows, width]`, to `residual`, and gives that: or with `next_norm`, its `rms_norm`.

    `scale`, float32 `[1]`, multiplies the sum.
    """
    check_tensor("x", x, ("rows", "width"), FLOATS)
    checked_residual(x, weight, residual)
    if next_norm is not None:
        check_tensor("next_norm", next_norm, weight.shape, (x.dtype, torch.float32), x.device)
    if scale is not None:
        check_tensor("scale", scale, (1,), torch.float32, x.device)
    out = None if next_norm is None else x.new_empty(x.shape)
    _post_norm(x, weight, as_eps(eps), residual, next_norm, as_eps(next_eps), scale, out)
    return residual if out is None else out


_silu_mul = Operator(reference.silu_mul, writes=("out",))


@forward_only
@planned
def silu_mul(
    gate_up: Tensor, *, activation: str = "silu", out_scale: Tensor | float | None = None, round_steps: bool = False,
    out: Tensor | None = None
) -> Tensor:
    """`silu(gate) * up`, computed in float32: `[..., width]`.

    Args:
        gate_up: `[..., 2 * width]`, gate first.
        activation: "gelu_tanh" or "sigmoid" takes the place of `silu`. "swiglu_oai" is gpt-oss's
            `g * sigmoid(1.702 * g) * (u + 1)`, where g is `min(gate, 7)` and u is `clamp(up, -7, 7)`.
        out_scale: One value. If given, the result is FP8, and holds the product divided by it.
        round_steps: Rounds `silu(gate)`, and then the product, to gate_up's dtype, as two separate PyTorch calls do.
            Not for "swiglu_oai".
        out: Filled and returned. Without `out_scale` it may also be float32.
    """
    _check_gate_up(gate_up)
    if checked_activation(activation) == "swiglu_oai" and round_steps:
        raise InputError("round_steps: expected False with the activation 'swiglu_oai'")
    if out_scale is not None:
        out_scale = as_scale("out_scale", out_scale, gate_up.device, ONE_VALUE)
    shape = (*gate_up.shape[:-1], gate_up.shape[-1] // 2)
    out = make_output(out, shape, gate_up.dtype if out_scale is None else FP8, gate_up)
    _silu_mul(as_rows(gate_up), None, activation, out_scale, bool(round_steps), as_writable_rows("out", out))
    return out


@planned
def activation_mul(gate: Tensor, x: Tensor, activation: str) -> Tensor:
    """`silu_mul` of a gate and an x that lie apart, each `[rows, width]`."""
    check_tensor("gate", gate, ("rows", "width"), FLOATS)
    check_tensor("x", x, gate.shape, gate.dtype, gate.device)
    _silu_mul(gate, x, checked_activation(activation), None, False, out := x.new_empty(x.shape))
    return out


def _check_experts(weights: Tensor, ids: Tensor, scales: Tensor) -> None:
    check_range("ids", ids, 0, scales.shape[0] - 1)


_scale_by_expert = Operator(
    reference.scale_by_expert, writes=("weights",), check_values=_check_experts, is_listed=False
)


def scale_by_expert(weights: Tensor, ids: Tensor, scales: Tensor) -> None:
    """`weights *= scales[ids]`, for what `route` gives and float32 `scales [experts]`."""
    check_tensor("weights", weights, ("tokens", "top_k"), torch.float32)
    check_tensor("ids", ids, weights.shape, INDICES, weights.device)
    check_tensor("scales", scales, ("experts",), torch.float32, weights.device)
    _scale_by_expert(weights.view(-1), ids.view(-1), scales)


_silu_mul_fp8 = Operator(reference.silu_mul_fp8, writes=("scale", "out"), is_listed=False)


@planned
def silu_mul_fp8(gate_up: Tensor, activation: str = "silu") -> tuple[Tensor, Tensor]:
    """`quantize_fp8(..., "block")` of `silu_mul`'s float32 result. On a GPU it is one launch."""
    _check_gate_up(gate_up)
    out, scale = _empty_blocks(gate_up, gate_up.shape[-1] // 2)
    _silu_mul_fp8(as_rows(gate_up), checked_activation(activation), as_rows(scale), as_rows(out))
    return out, scale


# Its Triton kernel serves the Hopper backend too, since `fused_moe` calls it there.
_quantize_fp8 = Operator(reference.quantize_fp8, writes=("computed", "out"), sm90_declines=lambda *_: None)


@forward_only
def quantize_fp8(
    x: Tensor, granularity: Literal["tensor", "token", "block"] = "tensor", *, scale: Tensor | float | None = None,
    limit: float = FP8_MAX, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`(stored, scale)`: `x / scale` in FP8, rounded to nearest even, saturating at +-448.

    Args:
        x: `[..., width]`.
        granularity: Which values share a float32 scale. "tensor": all, `[1]`. "token": a row, `[..., 1]`. "block": 128
            columns of a row, `[..., ceil(width / 128)]`.
        scale: Used as it is, and returned. Without it, each scale is `amax / limit`, where amax is the largest
            magnitude that shares it, but at least `2 ** -60`. NaN does not count towards amax, and is stored as NaN. An
            infinity makes the scale infinite.
        limit: What amax is stored as. Under 448 it leaves headroom.
        out: FP8, shaped like x; filled and returned as `stored`.
    """
    check_tensor("x", x, ("...", "width"), FLOATS)
    if granularity not in ("tensor", "token", "block"):
        raise InputError(f"granularity: expected 'tensor', 'token' or 'block', got {granularity!r}")
    if not 0 < limit <= FP8_MAX:
        raise InputError(f"limit: expected a number above 0, up to 448, got {limit}")
    leading = () if granularity == "tensor" else x.shape[:-1]
    shape = (*leading, blocks(x.shape[-1]) if granularity == "block" else 1)
    if scale is None:
        scale = x.new_empty(shape, dtype=torch.float32)
        given, computed = None, as_rows(scale)
    else:
        scale = as_scale("scale", scale, x.device, shape)
        given, computed = as_rows(scale), None
    out = make_output(out, x.shape, FP8, x)
    _quantize_fp8(as_rows(x), granularity, float(limit), given, computed, as_writable_rows("out", out))
    return out, scale


_merge_attention = Operator(reference.merge_attention, writes=("out", "lse"))


@forward_only
def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of the same queries over the keys of both halves, which must share no key.

    A half whose LSE is -inf adds nothing, whatever its `out` holds. Two such halves give 0 and an LSE of -inf. Sinks
    belong in one half only.

    Args:
        out_a: `[..., heads, head_dim]`, from `attention` or `paged_attention`.
        lse_a: float32 `[..., heads]`, the natural log that `return_lse` gives.
        out_b: Like out_a.
        lse_b: Like lse_a.
    """
    check_tensor("out_a", out_a, ("...", "heads", "head_dim"), FLOATS)
    check_head_dim("out_a", out_a)
    shape, dtype, device = out_a.shape, out_a.dtype, out_a.device
    lse_dtypes = (torch.float32, dtype) if dtype == torch.float64 else torch.float32
    check_tensor("lse_a", lse_a, shape[:-1], lse_dtypes, device)
    check_tensor("out_b", out_b, shape, dtype, device)
    check_tensor("lse_b", lse_b, shape[:-1], lse_a.dtype, device)
    out, lse = out_a.new_empty(shape), lse_a.new_empty(shape[:-1])
    tokens = (math.prod(shape[:-2]), *shape[-2:])
    _merge_attention(
        out_a.reshape(tokens), as_rows(lse_a), out_b.reshape(tokens), as_rows(lse_b), out.view(tokens), as_rows(lse)
    )
    return out, lse


def checked_residual(x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor | None:
    """Checks a norm's tensors. Gives the residual as rows."""
    check_tensor("x", x, ("...", "width"), FLOATS)
    check_tensor("weight", weight, x.shape[-1:], (x.dtype, torch.float32), x.device)
    if residual is None:
        return None
    check_output("residual", residual, x.shape, x.dtype, x.device)
    return as_writable_rows("residual", residual)


def _check_gate_up(gate_up: Tensor) -> None:
    check_tensor("gate_up", gate_up, ("...", "2 * width"), FLOATS)
    if gate_up.shape[-1] % 2:
        raise InputError(f"gate_up: expected an even last axis, got {list(gate_up.shape)}")


def _empty_blocks(x: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """An FP8 row of `width` for each of x's, and its scales."""
    leading = x.shape[:-1]
    return x.new_empty((*leading, width), dtype=FP8), x.new_empty((*leading, blocks(width)), dtype=torch.float32)
