"""The gated activations, on vectors. A kernel takes one as its place in `ACTIVATIONS`."""

from typing import Any

from warploom.primitives.activations import ACTIVATIONS, GELU_CUBIC, GELU_LINEAR, OAI_ALPHA, OAI_LIMIT
from warploom.primitives.cpu.vector import LOG2_E, Vector, exp2, fma, maximum
from warploom.runtime.cpu.compiler import cpu_function

_GELU_TANH, _SWIGLU_OAI, SIGMOID = map(ACTIVATIONS.index, ("gelu_tanh", "swiglu_oai", "sigmoid"))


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
