"""`head_linear` on the CPU. A unit is four tokens of one head, which share each load of a weight."""

from torch import Tensor

from warploom.primitives.cpu.rows import Strides, read_row
from warploom.primitives.cpu.vector import LANES, fma, load, load_until, splat, store_until, totals
from warploom.primitives.integers import cdiv
from warploom.runtime.checks import MAX_KEY_DIM
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer, stack_floats

_QUAD = 4
_QUAD_SIZE = _QUAD * MAX_KEY_DIM


def head_linear(x: Tensor, weight: Tensor, transposed: bool, out: Tensor) -> None:
    (tokens, heads, size_k), size_n = x.shape, out.shape[2]
    quads = cdiv(tokens, _QUAD)
    _head_linear(
        heads * quads, size_k * size_n, x, x.stride(), weight, weight.stride(), transposed, out, out.stride(), tokens,
        quads, size_n, size_k
    )


@CpuKernel
def _head_linear(
    first: int, last: int, x: Pointer, x_strides: Strides, weight: Pointer, weight_strides: Strides, transposed: bool,
    out: Pointer, out_strides: Strides, tokens: int, quads: int, size_n: int, size_k: int
) -> None:
    x0 = stack_floats(_QUAD_SIZE)
    x1, x2, x3 = x0 + MAX_KEY_DIM, x0 + 2 * MAX_KEY_DIM, x0 + 3 * MAX_KEY_DIM
    for unit in range(first, last):
        head, quad = divmod(unit, quads)
        top, matrix = quad * _QUAD, weight + head * weight_strides[0]
        more = min(_QUAD, tokens - top) - 1  # The last quad is filled up with copies of its last token.
        for row in range(_QUAD):
            read_row(
                x + ((top + min(row, more)) * x_strides[0] + head * x_strides[1]), size_k, 1.0, x0 + row * MAX_KEY_DIM
            )
        y0 = out + (top * out_strides[0] + head * out_strides[1])
        y1, y2, y3 = y0 + min(1, more) * out_strides[0], y0 + min(2, more) * out_strides[0], y0 + more * out_strides[0]
        for column in range(0, size_n, LANES if transposed else 1):
            s0 = s1 = s2 = s3 = splat(0.0)
            if transposed:
                for at in range(size_k):
                    ws = load_until(matrix + at * weight_strides[1], column, size_n)
                    s0, s1, s2, s3 = fma(x0[at], ws, s0), fma(x1[at], ws, s1), fma(x2[at], ws, s2), fma(x3[at], ws, s3)
                for y, sums in ((y0, s0), (y1, s1), (y2, s2), (y3, s3)):
                    store_until(y, column, size_n, sums)
            else:
                for at in range(0, size_k, LANES):
                    ws = load_until(matrix + column * weight_strides[1], at, size_k)
                    s0, s1 = fma(load(x0, at), ws, s0), fma(load(x1, at), ws, s1)
                    s2, s3 = fma(load(x2, at), ws, s2), fma(load(x3, at), ws, s3)
                y0[column], y1[column], y2[column], y3[column] = totals(s0, s1, s2, s3)
