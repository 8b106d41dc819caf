"""`sparse_attention` in Triton. Read `windows` first, then `forward` and `backward`.

A *pass* is one kernel over a mask's pieces, and the combining of what it cut. Passes are not planned: each batch of
graphs has sizes of its own, so a plan would cost time and seldom run.
"""

from typing import Any

from torch import Tensor

from warploom.ops.sparse_attention.call import Call, split
from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.backward import _column_gradients, _row_gradients
from warploom.ops.sparse_attention.triton.combine import combine, scratch_for
from warploom.ops.sparse_attention.triton.forward import _attend_windows
from warploom.ops.sparse_attention.triton.windows import laid_out
from warploom.primitives.integers import next_power_of_2

Tiles = dict[int, tuning.Tile]


def sparse_attention(call: Call) -> None:
    out, lse, forward = call.out, call.lse, _Pass(call, transposed=False)
    partials, partial_lse = scratch_for(out, forward.windows), scratch_for(lse, forward.windows)
    tiles = tuning.FORWARD if out.itemsize == 2 else tuning.WIDE_FORWARD
    forward.launch(_attend_windows, tiles, out, lse, partials, partial_lse)
    combine(forward.windows, partials, out, partial_lse, lse)


def sparse_attention_backward(*args: Any) -> None:
    call, grads = split(args)
    shared = (_strided(grads.out), call.lse, call.lse.new_empty(call.lse.shape))

    rows = _Pass(call, transposed=False)
    q_parts = scratch_for(grads.q, rows.windows)
    own = (_strided(call.out), grads.q, q_parts, grads.bias)
    rows.launch(_row_gradients, tuning.ROW_GRADIENTS, *shared, *own)
    combine(rows.windows, q_parts, grads.q)

    columns = _Pass(call, transposed=True)
    k_parts, v_parts = scratch_for(grads.k, columns.windows), scratch_for(grads.v, columns.windows)
    acc = (grads.k, k_parts, grads.v, v_parts)
    columns.launch(_column_gradients, tuning.COLUMN_GRADIENTS, *shared, *acc)
    combine(columns.windows, k_parts, grads.k)
    combine(columns.windows, v_parts, grads.v)


class _Pass:
    """A call on one side of its mask. All three kernels start with the same arguments."""
    def __init__(self, call: Call, transposed: bool) -> None:
        shape = call.shape
        self.call, self.nodes = call, shape[transposed]
        self.windows, self.numbering = laid_out(call.edges, shape, transposed, call.has_edge_terms)

    def launch(self, kernel: Any, tiles: Tiles, *own: Any) -> None:
        call, windows = self.call, self.windows
        q, bias, seed = call.q, call.bias, call.seed
        (_, heads, head_dim), value_dim = q.shape, call.v.shape[2]
        head_bytes = max(head_dim, value_dim) * q.itemsize
        tile = next(tile for most, tile in tiles.items() if head_bytes <= most)
        kernel(
            (windows.num_pieces * heads,), _strided(q), _strided(call.k), _strided(call.v), windows.slots,
            windows.pieces, self.numbering, None if bias is None else (bias, bias.stride(0)), None if seed is None else
            (seed, call.threshold, call.gain), call.scale, self.nodes, heads, *own, HEAD_DIM=head_dim,
            VALUE_DIM=value_dim, BLOCK_D=_block(head_dim), BLOCK_DV=_block(value_dim), BLOCK_N=tile.columns,
            num_warps=tile.warps, num_stages=tile.stages, maxnreg=tile.registers
        )


def _block(dim: int) -> int:
    return max(16, next_power_of_2(dim))


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    strides = x.stride()
    return x, strides[0], strides[1]
