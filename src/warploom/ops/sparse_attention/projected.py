"""A layer's projections, its attention and the term added to that, as one step of autograd.

A small graph's training step lasts as long as the host takes to launch it. This form runs on Triton's kernels alone,
so its passes can be planned, with the layout of their edges.
"""

import functools
import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from warploom.ops.sparse_attention import autograd, passes
from warploom.ops.sparse_attention.call import CALL
from warploom.ops.sparse_attention.mask import triton_windows
from warploom.ops.sparse_attention.passes import EDGES, JOINED, LIFETIME, LOOPS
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
    return passes.run_planned(_forward, autograd.for_one_pass(inputs), projections.addend)[0]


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
        result, out, lse, *layout = passes.run_planned(_forward, inputs, projections.addend)
        autograd.save(ctx, inputs, out, lse, layout[0] if layout else None, args[0], *args[1 + _OTHERS:-2])
        ctx.counts = len(projections.weights), len(projections.biases)
        return result

    @staticmethod
    def backward(ctx: Any, result_grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (out, lse, layout, x, *parameters) = autograd.restore(ctx)
        wanted, (count, biased) = ctx.needs_input_grad, ctx.counts
        if autograd.needs_torch(result_grad, None):
            function = functools.partial(_attend_in_torch, inputs, count, biased)
            return autograd.gradients_in_torch(function, (x, *inputs[3:EDGES], *parameters), wanted, result_grad, None)
        wants, shifted = (wanted[0], wanted[1], wanted[4]), len(parameters) - count - biased
        args = (*wants, biased, shifted, out, lse, layout, result_grad.contiguous(), x, *parameters[:count])
        if layout is None and inputs[LIFETIME] == CALL:  # A plan would hold this call's layout.
            found = iter(autograd.on_backend(ctx.backend, _backward, 0, *args, *inputs))
        else:
            found = iter(autograd.on_backend(ctx.backend, passes.run_planned, _backward, inputs, *args))
        leading = (x if wanted[0] else None, *passes.trained(inputs, *wants[1:])[3:])
        return *[None if each is None else next(found) for each in leading], *found, None, None


_apply = compat.direct_apply(_Projected)


def _forward(stream: int, addend: Tensor | None, *inputs: Any) -> tuple[Tensor, ...]:
    """What `passes.forward` gives, and then any tensor that holds the call's own layout."""
    results = passes.unplanned_forward(stream, JOINED, False, addend, *inputs)
    layout = triton_windows().buffer_of(results[2], inputs[LOOPS]) if inputs[LIFETIME] == CALL else None
    return results if layout is None else (*results, layout)


def _backward(
    stream: int, wants_x: bool, wants_bias: bool, wants_attr: bool, biased: int, shifted: int, out: Tensor, lse: Tensor,
    layout: Tensor | None, result_grad: Tensor, x: Tensor, *rest: Any
) -> tuple[Tensor, ...]:
    """The gradients that there are, in the order of `_Projected`'s arguments. `rest` is the weights and the inputs."""
    weights, inputs, upstream = rest[:-LIFETIME - 1], rest[-LIFETIME - 1:], result_grad.view(out.shape)
    if layout is not None:
        triton_windows().restore(layout, lse, inputs[EDGES], (x.shape[0], x.shape[0]), inputs[LOOPS])
    found = passes.unplanned_backward(stream, wants_bias, wants_attr, out, lse, upstream, None, *inputs)
    nodes = len(_PLACES[len(weights)])
    grads, twin = (*found[:nodes], upstream)[:len(weights)], found[1] if len(weights) == 1 else None
    x_grad, others = _kernels().differentiate(
        x, weights, grads, twin, (*grads[:biased], *[upstream] * shifted), wants_x
    )
    return *[x_grad] * wants_x, *found[nodes:], *others


def _attend_in_torch(inputs: tuple, count: int, biased: int, trained: tuple) -> tuple[Tensor, Tensor]:
    x, parameters = trained[0], trained[1 + _OTHERS:]
    biases = parameters[count:count + biased] or [None] * count
    outs = [linear(x, *pair) for pair in zip(parameters[:count], biases, strict=True)]
    nodes = [outs[at].view(inputs[0].shape) for at in _PLACES[count]]
    out, scores = autograd.attend_in_torch((*(*nodes, None)[:3], *trained[1:1 + _OTHERS], *inputs[EDGES:]))
    return sum((*outs[3:], *parameters[count + biased:]), out.flatten(1)), scores
