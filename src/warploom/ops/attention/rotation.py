"""On a GPU, attention over an int4 cache runs between two launches: one rotates its queries, and one its results.

The kernels between them multiply codes in float16, so rotated queries get a scale for each row that fits them to its
range. They stay in float32 where one rounding to float16 would show.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.attention.call import Call
from warploom.ops.attention.select import has_float32_queries
from warploom.primitives.gpu.arithmetic import load_wide, magnitude, scale_for, store_narrow
from warploom.primitives.gpu.hadamard import hadamard
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.quant.kv import as_words
from warploom.runtime.gpu_kernel import gpu_kernel

_VALUES = 256  # Of a program, which is one warp: 16 bytes a thread.
_LARGEST_QUERY = tl.constexpr(2.0**14)


def rotated_call(call: Call) -> Call:
    """With rotated queries, and float32 room for its result. `rotate` takes that to the caller's."""
    assert call.k_scale is not None
    assert call.v_scale is not None
    q = call.q.new_empty(call.q.shape, dtype=torch.float32 if has_float32_queries(call) else torch.float16)
    q_scale, out = (q.new_empty(shape, dtype=torch.float32) for shape in (q.shape[:-1], call.out.shape))
    rotate(call.q, q, q_scale)
    return call._replace(q=q, q_scale=q_scale, k_scale=as_words(call.k_scale), v_scale=as_words(call.v_scale), out=out)


def rotate(x: Tensor, out: Tensor, scale: Tensor | None = None) -> None:
    """Both are `[batch, length, heads, dim]`. `scale` is contiguous, and is written."""
    batch, length, heads, width = x.shape
    rows, block = batch * length * heads, max(_VALUES // width, 1)
    _rotate(
        (triton.cdiv(rows, block),), x, x.stride(), out, out.stride(), scale, rows, length, HEADS=heads, WIDTH=width,
        BLOCK=block, num_warps=1
    )


@gpu_kernel("rows", "length")
def _rotate(
    x: tl.tensor, x_strides: tl.tuple, out: tl.tensor, out_strides: tl.tuple, scale: tl.tensor | None, rows: tl.tensor,
    length: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    token, head, feature = (row // HEADS).to(tl.int32), row % HEADS, tl.arange(0, WIDTH)[None, :]
    item, token = (token // length).to(tl.int64), (token % length).to(tl.int64)
    x += item * x_strides[0] + token * x_strides[1] + head * x_strides[2]
    out += item * out_strides[0] + token * out_strides[1] + head * out_strides[2]
    pdl_sync()

    values = hadamard(load_wide(x + feature, row < rows))
    if scale is not None:
        own = scale_for(tl.max(magnitude(values), 1, keep_dims=True), _LARGEST_QUERY)
        tl.store(scale + row, own, row < rows)
        values /= own
    store_narrow(out + feature, values, row < rows)


@triton.jit
def in_pieces(queries: tl.tensor) -> tl.tuple:
    """Rotated queries as one or two float16 tiles that add up to them. Gluon calls it too."""
    high = queries.to(tl.float16)
    if queries.dtype == tl.float16:
        return (high,)
    else:
        return high, (queries - high.to(tl.float32)).to(tl.float16)
