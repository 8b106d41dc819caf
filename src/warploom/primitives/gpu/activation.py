"""The gated activations, for Triton and Gluon kernels."""

import triton
import triton.language as tl

from warploom.primitives import activations
from warploom.primitives.gpu.arithmetic import INTERPRETED, LOG2_E, narrow, widen

_GELU_LINEAR = tl.constexpr(activations.GELU_LINEAR * -LOG2_E.value)
_GELU_CUBIC = tl.constexpr(activations.GELU_CUBIC * -LOG2_E.value)
_OAI_ALPHA = tl.constexpr(activations.OAI_ALPHA * -LOG2_E.value)
_OAI_LIMIT = tl.constexpr(activations.OAI_LIMIT)
_SCALE_EPSILON = tl.constexpr(activations.SCALE_EPSILON)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Both are float32. NaN stays NaN."""
    if ACTIVATION == "silu_bf16" or ACTIVATION == "silu_bf16_mul":
        gate, up = _round_bf16(gate), _round_bf16(up)
    if ACTIVATION == "silu" or ACTIVATION == "silu_bf16":
        return gate * _logistic(gate * -LOG2_E) * up
    elif ACTIVATION == "silu_bf16_mul":
        return _round_bf16(_round_bf16(gate * _logistic(gate * -LOG2_E)) * up)
    elif ACTIVATION == "gelu_tanh":
        return gate * _logistic(gate * (gate * gate * _GELU_CUBIC + _GELU_LINEAR)) * up
    elif ACTIVATION == "swiglu_oai":
        gate = tl.minimum(gate, _OAI_LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, _OAI_LIMIT, tl.PropagateNan.ALL), -_OAI_LIMIT, tl.PropagateNan.ALL)
        return gate * _logistic(gate * _OAI_ALPHA) * (up + 1.0)
    else:
        return _logistic(gate * -LOG2_E) * up


@triton.jit
def divisor_for(scale: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """What a block of results is stored divided by, given its computed scale."""
    if ACTIVATION == "silu_bf16" or ACTIVATION == "silu_bf16_mul":
        return scale + _SCALE_EPSILON
    else:
        return scale


@triton.jit
def _round_bf16(x: tl.tensor) -> tl.tensor:
    return widen(narrow(x, tl.bfloat16))


@triton.jit
def _logistic(exponent: tl.tensor) -> tl.tensor:
    """1 / (1 + 2 ** exponent), with the hardware's reciprocal: one instruction, and within a unit."""
    denominator = 1.0 + tl.exp2(exponent)
    if INTERPRETED:
        return 1.0 / denominator
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
