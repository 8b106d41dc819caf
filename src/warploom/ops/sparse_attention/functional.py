"""The kernels under `torch.func.grad` and `vjp`. What differentiates or batches those runs on PyTorch's operations."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom.ops.sparse_attention import passes
from warploom.ops.sparse_attention.autograd import (
    attend_in_torch,
    is_batched,
    is_transformed,
    on_backend,
    restore,
    save,
)
from warploom.ops.sparse_attention.passes import COPIED, EDGES
from warploom.runtime import compat


def hides_kernels() -> bool:
    """Whether a transform is on that the kernels cannot serve. They serve eager `torch.func.grad` and `vjp`."""
    if not is_transformed():
        return False
    if torch.compiler.is_compiling() or compat.in_forward_mode() or torch.jit.is_tracing():
        return True
    return not compat.only_grad_transforms()


class Functional(torch.autograd.Function):
    """`Differentiable` as `torch.func` needs it, which costs the host more. It gives what `passes.forward` does."""
    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        return passes.forward(args[:-1], COPIED, args[-1])

    @staticmethod
    def setup_context(ctx: Any, args: tuple, results: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*results[1:3])
        save(ctx, args[:-1], *results[1:3])

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, *others: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, kept), upstream = restore(ctx), (out_grad, others[2] if others[2:] else None)
        if hides_kernels() or is_batched(*upstream):
            grads = _gradients_of(inputs)((*inputs[:EDGES], *upstream))
        else:
            grads = _FunctionalBackward.apply(*inputs, *upstream, *kept, ctx.backend)
        return *grads, *[None] * (len(ctx.needs_input_grad) - EDGES)


class _FunctionalBackward(torch.autograd.Function):
    """`torch.func` records every backward pass, though few are differentiated. Only those pay for it here."""
    @staticmethod
    def forward(*args: Any) -> tuple[Tensor | None, ...]:
        inputs, (out_grad, scores_grad, out, lse, forced) = args[:-5], args[-5:]
        upstream = out_grad.contiguous(), None if scores_grad is None else scores_grad.contiguous()
        return tuple(
            on_backend(
                forced, passes.backward, inputs, tuple(x is not None for x in inputs[:EDGES]), out, lse, *upstream
            )
        )

    @staticmethod
    def setup_context(ctx: Any, args: tuple, _grads: tuple) -> None:
        save(ctx, args[:-5], *args[-5:-3])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, upstream = restore(ctx)
        grads = _pull_back(_gradients_of(inputs), (*inputs[:EDGES], *upstream), seeds)
        return *grads[:EDGES], *[None] * (len(inputs) - EDGES), *grads[EDGES:], None, None, None


def _gradients_of(inputs: tuple) -> Callable[[tuple], tuple]:
    """A backward pass by PyTorch's operations. It takes the trained inputs, and then both upstream gradients."""
    def forward(trained: tuple) -> tuple:
        return attend_in_torch((*trained, *inputs[EDGES:]))

    return lambda tensors: _pull_back(forward, tensors[:EDGES], tensors[EDGES:])


def _pull_back(function: Callable[[tuple], tuple], tensors: tuple, seeds: tuple) -> tuple:
    """`torch.func.vjp`, where some of the tensors and of the results' seeds are None."""
    def on_those_given(given: dict[int, Tensor]) -> dict[int, Tensor]:
        results = function(tuple(map(given.get, range(len(tensors)))))
        return {at: results[at] for at in _given(seeds)}

    (grads,) = torch.func.vjp(on_those_given, _given(tensors))[1](_given(seeds))
    return tuple(map(grads.get, range(len(tensors))))


def _given(tensors: tuple) -> dict[int, Tensor]:
    return {at: x for at, x in enumerate(tensors) if x is not None}
