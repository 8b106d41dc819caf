"""`sparse_attention` in plain PyTorch, edge by edge."""

import math

import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import DROPOUT_BITS, Call
from warploom.primitives.reference import widen
from warploom.primitives.splitmix import GOLDEN, mix, shift_right

_CHUNK = 2**14  # Edges whose features are gathered at once.


def sparse_attention(call: Call) -> None:
    sums, log_sums = attend(call)
    call.out.copy_(sums)
    call.lse.copy_(log_sums / math.log(2))


def attend(call: Call) -> tuple[Tensor, Tensor]:
    """The unrounded result, and the log of each row's sum. Torch can differentiate and batch it."""
    columns, rows = call.edges.long()
    weights, log_sums = _softmax(call, rows, columns)
    weights = weights * _dropout_factors(call, weights.dtype)
    return _weighted_sums(weights, call.v, columns, rows, len(call.q)), log_sums


def sparse_attention_backward(
    q: Tensor, k: Tensor, v: Tensor, edges: Tensor, bias: Tensor | None, seed: Tensor | None, scale: float,
    dropout: float, out: Tensor, lse: Tensor, out_grad: Tensor, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor,
    bias_grad: Tensor | None
) -> None:
    call = Call(q, k, v, edges, bias, seed, scale, dropout, out, lse)
    columns, rows = edges.long()
    weights, factors = _softmax(call, rows, columns)[0], _dropout_factors(call, lse.dtype)
    weight_grads = _dots(out_grad, rows, v, columns) * factors
    delta = (widen(out_grad) * out).sum(-1)  # Of a row's weight gradients, under its weights.
    score_grads = weights * (weight_grads - delta[rows])
    q_grad.copy_(_weighted_sums(score_grads * scale, k, columns, rows, len(q)))
    k_grad.copy_(_weighted_sums(score_grads * scale, q, rows, columns, len(k)))
    v_grad.copy_(_weighted_sums(weights * factors, out_grad, rows, columns, len(k)))
    if bias_grad is not None:
        bias_grad.copy_(score_grads)


def _softmax(call: Call, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    """The weights `[edges, heads]`, and the log of each row's sum."""
    scores = _dots(call.q, rows, call.k, columns) * call.scale
    if call.bias is not None:
        scores = scores + call.bias
    row_max = scores.new_full(call.q.shape[:2], -1e38)  # Finite, so that an empty row makes no NaN.
    row_max = row_max.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - row_max[rows]).exp()
    row_sum = torch.zeros_like(row_max).index_add_(0, rows, weights)
    row_sum = row_sum.masked_fill(row_sum == 0, 1.0)
    return weights / row_sum[rows], row_max + row_sum.log()


def _dropout_factors(call: Call, dtype: torch.dtype) -> Tensor | float:
    if call.seed is None:
        return 1.0
    shape = (call.edges.shape[1], call.q.shape[1])
    numbers = torch.arange(math.prod(shape), device=call.q.device).view(shape)
    draws = shift_right(mix(call.seed + numbers * GOLDEN), 64 - DROPOUT_BITS)
    return (draws >= call.threshold).to(dtype) * call.gain


def _dots(a: Tensor, a_nodes: Tensor, b: Tensor, b_nodes: Tensor) -> Tensor:
    chunks = zip(a_nodes.split(_CHUNK), b_nodes.split(_CHUNK), strict=True)
    return torch.cat([(widen(a[i]) * widen(b[j])).sum(-1) for i, j in chunks])


def _weighted_sums(weights: Tensor, x: Tensor, sources: Tensor, targets: Tensor, count: int) -> Tensor:
    like = weights[:0, :, None] * x[:0]  # Under vmap, it is batched if either of them is.
    sums = like.new_zeros((count, *x.shape[1:]))
    chunks = (each.split(_CHUNK) for each in (weights, sources, targets))
    for weight, source, target in zip(*chunks, strict=True):
        sums.index_add_(0, target, weight[..., None] * x[source])
    return sums
