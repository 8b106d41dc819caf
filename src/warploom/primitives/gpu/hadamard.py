"""The fast Walsh-Hadamard transform of a tile's rows."""

import triton
import triton.language as tl


@triton.jit
def hadamard(x: tl.tensor) -> tl.tensor:
    """As the reference's, for float32 [rows, features]. A butterfly is a sum over an axis, which keeps the layout."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    x *= WIDTH**-0.5
    is_second = tl.arange(0, 2)[None, :, None] == 1
    for bit in tl.static_range(_log2(WIDTH)):
        pairs = x.reshape([ROWS * WIDTH >> bit + 1, 2, 1 << bit])
        x = (tl.sum(pairs, 1, keep_dims=True) - tl.where(is_second, 2 * pairs, 0.0)).reshape([ROWS, WIDTH])
    return x


@triton.constexpr_function
def _log2(value: int) -> int:
    return value.bit_length() - 1
