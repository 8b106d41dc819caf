"""A layer's projections, its attention and the term added to that, as one step of autograd.

A small graph's training step lasts as long as the host takes to launch it. This form runs on Triton's kernels alone.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from warploom.ops.sparse_attention import autograd, passes
from warploom.ops.sparse_attention.passes import EDGES, JOINED
from warploom.runtime import backends, compat

_PLAIN = (Tensor, torch.nn.Parameter)
_OTHERS = EDGES - 3  # The inputs besides q, k and v that may have a gradient.
# By the number of projections, the places among them of q, k and v. A fourth is added to the result.
_PLACES = {1: (0, 0), 2: (0, 1), 3: (0, 1, 2), 4: (0, 1, 2)}


class Projections(NamedTuple):
    x: Tensor
    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]  # None at all, or one for each weight.
    shift: Tensor | None  # Added to each node's result. It cannot go with a fourth projection.
    outs: tuple[Tensor, ...]  # `[nodes, heads, dim]`, with no history. Only `attend` may use them.

    @property
    def addend(self) -> Tensor | None:
        return self.outs[3] if len(self.outs) == 4 else self.shift


def project(
    x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor, ...], shift: Tensor | None, heads: int, width: int
) -> Projections | None:
    """None if torch's products must run, or had better."""
    device, shifts = x.device, biases if shift is None else (*biases, shift)
    if type(x) not in _PLAIN or x.dtype != torch.float32 or x.ndim != 2 or x.stride(1) != 1:
        return None
    if not backends.allows("portable", device, torch.float32) or torch.is_autocast_enabled(device.type):
        return None
    if (x.is_cuda and device.index != compat.current_device()) or not _kernels().is_worthwhile(x, width, len(weights)):
        return None
    if not (_fit(weights, (width, x.shape[1]), device) and _fit(shifts, (width,), device)):
        return None
    return Projections(x, weights, biases, shift, _kernels().project(x, weights, biases, heads))


def attend(inputs: tuple, projections: Projections) -> Tensor:
    """The result with its heads joined, plus the addend. The q, k and v of `inputs` are among the projections."""
    if torch.is_grad_enabled():
        x, weights, biases, shift, _ = projections
        trained = (x, *inputs[3:EDGES], *weights, *biases, *(() if shift is None else (shift,)))
        for tensor in trained:
            if tensor is not None and tensor.requires_grad:
                return _apply(*trained, inputs, projections)
    return passes.forward(autograd.for_one_pass(inputs), JOINED, False, projections.addend)[0]


def _fit(tensors: Sequence[Tensor], shape: tuple[int, ...], device: torch.device) -> bool:
    for x in tensors:
        if not (type(x) in _PLAIN and x.dtype == torch.float32 and x.shape == shape and x.device == device):
            return False
        if not x.is_contiguous():
            return False
    return True


@functools.cache
def _kernels() -> Any:
    return importlib.import_module("warploom.ops.sparse_attention.triton.linears")  # Imports Triton.


class _Projected(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        inputs, projections = args[-2:]
        result, out, lse = passes.forward(inputs, JOINED, False, projections.addend)
        autograd.save(ctx, inputs, out, lse, args[0], *args[1 + _OTHERS:-2])
        ctx.counts = len(projections.weights), len(projections.biases)
        return result

    @staticmethod
    def backward(ctx: Any, result_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (out, lse, x, *parameters) = autograd.restore(ctx)
        wanted, (count, biased) = ctx.needs_input_grad, ctx.counts
        if autograd.needs_torch(result_grad, None):
            function = functools.partial(_attend_in_torch, inputs, count, biased)
            return autograd.gradients_in_torch(function, (x, *inputs[3:EDGES], *parameters), wanted, result_grad, None)
        upstream = result_grad.contiguous().view(out.shape)
        found: list[Any] = autograd.run_backward(ctx.backend, inputs, (True, True, *wanted), out, lse, upstream, None)
        grads, twin = (*found[:3], upstream)[:count], found[1] if count == 1 else None
        summed = (*grads[:biased], *[upstream] * (len(parameters) - count - biased))
        x_grad, others = _kernels().differentiate(x, tuple(parameters[:count]), grads, twin, summed, wanted[0])
        return x_grad, *found[3:], *others, None, None


_apply = compat.direct_apply(_Projected)


def _attend_in_torch(inputs: tuple, count: int, biased: int, trained: tuple) -> tuple[Tensor, Tensor]:
    x, parameters = trained[0], trained[1 + _OTHERS:]
    biases = parameters[count:count + biased] or [None] * count
    outs = [linear(x, *pair) for pair in zip(parameters[:count], biases, strict=True)]
    nodes = [outs[at].view(inputs[0].shape) for at in _PLACES[count]]
    out, scores = autograd.attend_in_torch((*(*nodes, None)[:3], *trained[1:1 + _OTHERS], *inputs[EDGES:]))
    return sum((*outs[3:], *parameters[count + biased:]), out.flatten(1)), scores
