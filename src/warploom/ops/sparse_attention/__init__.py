"""Attention over the edges of a graph, and its gradients. `graph` has the forms that PyG's layers need."""

import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import DOT, MASK
from warploom.ops.sparse_attention.graph import attend, draw_seed
from warploom.ops.sparse_attention.mask import SparseMask, check_device
from warploom.runtime.checks import FLOATS, MAX_HEAD_DIM, check_head_dim, check_tensor
from warploom.runtime.errors import InputError

__all__ = ["SparseMask", "sparse_attention"]

_LARGEST_SCALE = 1e38


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: SparseMask, *, scale: float | None = None, edge_bias: Tensor | None = None,
    dropout: float = 0.0
) -> Tensor:
    """Each row's mean of `v` over its edges, weighted by `softmax(scale * q . k + edge_bias)`.

    A row without edges gives 0. Gradients reach `q`, `k`, `v` and `edge_bias`, and are the same in every run. Higher
    derivatives, forward mode and `vmap` run on PyTorch's operations, whose memory grows with edges times head dim.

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
    if edge_bias is not None or not _are_ordinary(q, k, v, mask):
        _check_tensors(q, k, v, mask, edge_bias)
    if scale is None:
        scale = q.shape[-1]**-0.5
    elif not isinstance(scale, (int, float)) or not abs(scale) <= _LARGEST_SCALE:
        raise InputError(f"scale: expected a number in float32's range, got {scale!r}")
    if edge_bias is not None and edge_bias.ndim == 1:
        edge_bias = edge_bias[:, None]
    seed = None if type(dropout) is float and not dropout else draw_seed(dropout, q)
    inputs = (q, k, v, edge_bias, None, None, None, None, mask._edges, seed, DOT, float(scale), float(dropout), 0, MASK)
    return attend(inputs)[0]


def _are_ordinary(q: Tensor, k: Tensor, v: Tensor, mask: SparseMask) -> bool:
    """Whether they are valid in the usual way. On a small graph `_check_tensors` outlasts the kernels."""
    if torch.compiler.is_compiling() or not (type(q) is type(k) is type(v) is Tensor and type(mask) is SparseMask):
        return False
    shape, (rows, columns) = q.shape, mask._shape
    return (
        1 < len(shape) < 4 and shape[0] == rows and 0 < shape[-1] <= MAX_HEAD_DIM and k.shape == v.shape ==
        (columns, *shape[1:]) and q.dtype is k.dtype is v.dtype in FLOATS
        and q.device == k.device == v.device == mask._edges.device
        and q.stride()[-1] == k.stride()[-1] == v.stride()[-1] == 1
    )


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
    check_device("mask", mask, device)
    if edge_bias is not None:
        heads = shape[1] if has_heads else 1
        is_flat = heads == 1 and isinstance(edge_bias, Tensor) and edge_bias.ndim == 1
        expected = (mask.num_edges,) if is_flat else (mask.num_edges, heads)
        check_tensor("edge_bias", edge_bias, expected, (dtype, torch.float32), device)
