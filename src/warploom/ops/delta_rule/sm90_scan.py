"""`triton.scan` on Hopper. A chunk's products depend on each other, so what matters is that nothing else lies between.

A program takes one head through one sequence: all of its columns, or half of them where that fills more SMs.

| Partition | Warps | Work |
|---|---|---|
| `_consumer`, one or two | 4 each | Holds 64 columns of the state, transposed; the five products; the epilogue |
| `_producer` | 4 | Copies a chunk's operands into a stage, with zeros past the sequence's end; its decays |

The products for the result are issued so that they run while the state's path is busy with anything else.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, warpgroup_mma, warpgroup_mma_wait

from warploom.ops.delta_rule.call import Rule
from warploom.ops.delta_rule.select import RECURRENT_TOKENS, SM90_DIM
from warploom.ops.delta_rule.sm90_solve import BLOCK, TRIANGLE, stored_at
from warploom.ops.delta_rule.triton.common import CHUNK, first_chunk, head_at, locate, strided
from warploom.ops.delta_rule.triton.solve import Solved
from warploom.primitives.gpu.layouts import UNSWIZZLED, accumulator, allocate_matrices
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.pipeline import (
    consumer_release,
    consumer_wait,
    make_pipeline,
    producer_acquire,
    producer_commit,
)
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, barrier

_DIM, _COLUMNS, _STAGES = gl.constexpr(SM90_DIM), gl.constexpr(64), gl.constexpr(3)
_COPY = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
_STATE, _BY_TOKEN = gl.constexpr(accumulator(SM90_DIM, 16)), gl.constexpr(accumulator(CHUNK.value, 16))


class SharedStorage(NamedTuple):
    k: Any  # A pipeline. Its barriers also stand for the next five.
    q: Any
    v: Any  # Each consumer's columns.
    inverse: Any
    scores: Any
    decays: Any  # Three for each token: from the chunk's start to it, from it to the chunk's end, and all the way.
    out: Any  # Each consumer's results on their way out.


class Work(NamedTuple):
    head: Any
    column: Any  # The program's first.
    chunk: Any  # The sequence's first.
    padding: Any  # These five are `locate`'s.
    start: Any
    end: Any
    source: Any
    slot: Any


def scan(call: Rule, solved: Solved, consumers: int) -> None:
    heads, tensors = call.state.shape[1], (call.q, call.k, call.v, call.state, call.out)
    _sm90_delta_scan(
        (call.batch * heads * 2 // consumers,), *map(strided, tensors), solved, call.scale, call.sequences,
        SHORT=RECURRENT_TOKENS, HEADS=heads, GROUP=heads // call.q.shape[1], CONSUMERS=consumers, num_warps=4,
        maxnreg=168
    )


@gpu_kernel("sequences", language=gluon)
def _sm90_delta_scan(
    q: gl.tuple, k: gl.tuple, v: gl.tuple, states: gl.tuple, out: gl.tuple, solved: gl.tuple, scale: float,
    sequences: gl.tuple, SHORT: gl.constexpr, HEADS: gl.constexpr, GROUP: gl.constexpr, CONSUMERS: gl.constexpr
) -> None:
    PARTS: gl.constexpr = 2 // CONSUMERS
    smem = _allocate(q[0].dtype.element_ty, CONSUMERS)
    pdl_sync()
    program, kept = gl.program_id(0), sequences.checkpoints
    row, head = program // (PARTS * HEADS), program // PARTS % HEADS
    work = Work(head, program % PARTS * _COLUMNS, first_chunk(sequences, row), *locate(sequences, row))
    if work.end - work.start > SHORT:
        if CONSUMERS == 1:
            gl.warp_specialize(
                [
                    (_consumer, (smem, states, out, scale, kept, work, 0)),
                    (_producer, (smem, q, k, v, out, solved, work, HEADS, GROUP)),
                ], [4], [88]
            )
        else:
            gl.warp_specialize(
                [
                    (_consumer, (smem, states, out, scale, kept, work, 0)),
                    (_consumer, (smem, states, out, scale, kept, work, 1)),
                    (_producer, (smem, q, k, v, out, solved, work, HEADS, GROUP)),
                ], [4, 4], [224, 56]
            )


@gluon.jit
def _allocate(dtype: gl.constexpr, CONSUMERS: gl.constexpr) -> SharedStorage:
    return SharedStorage(
        make_pipeline(allocate_matrices(dtype, _STAGES, CHUNK, _DIM), _STAGES, CONSUMERS, 129),
        allocate_matrices(dtype, _STAGES, CHUNK, _DIM), allocate_matrices(dtype, _STAGES * CONSUMERS, CHUNK, _COLUMNS),
        allocate_matrices(dtype, _STAGES, CHUNK, CHUNK), allocate_matrices(dtype, _STAGES, CHUNK, CHUNK),
        gl.allocate_shared_memory(gl.float32, [3 * _STAGES, CHUNK], UNSWIZZLED),
        allocate_matrices(dtype, CONSUMERS, CHUNK, _COLUMNS)
    )


@gluon.jit
def _tile(first: gl.tensor, stride: gl.tensor, WIDTH: gl.constexpr) -> gl.tensor:
    """The addresses of a chunk's rows, from that of their first value."""
    row, column = gl.arange(0, CHUNK, gl.SliceLayout(1, _COPY)), gl.arange(0, WIDTH, gl.SliceLayout(0, _COPY))
    return first + row[:, None].to(gl.int64) * stride + column[None, :]


