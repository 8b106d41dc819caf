"""The residual stream, and the RMSNorm through which blocks read it.

A block reads as `x += block(norm(x))`, but neither the norm nor the sum runs where it is written. For one token on a
GPU, where launches are what costs time, both ride in the GEMV beside them. Otherwise a block's result waits, and the
next norm adds it: over all ranks, if there are several.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers.activation import Activation, QuantizedActivation
from warploom.layers.parameter import Parameter, Scope
from warploom.layers.shard import Part, Shard
from warploom.ops.all_reduce_rms_norm import all_reduce_rms_norm
from warploom.ops.rowwise import rms_norm, rms_norm_fp8


def fuses(x: Tensor) -> bool:
    return x.is_cuda and x.shape[0] == 1


class Projection(NamedTuple):
    """A block's last GEMM, which has yet to run."""

    x: Activation
    weight: Parameter
    bias: Tensor | None

    def compute(self) -> Tensor:
        return self.weight.dense(self.x, self.bias)


class Residual:
    """The stream of one step. Every rank has all of it."""
    def __init__(self, stream: Tensor, shard: Shard) -> None:
        self.stream, self.shard, self.fuses = stream, shard, fuses(stream)
        self.waiting: Tensor | None = None

    def __iadd__(self, result: Tensor | Projection) -> "Residual":
        """A norm must have read the stream since the last result was added."""
        if isinstance(result, Tensor):
            self.waiting = result
        elif self.fuses and self.shard.group is None and isinstance(result.x, Tensor):
            result.weight.fused_gemv(result.x, result.bias, accumulate=True, out=self.stream)
        else:
            self.waiting = result.compute()
        return self

    def take(self) -> tuple[Tensor, Tensor | None]:
        """A norm's x and residual. The norm must then run, since no result waits any more."""
        waiting, self.waiting = self.waiting, None
        return (self.stream, None) if waiting is None else (waiting, self.stream)


class Normed(NamedTuple):
    """The stream's norm, which has yet to run."""

    residual: Residual
    weight: Tensor
    eps: float

    @property
    def fuses(self) -> bool:
        """Whether it rides in the GEMV that reads it."""
        return self.residual.fuses and self.residual.waiting is None

    def compute(self) -> Tensor:
        (x, residual), shard = self.residual.take(), self.residual.shard
        if residual is None or shard.group is None:
            return rms_norm(x, self.weight, self.eps, residual=residual)
        return all_reduce_rms_norm(x, self.weight, self.eps, residual=residual, group=shard.group, peers=shard.peers)

    def compute_for(self, matrix: Parameter) -> Activation:
        """In FP8 if the matrix takes that, unless the norm also sums over ranks."""
        stream = self.residual.stream
        reduces = self.residual.waiting is not None and self.residual.shard.group is not None
        if reduces or not matrix.takes_fp8(len(stream), stream.dtype):
            return self.compute()
        x, residual = self.residual.take()
        return QuantizedActivation(*rms_norm_fp8(x, self.weight, self.eps, residual=residual), x.dtype)


class RMSNorm:
    """Whole on every rank. Loading multiplies `gain` into its weight, which is then float32."""
    def __init__(self, at: Scope, width: int, eps: float, gain: float = 1.0) -> None:
        self.weight, self.eps = at.parameter({at.name(): Part((width,))}), eps
        if gain != 1:
            self.weight.dtype, self.weight.gain = torch.float32, gain

    def __call__(self, x: Residual) -> Normed:
        return Normed(x, self.weight.value, self.eps)
