"""All that a backend of `fused_moe` sees."""

from typing import NamedTuple

from torch import Tensor

MAX_WIDTH = 8192  # For kernels that hold an RMSNorm: a program has a row in its registers.


class Call(NamedTuple):
    """Both weights have x's dtype, or one format.

    The shapes are those of the real values: `quant.formats` says how they are stored.
    """

    x: Tensor  # [T, H]
    gate_up: Tensor  # [E, 2 I, H]
    down: Tensor  # [E, H, I]
    topk_ids: Tensor  # [T, k], int32 or int64. Any value may occur.
    topk_weights: Tensor  # [T, k], float32 or a 16-bit float.
    # float32, with any strides. A float has no scale; None stands for 1.
    x_scale: Tensor | None  # [T, 1 or H blocks]
    gate_up_scale: Tensor | None  # [E, 2 I or its blocks, 1 or H blocks]
    down_scale: Tensor | None  # [E, H or its blocks, 1 or I blocks]
    act_scale: Tensor | None  # [1]. With FP8, None asks for a scale for each row's 128 columns.
    first_expert: int
    num_experts: int  # Over all shards. A hint.
    shared_output: Tensor | None  # [T, H], float32 or a 16-bit float.
    out: Tensor  # [T, H], in x's dtype or float32; with FP8, any float. May be shared_output, or x.
    activation: str = "silu"
    # Contiguous, and float32 or a 16-bit float.
    gate_up_bias: Tensor | None = None  # [E, 2 I]
    down_bias: Tensor | None = None  # [E, H]
    shared_gate: Tensor | None = None  # [T, 1], with any stride. Its sigmoid multiplies `shared_output`.
    # Only `fused_moe_norm` has these. The sum is added to the residual, [T, H], and `out` gets the RMSNorm of that.
    residual: Tensor | None = None
    norm: Tensor | None = None
    eps: float = 0.0

    @property
    def expected_rows(self) -> float:
        """An expert's, if routing is even."""
        return self.topk_ids.numel() / max(self.num_experts, 1)
