"""The gated activations, by name. `reference`, `gpu.activation` and `cpu.activation` compute them.

| Name | Result |
|---|---|
| `silu` | `gate * sigmoid(gate) * up` |
| `gelu_tanh` | `gate * sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate ** 2)) * up`, which equals the form with tanh |
| `swiglu_oai` | gpt-oss's `gate * sigmoid(OAI_ALPHA * gate) * (up + 1)`, with gate and `abs(up)` cut at `OAI_LIMIT` |
| `sigmoid` | `sigmoid(gate) * up` |
"""

import math

from warploom.runtime.errors import InputError

ACTIVATIONS = ("silu", "gelu_tanh", "swiglu_oai", "sigmoid")
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0


def checked_activation(activation: str) -> str:
    if not isinstance(activation, str) or activation not in ACTIVATIONS:
        raise InputError(f"activation: expected one of {', '.join(ACTIVATIONS)}, got {activation!r}")
    return activation
