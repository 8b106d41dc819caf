"""The gated activations, on vectors. A kernel takes one as its place in `MOE_ACTIVATIONS`."""

from typing import Any

from warploom.primitives.activations import GELU_CUBIC, GELU_LINEAR, MOE_ACTIVATIONS, OAI_ALPHA, OAI_LIMIT
from warploom.primitives.cpu.vector import LOG2_E, Vector, exp2, fma, maximum, round_like, splat
from warploom.runtime.cpu.compiler import cpu_function

_GELU_TANH, _SWIGLU_OAI, SIGMOID = map(MOE_ACTIVATIONS.index, ("gelu_tanh", "swiglu_oai", "sigmoid"))
_SILU, _SILU_BF16_MUL = map(MOE_ACTIVATIONS.index, ("silu", "silu_bf16_mul"))


@cpu_function
def activate(gate: Any, up: Any, activation: int) -> Vector:
    logit = gate
    if activation == _GELU_TANH:
        logit = gate * fma(gate * gate, GELU_CUBIC, GELU_LINEAR)
    elif activation == _SWIGLU_OAI:
        gate = 0.0 - maximum(0.0 - gate, -OAI_LIMIT)
        up = 1.0 - maximum(0.0 - maximum(up, -OAI_LIMIT), -OAI_LIMIT)
        logit = gate * OAI_ALPHA
    denominator = 1.0 + exp2(logit * -LOG2_E)
    return up / denominator if activation == SIGMOID else gate / denominator * up


@cpu_function
def activate_in_steps(like: Any, gate: Any, up: Any, activation: int) -> Vector:
    """Rounds the gate's function, and then the product, to the dtype of the pointer `like`."""
    return round_like(like, round_like(like, activate(gate, splat(1.0), activation)) * up)


@cpu_function
def activate_bf16(bf16: Any, gate: Any, up: Any, activation: int) -> Vector:
    """One of `BF16_ACTIVATIONS`. `bf16` is any pointer of that dtype."""
    gate, up = round_like(bf16, gate), round_like(bf16, up)
    return activate_in_steps(bf16, gate, up, _SILU) if activation == _SILU_BF16_MUL else activate(gate, up, _SILU)
