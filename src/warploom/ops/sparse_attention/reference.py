"""`sparse_attention` in plain PyTorch, edge by edge."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import leaky_relu

from warploom.ops.sparse_attention.call import DOT, DROPOUT_BITS, GAT, Backward, Call, Gradients, split
from warploom.primitives.reference import widen
from warploom.primitives.splitmix import GOLDEN, mix, shift_right

_CHUNK = 2**12  # Edges whose features are gathered at once.


class Edges(NamedTuple):
    """Those that count, with a call's self-loops."""

    columns: Tensor
    rows: Tensor
    numbers: Tensor  # Their places in what has an entry for each edge.

    @staticmethod
    def of(call: Call) -> "Edges":
        ends, numbers = call.edges.long(), torch.arange(call.num_edges, device=call.edges.device)
        if call.loops:
            ends = torch.cat([ends, numbers[:call.loops].expand(2, -1)], 1)
            numbers = numbers[(ends[0] != ends[1]) | (numbers >= call.edges.shape[1])]
            ends = ends[:, numbers]
        return Edges(ends[0], ends[1], numbers)

    def chunks(self, *more: Tensor) -> Iterator[tuple[Any, ...]]:
        """A few edges at a time, with their parts of `more`."""
        for columns, rows, numbers, *parts in zip(*(x.split(_CHUNK) for x in (*self, *more)), strict=True):
            yield Edges(columns, rows, numbers), *parts


def sparse_attention(call: Call) -> None:
    sums, log_sums, scores = attend(call)
    call.out.copy_(sums)
    call.lse.copy_(log_sums / math.log(2))
    if call.scores is not None:
        call.scores.copy_(scores)
    fill_result(call)


def fill_result(call: Call) -> None:
    if call.result is not None:
        out = call.out if call.addend is None else call.out + call.addend.view(-1, *call.out.shape[1:])
        call.result.view(out.shape).copy_(out)


