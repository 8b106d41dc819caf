"""Attention as graph layers need it: with GAT's and GATv2's scores, edge features, self-loops and the weights.

`call` has the formulas. The edges may be a plain tensor, which each call lays out anew without waiting for a GPU.
"""

import torch
from torch import Tensor

from warploom.ops.sparse_attention import passes, projected, reference
from warploom.ops.sparse_attention.autograd import Differentiable, attend_in_torch, for_one_pass, is_transformed
from warploom.ops.sparse_attention.call import CALL, DOT, MASK, PASS, Call
from warploom.ops.sparse_attention.functional import Functional, hides_kernels
from warploom.ops.sparse_attention.mask import MAX_COUNT, SparseMask, as_indices, check_device
from warploom.ops.sparse_attention.passes import EDGES, NARROW
from warploom.primitives.reference import widen
from warploom.runtime import compat
from warploom.runtime.checks import FLOATS, check_dtype_and_device, check_tensor
from warploom.runtime.errors import InputError

_apply = compat.direct_apply(Differentiable)


def graph_attention(
    score: int, q: Tensor, k: Tensor, v: Tensor | None, edges: Tensor | SparseMask, *, scale: float,
    bias: Tensor | None = None, att: Tensor | None = None, q_att: Tensor | None = None, edge_attr: Tensor | None = None,
    edge_weight: Tensor | None = None, loops: int = 0, dropout: float = 0.0, wants_weights: bool = False,
    is_private: bool = False, projections: projected.Projections | None = None
) -> tuple[Tensor, tuple[Tensor, Tensor | float] | None]:
    """The result. If `wants_weights`, also the softmax's weights `[edges, heads]`, and dropout's factors for them.

    The arguments are those of a `Call`, in any float dtype. What the layer made is trusted, and what its caller gave
    is checked. Heads are at most `MAX_HEAD_DIM` wide. Weights cannot go with `loops`.
    If `is_private`, the result must not be changed in place.

    If q, k and v are among `projections`, the result is that of `projected.attend`, and there are no weights.
    """
    assert not (loops and wants_weights)
    dtype, device = q.dtype, q.device
    check_dtype_and_device("x", k, dtype, device)
    if isinstance(edges, SparseMask):
        check_shape(edges, (q.shape[0], k.shape[0]))
        check_device("edge_index", edges, device)
        index, lifetime = edges._edges, MASK
    else:
        index = as_indices("edge_index", edges, (2,), device)
        index = index if index.dtype == torch.int64 else index.long()
        # A compiled graph reuses its buffers, so nothing may be remembered under them.
        lifetime = PASS if torch.compiler.is_compiling() else CALL
    count = index.shape[1] + loops
    if loops and count > MAX_COUNT:
        raise InputError(f"edge_index: expected up to {MAX_COUNT} edges with the self-loops, got {count}")
    if bias is not None:
        check_tensor("edge_attr", bias, (count, q.shape[1]), FLOATS, device)
    if edge_attr is not None and edge_weight is not None:
        edge_attr, edge_weight = _wide(edge_attr), _wide(edge_weight)
        check_tensor("edge_attr", edge_attr, (count, edge_weight.shape[1]), edge_weight.dtype, device)
        if score == DOT and v is not None:  # Their sums with the features are not rounded.
            q, k, v = widen(q), widen(k), widen(v)
    att, q_att = att if att is None else _wide(att), q_att if q_att is None else _wide(q_att)
    settings = (draw_seed(dropout, q), score, float(scale), float(dropout), loops, lifetime)
    inputs = (q, k, v, bias, att, q_att, edge_attr, edge_weight, index, *settings)
    if projections is not None:
        return projected.attend(inputs, projections), None
    out, scores = attend(inputs, wants_weights, is_private)
    out = out if out.dtype == dtype else out.to(dtype)
    if scores is None:
        return out, None
    call = Call._make((*inputs, out, out, None, None, None))
    _, rows, numbers = reference.Edges.of(call)
    weights = reference.softmax(scores, rows, q.shape[0])[0]
    return out, (weights, reference.dropout_factors(call, numbers, weights.dtype))


def attend(inputs: tuple, wants_scores: bool = False, is_private: bool = False) -> tuple[Tensor, Tensor | None]:
    """The result, and the edges' scores if they are wanted.

    The result has q's dtype. If `is_private`, nobody will change it in place, which may save a copy.
    """
    if is_transformed():
        out, *rest = attend_in_torch(inputs) if hides_kernels() else Functional.apply(*inputs, wants_scores)
        return out, rest[-1] if wants_scores else None
    if torch.is_grad_enabled():
        for x in inputs[:EDGES]:
            if x is not None and x.requires_grad:
                if torch.compiler.is_compiling():  # It cannot trace a Function that gets one tensor twice.
                    inputs = (*(x if x is None else x.view_as(x) for x in inputs[:EDGES]), *inputs[EDGES:])
                    return Differentiable.apply(*inputs, wants_scores, is_private)
                return _apply(*inputs, wants_scores, is_private)
    results = passes.forward(for_one_pass(inputs), NARROW, wants_scores)
    return results[0], results[3] if wants_scores else None


def check_shape(mask: SparseMask, shape: tuple[int, int]) -> None:
    if mask.shape != shape:
        raise InputError(f"edge_index: expected shape {shape}, got {mask.shape}")


def draw_seed(dropout: float, like: Tensor) -> Tensor | None:
    if not isinstance(dropout, (int, float)) or not 0 <= dropout <= 1:
        raise InputError(f"dropout: expected a number from 0 to 1, got {dropout!r}")
    return torch.randint(2**62, (1,), device=like.device) if dropout else None


def _wide(x: Tensor) -> Tensor:
    return (x if x.dtype == torch.float32 else widen(x)).contiguous()
