"""How kernels address a cache's scales, whichever form they have."""

from torch import Tensor


def strides(scale: Tensor | None, slot_scale: Tensor | None) -> tuple[int, ...]:
    """Over pages, slots and heads. Along an axis that shares one scale, the stride is 0."""
    if slot_scale is not None:
        return slot_scale.stride()
    return 0, 0, 0 if scale is None or scale.shape[0] == 1 else scale.stride(0)
