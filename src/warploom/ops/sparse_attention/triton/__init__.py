"""`sparse_attention` in Triton. Read `windows` first, then `step`, `forward` and `backward`.

A *pass* is one kernel over a mask's pieces, and the combining of what it cut. Passes are not planned: each batch of
graphs has sizes of its own, so a plan would cost time and seldom run. Their launches have signatures instead.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from warploom.ops.sparse_attention import reference
from warploom.ops.sparse_attention.call import DOT, Backward, Call, Gradients, split
from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.backward import _column_gradients, _row_gradients
from warploom.ops.sparse_attention.triton.combine import combine, scratch_for
from warploom.ops.sparse_attention.triton.edge_features import _feature_gradients
from warploom.ops.sparse_attention.triton.forward import _attend_windows
from warploom.ops.sparse_attention.triton.preprocess import ROWS
from warploom.ops.sparse_attention.triton.scores import BLOCK_F
from warploom.ops.sparse_attention.triton.windows import Windows, given_edges, windows_of
from warploom.primitives.integers import next_power_of_2

Tiles = dict[int, tuning.Tile]


def sparse_attention(call: Call) -> None:
    out, lse, windows = call.out, call.lse, windows_of(call, False, by_edge=call.scores is not None)
    partials, partial_lse = scratch_for(out, windows), scratch_for(lse, windows)
    tiles = tuning.FORWARD if out.itemsize == 2 else tuning.WIDE_FORWARD
    passes = _Passes(call, call.scores, (out,))
    passes.launch(_attend_windows, tiles, windows, False, out, partials, partial_lse, call.scores)
    combine(windows, partials, out, partial_lse, lse)


def sparse_attention_backward(args: Backward) -> None:
    call, grads = split(args)
    out_grad, scores_grad, q_grad, k_grad, v_grad, bias_grad = grads[:6]
    lse, by_edge = call.lse, scores_grad is not None
    rows, columns = windows_of(call, False, by_edge), windows_of(call, True, by_edge)
    shared = (_strided(out_grad), lse.new_empty(lse.shape), scores_grad)
    weights = shares = row_shares = column_shares = None
    if call.edge_attr is not None:  # There is no bias then.
        bias_grad = lse.new_empty((call.num_edges, lse.shape[1]))
        weights = lse.new_empty(bias_grad.shape) if call.score == DOT else None
    if call.att is not None:
        stretch = (rows.longest + 1) // 2
        count = max(call.shape) // ROWS + len(columns.slots[0]) // stretch + 2
        shares = lse.new_zeros((2, count, *call.q.shape[1:]))
        row_shares, column_shares = (shares, 0, stretch), (shares, count, stretch)
    filled = (out_grad, call.out, q_grad, k_grad, k_grad if v_grad is None else v_grad)
    passes = _Passes(call, scores_grad, filled, (out_grad.stride(), bias_grad is None))

    q_parts = scratch_for(q_grad, rows)
    own = (row_shares, _strided(call.out), q_grad, q_parts, bias_grad, weights)
    passes.launch(_row_gradients, tuning.ROW_GRADIENTS, rows, False, *shared, *own)
    combine(rows, q_parts, q_grad)

    k_parts, v_parts = scratch_for(k_grad, columns), None if v_grad is None else scratch_for(v_grad, columns)
    acc = (column_shares, k_grad, k_parts, v_grad, v_parts)
    passes.launch(_column_gradients, tuning.COLUMN_GRADIENTS, columns, True, *shared, *acc)
    combine(columns, k_parts, k_grad)
    if v_grad is not None and v_parts is not None:
        combine(columns, v_parts, v_grad)

    if shares is not None:
        reference.sum_att_gradients(grads, shares)
    if passes.features is not None:
        _differentiate_features(call, grads, passes.features, bias_grad, weights)


class _Passes:
    """What the three kernels' launches share. They all start with the same arguments."""
    def __init__(self, call: Call, by_edge: Tensor | None, others: tuple[Tensor, ...], traits: Hashable = None) -> None:
        """`others` are the contiguous tensors that the launches add, and `traits` whatever else tells them apart."""
        q, k, v, bias, weight = call.q, call.k, call.v, call.bias, call.edge_weight
        self.call, self.nodes = call, (_strided(q), _strided(k), None if v is None else _strided(v))
        self.bias = None if bias is None else (bias, bias.stride(0))
        self.dropout = None if call.seed is None else (call.seed, call.threshold, call.gain)
        self.features = None if weight is None else (call.edge_attr, weight, weight.shape[1])
        self.is_numbered = not (bias is None and call.seed is None and weight is None and by_edge is None)
        (_, self.heads, self.head_dim), self.value_dim = q.shape, call.values.shape[2]

        addresses = q.data_ptr() | k.data_ptr() | call.values.data_ptr()
        for x in others:
            addresses |= x.data_ptr()
        options = (None if bias is None else (bias.dtype, bias.stride(0)), call.seed is None, weight is None)
        self.signature = None if addresses % 16 else (
            q.dtype, call.out.dtype, self.heads, q.stride(), k.stride(), call.values.stride(), options, by_edge is None,
            traits
        )

    def launch(self, kernel: Any, tiles: Tiles, windows: Windows, transposed: bool, *own: Any) -> None:
        call, head_dim, value_dim = self.call, self.head_dim, self.value_dim
        att = None
        if call.att is not None:
            of_rows = call.att if call.q_att is None else call.q_att
            att = (call.att, of_rows) if transposed else (of_rows, call.att)
        if att is None and self.features is None:
            tile = _first_to_hold(tiles, max(head_dim, value_dim) * call.q.itemsize)
        else:
            tile = _first_to_hold(tuning.BY_EDGE, head_dim)
        numbering = windows.numbering if self.is_numbered else None
        kernel(
            (windows.num_pieces * self.heads,), *self.nodes, windows.slots, windows.pieces, numbering, self.bias,
            self.dropout, att, self.features, call.scale, call.shape[transposed], self.heads, call.lse, *own,
            SCORE=call.score, HEAD_DIM=head_dim, VALUE_DIM=value_dim, BLOCK_D=_block(head_dim),
            BLOCK_DV=_block(value_dim), BLOCK_N=tile.columns, num_warps=tile.warps, num_stages=tile.stages,
            maxnreg=tile.registers, signature=self.signature and (self.signature, len(numbering or ()))
        )


