"""The MLPs of a mixture of experts, from routed tokens to their weighted sum."""

import torch
from torch import Tensor

from warploom.ops.gemm.checks import (
    check_unscaled,
    checked_scale,
    checked_weight,
    checked_x_scale,
    make_result,
    result_dtypes,
    scale_of_rows,
    unpacks,
)
from warploom.ops.gemm.select import operands_decline, weights_decline
from warploom.ops.moe import reference
from warploom.ops.moe.call import MAX_WIDTH, Call
from warploom.ops.rowwise import checked_residual, quantize_fp8
from warploom.primitives.activations import MOE_ACTIVATIONS, checked_activation
from warploom.quant import Weight
from warploom.quant.formats import BLOCK, format_of
from warploom.runtime.autograd import forward_only
from warploom.runtime.checks import (
    FP8,
    HALVES,
    INDICES,
    ONE_VALUE,
    OPERANDS,
    Scale,
    as_rows,
    as_scale,
    as_writable_rows,
    check_tensor,
    whole_number,
)
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator
from warploom.runtime.plans import planned

_MAX_EXPERTS = 2**31 - 1


def sm90_declines(call: Call) -> str | None:
    """Both GEMMs must fit a Hopper kernel."""
    refusal = operands_decline(call.x, call.gate_up, call.topk_ids.numel())
    return refusal or weights_decline(call.gate_up) or weights_decline(call.down)


_operator = Operator(reference.fused_moe, writes=("out",), sm90_declines=sm90_declines)
_with_norm = Operator(
    reference.fused_moe_norm, writes=("residual", "out"), sm90_declines=sm90_declines, is_listed=False
)


@unpacks(gate_up="gate_up_scale", down="down_scale")
@forward_only
@planned
def fused_moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    x_scale: Scale = None,
    gate_up_scale: Scale = None,
    down_scale: Scale = None,
    act_scale: Scale = None,
    activation: str = "silu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    first_expert: int = 0,
    num_experts: int | None = None,
    shared_output: Tensor | None = None,
    shared_gate: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """For each token, the weighted sum of `down[e] @ (silu(gate) * up)` over its experts e.

    gate and up stay in float32. Their activation is rounded once: to FP8 if the weights are, and else to x's dtype. An
    expert's output may be rounded to the result's dtype; the sum over a token's slots is float32, in slot order. The
    same call gives the same bits.

    Args:
        x: `[..., H]`, a float or FP8. The result has its shape and dtype, or is bfloat16 if x is FP8. With FP8 weights
            a float x is quantised first: with `x_scale` if that is given, else with scales of its own, for each 128
            columns if `gate_up_scale` has such blocks, and for each token if not.
        gate_up: `[E, 2 * I, H]`, gate rows first, in x's dtype or FP8, or from `quantize_weight`. All formats but FP8
            need a float x, and leave it as it is.
        down: `[E, H, I]`, in gate_up's dtype or format.
        topk_ids: `[..., k]`. An id outside `first_expert` to `first_expert + E - 1`, such as -1, adds nothing, whatever
            its weight. A repeated id counts each time.
        topk_weights: `[..., k]`, in float32 or the result's dtype.
        x_scale: With FP8 weights: one value, `[..., 1]`, or `[..., H / 128]`.
        gate_up_scale: Of FP8 weights, in any form of `grouped_gemm`'s `w_scale`. Blocks run over the `2 * I` rows as
            they lie, so one may hold gate rows and up rows.
        down_scale: Likewise.
        act_scale: With FP8 weights, one value: the activation is stored divided by it. Without it, each 128 columns of
            an activation get the scale `amax / 448`.
        activation: Another of `silu_mul`'s in the place of `silu(gate) * up`. Two more round as HPC-Ops does:
            "silu_bf16" rounds gate and up to bfloat16, and "silu_bf16_mul" also `silu(gate)` and the product. Without
            `act_scale`, both store a block divided by its scale plus 1e-8.
        gate_up_bias: Contiguous `[E, 2 * I]`, in float32 or the result's dtype. It is added before the activation.
        down_bias: `[E, H]`, likewise. It is added to an expert's output, before that is weighted.
        first_expert: The id of `gate_up[0]`, where this is one shard of the experts.
        num_experts: Over all shards, by default `first_expert + E`. It only chooses tiles.
        shared_output: `[..., H]`, in float32 or the result's dtype. It is added to the sum.
        shared_gate: `[..., 1]`, likewise. Its sigmoid multiplies `shared_output` first.
        out: `[..., H]`, filled and returned. It may be float32, or float16 if x is FP8. It may be `shared_output` or
            `x` itself, and must not overlap an input otherwise.
    """
    call, out = _checked(
        x, gate_up, down, topk_ids, topk_weights, x_scale, gate_up_scale, down_scale, act_scale, first_expert,
        num_experts, shared_output, out, activation, gate_up_bias, down_bias, shared_gate
    )
    _operator(call)
    return out


def has_fused_moe_norm(x: Tensor) -> bool:
    return x.is_cuda and x.shape[1] <= MAX_WIDTH


