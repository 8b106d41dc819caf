"""Attention over the edges of a graph, and its gradients."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from warploom.ops.sparse_attention import reference
from warploom.ops.sparse_attention.call import Call
from warploom.ops.sparse_attention.mask import SparseMask
from warploom.primitives.reference import widen
from warploom.runtime import compat
from warploom.runtime.backends import backend, forced_backend
from warploom.runtime.checks import FLOATS, check_head_dim, check_tensor
from warploom.runtime.errors import InputError
from warploom.runtime.operator import Operator

__all__ = ["SparseMask", "sparse_attention"]

_LARGEST_SCALE = 1e38

_forward = Operator(reference.sparse_attention, writes=("out", "lse"))
_backward = Operator(reference.sparse_attention_backward, writes=("q_grad", "k_grad", "v_grad", "bias_grad"))


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: SparseMask, *, scale: float | None = None, edge_bias: Tensor | None = None,
    dropout: float = 0.0
) -> Tensor:
    """Each row's mean of `v` over its edges, weighted by `softmax(scale * q . k + edge_bias)`.

    A row without edges gives 0. Gradients reach `q`, `k`, `v` and `edge_bias`, and are the same in every run. Higher
    derivatives, forward mode and `torch.func` run on PyTorch's operations, whose memory grows with edges times head
    dim.

    Args:
        q: `[rows, heads, head_dim]`, or `[rows, head_dim]` for one head. The result has its dtype, and its shape but
            for v's head dim. Head dims may be up to 256.
        k: `[columns, heads, head_dim]`, without `heads` if q is.
        v: Like k, with a head dim of its own.
        mask: Of shape `(rows, columns)`, on q's device.
        scale: Defaults to `head_dim ** -0.5`.
        edge_bias: `[edges, heads]` in q's dtype or float32, in the order in which the mask was given its edges. For one
            head it may be `[edges]`. -inf removes an edge.
        dropout: The chance that a weight is set to 0 after the softmax. The others are divided by `1 - dropout`. It
            follows torch's generator, so each replay of a graph differs.
    """
    _check_tensors(q, k, v, mask, edge_bias)
    if scale is None:
        scale = q.shape[-1]**-0.5
    elif not isinstance(scale, (int, float)) or not abs(scale) <= _LARGEST_SCALE:
        raise InputError(f"scale: expected a number in float32's range, got {scale!r}")
    if not isinstance(dropout, (int, float)) or not 0 <= dropout <= 1:
        raise InputError(f"dropout: expected a number from 0 to 1, got {dropout!r}")
    if edge_bias is not None and edge_bias.ndim == 1:
        edge_bias = edge_bias[:, None]
    seed = torch.randint(2**62, (1,), device=q.device) if dropout else None
    rest = (mask._edges, edge_bias, seed, float(scale), float(dropout))
    if is_transformed():
        return _attend_in_torch(q, k, v, rest)

    bias_is_trained = edge_bias is not None and edge_bias.requires_grad
    is_trained = q.requires_grad or k.requires_grad or v.requires_grad or bias_is_trained
    if not (is_trained and torch.is_grad_enabled()):
        return _attend(q, k, v, rest, q.dtype)[0]
    if torch.compiler.is_compiling():  # It cannot trace a Function that gets one tensor twice.
        k, v = k.view_as(k), v.view_as(v)
    return _Differentiable.apply(q, k, v, *rest)


def is_transformed() -> bool:
    """Whether forward mode, `torch.func` or `torch.jit.trace` is on. They cannot see a kernel."""
    return compat.in_forward_mode() or compat.functorch_is_active() or torch.jit.is_tracing()


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, mask: SparseMask, edge_bias: Tensor | None) -> None:
    if not isinstance(mask, SparseMask):
        raise InputError(f"mask: expected a SparseMask, got {type(mask).__name__}")
    rows, columns = mask.shape
    has_heads = not (isinstance(q, Tensor) and q.ndim == 2)
    check_tensor("q", q, (rows, "heads", "head_dim") if has_heads else (rows, "head_dim"), FLOATS)
    dtype, device, shape = q.dtype, q.device, q.shape
    check_tensor("k", k, (columns, *shape[1:]), dtype, device)
    check_tensor("v", v, (columns, *shape[1:-1], "value_dim"), dtype, device)
    check_head_dim("q", q)
    check_head_dim("v", v)
    if mask.device != device:
        raise InputError(f"mask: expected one on {device}, got one on {mask.device}; move it with .to(device)")
    if edge_bias is not None:
        heads = shape[1] if has_heads else 1
        is_flat = heads == 1 and isinstance(edge_bias, Tensor) and edge_bias.ndim == 1
        expected = (mask.num_edges,) if is_flat else (mask.num_edges, heads)
        check_tensor("edge_bias", edge_bias, expected, (dtype, torch.float32), device)


def _attend(q: Tensor, k: Tensor, v: Tensor, rest: tuple, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The result in `dtype`, and the logs of its softmax sums."""
    out = q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=dtype)
    q, k, v, result = _with_heads(q, k, v, out)
    lse = q.new_empty(q.shape[:2], dtype=_wide(dtype))
    edges, bias, seed, scale, dropout = rest
    _forward(Call(q, k, v, edges, bias, seed, scale, dropout, result, lse))
    return out, lse


