"""Runs a checked call, and gives it gradients: by the kernels where they can, and else by PyTorch's operations.

`inputs` are the fields of a `Call` that come before its outputs. For one head, q, k and v may lack that axis.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor

from warploom.ops.sparse_attention import reference
from warploom.ops.sparse_attention.call import MASK, PASS, TRAINED, Backward, Call, Gradients
from warploom.primitives.reference import widen
from warploom.runtime import compat
from warploom.runtime.backends import backend, forced_backend
from warploom.runtime.checks import check_range
from warploom.runtime.operator import Operator

_LIFETIME = Call._fields.index("lifetime")


def _check_edges(call: Call) -> None:
    if call.lifetime != MASK:
        check_range("edge_index", call.edges[0], 0, call.shape[1] - 1)
        check_range("edge_index", call.edges[1], 0, call.shape[0] - 1)


_forward = Operator(reference.sparse_attention, writes=("out", "lse", "scores"), check_values=_check_edges)
_backward = Operator(reference.sparse_attention_backward, writes=Gradients._fields[2:])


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
        for x in inputs[:TRAINED]:
            if x is not None and x.requires_grad:
                if torch.compiler.is_compiling():  # It cannot trace a Function that gets one tensor twice.
                    inputs = (*(x if x is None else x.view_as(x) for x in inputs[:TRAINED]), *inputs[TRAINED:])
                return _Differentiable.apply(*inputs, wants_scores, is_private)
    if inputs[_LIFETIME] != MASK:
        inputs = (*inputs[:_LIFETIME], PASS)
    out, _, scores = _run(inputs, inputs[0].dtype, wants_scores)
    return out, scores


def _run(inputs: tuple, dtype: torch.dtype, wants_scores: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The result in `dtype`, the logs of its softmax sums, and the scores."""
    q, k, v = inputs[:3]
    shape = q.shape
    out = result = q.new_empty(shape if v is None else (*shape[:-1], v.shape[-1]), dtype=dtype)
    if len(shape) == 2:
        q, k, v, result = _with_heads(q, k, v, out)
    lse = q.new_empty(q.shape[:2], dtype=_wide(dtype))
    scores = lse.new_empty((inputs[TRAINED].shape[1], q.shape[1])) if wants_scores else None
    _forward(Call(q, k, v, *inputs[3:], result, lse, scores))  # type: ignore[call-arg]
    return out, lse, scores


def _attend_in_torch(inputs: tuple) -> tuple[Tensor, Tensor]:
    """The result and the scores, by operations that torch can differentiate any number of times."""
    nodes = [x if x is None else widen(x) for x in inputs[:3]]  # So that gradients are summed unrounded.
    has_heads = inputs[0].ndim == 3
    call = Call._make((*(nodes if has_heads else _with_heads(*nodes)), *inputs[3:], None, None, None))
    out, _, scores = reference.attend(call)
    return (out if has_heads else out.squeeze(1)).to(inputs[0].dtype), scores


def _with_heads(*tensors: Any) -> list[Any]:
    return [x if x is None else x.unsqueeze(1) for x in tensors]


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


class _Differentiable(torch.autograd.Function):
    """Keeps the result unrounded: a score's gradient is a small difference that involves it."""
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, Tensor | None]:
        inputs, (wants_scores, is_private) = args[:-2], args[-2:]
        dtype, edges, seed, ctx.settings = args[0].dtype, args[TRAINED], args[TRAINED + 1], inputs[TRAINED + 2:]
        out, lse, scores = _run(inputs, _wide(dtype), wants_scores)
        # Autograd must see if the caller's own edges change. It would refuse a mask made in inference mode.
        is_mask = inputs[_LIFETIME] == MASK
        ctx.save_for_backward(*inputs[:TRAINED], None if is_mask else edges, seed, out, lse)
        ctx.edges = edges if is_mask else None
        # A GPU's backward pass runs on another thread, which a forced backend does not reach.
        ctx.backend = None if torch.compiler.is_compiling() else forced_backend()
        return out if is_private and out.dtype == dtype else out.to(dtype, copy=True), scores

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor, scores_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, bias, att, q_att, edge_attr, edge_weight, edges, seed, out, lse = ctx.saved_tensors
        rest = (bias, att, q_att, edge_attr, edge_weight, ctx.edges if edges is None else edges, seed, *ctx.settings)
        wanted = ctx.needs_input_grad
        if torch.is_grad_enabled() or is_transformed() or _is_batched(out_grad) or _is_batched(scores_grad):
            return _gradients_in_torch((q, k, v, *rest), wanted, out_grad, scores_grad)
        of_nodes = [q.new_empty(q.shape), k.new_empty(k.shape), _empty(v)]
        others = [None, _empty(att), _empty(q_att), None, _empty(edge_weight)]
        if bias is not None and wanted[3]:
            has_loops = ctx.settings[-2]
            others[0] = bias.new_zeros(bias.shape) if has_loops else bias.new_empty(bias.shape)
        if edge_attr is not None and wanted[6]:
            others[3] = torch.zeros_like(edge_attr)
        out_grad, filled = out_grad.contiguous(), of_nodes
        if q.ndim == 2:
            q, k, v, out, out_grad, *filled = _with_heads(q, k, v, out, out_grad, *of_nodes)
        scores_grad = None if scores_grad is None else scores_grad.contiguous()
        with backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
            _backward(Backward(q, k, v, *rest, out, lse, None, out_grad, scores_grad, *filled, *others))
        return *of_nodes, *others, *[None] * (len(wanted) - TRAINED)


def _empty(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.new_empty(x.shape)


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
