"""What the delta rule's kernels share: finding a sequence, one token's step, and the mixer's activations."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.delta_rule import call
from warploom.primitives.gpu.activation import activate
from warploom.primitives.gpu.arithmetic import INTERPRETED, load_wide, widen
from warploom.primitives.gpu.pdl import prefetch_bytes

CHUNK = tl.constexpr(call.CHUNK)
_L2_EPS, SEARCHED = tl.constexpr(call.L2_EPS), tl.constexpr(128)


def strided(tensor: Tensor) -> tuple:
    """A kernel's view of a tensor: itself, and the strides of all axes but the last."""
    return tensor, *tensor.stride()[:-1]


def count_chunks(sequences: call.Sequences, tokens: int) -> int:
    """The programs that `find_chunk` needs."""
    if sequences.cu_seqlens is None:
        return sequences.batch * triton.cdiv(sequences.length, call.CHUNK)
    return tokens // call.CHUNK + sequences.batch


@triton.jit
def locate(sequences: tl.tuple, row: tl.tensor) -> tuple[tl.tensor, ...]:
    """Where a sequence's padding starts, where its real tokens start and end, its source and its slot."""
    row = row.to(tl.int64)
    if sequences.cu_seqlens is None:
        padding, end = row * sequences.length, (row + 1) * sequences.length
    else:
        padding = tl.load(sequences.cu_seqlens + row).to(tl.int64)
        end = tl.load(sequences.cu_seqlens + row + 1).to(tl.int64)
    start, slot = padding, row
    if sequences.counts is not None:
        start = end - tl.load(sequences.counts + row)
    if sequences.slots is not None:
        slot = tl.load(sequences.slots + row).to(tl.int64)
    source = slot
    if sequences.sources is not None:
        source = tl.load(sequences.sources + row).to(tl.int64)
    return padding, tl.where(slot < 0, end, start), end, source, slot


@triton.jit
def first_chunk(sequences: tl.tuple, row: tl.tensor) -> tl.tensor:
    """Packed sequence i has the chunks from `cu_seqlens[i] // CHUNK + i` on: enough for each, with no prefix sum."""
    if sequences.cu_seqlens is None:
        return row * tl.cdiv(sequences.length, CHUNK)
    else:
        return tl.load(sequences.cu_seqlens + row) // CHUNK + row


@triton.jit
def find_chunk(sequences: tl.tuple, chunk: tl.tensor, lanes: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sequence of a chunk, and how far into its real tokens the chunk starts. That may be past their end.

    `lanes` counts to `SEARCHED`, in any layout.
    """
    if sequences.cu_seqlens is None:
        row = chunk // tl.cdiv(sequences.length, CHUNK)
    else:
        before = lanes * 0
        for at in range(1, sequences.batch, SEARCHED):
            rows = at + lanes
            firsts = first_chunk(sequences, tl.minimum(rows, sequences.batch - 1))
            before += ((rows < sequences.batch) & (firsts <= chunk)).to(tl.int32)
        row = tl.sum(before, 0)
    return row, (chunk - first_chunk(sequences, row)).to(tl.int64) * CHUNK


@triton.jit
def running_sums(log_decay: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The floor forgets as fully as -inf would, and leaves the sums their precision."""
    return tl.cumsum(tl.where(log_decay < -32.0, -32.0, log_decay), AXIS)


@triton.jit
def head_at(x: tl.tuple, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """In a `strided` tensor of `[tokens, heads, dim]`, or of `[slots, heads, ...]`."""
    return x[0] + token * x[1] + head.to(tl.int64) * x[2]


@triton.jit
def member_at(x: tl.tuple, token: tl.tensor, head: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """A value head in a `strided` tensor of `[tokens, key heads, group, dim]`."""
    return head_at(x, token, head // GROUP) + (head % GROUP).to(tl.int64) * x[3]


@triton.jit
def prefetch_state(
    states: tl.tuple, count: tl.tensor, sequences: tl.tuple, program: tl.tensor, HEADS: tl.constexpr,
    BLOCKS: tl.constexpr, SIZE: tl.constexpr
) -> None:
    """A program's share of a dense state, as one run of memory. A slot that is not yet final only wastes that."""
    row, slots = program // (HEADS * BLOCKS), sequences.slots if sequences.sources is None else sequences.sources
    if row < sequences.batch:
        source = row.to(tl.int64) if slots is None else tl.load(slots + row, volatile=True).to(tl.int64)
        first = head_at(states, source, program // BLOCKS % HEADS) + program % BLOCKS * (SIZE // BLOCKS)
        prefetch_bytes(first, 4 * SIZE // BLOCKS, (source >= 0) & (source < count))


@triton.jit
def update(state: tl.tensor, q: tl.tensor, k: tl.tensor, v: tl.tensor, beta: tl.tensor) -> tl.tuple:
    """One token's step on `[key dim, columns]` of a decayed state. Also gives what q reads, and the error written.

    The others must be vectors from their loads on. Triton would move the state into the layout of any other matrix.
    """
    error = beta * (v - tl.sum(state * k[:, None], 0))
    state += k[:, None] * error[None, :]
    return state, tl.sum(state * q[:, None], 0), error


@triton.jit
def both(mask: tl.tensor, condition: tl.tensor) -> tl.tensor:
    """`mask & condition`, for a scalar condition. The interpreter would broadcast that in the wrong dtype."""
    return mask & (tl.full(mask.shape, 0, tl.int32) < condition.to(tl.int32)) if INTERPRETED else mask & condition


@triton.jit
def inverse_norm(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(tl.sum(x * x, -1) + _L2_EPS)


@triton.jit
def gates(
    a: tl.tuple, b: tl.tuple, a_log: tl.tensor, dt_bias: tl.tensor, token: tl.tensor, head: tl.tensor,
    is_real: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """g and beta."""
    step = load_wide(head_at(a, token, head // GROUP) + head % GROUP, is_real) + widen(tl.load(dt_bias + head))
    small = tl.exp(-tl.abs(step))
    # The series keeps the digits that 1 + small would round away.
    log1p = tl.where(small < 0.02, small * (1 - small * (0.5 - small * (1 / 3 - small / 4))), tl.log(1 + small))
    g = -tl.exp(widen(tl.load(a_log + head))) * (tl.maximum(step, 0.0) + log1p)
    return g, tl.sigmoid(load_wide(head_at(b, token, head // GROUP) + head % GROUP, is_real))


@triton.jit
def normalize_and_gate(x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: float, WIDTH: tl.constexpr) -> tl.tensor:
    """The gated RMSNorm over the last axis."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=len(x.shape) > 1) / WIDTH + eps) * activate(z, weight, "silu")
