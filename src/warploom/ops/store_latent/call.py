"""The arguments of `store_latent`, once checked."""

from typing import NamedTuple

from torch import Tensor


class Store(NamedTuple):
    kv: Tensor
    q_rope: Tensor
    norm: Tensor
    eps: float
    cos_sin: Tensor
    positions: Tensor
    interleaved: bool
    cache: Tensor
    scale: Tensor | None
    slots: Tensor
    q_out: Tensor
    k_out: Tensor | None


def leading_strides(x: Tensor | None) -> tuple[int, ...]:
    return (0, 0) if x is None else x.stride()[:2]
