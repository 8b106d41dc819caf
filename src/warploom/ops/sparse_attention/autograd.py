"""Gives a checked call its gradients: by the kernels where they can, and else by PyTorch's operations.

`inputs` are as in `passes`.
"""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.sparse_attention import passes, reference
from warploom.ops.sparse_attention.call import MASK, PASS, Call
from warploom.ops.sparse_attention.passes import EDGES, LIFETIME, with_heads
from warploom.primitives.reference import widen
from warploom.runtime import compat
from warploom.runtime.backends import backend, forced_backend


def is_transformed() -> bool:
    """Whether forward mode, `torch.func` or `torch.jit.trace` is on. They cannot see a kernel."""
    return compat.in_forward_mode() or compat.functorch_is_active() or torch.jit.is_tracing()


def attend(inputs: tuple, wants_scores: bool = False, is_private: bool = False) -> tuple[Tensor, Tensor | None]:
    """The result, and the edges' scores if they are wanted.

    The result has q's dtype. If `is_private`, nobody will change it in place, which may save a copy.
    """
    if is_transformed():
        out, scores = _attend_in_torch(inputs)
        return out, scores if wants_scores else None
    if torch.is_grad_enabled():
        for x in inputs[:EDGES]:
            if x is not None and x.requires_grad:
                if torch.compiler.is_compiling():  # It cannot trace a Function that gets one tensor twice.
                    inputs = (*(x if x is None else x.view_as(x) for x in inputs[:EDGES]), *inputs[EDGES:])
                return _Differentiable.apply(*inputs, wants_scores, is_private)
    if inputs[LIFETIME] != MASK:
        inputs = (*inputs[:LIFETIME], PASS)
    results = passes.forward(inputs, False, wants_scores)
    return results[0], results[2] if wants_scores else None


def _attend_in_torch(inputs: tuple) -> tuple[Tensor, Tensor]:
    """The result and the scores, by operations that torch can differentiate any number of times."""
    nodes = [x if x is None else widen(x) for x in inputs[:3]]  # So that gradients are summed unrounded.
    has_heads = inputs[0].ndim == 3
    call = Call._make((*(nodes if has_heads else with_heads(*nodes)), *inputs[3:], None, None, None))
    out, _, scores = reference.attend(call)
    return (out if has_heads else out.squeeze(1)).to(inputs[0].dtype), scores


class _Differentiable(torch.autograd.Function):
    """Keeps the result unrounded: a score's gradient is a small difference that involves it."""
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        inputs, (wants_scores, is_private) = args[:-2], args[-2:]
        dtype, edges, seed, ctx.settings = args[0].dtype, args[EDGES], args[EDGES + 1], inputs[EDGES + 2:]
        out, lse, *scores = passes.forward(inputs, True, wants_scores)
        # Autograd must see if the caller's own edges change. It would refuse a mask made in inference mode.
        is_mask = inputs[LIFETIME] == MASK
        ctx.save_for_backward(*inputs[:EDGES], None if is_mask else edges, seed, out, lse)
        ctx.edges = edges if is_mask else None
        # A GPU's backward pass runs on another thread, which a forced backend does not reach.
        ctx.backend = None if torch.compiler.is_compiling() else forced_backend()
        result = out if is_private and out.dtype == dtype else out.to(dtype, copy=True)
        return result, scores[0] if wants_scores else None

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, scores_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        *trained, edges, seed, out, lse = ctx.saved_tensors
        inputs, wanted = (*trained, ctx.edges if edges is None else edges, seed, *ctx.settings), ctx.needs_input_grad
        if torch.is_grad_enabled() or is_transformed() or _is_batched(out_grad) or _is_batched(scores_grad):
            return _gradients_in_torch(inputs, wanted, out_grad, scores_grad)
        upstream = out_grad.contiguous(), None if scores_grad is None else scores_grad.contiguous()
        if ctx.backend is None:
            grads = passes.backward(inputs, wanted, out, lse, *upstream)
        else:
            with backend(ctx.backend):
                grads = passes.backward(inputs, wanted, out, lse, *upstream)
        return *grads, *[None] * (len(wanted) - EDGES)


def _is_batched(grad: Tensor | None) -> bool:
    """By `is_grads_batched`, which has a vmap of its own."""
    return grad is not None and not torch.compiler.is_compiling() and compat.is_legacy_batched(grad)


def _gradients_in_torch(inputs: tuple, wanted: tuple[bool, ...], out_grad: Tensor,
                        scores_grad: Tensor | None) -> tuple[Tensor | None, ...]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart where one input is another, or is computed from it.
        aliases = {at: x.view_as(x) for at, x in enumerate(inputs) if wanted[at]}
        out, scores = _attend_in_torch(tuple(aliases.get(at, x) for at, x in enumerate(inputs)))
    has_scores = scores_grad is not None and scores.requires_grad
    results, upstream = zip((out, out_grad), *[(scores, scores_grad)] * has_scores, strict=True)
    found = iter(torch.autograd.grad(results, [*aliases.values()], upstream, create_graph=create_graph))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)
