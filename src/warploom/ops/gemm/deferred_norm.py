"""An RMSNorm between two GEMMs, with no launch of its own.

The first GEMM adds its result to the residual stream. Its epilogue also writes the new stream times the norm's weights,
and each row's sum of squares for every `NORM_PART` columns. The second GEMM multiplies those weighted rows, and its
epilogue divides each row by its RMS. No atomics are used, so a result is the same in every run.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.gemm.call import NORM_PART, Gemm
from warploom.primitives.gpu.layouts import View

_PART = gl.constexpr(NORM_PART)
_PARTS_A_TURN = gl.constexpr(64)
_BY_PARTS = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [4, 1], [1, 0]))
BY_ROWS = gl.constexpr(gl.SliceLayout(1, _BY_PARTS.value))


class Norms(NamedTuple):
    """`Gemm`'s fields of these names. Each tensor may be None."""

    squares: Any
    eps: Any
    next_norm: Any
    next_x: Any
    next_squares: Any
    next_scale: Any


def arguments(call: Gemm) -> Norms:
    squares, next_x, next_squares = (
        None if rows is None else View(rows, (rows.stride(0),))
        for rows in (call.squares, call.next_x, call.next_squares)
    )
    return Norms(squares, call.eps, call.next_norm, next_x, next_squares, call.next_scale)


@gluon.jit
def inverse_rms(norms: Norms, rows: gl.tensor, size_k: gl.tensor) -> gl.tensor:
    """Of these rows, in the layout `BY_ROWS`."""
    stride, parts = norms.squares.strides[0], gl.cdiv(size_k, _PART)
    total = gl.zeros(rows.shape, gl.float32, BY_ROWS)
    for start in range(0, stride, _PARTS_A_TURN):
        part = start + gl.arange(0, _PARTS_A_TURN, gl.SliceLayout(0, _BY_PARTS))[None, :]
        squares = gl.load(norms.squares.pointer + rows[:, None] * stride + part, part < stride)  # Whole vectors.
        total += gl.sum(gl.where(part < parts, squares, 0.0), 1)
    return gl.rsqrt(total / size_k + norms.eps)


@gluon.jit
def start_next(
    norms: Norms, stream: gl.tensor, gains: gl.tensor, row: gl.tensor, is_row: gl.tensor, first: gl.tensor,
    width: gl.tensor
) -> None:
    """`stream` is [rows, columns from `first` on], and `gains` has those columns of the norm's weights."""
    PARTS: gl.constexpr = stream.shape[1] // _PART
    column = first + gl.arange(0, stream.shape[1], gl.SliceLayout(0, stream.type.layout))[None, :]
    values = gl.where(column < width, stream.to(gl.float32) * norms.next_scale, 0.0)
    weighted = (values * gains).to(stream.dtype)
    gl.store(norms.next_x.pointer + row * norms.next_x.strides[0] + column, weighted, is_row & (column < width))
    for part in gl.static_range(PARTS):
        own = values if PARTS == 1 else gl.where((column - first) // _PART == part, values, 0.0)
        at = norms.next_squares.pointer + row * norms.next_squares.strides[0] + first // _PART + part
        gl.store(at, gl.sum(own * own, 1, keep_dims=True), is_row & (first + part * _PART < width))
