"""The row-wise operators on the CPU."""

import math

import torch
from torch import Tensor

from warploom.primitives.activations import ACTIVATIONS
from warploom.primitives.cpu.activation import activate, activate_in_steps
from warploom.primitives.cpu.rows import Strides, normalize, scale_for, store_scaled
from warploom.primitives.cpu.vector import LANES, copy, load_until, splat, store_until
from warploom.quant.formats import BLOCK
from warploom.runtime.checks import FP8_MAX
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def embed(table: Tensor, ids: Tensor, out: Tensor) -> None:
    """A unit is a token."""
    tokens, width = out.shape
    _embed(tokens, width, table, table.stride(0), ids, out, width)


@CpuKernel
def _embed(first: int, last: int, table: Pointer, stride: int, ids: Pointer, out: Pointer, width: int) -> None:
    for token in range(first, last):
        copy(table + ids[token] * stride, out + token * width, width)


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out_scale: Tensor | None, out: Tensor
) -> None:
    """A unit is a row."""
    rows, width = x.shape
    residual_stride = 0 if residual is None else residual.stride(0)
    _rms_norm(rows, width, x, x.stride(0), weight, eps, residual, residual_stride, out_scale, out, out.stride(0), width)


@CpuKernel
def _rms_norm(
    first: int, last: int, x: Pointer, x_stride: int, weight: Pointer, eps: float, residual: Pointer | None,
    residual_stride: int, out_scale: Pointer | None, out: Pointer, out_stride: int, width: int
) -> None:
    divisor = 1.0 if out_scale is None else out_scale[0]
    for row in range(first, last):
        source = x + row * x_stride
        if residual is not None:
            stream = residual + row * residual_stride
            _add_row(source, stream, width)
            source = stream
        normalize(source, weight, eps, out + row * out_stride, width, divisor)


def post_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, next_norm: Tensor | None, next_eps: float,
    scale: Tensor | None, out: Tensor | None
) -> None:
    """A unit is a row."""
    rows, width = x.shape
    rms_norm(x, weight, eps, None, None, wide := x.new_empty(x.shape, dtype=torch.float32))
    _add(rows, width, wide, residual, residual.stride(0), scale, width)
    if next_norm is not None and out is not None:
        rms_norm(residual, next_norm, next_eps, None, None, out)


@CpuKernel
def _add(
    first: int, last: int, x: Pointer, residual: Pointer, residual_stride: int, scale: Pointer | None, width: int
) -> None:
    factor = 1.0 if scale is None else scale[0]
    for row in range(first, last):
        _add_row(x + row * width, residual + row * residual_stride, width, factor)


@cpu_function
def _add_row(x: Pointer, stream: Pointer, width: int, factor: float = 1.0) -> None:
    for at in range(0, width, LANES):
        store_until(stream, at, width, (load_until(stream, at, width) + load_until(x, at, width)) * factor)


def silu_mul(
    gate_up: Tensor, up: Tensor | None, activation: str, out_scale: Tensor | None, round_steps: bool, out: Tensor
) -> None:
    """A unit is a row."""
    rows, width = out.shape
    up = gate_up[:, width:] if up is None else up
    _silu_mul(
        rows, 2 * width, gate_up, gate_up.stride(0), up, up.stride(0), ACTIVATIONS.index(activation), out_scale,
        round_steps, out, out.stride(0), width
    )


@CpuKernel
def _silu_mul(
    first: int, last: int, gate: Pointer, gate_stride: int, up: Pointer, up_stride: int, activation: int,
    out_scale: Pointer | None, round_steps: bool, out: Pointer, out_stride: int, width: int
) -> None:
    for row in range(first, last):
        for at in range(0, width, LANES):
            gates, ups = load_until(gate + row * gate_stride, at, width), load_until(up + row * up_stride, at, width)
            if round_steps:
                product = activate_in_steps(gate, gates, ups, activation)
            else:
                product = activate(gates, ups, activation)
            if out_scale is not None:
                product /= out_scale[0]
            store_until(out + row * out_stride, at, width, product)


def scale_by_expert(weights: Tensor, ids: Tensor, scales: Tensor) -> None:
    """A unit is a weight."""
    _scale_by_expert(len(weights), 1, weights, ids, scales)


