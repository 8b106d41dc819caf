"""The gated activations, by name. `reference`, `gpu.activation` and `cpu.activation` compute them.

| Name | Result |
|---|---|
| `silu` | `gate * sigmoid(gate) * up` |
| `gelu_tanh` | `gate * sigmoid(gate * (GELU_LINEAR + GELU_CUBIC * gate ** 2)) * up`, which equals the form with tanh |
| `swiglu_oai` | gpt-oss's `gate * sigmoid(OAI_ALPHA * gate) * (up + 1)`, with gate and `abs(up)` cut at `OAI_LIMIT` |
| `sigmoid` | `sigmoid(gate) * up` |
| `silu_bf16` | `silu`, of gate and up rounded to bfloat16. Only `fused_moe` takes this and the next |
| `silu_bf16_mul` | The same, with `silu(gate)` and the product rounded to bfloat16 too |

The last two round as HPC-Ops does. So a block of their results with a computed FP8 scale is stored divided by
`scale + SCALE_EPSILON`.
"""

import math

from warploom.runtime.errors import InputError

ACTIVATIONS = ("silu", "gelu_tanh", "swiglu_oai", "sigmoid")
BF16_ACTIVATIONS = ("silu_bf16", "silu_bf16_mul")
MOE_ACTIVATIONS = ACTIVATIONS + BF16_ACTIVATIONS
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
OAI_ALPHA, OAI_LIMIT = 1.702, 7.0
SCALE_EPSILON = 1e-8


def checked_activation(activation: str, offered: tuple[str, ...] = ACTIVATIONS) -> str:
    if not isinstance(activation, str) or activation not in offered:
        raise InputError(f"activation: expected one of {', '.join(offered)}, got {activation!r}")
    return activation
