"""Gives a checked call its gradients: by the kernels where they can, and else by PyTorch's operations.

`inputs` are as in `passes`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from warploom.ops.sparse_attention import passes, reference
from warploom.ops.sparse_attention.call import MASK, PASS, Call
from warploom.ops.sparse_attention.passes import COPIED, EDGES, LIFETIME, WIDE, with_heads
from warploom.primitives.reference import widen
from warploom.runtime import compat
from warploom.runtime.backends import backend, forced_backend
from warploom.runtime.checks import HALVES


def is_transformed() -> bool:
    """Whether forward mode, `torch.func` or `torch.jit.trace` is on. A plain call's kernels would escape them."""
    return compat.in_forward_mode() or compat.functorch_is_active() or torch.jit.is_tracing()


def for_one_pass(inputs: tuple) -> tuple:
    return inputs if inputs[LIFETIME] == MASK else (*inputs[:LIFETIME], PASS)


def attend_in_torch(inputs: tuple) -> tuple[Tensor, Tensor]:
    """The result and the scores, by operations that torch can differentiate any number of times."""
    nodes = [x if x is None else widen(x) for x in inputs[:3]]  # So that gradients are summed unrounded.
    has_heads = inputs[0].ndim == 3
    call = Call._make((*(nodes if has_heads else with_heads(*nodes)), *inputs[3:], *[None] * 5))
    out, _, scores = reference.attend(call)
    return (out if has_heads else out.squeeze(1)).to(inputs[0].dtype), scores


class Differentiable(torch.autograd.Function):
    """Keeps the result unrounded: a score's gradient is a small difference that involves it."""
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        inputs, (wants_scores, is_private) = args[:-2], args[-2:]
        form = WIDE if is_private and args[0].dtype not in HALVES else COPIED
        result, out, lse, *scores = passes.forward(inputs, form, wants_scores)
        save(ctx, inputs, out, lse)
        return result, scores[0] if wants_scores else None

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, scores_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        (inputs, kept), wanted = restore(ctx), ctx.needs_input_grad
        if needs_torch(out_grad, scores_grad):
            return gradients_in_torch(attend_in_torch, inputs, wanted, out_grad, scores_grad)
        upstream = out_grad.contiguous(), None if scores_grad is None else scores_grad.contiguous()
        return *on_backend(ctx.backend, passes.backward, inputs, wanted, *kept, *
                           upstream), *[None] * (len(wanted) - EDGES)


def save(ctx: Any, inputs: tuple, *more: Tensor | None) -> None:
    # Autograd must see if the caller's own edges change. It would refuse a mask made in inference mode.
    is_mask, edges = inputs[LIFETIME] == MASK, inputs[EDGES]
    ctx.save_for_backward(*inputs[:EDGES], None if is_mask else edges, inputs[EDGES + 1], *more)
    ctx.edges, ctx.settings = edges if is_mask else None, inputs[EDGES + 2:]
    # A GPU's backward pass runs on another thread, which a forced backend does not reach.
    ctx.backend = None if torch.compiler.is_compiling() else forced_backend()


def restore(ctx: Any) -> tuple[tuple, tuple]:
    """What `save` got: the inputs, and the rest."""
    saved = ctx.saved_tensors
    edges = ctx.edges if saved[EDGES] is None else saved[EDGES]
    return (*saved[:EDGES], edges, saved[EDGES + 1], *ctx.settings), saved[EDGES + 2:]


def on_backend(forced: str | None, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, on the forward pass's backend."""
    if forced is None:
        return function(*args)
    with backend(forced):
        return function(*args)


def needs_torch(out_grad: Tensor, scores_grad: Tensor | None) -> bool:
    """Whether this backward pass is itself differentiated or batched."""
    return torch.is_grad_enabled() or is_transformed() or is_batched(out_grad, scores_grad)


def is_batched(out_grad: Tensor, scores_grad: Tensor | None) -> bool:
    """By `is_grads_batched`, which has a vmap of its own."""
    if torch.compiler.is_compiling():
        return False
    return compat.is_legacy_batched(out_grad) or (scores_grad is not None and compat.is_legacy_batched(scores_grad))


def gradients_in_torch(
    function: Callable[[tuple], tuple[Tensor, Tensor]], inputs: tuple, wanted: tuple[bool, ...], out_grad: Tensor,
    scores_grad: Tensor | None
) -> tuple[Tensor | None, ...]:
    """`function(inputs)` gives the result and the scores."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart where one input is another, or is computed from it.
        aliases = {at: x.view_as(x) for at, x in enumerate(inputs) if wanted[at]}
        out, scores = function(tuple(aliases.get(at, x) for at, x in enumerate(inputs)))
    has_scores = scores_grad is not None and scores.requires_grad
    results, upstream = zip((out, out_grad), *[(scores, scores_grad)] * has_scores, strict=True)
    found = iter(torch.autograd.grad(results, [*aliases.values()], upstream, create_graph=create_graph))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)