def fused_moe_norm(
    x: Tensor, gate_up: Tensor, down: Tensor, topk_ids: Tensor, topk_weights: Tensor, *, gate_up_scale: Tensor | None,
    down_scale: Tensor | None, shared_output: Tensor | None, activation: str = "silu",
    gate_up_bias: Tensor | None = None, down_bias: Tensor | None = None, shared_gate: Tensor | None = None,
    residual: Tensor, norm: Tensor, eps: float
) -> Tensor:
    """`rms_norm(fused_moe(...), norm, eps, residual=residual)`. On a GPU the norm takes no launch."""
    if x.shape[-1] > MAX_WIDTH:
        raise InputError(f"x: expected at most {MAX_WIDTH} columns, got {x.shape[-1]}")
    call, out = _checked(
        x, gate_up, down, topk_ids, topk_weights, None, gate_up_scale, down_scale, None, 0, None, shared_output, None,
        activation, gate_up_bias, down_bias, shared_gate
    )
    _with_norm(call._replace(residual=checked_residual(x, norm, residual), norm=norm, eps=eps))
    return out


def _checked(
    x: Tensor, gate_up: Weight, down: Weight, topk_ids: Tensor, topk_weights: Tensor, x_scale: Scale,
    gate_up_scale: Scale, down_scale: Scale, act_scale: Scale, first_expert: int, num_experts: int | None,
    shared_output: Tensor | None, out: Tensor | None, activation: str, gate_up_bias: Tensor | None,
    down_bias: Tensor | None, shared_gate: Tensor | None
) -> tuple[Call, Tensor]:
    check_tensor("x", x, ("...", "H"), OPERANDS)
    gate_up, down = _checked_weights(x, gate_up, down, gate_up_scale, down_scale)
    results = result_dtypes(x.dtype)
    check_tensor("topk_ids", topk_ids, (*x.shape[:-1], "k"), INDICES, x.device)
    check_tensor("topk_weights", topk_weights, topk_ids.shape, results, x.device)
    check_unscaled("x_scale", x_scale, "gate_up", gate_up.dtype)
    gate_up_scale = checked_scale("gate_up_scale", gate_up_scale, "gate_up", gate_up)
    down_scale = checked_scale("down_scale", down_scale, "down", down)
    _check_one_format(gate_up, down, gate_up_scale, down_scale)
    if act_scale is not None:
        check_unscaled("act_scale", act_scale, "down", down.dtype)
        act_scale = as_scale("act_scale", act_scale, x.device, ONE_VALUE)
    first_expert = whole_number("first_expert", first_expert, 0, _MAX_EXPERTS - gate_up.shape[0])
    end = first_expert + gate_up.shape[0]
    num_experts = whole_number("num_experts", end if num_experts is None else num_experts, end, _MAX_EXPERTS)
    if shared_output is not None:
        check_tensor("shared_output", shared_output, x.shape, results, x.device)
        shared_output = as_rows(shared_output)
    if shared_gate is not None:
        if shared_output is None:
            raise InputError("shared_gate: expected a shared_output for it to multiply, got None")
        check_tensor("shared_gate", shared_gate, (*x.shape[:-1], 1), results, x.device)
        shared_gate = as_rows(shared_gate)
    for name, bias, weight in (("gate_up_bias", gate_up_bias, gate_up), ("down_bias", down_bias, down)):
        if bias is not None:
            check_tensor(name, bias, weight.shape[:2], results, x.device)
            if not bias.is_contiguous():
                raise InputError(f"{name}: expected a contiguous tensor, got strides {list(bias.stride())}")
    out = make_result(out, x.shape, x.dtype, x)
    out_rows = as_writable_rows("out", out)

    if x.dtype != gate_up.dtype == FP8:
        x, x_scale = _quantized(x, x_scale, gate_up_scale)
    call = Call(
        as_rows(x), gate_up, down, as_rows(topk_ids), as_rows(topk_weights), scale_of_rows(x_scale, x), gate_up_scale,
        down_scale, act_scale, first_expert, num_experts, shared_output, out_rows,
        checked_activation(activation, MOE_ACTIVATIONS), gate_up_bias, down_bias, shared_gate
    )
    return call, out


def _checked_weights(x: Tensor, gate_up: Weight, down: Weight, gate_up_scale: Scale,
                     down_scale: Scale) -> tuple[Tensor, Tensor]:
    hidden = x.shape[-1]
    dtypes = (x.dtype, FP8) if x.dtype in (*HALVES, torch.float32) else (x.dtype,)
    gate_up = checked_weight("gate_up", gate_up, gate_up_scale, ("E", "2 * I"), hidden, dtypes, x)
    experts, height, _ = gate_up.shape
    if height % 2:
        raise InputError(f"gate_up: expected an even number of rows, got {list(gate_up.shape)}")
    down = checked_weight("down", down, down_scale, (experts, hidden), height // 2, (gate_up.dtype,), x)
    return gate_up, down


def _check_one_format(gate_up: Tensor, down: Tensor, gate_up_scale: Tensor | None, down_scale: Tensor | None) -> None:
    first, second = format_of(gate_up, gate_up_scale), format_of(down, down_scale)
    # Empty rows of scales fit any group size, and int8's rows of one group fit both of its formats.
    shows_groups = not any(
        weight.shape[2] == 0 or (weight.dtype == torch.int8 and weight.shape[2] == BLOCK) for weight in (gate_up, down)
    )
    if gate_up.dtype != down.dtype or (first is not second and shows_groups):
        raise InputError(f"down: expected {first or gate_up.dtype}, as gate_up is, got {second or down.dtype}")


def _quantized(x: Tensor, scale: Scale, gate_up_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    if scale is None:
        blockwise = gate_up_scale is not None and gate_up_scale.shape[2] != 1
        return quantize_fp8(x, "block" if blockwise else "token")
    scale = checked_x_scale(scale, x)
    if scale.shape == ONE_VALUE:
        return quantize_fp8(x, "tensor", scale=scale)
    return quantize_fp8(x, "token" if scale.shape[-1] == 1 else "block", scale=scale)
