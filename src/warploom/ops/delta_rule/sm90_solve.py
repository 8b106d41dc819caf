"""`triton.solve` on Hopper. One warp takes a chunk, in blocks of 16 x 16 that stay in its registers.

Value heads that share a key head share `q @ k.T` and `k @ k.T` too, so a warp may take two of them. It skips the blocks
above the diagonal. `mma.sync` takes both operands of `x @ y.T` as a product leaves them, so every product has that
form, and a block that is needed both ways round is computed both ways.

A block's tokens are taken in an order that makes a thread's four columns neighbours. The scratch holds each chunk's
blocks one after another, with rows in that order, so that a warp's store is one run of memory.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mma_v2

from warploom.ops.delta_rule import call as calls
from warploom.ops.delta_rule.select import RECURRENT_TOKENS, SM90_DIM
from warploom.ops.delta_rule.triton.common import (
    CHUNK,
    SEARCHED,
    count_chunks,
    find_chunk,
    head_at,
    locate,
    running_sums,
    strided,
)
from warploom.ops.delta_rule.triton.solve import Solved
from warploom.primitives.gpu.arithmetic import LOG2_E, load_wide
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel
from warploom.runtime.renames import async_load, barrier

BLOCK = gl.constexpr(16)
_BLOCKS, _WARPS, _DIM = gl.constexpr(calls.CHUNK // BLOCK.value), gl.constexpr(4), gl.constexpr(SM90_DIM)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [_WARPS.value, 1, 1], [1, 16, 8]))  # Of [warps, rows, columns].
_FEATURES = gl.constexpr(gl.DotOperandLayout(0, _MMA.value, 8))
_STORED = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [_WARPS.value, 1, 1], [2, 1, 0]))
_COPY = gl.constexpr(gl.BlockedLayout([1, 1, 8], [1, 2, 16], [_WARPS.value, 1, 1], [2, 1, 0]))
_TOKENS = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [_WARPS.value, 1], [1, 0]))
_EVERY_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [_WARPS.value], [0]))
TRIANGLE = gl.constexpr(_BLOCKS.value * (_BLOCKS.value + 1) // 2 * BLOCK.value**2)  # The values of a stored matrix.


class Heads(NamedTuple):
    total: int  # Value heads.
    group: int  # Value heads for each key head.
    together: int  # Of those, in a warp.


class Work(NamedTuple):
    chunk: Any
    first: Any  # Token.
    count: Any  # Of tokens.
    head: Any  # The first of the first warp.


def solve(call: calls.Rule, together: int) -> Solved:
    """Its tensors are `[chunks, heads, ...]`."""
    (tokens, heads), group = call.g.shape, call.g.shape[1] // call.q.shape[1]
    chunks = count_chunks(call.sequences, tokens)
    inverse, scores = (call.q.new_empty((chunks, heads, TRIANGLE.value)) for _ in range(2))
    solved = Solved(inverse, scores, call.q.new_empty((chunks, heads, calls.CHUNK), dtype=torch.float32))
    _sm90_delta_solve(
        (chunks * triton.cdiv(heads, _WARPS.value * together),), *map(strided, (call.q, call.k, call.g, call.beta)),
        solved, call.sequences, SHORT=RECURRENT_TOKENS, SHAPE=Heads(heads, group, together), num_warps=_WARPS.value
    )
    return solved


@gpu_kernel("g", "beta", "sequences", language=gluon)
def _sm90_delta_solve(
    q: gl.tuple, k: gl.tuple, g: gl.tuple, beta: gl.tuple, solved: gl.tuple, sequences: gl.tuple, SHORT: gl.constexpr,
    SHAPE: gl.constexpr
) -> None:
    TOGETHER: gl.constexpr = SHAPE.together
    PROGRAMS: gl.constexpr = (SHAPE.total + _WARPS * TOGETHER - 1) // (_WARPS * TOGETHER)  # Of a chunk.
    chunk, head = gl.program_id(0) // PROGRAMS, gl.program_id(0) % PROGRAMS * _WARPS * TOGETHER
    pdl_sync()
    row, offset = find_chunk(sequences, chunk, gl.arange(0, SEARCHED, _EVERY_WARP))
    start, end = locate(sequences, row)[1:3]
    first = start + offset
    work = Work(chunk, first, gl.minimum(end - first, CHUNK).to(gl.int32), head)
    if (end - start > SHORT) & (work.count > 0):
        keys = [_stage_block(k, work, block, SHAPE) for block in (0, 1, 2, 3)]
        following = gl.load(_block(q, work, _BLOCKS - 1, _FEATURES, SHAPE))
        async_copy.commit_group()
        gates = _load_gates(g, beta, solved, work, SHAPE)
        async_copy.wait_group(0)
        barrier()
        i, j = _square()
        below: gl.tuple = ()  # The blocks of -A, by rows and heads. The last row is first.
        for down in gl.static_range(_BLOCKS - 1, -1, -1):
            queries, own_keys = following, keys[down].load(_FEATURES)
            if down > 0:
                following = gl.load(_block(q, work, down - 1, _FEATURES, SHAPE))
            blocks: gl.tuple = ()
            for across in gl.static_range(down + 1):
                others = keys[across].load(_FEATURES)
                scores, overlaps = _times_transposed(queries, others, 8), _times_transposed(own_keys, others, 8)
                for own in gl.static_range(TOGETHER):
                    exponents = _gate(gates, 2 * own, down, 2) - _gate(gates, 2 * own, across, 1)
                    decays = gl.exp2(exponents if across < down else gl.where(j <= i, exponents, -float("inf")))
                    _store(solved.scores, scores * decays, work, own, down, across, SHAPE)
                    blocks += (_packed(overlaps * decays * -_gate(gates, 2 * own + 1, down, 2)),)
            below += (blocks,)
        for own in gl.static_range(TOGETHER):
            _invert([below[at] for at in (3, 2, 1, 0)], gates, solved, work, own, SHAPE)


@gluon.jit
def _packed(x: gl.tensor) -> gl.tensor:
    """In float16, here and now. The compiler would put that off, and spill."""
    return gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,f,f", [x], gl.float16, False, 2)


@gluon.jit
def _invert(
    below: gl.tuple, gates: gl.shared_memory_descriptor, solved: gl.tuple, work: Work, OWN: gl.constexpr,
    SHAPE: gl.constexpr
) -> None:
    """Forward substitution by blocks, a column at a time. `column` holds the transposes of those found so far."""
    diagonal = [_invert_block(below[at][at * SHAPE.together + OWN]) for at in (0, 1, 2, 3)]
    for across in gl.static_range(_BLOCKS):
        rate = _gate(gates, 2 * OWN + 1, across, 1)
        column: gl.tuple = (diagonal[across][1],)
        _store(solved.inverse, diagonal[across][0] * rate, work, OWN, across, across, SHAPE)
        for down in gl.static_range(across + 1, _BLOCKS):
            known = _times_transposed(column[0], below[down][across * SHAPE.together + OWN], 2)
            for at in gl.static_range(1, len(column)):
                known = _times_transposed(column[at], below[down][(across + at) * SHAPE.together + OWN], 2, known)
            inverse, rounded = diagonal[down][0].to(gl.float16), known.to(gl.float16)
            _store(solved.inverse, _times_transposed(inverse, rounded, 2) * rate, work, OWN, down, across, SHAPE)
            column += (_times_transposed(rounded, inverse, 2).to(gl.float16),)


@gluon.jit
def _invert_block(below: gl.tensor) -> gl.tuple:
    """By doubling, as in `triton.solve`: a diagonal block's inverse, and its transpose in float16."""
    i, j = _square()
    identity = gl.zeros_like(below) + (i == j).to(gl.float16)
    blocks = gl.where((j < i) & (i ^ j == 1), below, identity)
    inverse, transpose = blocks.to(gl.float32), _times_transposed(identity, blocks, 2)
    for level in gl.static_range(1, 4):
        corners = gl.where((j < i) & ((i ^ j) >> level == 1), below, gl.zeros_like(below))
        blocks = inverse.to(gl.float16)
        inner = _times_transposed(transpose.to(gl.float16), corners, 2).to(gl.float16)
        inverse = _times_transposed(blocks, inner, 2, inverse)
        transpose = _times_transposed(inner, blocks, 2, transpose)
    return inverse, transpose.to(gl.float16)


