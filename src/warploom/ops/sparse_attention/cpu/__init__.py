"""`sparse_attention` on the CPU. Read `lists` first, then `kernels`.

A stand-in takes the place of each missing tensor, unread, so that options cost no compilation.
"""

from typing import Any

import torch
from torch import Tensor

from warploom.ops.sparse_attention import reference
from warploom.ops.sparse_attention.call import Backward, Call, split
from warploom.ops.sparse_attention.cpu import kernels
from warploom.ops.sparse_attention.cpu.floats import any_float
from warploom.ops.sparse_attention.cpu.lists import lists_of
from warploom.runtime.cpu.kernel import CpuKernel

UNIT_LENGTH = 512  # Nodes and edges in all.

_NO_SEED = torch.zeros(1, dtype=torch.int64, device="cpu")
_NO_FLOATS = torch.zeros(1, dtype=torch.float32, device="cpu")


def sparse_attention(call: Call) -> None:
    rows = _Pass(call, transposed=False)
    partials, partial_lse = rows.scratch_for(call.out), rows.scratch_for(call.lse)
    results = (*any_float(call.out), call.lse, partials, partial_lse, _floats(call.scores), call.scores is not None)
    rows.launch(kernels.attend, *_dropout(call), *results)
    rows.combine(partials, call.out, partial_lse, call.lse)
    reference.fill_result(call)


def sparse_attention_backward(args: Backward) -> None:
    call, grads = split(args)
    rows, columns = _Pass(call, transposed=False), _Pass(call, transposed=True)
    allocate = call.lse.new_zeros if call.loops and grads.bias_grad is not None else call.lse.new_empty
    by_edge = allocate((call.num_edges, 2, call.q.shape[1]))
    shares = call.lse.new_zeros((2, 0 if call.att is None else max(rows.units, columns.units), *call.q.shape[1:]))
    shared = (*any_float(grads.out_grad), by_edge)

    q_parts = rows.scratch_for(grads.q_grad)
    saved = (*_dropout(call), call.out, call.lse, _floats(grads.scores_grad), grads.scores_grad is not None)
    rows.launch(kernels.row_gradients, *shared, shares[0], *any_float(grads.q_grad), q_parts, *saved)
    rows.combine(q_parts, grads.q_grad)

    results = [(x, columns.scratch_for(x)) for x in (grads.k_grad, grads.v_grad) if x is not None]
    (k_grad, k_parts), (v_grad, v_parts) = results[0], results[-1]
    columns.launch(
        kernels.column_gradients, *shared, shares[1], *any_float(k_grad), k_parts, *any_float(v_grad), v_parts
    )
    for result, parts in results:
        columns.combine(parts, result)

    if grads.bias_grad is not None:
        grads.bias_grad.copy_(by_edge[:, 0])
    if call.att is not None:
        reference.sum_att_gradients(grads, shares)
    if call.edge_attr is not None:
        edges = reference.Edges.of(call)
        reference.edge_feature_gradients(call, grads, edges, *by_edge.index_select(0, edges.numbers).unbind(1))


class _Pass:
    """A call on one side of its graph. The kernels start with the same arguments."""
    def __init__(self, call: Call, transposed: bool) -> None:
        self.call, self.nodes, self.lists = call, call.shape[transposed], lists_of(call, transposed)
        self.units = -(-(call.num_edges + self.nodes) // UNIT_LENGTH) if self.nodes else 0

    def scratch_for(self, out: Tensor) -> Tensor:
        return out.new_empty((self.units, *out.shape[1:]), dtype=torch.float32)

    def launch(self, kernel: CpuKernel, *own: Any) -> None:
        call = self.call
        q, k, v, (_, heads, dim) = call.q, call.k, call.values, call.q.shape
        atts = (_floats(call.att), _floats(call.att if call.q_att is None else call.q_att))
        bias = (any_float(q)[0], (-1, 0, 0)) if call.bias is None else any_float(call.bias)
        weight = call.edge_weight
        features = (_floats(None), 0) if weight is None else (weight.T.contiguous(), weight.shape[1])
        kernel(
            self.units, UNIT_LENGTH * heads * dim, *self.lists, (self.nodes, UNIT_LENGTH, heads, dim, v.shape[2]),
            *any_float(q), *any_float(k), *any_float(v), call.score, call.scale, *atts, *bias, _floats(call.edge_attr),
            *features, *own
        )

    def combine(
        self, partials: Tensor, out: Tensor, partial_lse: Tensor | None = None, lse: Tensor | None = None
    ) -> None:
        sizes = (self.nodes, UNIT_LENGTH, *out.shape[1:])
        logs = (_floats(partial_lse), _floats(lse), lse is not None)
        kernels.combine(self.units, sizes[2] * sizes[3], self.lists.starts, sizes, partials, *any_float(out), *logs)


def _floats(x: Tensor | None) -> Tensor:
    return _NO_FLOATS if x is None else x


def _dropout(call: Call) -> tuple[Tensor, int, float]:
    return _NO_SEED if call.seed is None else call.seed, call.threshold, call.gain