@gluon.jit
def _is_real(first: gl.tensor, end: gl.tensor) -> gl.tensor:
    return gl.arange(0, CHUNK, gl.SliceLayout(1, _COPY))[:, None] < gl.minimum(end - first, CHUNK).to(gl.int32)


@gluon.jit
def _producer(
    smem: SharedStorage, q: gl.tuple, k: gl.tuple, v: gl.tuple, out: gl.tuple, solved: gl.tuple, work: Work,
    HEADS: gl.constexpr, GROUP: gl.constexpr
) -> None:
    CONSUMERS: gl.constexpr = smem.out.shape[0]
    row, column = gl.arange(0, CHUNK, gl.SliceLayout(1, _COPY)), gl.arange(0, CHUNK, gl.SliceLayout(0, _COPY))
    is_written = column[None, :] // BLOCK <= row[:, None] // BLOCK
    cell = gl.max_contiguous(gl.multiple_of(stored_at(row[:, None], column[None, :]), [1, BLOCK]), [1, BLOCK])
    for step in range(gl.cdiv(work.end - work.start, CHUNK).to(gl.int32)):
        first = work.start + step * CHUNK
        at = (work.chunk + step).to(gl.int64) * HEADS + work.head
        sums = gl.load(solved.sums + at * CHUNK + gl.arange(0, CHUNK, _ONE_EACH))
        whole = gl.load(solved.sums + at * CHUNK + CHUNK - 1)
        stage, is_real = producer_acquire(smem.k, step), _is_real(first, work.end)
        async_load(smem.k.buffer.index(stage), _tile(head_at(k, first, work.head // GROUP), k[1], _DIM), is_real)
        async_load(smem.q.index(stage), _tile(head_at(q, first, work.head // GROUP), q[1], _DIM), is_real)
        for consumer in gl.static_range(CONSUMERS):
            values = _tile(head_at(v, first, work.head) + work.column + consumer * _COLUMNS, v[1], _COLUMNS)
            async_load(smem.v.index(stage * CONSUMERS + consumer), values, is_real)
        async_load(smem.inverse.index(stage), solved.inverse + at * TRIANGLE + cell, is_written)
        async_load(smem.scores.index(stage), solved.scores + at * TRIANGLE + cell, is_written)
        async_copy.mbarrier_arrive(smem.k.full.index(stage), increment_count=False)
        smem.decays.index(3 * stage).store(gl.exp(sums))
        smem.decays.index(3 * stage + 1).store(gl.exp(whole - sums))
        smem.decays.index(3 * stage + 2).store(gl.zeros_like(sums) + gl.exp(whole))
        barrier()  # The thread that signals those is not the only one that stored.
        producer_commit(smem.k, stage)
    for first in range(work.padding, work.start, CHUNK):
        results = _tile(head_at(out, first, work.head) + work.column, out[1], _COLUMNS * CONSUMERS)
        gl.store(results, 0.0, _is_real(first, work.start))
    async_copy.commit_group()  # No copy may still be under way when the program ends.
    async_copy.wait_group(0)


@gluon.jit
def _consumer(
    smem: SharedStorage, states: gl.tuple, out: gl.tuple, scale: float, checkpoints: gl.tensor | None, work: Work,
    CONSUMER: gl.constexpr
) -> None:
    dtype: gl.constexpr = smem.q.dtype
    by_token: gl.constexpr = gl.SliceLayout(0, _BY_TOKEN)
    column, zeros = work.column + CONSUMER * _COLUMNS, gl.zeros([_COLUMNS, CHUNK], gl.float32, _BY_TOKEN)
    state = gl.load(_cells(states, work.source, work.head, column), work.source >= 0, other=0.0)
    for step in range(gl.cdiv(work.end - work.start, CHUNK).to(gl.int32)):
        first = work.start + step * CHUNK
        if checkpoints is not None:
            kept = gl.load(checkpoints + gl.minimum(first + CHUNK, work.end) - 1).to(gl.int64)
        rounded = _operand(state.to(dtype), _BY_TOKEN)
        stage = consumer_wait(smem.k, step)
        keys = smem.k.buffer.index(stage)
        recalled = warpgroup_mma(rounded, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        results = warpgroup_mma(rounded, smem.q.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)
        state *= smem.decays.index(3 * stage + 2).load(gl.SliceLayout(1, _STATE))[:, None]
        decays = smem.decays.index(3 * stage).load(by_token)[None, :]
        values = smem.v.index(stage * smem.out.shape[0] + CONSUMER).permute((1, 0)).load(_BY_TOKEN)

        errors = _operand((values - warpgroup_mma_wait(1, deps=[recalled]) * decays).to(dtype), _BY_TOKEN)
        solution = warpgroup_mma(errors, smem.inverse.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)
        results = warpgroup_mma_wait(1, deps=[results, rounded])[0] * decays
        later = smem.decays.index(3 * stage + 1).load(by_token)[None, :]
        solution = warpgroup_mma_wait(0, deps=[solution, errors])[0]

        read, written = _operand(solution.to(dtype), _BY_TOKEN), _operand((solution * later).to(dtype), _STATE)
        results = warpgroup_mma(read, smem.scores.index(stage).permute((1, 0)), results, is_async=True)
        pending = warpgroup_mma(written, keys, state, is_async=True)
        staged = smem.out.index(CONSUMER)
        staged.permute((1, 0)).store((warpgroup_mma_wait(1, deps=[results, read])[0] * scale).to(dtype))
        pointers = _tile(head_at(out, first, work.head) + column, out[1], _COLUMNS)
        gl.store(pointers, staged.load(_COPY), _is_real(first, work.end))
        state = warpgroup_mma_wait(0, deps=[pending, written])[0]
        barrier()  # Every warp has finished with the stage.
        consumer_release(smem.k, stage)
        if checkpoints is not None:
            if kept >= 0:
                gl.store(_cells(states, kept, work.head, column), state)
    gl.store(_cells(states, work.slot, work.head, column), state)


@gluon.jit
def _operand(x: gl.tensor, sums: gl.constexpr) -> gl.tensor:
    """As the left operand of a product in that layout."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, sums, 2), assert_trivial=True)


@gluon.jit
def _cells(states: gl.tuple, slot: gl.tensor, head: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Of a consumer's part of a state, transposed. Its rows are dense."""
    own, feature = gl.arange(0, _COLUMNS, gl.SliceLayout(1, _STATE)), gl.arange(0, _DIM, gl.SliceLayout(0, _STATE))
    # Only bits 1 and 2 of a feature differ between threads. The rest then needs no register.
    firsts = head_at(states, slot, head) + column + own[:, None] + (feature[None, :] & 6) * _DIM
    return firsts + (feature[None, :] & ~6) * _DIM
