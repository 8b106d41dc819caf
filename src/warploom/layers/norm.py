"""The residual stream, and the RMSNorm through which blocks read it.

A block reads as `x += block(norm(x))`, but neither the norm nor the sum runs where it is written. A block's result
waits for the next norm, and that for the matrix which reads it. In a short step on a GPU, where launches are what costs
time, both then ride in the products beside them. Otherwise the norm adds the result: over all ranks, if there are
several.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from warploom.layers import activation, products
from warploom.layers.activation import Activation, DeferredNorm, QuantizedActivation
from warploom.layers.parameter import Parameter, Scope
from warploom.layers.shard import Part, Shard
from warploom.ops.all_reduce_rms_norm import all_reduce_rms_norm
from warploom.ops.moe import fused_moe, fused_moe_norm
from warploom.ops.moe.norm_router import norm_router, prefers_norm_router
from warploom.ops.rowwise import post_norm, rms_norm, rms_norm_fp8
from warploom.runtime.collectives import all_reduce


class Projection(NamedTuple):
    """A block's last GEMM, which has yet to run."""

    x: Activation
    weight: Parameter
    bias: Tensor | None

    def compute(self) -> Tensor:
        return products.dense(self.weight, self.x, self.bias)

    def starts_norm_of(self, stream: Tensor) -> bool:
        return isinstance(self.x, Tensor) and products.defers_norm(self.weight, stream)


class Mixture(NamedTuple):
    """An MoE's experts, which have yet to run."""

    arguments: dict[str, Any]  # Of `fused_moe`.

    def compute(self, **shard: Any) -> Tensor:
        return fused_moe(**self.arguments, **shard)

    def with_norm(self, residual: Tensor, norm: Tensor, eps: float) -> Tensor:
        return fused_moe_norm(**self.arguments, residual=residual, norm=norm, eps=eps)


class PostNormed(NamedTuple):
    """A norm of a block's result, which has yet to run. It sums over the ranks first."""

    result: "Result"
    weight: Tensor
    eps: float
    shard: Shard
    scale: Tensor | None = None  # Multiplies the stream once the norm has been added.

    def compute(self) -> Tensor:
        return rms_norm(self._summed(), self.weight, self.eps)

    def with_norm(self, residual: Tensor, norm: Tensor | None, eps: float) -> Tensor:
        return post_norm(
            self._summed(), self.weight, self.eps, residual=residual, next_norm=norm, next_eps=eps, scale=self.scale
        )

    def _summed(self) -> Tensor:
        x = _computed(self.result)
        if self.shard.group is not None:
            all_reduce(x, self.shard.group)
        return x


Result = Tensor | Projection | Mixture | PostNormed


def _computed(result: Result) -> Tensor:
    return result if isinstance(result, Tensor) else result.compute()


class Residual:
    """The stream of one step. Every rank has all of it."""
    def __init__(self, stream: Tensor, shard: Shard) -> None:
        self.stream, self.shard = stream, shard
        self.waiting: Result | None = None

    def __iadd__(self, result: Result) -> "Residual":
        """A norm must have read the stream since the last result was added."""
        self.waiting = result
        if isinstance(result, Projection) and isinstance(result.x, Tensor) and self._adds_by_gemv:
            products.gemv(result.weight, result.x, result.bias, accumulate=True, out=self.stream)
            self.waiting = None
        return self

    @property
    def _adds_by_gemv(self) -> bool:
        return self.shard.group is None and activation.runs_as_gemv(self.stream)

    def read(self) -> Tensor:
        """The stream itself, for a block with no norm before it. Any result that waits must be a `PostNormed`."""
        waiting, self.waiting = self.waiting, None
        if waiting is not None:
            assert isinstance(waiting, PostNormed)
            waiting.with_norm(self.stream, None, 0.0)
        return self.stream

    def take(self) -> tuple[Tensor, Tensor | None]:
        """A norm's x and residual. The norm must then run, since no result waits any more."""
        if isinstance(self.waiting, PostNormed) and self.waiting.scale is not None:
            return self.read(), None
        waiting, self.waiting = self.waiting, None
        if waiting is None:
            return self.stream, None
        return _computed(waiting), self.stream


class Normed(NamedTuple):
    """The stream's norm, which has yet to run."""

    residual: Residual
    gains: Parameter
    eps: float

    @property
    def weight(self) -> Tensor:
        return self.gains.value

    def compute(self) -> Tensor:
        if isinstance(last := self.residual.waiting, Mixture | PostNormed):
            self.residual.waiting = None
            return last.with_norm(self.residual.stream, self.weight, self.eps)
        (x, residual), shard = self.residual.take(), self.residual.shard
        if residual is None or shard.group is None:
            return rms_norm(x, self.weight, self.eps, residual=residual)
        return all_reduce_rms_norm(x, self.weight, self.eps, residual=residual, group=shard.group, peers=shard.peers)

    def compute_with_logits(self, router: Parameter, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """And the float32 product of an MoE's router."""
        state = self.residual
        if state.shard.group is None and router.format is None and prefers_norm_router(state.stream, router.value):
            x, residual = state.take()
            state.stream, normed, logits = norm_router(x, self.weight, self.eps, router.value, bias, residual=residual)
            return normed, logits
        x = self.compute()
        return x, products.linear(router, x, bias, x.new_empty((len(x), router.shape[0]), dtype=torch.float32))

    def compute_for(self, matrix: Parameter) -> Activation:
        """Left to the matrix's kernel if that can be. Else in FP8 if it takes that, unless ranks must be summed."""
        stream, last = self.residual.stream, self.residual.waiting
        if last is None and activation.runs_as_gemv(stream):
            return DeferredNorm(stream, self.weight, None, self.eps)
        reduces = last is not None and self.residual.shard.group is not None
        may_defer = not reduces and products.defers_norm(matrix, stream)
        if may_defer and isinstance(last, Projection) and last.starts_norm_of(stream):
            self.residual.waiting = None
            return products.accumulate(last.weight, cast(Tensor, last.x), last.bias, stream, self.gains, self.eps)
        if reduces or not products.takes_fp8(matrix, len(stream), stream.dtype):
            return self.compute()
        x, residual = self.residual.take()
        return QuantizedActivation(*rms_norm_fp8(x, self.weight, self.eps, residual=residual), x.dtype)


class RMSNorm:
    """Whole on every rank. With a `gain` or an `offset`, its weight is `(stored + offset) * gain`, in float32."""
    def __init__(
        self, at: Scope, width: int, eps: float, gain: float = 1.0, offset: float = 0.0, tensor: str = "weight"
    ) -> None:
        self.weight, self.eps, self.shard = at.parameter({at.name(tensor): Part((width,))}), eps, at.shard
        if gain != 1 or offset:
            self.weight.dtype, self.weight.gain, self.weight.offset = torch.float32, gain, offset

    def __call__(self, x: Residual) -> Normed:
        return Normed(x, self.weight, self.eps)

    def after(self, result: Result) -> PostNormed:
        """For a block that reads as `x += norm.after(block(...))`."""
        return PostNormed(result, self.weight.value, self.eps, self.shard)
