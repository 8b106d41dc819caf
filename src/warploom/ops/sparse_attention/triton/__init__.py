"""`sparse_attention` in Triton. Read `windows` first, then `step`, `forward` and `backward`.

A *pass* is one kernel over a mask's pieces. Each batch of graphs has sizes of its own, so few calls are planned, and
launches have signatures.
"""

import functools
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
from warploom.ops.sparse_attention.triton.sums import sum_parts
from warploom.ops.sparse_attention.triton.windows import Windows, given_edges, windows_of
from warploom.primitives.integers import next_power_of_2

Tiles = dict[int, tuning.Tile]


def sparse_attention(call: Call) -> None:
    out, lse, windows = call.out, call.lse, windows_of(call, False, call.scores is not None)
    result, addend, addresses = call.result, call.addend, out.data_ptr()
    copy: tuple | None = None
    if result is not None:
        copy, addresses = (result,), addresses | result.data_ptr()
        if addend is not None:
            copy, addresses = (result, addend, addend.stride(0) * (addend.ndim > 1)), addresses | addend.data_ptr()
    passes = _Passes(call, call.scores, addresses, copy and (copy[0].ndim, copy[2:]))
    heads = passes.heads
    partials, partial_lse = scratch_for(windows, heads * passes.value_dim, out), scratch_for(windows, heads, out)
    tiles = tuning.FORWARD if out.itemsize == 2 else tuning.WIDE_FORWARD
    passes.launch(_attend_windows, tiles, windows, False, out, partials, partial_lse, call.scores, copy)
    combine((windows, windows), passes.shape, (partials, out), (partial_lse, lse), copy, passes.signature)


def sparse_attention_backward(args: Backward) -> None:
    call, grads = split(args)
    out_grad, scores_grad, q_grad, k_grad, v_grad, bias_grad = grads[:6]
    out, lse, by_edge, upstream = call.out, call.lse, scores_grad is not None, _strided(out_grad)
    rows, columns = windows_of(call, False, by_edge), windows_of(call, True, by_edge)
    shared = (upstream, lse.new_empty(lse.shape), scores_grad)
    weights = shares = row_shares = column_shares = None
    if call.edge_attr is not None:  # There is no bias then.
        bias_grad = lse.new_empty((call.num_edges, lse.shape[1]))
        weights = lse.new_empty(bias_grad.shape) if call.score == DOT else None
    if call.att is not None:
        stretch = (rows.longest + 1) // 2
        count = max(call.shape) // ROWS + columns.slots[0].shape[0] // stretch + 2
        shares = lse.new_zeros((2, count, *call.q.shape[1:]))
        row_shares, column_shares = (shares, 0, stretch), (shares, count, stretch)
    addresses = out_grad.data_ptr() | out.data_ptr() | q_grad.data_ptr() | k_grad.data_ptr()
    addresses |= 0 if v_grad is None else v_grad.data_ptr()
    passes = _Passes(call, scores_grad, addresses, (upstream[1:], bias_grad is None))

    width = passes.heads * passes.head_dim
    q_parts, k_parts, v_parts = scratch_for(rows, width, out), scratch_for(columns, width, out), None
    results: tuple[Tensor, ...] = (q_parts, q_grad, k_parts, k_grad)
    if v_grad is not None:
        v_parts = scratch_for(columns, passes.heads * passes.value_dim, out)
        results += (v_parts, v_grad)
    of_rows = (row_shares, _strided(out), q_grad, q_parts, bias_grad, weights)
    passes.launch(_row_gradients, tuning.ROW_GRADIENTS, rows, False, *shared, *of_rows)
    of_columns = (column_shares, k_grad, k_parts, v_grad, v_parts)
    passes.launch(_column_gradients, tuning.COLUMN_GRADIENTS, columns, True, *shared, *of_columns)
    combine((rows, columns), passes.shape, results, None, None, passes.signature)

    if shares is not None:
        att_grads = (grads.att_grad,) if grads.q_att_grad is None else (grads.q_att_grad, grads.att_grad)
        sum_parts(shares, 2 * count // len(att_grads), att_grads, (width,) * len(att_grads))
    if passes.features is not None:
        _differentiate_features(call, grads, passes.features, bias_grad, weights)


class _Passes:
    """What the three kernels' launches share. They all start with the same arguments."""
    def __init__(self, call: Call, by_edge: Tensor | None, addresses: int, traits: Hashable) -> None:
        """`addresses` has the bits of those that the launches add, and `traits` whatever else tells them apart."""
        q, k, v, bias, att, q_att, edge_attr, weight, _, seed, score = call[:11]
        (rows, self.heads, self.head_dim), (columns, _, self.value_dim) = q.shape, (k if v is None else v).shape
        self.call, self.shape, self.itemsize = call, (rows, columns), q.itemsize
        self.nodes = nodes = (_strided(q), _strided(k), None if v is None else _strided(v))
        self.bias = None if bias is None else (bias, bias.stride(0))
        self.dropout = None if seed is None else (seed, call.threshold, call.gain)
        self.att = None if att is None else (att if q_att is None else q_att, att)
        self.features = None if weight is None else (edge_attr, weight, weight.shape[1])
        self.is_numbered = not (bias is None and seed is None and weight is None and by_edge is None)

        addresses |= q.data_ptr() | k.data_ptr() | (0 if v is None else v.data_ptr())
        self.signature = None if addresses % 16 else (
            score, q.dtype, call.out.dtype, self.heads, nodes[0][1:], nodes[1][1:], nodes[2] and nodes[2][1:],
            self.bias and (self.bias[0].dtype, self.bias[1]), seed is None, weight is None, by_edge is None, traits
        )

    def launch(self, kernel: Any, tiles: Tiles, windows: Windows, transposed: bool, *own: Any) -> None:
        call, att, head_dim, value_dim = self.call, self.att, self.head_dim, self.value_dim
        block, value_block, block_heads = _block(head_dim), _block(value_dim), None
        if windows.is_by_row and tuning.is_row_wise(call):
            tile, block_heads = tuning.ROW_WISE, max(tuning.ROW_WISE_WIDTH // max(block, value_block), 1)
        elif att is None and self.features is None:
            tile = _first_to_hold(tiles, max(head_dim, value_dim) * self.itemsize)
        else:
            tile = _first_to_hold(tuning.BY_EDGE, head_dim)
        numbering = windows.numbering if self.is_numbered else None
        kernel(
            (windows.num_pieces * -(-self.heads // (block_heads or 1)),), *self.nodes, windows.slots, windows.pieces,
            numbering, self.bias, self.dropout, att[::-1] if att and transposed else att, self.features, call.scale,
            self.shape[transposed], self.heads, call.lse, *own, SCORE=call.score, HEAD_DIM=head_dim,
            VALUE_DIM=value_dim, BLOCK_D=block, BLOCK_DV=value_block, BLOCK_N=tile.columns, BLOCK_H=block_heads,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers, signature=self.signature
            and (self.signature, numbering and len(numbering), len(windows.slots))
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
    for most in tiles:
        if size <= most:
            break
    return tiles[most]


@functools.cache
def _block(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    strides = x.stride()
    return x, strides[0], strides[1]
