"""`triton.solve` on Hopper. One warp takes a chunk of one head, in blocks of 16 x 16 that never leave its registers.

It skips the blocks above the diagonal, and leaves them unwritten. `mma.sync` takes both operands of `x @ y.T` as a
product leaves them, so every product has that form, and a block that is needed both ways round is computed both ways.

A block's tokens are taken in an order that makes a thread's four columns neighbours, so that stores fill whole sectors.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mma_v2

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
from warploom.ops.delta_rule.triton.solve import Solved, allocate
from warploom.primitives.gpu.arithmetic import LOG2_E, load_wide
from warploom.primitives.gpu.pdl import pdl_sync, prefetch
from warploom.runtime.gpu_kernel import gpu_kernel

BLOCK = gl.constexpr(16)
_BLOCKS, _WARPS, _DIM = gl.constexpr(calls.CHUNK // BLOCK.value), gl.constexpr(4), gl.constexpr(SM90_DIM)
_MMA = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [_WARPS.value, 1, 1], [1, 16, 8]))  # Of [heads, rows, columns].
_FEATURES = gl.constexpr(gl.DotOperandLayout(0, _MMA.value, 8))
_STORED = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [_WARPS.value, 1, 1], [2, 1, 0]))
_TOKENS = gl.constexpr(gl.BlockedLayout([1, 2], [1, 32], [_WARPS.value, 1], [1, 0]))
_EVERY_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [_WARPS.value], [0]))


def solve(call: calls.Rule) -> Solved:
    (tokens, heads), solved = call.g.shape, allocate(call)
    _sm90_delta_solve(
        (count_chunks(call.sequences, tokens) * triton.cdiv(heads, _WARPS.value),),
        *map(strided, (call.q, call.k, call.g, call.beta)), solved, call.sequences, SHORT=RECURRENT_TOKENS, HEADS=heads,
        GROUP=heads // call.q.shape[1], num_warps=_WARPS.value
    )
    return solved


@gpu_kernel("g", "beta", "sequences", language=gluon)
def _sm90_delta_solve(
    q: gl.tuple, k: gl.tuple, g: gl.tuple, beta: gl.tuple, solved: gl.tuple, sequences: gl.tuple, SHORT: gl.constexpr,
    HEADS: gl.constexpr, GROUP: gl.constexpr
) -> None:
    pdl_sync()
    row, offset = find_chunk(sequences, gl.program_id(0) // gl.cdiv(HEADS, _WARPS), gl.arange(0, SEARCHED, _EVERY_WARP))
    start, end = locate(sequences, row)[1:3]
    first = start + offset
    count = gl.minimum(end - first, CHUNK).to(gl.int32)
    if (end - start > SHORT) & (count > 0):
        keys = [_load_block(k, first, count, block, HEADS, GROUP) for block in (0, 1, 2, 3)]
        _prefetch(q, first, count, HEADS, GROUP)
        gates = _load_gates(g, beta, solved, first, count, HEADS)
        i, j = _square()
        below: gl.tuple = ()  # The blocks of -A, by rows. Each row frees a block of keys, so the last comes first.
        for down in gl.static_range(_BLOCKS - 1, -1, -1):
            queries = _load_block(q, first, count, down, HEADS, GROUP)
            sums, rate = _gate(gates, 0, down, 2), _gate(gates, 1, down, 2)
            blocks: gl.tuple = ()
            for across in gl.static_range(down + 1):
                exponents = sums - _gate(gates, 0, across, 1)
                decays = gl.exp2(exponents if across < down else gl.where(j <= i, exponents, -float("inf")))
                _store(
                    solved.scores,
                    _times_transposed(queries, keys[across], 8) * decays, first, count, down, across, HEADS
                )
                blocks += ((_times_transposed(keys[down], keys[across], 8) * decays * -rate).to(gl.float16),)
            below += (blocks,)
        _invert([below[at] for at in (3, 2, 1, 0)], gates, solved, first, count, HEADS)


@gluon.jit
def _invert(
    below: gl.tuple, gates: gl.shared_memory_descriptor, solved: gl.tuple, first: gl.tensor, count: gl.tensor,
    HEADS: gl.constexpr
) -> None:
    """Forward substitution by blocks, a column at a time. `column` holds the transposes of those found so far."""
    diagonal = [_invert_block(below[at][at]) for at in (0, 1, 2, 3)]
    for across in gl.static_range(_BLOCKS):
        rate = _gate(gates, 1, across, 1)
        column: gl.tuple = (diagonal[across][1],)
        _store(solved.inverse, diagonal[across][0] * rate, first, count, across, across, HEADS)
        for down in gl.static_range(across + 1, _BLOCKS):
            known = _times_transposed(column[0], below[down][across], 2)
            for at in gl.static_range(1, len(column)):
                known = _times_transposed(column[at], below[down][across + at], 2, known)
            own, rounded = diagonal[down][0].to(gl.float16), known.to(gl.float16)
            _store(solved.inverse, _times_transposed(own, rounded, 2) * rate, first, count, down, across, HEADS)
            column += (_times_transposed(rounded, own, 2).to(gl.float16),)


@gluon.jit
def _invert_block(below: gl.tensor) -> gl.tuple:
    """By doubling, as in `triton.solve`: a diagonal block's inverse, and its transpose in float16."""
    i, j = _square()
    identity = gl.zeros_like(below) + (i == j).to(gl.float16)
    blocks = gl.where((j < i) & (i ^ j == 1), below, identity)
    inverse, transpose = blocks.to(gl.float32), _times_transposed(identity, blocks, 2)
    for level in gl.static_range(1, 4):
        corners, blocks = gl.where((j < i) & ((i ^ j) >> level == 1), below,
                                   gl.zeros_like(below)), inverse.to(gl.float16)
        inner = _times_transposed(transpose.to(gl.float16), corners, 2).to(gl.float16)
        inverse, transpose = _times_transposed(blocks, inner, 2,
                                               inverse), _times_transposed(inner, blocks, 2, transpose)
    return inverse, transpose.to(gl.float16)