@CpuKernel
def _scale_by_expert(first: int, last: int, weights: Pointer, ids: Pointer, scales: Pointer) -> None:
    for at in range(first, last):
        weights[at] *= scales[ids[at]]


def quantize_fp8(
    x: Tensor, granularity: str, limit: float, given: Tensor | None, computed: Tensor | None, out: Tensor
) -> None:
    """A unit is a row.

    One scale for the whole tensor is the largest of the rows' own scales, and takes a pass of its own.
    """
    scale = given if computed is None else computed
    assert scale is not None
    (rows, width), shared = x.shape, granularity == "tensor"
    if shared and computed is not None:
        row_scales = torch.empty(rows, dtype=torch.float32, device=x.device)
        _measure(rows, width, x, x.stride(0), width, limit, row_scales)
        _measure(1, rows, row_scales, 0, rows, 1.0, computed)
    _quantize(
        rows, width, x, x.stride(0), width, BLOCK if granularity == "block" else width, scale.shape[1],
        computed is not None and not shared, limit, scale, (0, 0) if shared else scale.stride(), out, out.stride(0)
    )


@CpuKernel
def _measure(first: int, last: int, x: Pointer, x_stride: int, width: int, limit: float, scales: Pointer) -> None:
    for row in range(first, last):
        scales[row] = scale_for(x + row * x_stride, width, limit)


@CpuKernel
def _quantize(
    first: int, last: int, x: Pointer, x_stride: int, width: int, group_width: int, groups: int, computes: bool,
    limit: float, scale: Pointer, scale_strides: tuple[int, int], out: Pointer, out_stride: int
) -> None:
    for row in range(first, last):
        for group in range(groups):
            start = group * group_width
            values, count = x + (row * x_stride + start), min(group_width, width - start)
            at = row * scale_strides[0] + group * scale_strides[1]
            if computes:
                scale[at] = scale_for(values, count, limit)
            store_scaled(values, scale[at], out + (row * out_stride + start), count)


def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: Tensor, out: Tensor) -> None:
    rms_norm(x, weight, eps, residual, None, wide := torch.empty_like(out, dtype=torch.float32))
    quantize_fp8(wide, "block", FP8_MAX, None, scale, out)


def silu_mul_fp8(gate_up: Tensor, activation: str, scale: Tensor, out: Tensor) -> None:
    silu_mul(gate_up, None, activation, None, False, wide := torch.empty_like(out, dtype=torch.float32))
    quantize_fp8(wide, "block", FP8_MAX, None, scale, out)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    """A unit is a token."""
    tokens, heads, head_dim = out.shape
    _merge_halves(
        tokens, 2 * heads * head_dim, out_a, out_a.stride(), lse_a, lse_a.stride(0), out_b, out_b.stride(), lse_b,
        lse_b.stride(0), out, lse, heads, head_dim
    )


@CpuKernel
def _merge_halves(
    first: int, last: int, out_a: Pointer, a_strides: Strides, lse_a: Pointer, lse_a_stride: int, out_b: Pointer,
    b_strides: Strides, lse_b: Pointer, lse_b_stride: int, out: Pointer, lse: Pointer, heads: int, head_dim: int
) -> None:
    for token in range(first, last):
        for head in range(heads):
            a = out_a + (token * a_strides[0] + head * a_strides[1])
            b = out_b + (token * b_strides[0] + head * b_strides[1])
            log_a, log_b = lse_a[token * lse_a_stride + head], lse_b[token * lse_b_stride + head]
            has_a, has_b = log_a != -math.inf, log_b != -math.inf
            top = log_b if log_a < log_b or not has_a else log_a
            weight_a, weight_b = math.exp(log_a - top), math.exp(log_b - top)
            total, row = weight_a + weight_b, token * heads + head
            lse[row] = top + math.log(total) if has_a or has_b else top
            for at in range(0, head_dim, LANES):
                merged = splat(0.0)
                if has_a:
                    merged += load_until(a, at, head_dim) * (weight_a / total)
                if has_b:
                    merged += load_until(b, at, head_dim) * (weight_b / total)
                store_until(out + row * head_dim, at, head_dim, merged)
