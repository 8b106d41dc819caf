"""`quantize_fp8` in plain PyTorch."""

from torch import Tensor

from warploom.ops.quantize_fp8.groups import BLOCK
from warploom.primitives.reference import narrow, scale_for, widen


def run(
    x: Tensor, granularity: str, limit: float, given: Tensor | None, computed: Tensor | None,
    out: Tensor,
) -> None:  # fmt: skip
    """Exactly one of `given` and `computed` is there: `[rows, groups]`, or `[1, 1]` for all."""
    scale = given if computed is None else computed
    assert scale is not None
    for group in range(scale.shape[1]):
        columns = slice(group * BLOCK, (group + 1) * BLOCK if granularity == "block" else None)
        values, shared = widen(x[:, columns]), scale[:, group, None]
        if computed is not None:
            shared.copy_(scale_for(values.flatten() if granularity == "tensor" else values, limit))
        out[:, columns] = narrow(values, out.dtype, shared)