@gluon.jit
def _times_transposed(x: gl.tensor, y: gl.tensor, WIDTH: gl.constexpr, sums: gl.tensor | None = None) -> gl.tensor:
    """`sums + x @ y.T`. A thread has `WIDTH` neighbouring values of each."""
    left = gl.convert_layout(x, gl.DotOperandLayout(0, _MMA, WIDTH), assert_trivial=True)
    right = gl.convert_layout(y.permute(0, 2, 1), gl.DotOperandLayout(1, _MMA, WIDTH), assert_trivial=True)
    return mma_v2(left, right, gl.zeros([_WARPS, BLOCK, BLOCK], gl.float32, _MMA) if sums is None else sums)


@gluon.jit
def _heads(work: Work, layout: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """Each warp's first. Spare warps repeat the last."""
    return gl.minimum(work.head + gl.arange(0, _WARPS, layout) * SHAPE.together, SHAPE.total - SHAPE.together)


@gluon.jit
def _axes(layout: gl.constexpr, COLUMNS: gl.constexpr) -> gl.tuple:
    """A block's rows and columns."""
    row = gl.arange(0, BLOCK, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    return row, gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@gluon.jit
def _token(place: gl.tensor) -> gl.tensor:
    return place % 8 // 2 * 4 + place // 8 * 2 + place % 2


@gluon.jit
def stored_at(row: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Where the scratch has a matrix's value, if its block is not above the diagonal."""
    down, place = row // BLOCK, row % BLOCK // 4 * 2 + row % 4 // 2 * 8 + row % 2
    return (down * (down + 1) // 2 * BLOCK + place) * BLOCK + (column // BLOCK * (BLOCK * BLOCK) + column % BLOCK)


@gluon.jit
def _square() -> gl.tuple:
    """The tokens of a block's rows and columns."""
    row, column = _axes(_MMA, BLOCK)
    return _token(row), _token(column)


@gluon.jit
def _block(x: gl.tuple, work: Work, AT: gl.constexpr, layout: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """Its addresses. Rows past the end repeat the last token, which changes no earlier row."""
    row, feature = _axes(layout, _DIM)
    head = _heads(work, gl.SliceLayout(1, gl.SliceLayout(2, layout)), SHAPE)[:, None][:, :, None]
    token = work.first + gl.minimum(AT * BLOCK + _token(row), work.count - 1)
    return head_at(x, token, head // SHAPE.group) + feature


@gluon.jit
def _stage_block(x: gl.tuple, work: Work, AT: gl.constexpr, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    layout: gl.constexpr = gl.SwizzledSharedLayout(32, 1, 2, [2, 1, 0])
    staged = gl.allocate_shared_memory(x[0].dtype.element_ty, [_WARPS, BLOCK, _DIM], layout)
    async_load(staged, _block(x, work, AT, _COPY, SHAPE))
    return staged


@gluon.jit
def _store(
    matrix: gl.tensor, block: gl.tensor, work: Work, OWN: gl.constexpr, DOWN: gl.constexpr, ACROSS: gl.constexpr,
    SHAPE: gl.constexpr
) -> None:
    rounded = block.to(matrix.dtype.element_ty).reshape([_WARPS, BLOCK, 2, 4, 2])
    rounded = rounded.permute(0, 1, 3, 2, 4).reshape([_WARPS, BLOCK, BLOCK])
    row, column = _axes(_STORED, BLOCK)
    head = _heads(work, gl.SliceLayout(1, gl.SliceLayout(2, _STORED)), SHAPE)[:, None][:, :, None]
    firsts = matrix + (work.chunk.to(gl.int64) * SHAPE.total + head) * TRIANGLE + row * BLOCK + column
    pointers = firsts + (OWN * TRIANGLE + (DOWN * (DOWN + 1) // 2 + ACROSS) * BLOCK * BLOCK)
    gl.store(pointers, gl.convert_layout(rounded, _STORED, assert_trivial=True))


@gluon.jit
def _load_gates(
    g: gl.tuple, beta: gl.tuple, solved: gl.tuple, work: Work, SHAPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """G in base 2 and beta for each of a warp's heads in turn, as `[warps, tokens]`. It also stores G.

    Past the end beta is 0, so that the inverse is 0 there, and G stays as it is.
    """
    first = _heads(work, gl.SliceLayout(1, _TOKENS), SHAPE)[:, None]
    step = gl.arange(0, CHUNK, gl.SliceLayout(0, _TOKENS))[None, :]
    token, is_real = work.first + step, step < work.count
    layout: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    gates = gl.allocate_shared_memory(gl.float32, [2 * SHAPE.together, _WARPS, CHUNK], layout)
    loaded: gl.tuple = ()
    for own in gl.static_range(gates.shape[0] // 2):
        loaded += [load_wide(x[0] + token * x[1] + first + own, is_real) for x in (g, beta)]
    for at in gl.static_range(len(loaded)):
        values = loaded[at]
        if at % 2 == 0:
            sums = running_sums(values, 1)
            gl.store(solved.sums + (work.chunk.to(gl.int64) * SHAPE.total + first + at // 2) * CHUNK + step, sums)
            values = sums * LOG2_E
        by_place = values.reshape([_WARPS, _BLOCKS, 4, 2, 2]).permute(0, 1, 3, 2, 4)
        gates.index(at).store(by_place.reshape([_WARPS, CHUNK]))
    return gates


@gluon.jit
def _gate(gates: gl.shared_memory_descriptor, WHICH: gl.constexpr, AT: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """For a block's tokens, the same all along `AXIS`."""
    return gl.expand_dims(gates.index(WHICH).slice(AT * BLOCK, BLOCK, 1).load(gl.SliceLayout(AXIS, _MMA)), AXIS)
