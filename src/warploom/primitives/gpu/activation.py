"""The gated activations, for Triton and Gluon kernels."""

import triton
import triton.language as tl

from warploom.primitives import activations
from warploom.primitives.gpu.arithmetic import INTERPRETED, LOG2_E

_GELU_LINEAR = tl.constexpr(activations.GELU_LINEAR * -LOG2_E.value)
_GELU_CUBIC = tl.constexpr(activations.GELU_CUBIC * -LOG2_E.value)
_OAI_ALPHA = tl.constexpr(activations.OAI_ALPHA * -LOG2_E.value)
_OAI_LIMIT = tl.constexpr(activations.OAI_LIMIT)


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Both are float32. NaN stays NaN."""
    if ACTIVATION == "silu":
        return gate * _logistic(gate * -LOG2_E) * up
    elif ACTIVATION == "gelu_tanh":
        return gate * _logistic(gate * (gate * gate * _GELU_CUBIC + _GELU_LINEAR)) * up
    elif ACTIVATION == "swiglu_oai":
        gate = tl.minimum(gate, _OAI_LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, _OAI_LIMIT, tl.PropagateNan.ALL), -_OAI_LIMIT, tl.PropagateNan.ALL)
        return gate * _logistic(gate * _OAI_ALPHA) * (up + 1.0)
    else:
        return _logistic(gate * -LOG2_E) * up


@triton.jit
def _logistic(exponent: tl.tensor) -> tl.tensor:
    """1 / (1 + 2 ** exponent), with the hardware's reciprocal: one instruction, and within a unit."""
    denominator = 1.0 + tl.exp2(exponent)
    if INTERPRETED:
        return 1.0 / denominator
    else:
        return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [denominator], tl.float32, True, 1)