def _differentiate_features(
    call: Call, grads: Gradients, features: tuple, score_grads: Tensor | None, weights: Tensor | None
) -> None:
    (_, heads, dim), tile = call.q.shape, _first_to_hold(tuning.BY_EDGE, call.q.shape[2])
    blocks = -(-features[2] // BLOCK_F.value)
    steps = -(-call.num_edges // tile.columns)
    run = max(-(-steps * blocks // tuning.FEATURE_RUNS), 1) * tile.columns
    sums = call.lse.new_empty((-(-call.num_edges // run), *features[1].shape))
    _feature_gradients(
        (len(sums), blocks), _strided(call.q), _strided(grads.out_grad if call.score == DOT else call.k),
        given_edges(call.edges.long(), call.loops), call.shape, call.att, features, call.scale, heads, run, score_grads,
        weights, sums, grads.edge_attr_grad, SCORE=call.score, DIM=dim, BLOCK_D=_block(dim), BLOCK_N=tile.columns,
        num_warps=tile.warps, num_stages=1
    )
    reference.finish_edge_weight_gradient(call, grads, sums.sum(0))


def _first_to_hold(tiles: Tiles, size: int) -> tuning.Tile:
    return next(tile for most, tile in tiles.items() if size <= most)


def _block(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    strides = x.stride()
    return x, strides[0], strides[1]