def _attend_in_torch(q: Tensor, k: Tensor, v: Tensor, rest: tuple) -> Tensor:
    """The result by operations that torch can differentiate any number of times."""
    shape, dtype = (*q.shape[:-1], v.shape[-1]), q.dtype
    q, k, v = _with_heads(widen(q), widen(k), widen(v))  # So that gradients are summed unrounded.
    unused = q.new_empty(0)
    return reference.attend(Call._make((q, k, v, *rest, unused, unused)))[0].view(shape).to(dtype)


def _with_heads(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tensors if tensors[0].ndim == 3 else tuple(x.unsqueeze(1) for x in tensors)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 else torch.float32


class _Differentiable(torch.autograd.Function):
    """Keeps the result unrounded: a score's gradient is a small difference that involves it."""
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, edges: Tensor, bias: Tensor | None, seed: Tensor | None,
        scale: float, dropout: float
    ) -> Tensor:
        out, lse = _attend(q, k, v, (edges, bias, seed, scale, dropout), _wide(q.dtype))
        ctx.save_for_backward(q, k, v, bias, seed, out, lse)
        ctx.edges, ctx.scale, ctx.dropout = edges, scale, dropout
        # A GPU's backward pass runs on another thread, which a forced backend does not reach.
        ctx.backend = None if torch.compiler.is_compiling() else forced_backend()
        return out.to(q.dtype, copy=True)  # The caller may change it in place.

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias, seed, out, lse = ctx.saved_tensors
        if torch.is_grad_enabled() or is_transformed() or _is_batched(out_grad):
            inputs = (q, k, v, ctx.edges, bias, seed, ctx.scale, ctx.dropout)
            return _gradients_in_torch(inputs, ctx.needs_input_grad, out_grad)
        gradients = [x.new_empty(x.shape) for x in (q, k, v)]
        wants_bias = bias is not None and ctx.needs_input_grad[4]
        bias_grad = bias.new_empty(bias.shape) if wants_bias else None
        q, k, v, out, *rest = _with_heads(q, k, v, out, out_grad.contiguous(), *gradients)
        with backend(ctx.backend) if ctx.backend else contextlib.nullcontext():
            _backward(q, k, v, ctx.edges, bias, seed, ctx.scale, ctx.dropout, out, lse, *rest, bias_grad)
        return *gradients, None, bias_grad, None, None, None


def _is_batched(out_grad: Tensor) -> bool:
    """By `is_grads_batched`, which has a vmap of its own."""
    is_eager = not torch.compiler.is_compiling()
    return is_eager and compat.is_legacy_batched(out_grad)


def _gradients_in_torch(inputs: tuple, wanted: tuple[bool, ...], out_grad: Tensor) -> tuple[Tensor | None, ...]:
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart where one input is another, or is computed from it.
        aliases = {at: x.view_as(x) for at, x in enumerate(inputs) if wanted[at]}
        q, k, v, *rest = (aliases.get(at, x) for at, x in enumerate(inputs))
        out = _attend_in_torch(q, k, v, tuple(rest))
    found = iter(torch.autograd.grad(out, [*aliases.values()], out_grad, create_graph=create_graph))
    return tuple(next(found) if is_wanted else None for is_wanted in wanted)
