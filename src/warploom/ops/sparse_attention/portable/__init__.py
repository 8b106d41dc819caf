"""`sparse_attention` in Triton. Read `windows` first, then `forward` and `gradients`.

A *pass* is one kernel over a mask's pieces, and the joins of what it cut. Passes take only tensors
and numbers, so that they can be planned.
"""

from typing import Any

import triton
from torch import Tensor

from warploom.ops.sparse_attention.call import Call, split
from warploom.ops.sparse_attention.portable import tuning
from warploom.ops.sparse_attention.portable.forward import _attend_windows
from warploom.ops.sparse_attention.portable.gradients import _column_gradients, _row_gradients
from warploom.ops.sparse_attention.portable.joining import join, scratch_for
from warploom.ops.sparse_attention.portable.windows import laid_out
from warploom.runtime.plans import planned


def run(*args: Any) -> None:
    call = Call(*args)
    tiles = tuning.FORWARD if call.out.itemsize == 2 else tuning.WIDE_FORWARD
    _forward_pass(call.out, call.logs, *_shared(call, tiles, transposed=False))


def backward(*args: Any) -> None:
    call, grads = split(args)
    means = call.logs.new_empty(call.logs.shape)
    shared = _shared(call, tuning.ROW_GRADIENTS, transposed=False)
    _row_pass(grads.out, call.logs, means, call.out, grads.q, grads.bias, *shared)
    shared = _shared(call, tuning.COLUMN_GRADIENTS, transposed=True)
    _column_pass(grads.out, call.logs, means, grads.k, grads.v, *shared)


def _shared(call: Call, tiles: dict[int, tuning.Tile], transposed: bool) -> tuple:
    """The arguments that every pass ends with: cuts, parts, and those of `_launch`."""
    q, k, v = call.q, call.k, call.v
    windows, numbering = laid_out(call.edges, call.shape, transposed, call.has_edge_terms)
    head_bytes = max(q.shape[2], v.shape[2]) * q.itemsize
    tile = next(tile for most, tile in tiles.items() if head_bytes <= most)
    return (
        windows.cuts, windows.parts, q, k, v, windows.columns, windows.bits, windows.pieces,
        *numbering, call.bias, call.seed, call.threshold, call.gain, call.scale,
        call.shape[transposed], *tile,
    )  # fmt: skip


@planned
def _forward_pass(out: Tensor, logs: Tensor, cuts: Tensor, count: int, *shared: Any) -> Tensor:
    parts, part_logs = scratch_for(out, count), scratch_for(logs, count)
    _launch(_attend_windows, (out, logs, parts, part_logs), *shared)
    join(cuts, parts, out, part_logs, logs)
    return out


@planned
def _row_pass(
    out_grad: Tensor, logs: Tensor, means: Tensor, out: Tensor, q_grad: Tensor,
    bias_grad: Tensor | None, cuts: Tensor, count: int, *shared: Any,
) -> Tensor:  # fmt: skip
    parts = scratch_for(q_grad, count)
    own = (_strided(out_grad), logs, means, _strided(out), q_grad, parts, bias_grad)
    _launch(_row_gradients, own, *shared)
    join(cuts, parts, q_grad)
    return q_grad


@planned
def _column_pass(
    out_grad: Tensor, logs: Tensor, means: Tensor, k_grad: Tensor, v_grad: Tensor, cuts: Tensor,
    count: int, *shared: Any,
) -> Tensor:  # fmt: skip
    k_parts, v_parts = scratch_for(k_grad, count), scratch_for(v_grad, count)
    own = (_strided(out_grad), logs, means, k_grad, k_parts, v_grad, v_parts)
    _launch(_column_gradients, own, *shared)
    join(cuts, k_parts, k_grad)
    join(cuts, v_parts, v_grad)
    return k_grad


def _launch(
    kernel: Any, own: tuple, q: Tensor, k: Tensor, v: Tensor, columns: Tensor, bits: Tensor,
    pieces: Tensor, firsts: Tensor | None, numbers: Tensor | None, bias: Tensor | None,
    seed: Tensor | None, threshold: int, gain: float, scale: float, nodes: int, step: int,
    warps: int, stages: int,
) -> None:  # fmt: skip
    (_, heads, head_dim), value_dim = q.shape, v.shape[2]
    block_d, block_dv = (max(16, triton.next_power_of_2(dim)) for dim in (head_dim, value_dim))
    kernel(
        (len(pieces) * heads,), _strided(q), _strided(k), _strided(v), columns, bits, pieces,
        None if firsts is None else (firsts, numbers),
        None if bias is None else (bias, bias.stride(0)),
        None if seed is None else (seed, threshold, gain), scale, nodes, heads, *own,
        HEAD_DIM=head_dim, VALUE_DIM=value_dim, BLOCK_D=block_d, BLOCK_DV=block_dv, BLOCK_N=step,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip


def _strided(x: Tensor) -> tuple[Tensor, int, int]:
    return x, x.stride(0), x.stride(1)