@gluon.jit
def _times_transposed(x: gl.tensor, y: gl.tensor, WIDTH: gl.constexpr, sums: gl.tensor | None = None) -> gl.tensor:
    """`sums + x @ y.T`. A thread has `WIDTH` neighbouring values of each."""
    left = gl.convert_layout(x, gl.DotOperandLayout(0, _MMA, WIDTH), assert_trivial=True)
    right = gl.convert_layout(y.permute(0, 2, 1), gl.DotOperandLayout(1, _MMA, WIDTH), assert_trivial=True)
    return mma_v2(left, right, gl.zeros([_WARPS, BLOCK, BLOCK], gl.float32, _MMA) if sums is None else sums)


@gluon.jit
def _heads(layout: gl.constexpr, HEADS: gl.constexpr) -> gl.tensor:
    """Each warp's. Spare warps repeat the last."""
    return gl.minimum(gl.program_id(0) % gl.cdiv(HEADS, _WARPS) * _WARPS + gl.arange(0, _WARPS, layout), HEADS - 1)


@gluon.jit
def _axes(layout: gl.constexpr, COLUMNS: gl.constexpr, HEADS: gl.constexpr) -> gl.tuple:
    """A block's heads, its rows' tokens, and its columns."""
    head = _heads(gl.SliceLayout(1, gl.SliceLayout(2, layout)), HEADS)[:, None][:, :, None]
    row = gl.arange(0, BLOCK, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    return head, _token(row), gl.arange(0, COLUMNS, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]


@gluon.jit
def _token(place: gl.tensor) -> gl.tensor:
    return place % 8 // 2 * 4 + place // 8 * 2 + place % 2


@gluon.jit
def _square() -> gl.tuple:
    """The tokens of a block's rows and columns."""
    _, row, column = _axes(_MMA, BLOCK, 1)
    return row, _token(column)


@gluon.jit
def _load_block(
    x: gl.tuple, first: gl.tensor, count: gl.tensor, AT: gl.constexpr, HEADS: gl.constexpr, GROUP: gl.constexpr
) -> gl.tensor:
    """Rows past the end repeat the last token, which changes no earlier row."""
    head, row, feature = _axes(_FEATURES, _DIM, HEADS)
    return gl.load(head_at(x, first + gl.minimum(AT * BLOCK + row, count - 1), head // GROUP) + feature)


@gluon.jit
def _prefetch(x: gl.tuple, first: gl.tensor, count: gl.tensor, HEADS: gl.constexpr, GROUP: gl.constexpr) -> None:
    head, line = _heads(gl.SliceLayout(1, _TOKENS), HEADS), gl.arange(0, 2 * CHUNK, gl.SliceLayout(0, _TOKENS))[None, :]
    prefetch(head_at(x, first + line // 2, head[:, None] // GROUP) + line % 2 * (_DIM // 2), line // 2 < count)


@gluon.jit
def _store(
    matrix: gl.tensor, block: gl.tensor, first: gl.tensor, count: gl.tensor, DOWN: gl.constexpr, ACROSS: gl.constexpr,
    HEADS: gl.constexpr
) -> None:
    rounded = block.to(matrix.dtype.element_ty).reshape([_WARPS, BLOCK, 2, 4, 2])
    rounded = rounded.permute(0, 1, 3, 2, 4).reshape([_WARPS, BLOCK, BLOCK])
    head, row, column = _axes(_STORED, BLOCK, HEADS)
    pointers = matrix + ((first + row) * HEADS + head) * CHUNK + column + BLOCK * (DOWN * HEADS * CHUNK + ACROSS)
    gl.store(pointers, gl.convert_layout(rounded, _STORED, assert_trivial=True), DOWN * BLOCK + row < count)


@gluon.jit
def _load_gates(
    g: gl.tuple, beta: gl.tuple, solved: gl.tuple, first: gl.tensor, count: gl.tensor, HEADS: gl.constexpr
) -> gl.shared_memory_descriptor:
    """G in base 2, and beta: `[2, heads, tokens]`. It also stores G."""
    head, step = _heads(gl.SliceLayout(1, _TOKENS), HEADS)[:, None], gl.arange(0, CHUNK,
                                                                               gl.SliceLayout(0, _TOKENS))[None, :]
    token, is_real = first + step, step < count
    rates = load_wide(beta[0] + token * beta[1] + head, is_real)
    sums = running_sums(load_wide(g[0] + token * g[1] + head, is_real), 1)
    gl.store(solved.sums + token * HEADS + head, sums, is_real)
    gates = gl.allocate_shared_memory(gl.float32, [2, _WARPS, CHUNK], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    both = sums * LOG2_E, rates
    for which in gl.static_range(2):
        by_place = both[which].reshape([_WARPS, _BLOCKS, 4, 2, 2]).permute(0, 1, 3, 2, 4)
        gates.index(which).store(by_place.reshape([_WARPS, CHUNK]))
    return gates


@gluon.jit
def _gate(gates: gl.shared_memory_descriptor, WHICH: gl.constexpr, AT: gl.constexpr, AXIS: gl.constexpr) -> gl.tensor:
    """For a block's tokens, the same all along `AXIS`."""
    return gl.expand_dims(gates.index(WHICH).slice(AT * BLOCK, BLOCK, 1).load(gl.SliceLayout(AXIS, _MMA)), AXIS)
