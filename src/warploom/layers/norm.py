"""The residual stream, and the RMSNorm through which blocks read it.

A block reads as `x += block(norm(x))`, but neither the norm nor the sum runs where it is written. A block's result
waits for the next norm, and that for the matrix which reads it. In a short step on a GPU, where launches are what costs
time, both then ride in the products beside them. Otherwise the norm adds the result: over all ranks, if there are
several.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from warploom.layers import activation
from warploom.layers.activation import Activation, DeferredNorm, QuantizedActivation
from warploom.layers.parameter import Parameter, Scope
from warploom.layers.shard import Part, Shard
from warploom.ops.all_reduce_rms_norm import all_reduce_rms_norm
from warploom.ops.moe.norm_router import norm_router, prefers_norm_router
from warploom.ops.rowwise import rms_norm, rms_norm_fp8


class Projection(NamedTuple):
    """A block's last GEMM, which has yet to run."""

    x: Activation
    weight: Parameter
    bias: Tensor | None

    def compute(self) -> Tensor:
        return self.weight.dense(self.x, self.bias)


class Mixture(NamedTuple):
    """An MoE's experts, which have yet to run."""

    compute: Callable[[], Tensor]
    with_norm: Callable[..., Tensor]  # Takes the `residual`, `norm` and `eps` of `fused_moe_norm`.


Result = Tensor | Projection | Mixture


class Residual:
    """The stream of one step. Every rank has all of it."""
    def __init__(self, stream: Tensor, shard: Shard) -> None:
        self.stream, self.shard = stream, shard
        self.waiting: Result | None = None

    def __iadd__(self, result: Result) -> "Residual":
        """A norm must have read the stream since the last result was added."""
        self.waiting = result
        if isinstance(result, Projection) and isinstance(result.x, Tensor) and self._adds_by_gemv:
            result.weight.fused_gemv(result.x, result.bias, accumulate=True, out=self.stream)
            self.waiting = None
        return self

    @property
    def _adds_by_gemv(self) -> bool:
        return self.shard.group is None and activation.runs_as_gemv(self.stream)

    def take(self) -> tuple[Tensor, Tensor | None]:
        """A norm's x and residual. The norm must then run, since no result waits any more."""
        waiting, self.waiting = self.waiting, None
        if waiting is None:
            return self.stream, None
        return waiting if isinstance(waiting, Tensor) else waiting.compute(), self.stream


class Normed(NamedTuple):
    """The stream's norm, which has yet to run."""

    residual: Residual
    gains: Parameter
    eps: float

    @property
    def weight(self) -> Tensor:
        return self.gains.value

    def compute(self) -> Tensor:
        if isinstance(last := self.residual.waiting, Mixture):
            self.residual.waiting = None
            return last.with_norm(residual=self.residual.stream, norm=self.weight, eps=self.eps)
        (x, residual), shard = self.residual.take(), self.residual.shard
        if residual is None or shard.group is None:
            return rms_norm(x, self.weight, self.eps, residual=residual)
        return all_reduce_rms_norm(x, self.weight, self.eps, residual=residual, group=shard.group, peers=shard.peers)

    def compute_with_logits(self, router: Parameter) -> tuple[Tensor, Tensor]:
        """And the float32 product of an MoE's router."""
        state = self.residual
        if state.shard.group is None and router.format is None and prefers_norm_router(state.stream, router.value):
            x, residual = state.take()
            state.stream, normed, logits = norm_router(x, self.weight, self.eps, router.value, residual=residual)
            return normed, logits
        x = self.compute()
        return x, router.linear(x, out=x.new_empty((len(x), router.shape[0]), dtype=torch.float32))

    def compute_for(self, matrix: Parameter) -> Activation:
        """Left to the matrix's kernel if that can be. Else in FP8 if it takes that, unless ranks must be summed."""
        stream, last = self.residual.stream, self.residual.waiting
        if last is None and activation.runs_as_gemv(stream):
            return DeferredNorm(stream, self.weight, None, self.eps)
        reduces = last is not None and self.residual.shard.group is not None
        may_defer = not reduces and matrix.defers_norm(stream)
        if may_defer and isinstance(last, Projection) and isinstance(last.x,
                                                                     Tensor) and last.weight.defers_norm(stream):
            self.residual.waiting = None
            return last.weight.accumulate(last.x, last.bias, stream, self.gains, self.eps)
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
        return Normed(x, self.weight, self.eps)