def attend(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The unrounded result, the log of each row's sum, and the scores. Torch can differentiate and batch it."""
    edges = Edges.of(call)
    scores = _scores(call, edges)
    weights, log_sums = softmax(scores, edges.rows, len(call.q))
    weights = weights * dropout_factors(call, edges.numbers, weights.dtype)
    like = weights[:0, :, None] * call.values[:0]  # Under vmap, it is batched if either of them is.
    sums = like.new_zeros((len(call.q), *like.shape[1:]))
    for some, weight in edges.chunks(weights):
        sums.index_add_(0, some.rows, weight[..., None] * _values(call, some))
    return sums, log_sums, scores


def sparse_attention_backward(args: Backward) -> None:
    call, grads = split(args)
    edges, upstream = Edges.of(call), widen(grads.out_grad)
    weights = softmax(_scores(call, edges), edges.rows, len(call.q))[0]
    kept = weights * dropout_factors(call, edges.numbers, weights.dtype)
    delta = (upstream * call.out).sum(-1)  # Of a row's weight gradients, under its weights.
    dots = torch.cat([(upstream[some.rows] * _values(call, some)).sum(-1) for (some,) in edges.chunks()])
    score_grads = kept * dots - weights * delta[edges.rows]
    if grads.scores_grad is not None:
        score_grads += grads.scores_grad
    if call.score == GAT:
        score_grads *= _slopes(call, _gat_sums(call, edges))
    if grads.bias_grad is not None:
        grads.bias_grad[edges.numbers] = score_grads.to(grads.bias_grad.dtype)

    q_sums, k_sums, v_sums = (upstream.new_zeros(x.shape) for x in (call.q, call.k, call.values))
    for some, score_grad, weight in edges.chunks(score_grads[..., None], kept[..., None]):
        if call.score == DOT:
            to_q, to_k = score_grad * _keys(call, some), score_grad * call.q[some.rows]
        elif call.score == GAT:
            to_q = to_k = score_grad.expand(-1, -1, call.q.shape[2])
        else:
            to_q = to_k = score_grad * _slopes(call, _gatv2_sums(call, some))
        q_sums.index_add_(0, some.rows, to_q)
        k_sums.index_add_(0, some.columns, to_k)
        v_sums.index_add_(0, some.columns, weight * upstream[some.rows])
    _finish(call, grads, q_sums, k_sums, v_sums)
    if call.edge_attr is not None:
        edge_feature_gradients(call, grads, edges, score_grads, kept)


def _finish(call: Call, grads: Gradients, q_sums: Tensor, k_sums: Tensor, v_sums: Tensor) -> None:
    if grads.v_grad is not None:
        grads.q_grad.copy_(q_sums * call.scale)
        grads.k_grad.copy_(k_sums * call.scale)
        grads.v_grad.copy_(v_sums)
    else:
        assert call.att is not None
        grads.q_grad.copy_(q_sums * (call.att if call.q_att is None else call.q_att))
        grads.k_grad.copy_(k_sums * call.att + v_sums)
        shares = [(x * sums).where(sums != 0, 0).sum(0) for x, sums in ((call.q, q_sums), (call.k, k_sums))]
        sum_att_gradients(grads, torch.stack(shares)[:, None])


def sum_att_gradients(grads: Gradients, shares: Tensor) -> None:
    """`shares` is `[2, any count, H, D]`: those of the rows, then those of the columns."""
    if grads.q_att_grad is None:
        torch.sum(shares.flatten(0, 1), 0, keepdim=True, out=grads.att_grad)
    else:
        for side, out in zip(shares.unbind(), (grads.q_att_grad, grads.att_grad), strict=True):
            torch.sum(side, 0, keepdim=True, out=out)


@torch.autocast("cpu", enabled=False)
def edge_feature_gradients(call: Call, grads: Gradients, edges: Edges, score_grads: Tensor, kept: Tensor) -> None:
    """From the edges' score gradients, and for DOT their weights after dropout."""
    assert call.edge_attr is not None
    assert call.edge_weight is not None
    weight = call.edge_weight if call.att is None else call.edge_weight * call.att.view(-1, 1)
    sums = torch.zeros_like(weight)
    for some, score_grad, share in edges.chunks(score_grads[..., None], kept[..., None]):
        if call.score == DOT:
            terms = call.q.index_select(0, some.rows).mul_(score_grad * call.scale)
            terms.addcmul_(grads.out_grad.index_select(0, some.rows), share)
        else:
            terms = _slopes(call, _gatv2_sums(call, some)).mul_(score_grad)
        sums.addmm_(terms.flatten(1).T, call.edge_attr.index_select(0, some.numbers))
        if grads.edge_attr_grad is not None:
            grads.edge_attr_grad.index_copy_(0, some.numbers, terms.flatten(1) @ weight)
    finish_edge_weight_gradient(call, grads, sums)


def finish_edge_weight_gradient(call: Call, grads: Gradients, sums: Tensor) -> None:
    """For GATV2, `sums` leaves `att` out, and has the last share of its gradient."""
    assert grads.edge_weight_grad is not None
    if call.att is None or grads.att_grad is None:
        grads.edge_weight_grad.copy_(sums)
    else:
        torch.mul(sums, call.att.view(-1, 1), out=grads.edge_weight_grad)
        grads.att_grad.view(-1).add_((sums * call.edge_weight).sum(1))  # type: ignore[operator]


def softmax(scores: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The weights `[edges, heads]`, and the log of each row's sum."""
    row_max = scores.new_full((count, scores.shape[1]), -1e38)  # Finite, so that an empty row makes no NaN.
    row_max = row_max.scatter_reduce(0, rows[:, None].expand_as(scores), scores.detach(), "amax")
    weights = (scores - row_max[rows]).exp()
    row_sum = torch.zeros_like(row_max).index_add_(0, rows, weights)
    row_sum = row_sum.masked_fill(row_sum == 0, 1.0)
    return weights / row_sum[rows], row_max + row_sum.log()


def dropout_factors(call: Call, numbers: Tensor, dtype: torch.dtype) -> Tensor | float:
    if call.seed is None:
        return 1.0
    heads = call.q.shape[1]
    places = numbers[:, None] * heads + torch.arange(heads, device=numbers.device)
    draws = shift_right(mix(call.seed + places * GOLDEN), 64 - DROPOUT_BITS)
    return (draws >= call.threshold).to(dtype) * call.gain


def _scores(call: Call, edges: Edges) -> Tensor:
    if call.score == GAT:
        return leaky_relu(_gat_sums(call, edges), call.scale)
    if call.att is not None:
        terms = (leaky_relu(_gatv2_sums(call, some), call.scale) * call.att for (some,) in edges.chunks())
        return torch.cat([term.sum(-1) for term in terms])
    dots = torch.cat([(_gather(call.q, some.rows) * _keys(call, some)).sum(-1) for (some,) in edges.chunks()])
    return _with_bias(call, edges, dots * call.scale)


def _gat_sums(call: Call, edges: Edges) -> Tensor:
    assert call.att is not None
    assert call.q_att is not None
    of_rows, of_columns = (call.q * call.q_att).sum(-1), (call.k * call.att).sum(-1)
    return _with_bias(call, edges, of_rows[edges.rows] + of_columns[edges.columns])


def _gatv2_sums(call: Call, edges: Edges) -> Tensor:
    return _with_features(call, edges, _gather(call.q, edges.rows) + _gather(call.k, edges.columns))


def _slopes(call: Call, sums: Tensor) -> Tensor:
    """Of LeakyReLU. It overwrites `sums`."""
    return sums.gt_(0).mul_(1 - call.scale).add_(call.scale)


def _keys(call: Call, edges: Edges) -> Tensor:
    return _with_features(call, edges, _gather(call.k, edges.columns))


def _values(call: Call, edges: Edges) -> Tensor:
    values = _gather(call.values, edges.columns)
    return _with_features(call, edges, values) if call.score == DOT else values


def _gather(x: Tensor, nodes: Tensor) -> Tensor:
    return widen(x.index_select(0, nodes))


def _with_bias(call: Call, edges: Edges, x: Tensor) -> Tensor:
    return x if call.bias is None else x + call.bias[edges.numbers]


def _with_features(call: Call, edges: Edges, x: Tensor) -> Tensor:
    if call.edge_attr is None or call.edge_weight is None:
        return x
    with torch.autocast(x.device.type, enabled=False):
        return x + (call.edge_attr.index_select(0, edges.numbers) @ call.edge_weight.T).view(x.shape)
