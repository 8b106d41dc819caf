"""The row-wise operators in plain PyTorch."""

import torch
from torch import Tensor

from warploom.primitives.reference import activate, narrow, normalize, scale_for, widen
from warploom.quant.formats import BLOCK
from warploom.runtime.checks import FP8_MAX


def embed(table: Tensor, ids: Tensor, out: Tensor) -> None:
    out.copy_(table[ids])


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, out_scale: Tensor | None, out: Tensor
) -> None:
    if residual is not None:
        x = residual.add_(x)
    out.copy_(narrow(normalize(widen(x), weight, eps), out.dtype, out_scale))


def post_norm(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor, next_norm: Tensor | None, next_eps: float,
    scale: Tensor | None, out: Tensor | None
) -> None:
    total = residual + normalize(widen(x), weight, eps)
    residual.copy_(total if scale is None else total * scale)
    if next_norm is not None and out is not None:
        rms_norm(residual, next_norm, next_eps, None, None, out)


def silu_mul(
    gate_up: Tensor, up: Tensor | None, activation: str, out_scale: Tensor | None, round_steps: bool, out: Tensor
) -> None:
    """With an `up` of its own, `gate_up` is only the gate."""
    gate, up = gate_up.tensor_split(2, dim=-1) if up is None else (gate_up, up)
    product = activate(gate, up, activation) if round_steps else activate(widen(gate), widen(up), activation)
    out.copy_(narrow(widen(product), out.dtype, out_scale))


def scale_by_expert(weights: Tensor, ids: Tensor, scales: Tensor) -> None:
    weights.mul_(scales[ids])


def quantize_fp8(
    x: Tensor, granularity: str, limit: float, given: Tensor | None, computed: Tensor | None, out: Tensor
) -> None:
    """Exactly one of `given` and `computed` is there: `[rows, groups]`, or `[1, 1]` for all."""
    scale = given if computed is None else computed
    assert scale is not None
    for group in range(scale.shape[1]):
        columns = slice(group * BLOCK, (group + 1) * BLOCK if granularity == "block" else None)
        values, shared = widen(x[:, columns]), scale[:, group, None]
        if computed is not None:
            shared.copy_(scale_for(values.flatten() if granularity == "tensor" else values, limit))
        out[:, columns] = narrow(values, out.dtype, shared)


def rms_norm_fp8(x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, scale: Tensor, out: Tensor) -> None:
    rms_norm(x, weight, eps, residual, None, wide := torch.empty_like(out, dtype=torch.float32))
    quantize_fp8(wide, "block", FP8_MAX, None, scale, out)


def silu_mul_fp8(gate_up: Tensor, activation: str, scale: Tensor, out: Tensor) -> None:
    silu_mul(gate_up, None, activation, None, False, wide := torch.empty_like(out, dtype=torch.float32))
    quantize_fp8(wide, "block", FP8_MAX, None, scale, out)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor) -> None:
    # Weights come from the difference: an LSE far from zero has few bits left for them.
    def weighted(half: Tensor, own: Tensor, other: Tensor) -> Tensor:
        own, other = own[..., None], other[..., None]
        return torch.where(own == -torch.inf, 0.0, widen(half) * torch.sigmoid(own - other))

    out.copy_(weighted(out_a, lse_a, lse_b) + weighted(out_b, lse_b, lse_a))
    lse.copy_(torch.logaddexp(lse_a, lse_b))
