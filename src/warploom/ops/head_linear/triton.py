"""`head_linear` in Triton. A program takes a tile of one head's result, and all of K, which is short."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import dot, store_narrow
from warploom.primitives.gpu.pdl import pdl_launch_dependents, pdl_wait, prefetch
from warploom.runtime.gpu_kernel import dtypes_of, gpu_kernel, run_config

# Tokens, columns, K and warps. Few tokens take narrow tiles, so that many SMs read the weights.
_FEW_TOKENS, _MANY_TOKENS = (16, 64, 128, 4), (64, 128, 64, 4)
_PREFETCHED_K = tl.constexpr(128)


def head_linear(x: Tensor, weight: Tensor, transposed: bool, out: Tensor) -> None:
    (tokens, heads, size_k), size_n = x.shape, out.shape[2]
    strides = (weight if transposed else weight.mT).stride()

    def launch(tile: tuple[int, int, int, int]) -> None:
        rows, columns, depth, warps = tile
        _head_linear(
            (triton.cdiv(tokens, rows) * triton.cdiv(size_n, columns), heads), x, x.stride(), weight, strides, out,
            out.stride(), tokens, N=size_n, K=size_k, BLOCK_M=rows, BLOCK_N=columns, BLOCK_K=depth * 2 // x.itemsize,
            TRANSPOSED=transposed, num_warps=warps, num_stages=3
        )

    key = __name__, x.device, dtypes_of(x), weight.shape[1:], transposed
    run_config(launch, _FEW_TOKENS if tokens <= 32 else _MANY_TOKENS, (_FEW_TOKENS, _MANY_TOKENS), key)


@gpu_kernel("tokens")
def _head_linear(
    x: tl.tensor, x_strides: tl.tuple, weight: tl.tensor, weight_strides: tl.tuple, out: tl.tensor,
    out_strides: tl.tuple, tokens: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, TRANSPOSED: tl.constexpr
) -> None:
    head, blocks = tl.program_id(1).to(tl.int64), tl.cdiv(N, BLOCK_N)
    token = (tl.program_id(0) // blocks * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % blocks * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    x += token * x_strides[0] + head * x_strides[1]
    weight += head * weight_strides[0]
    pdl_launch_dependents()
    _prefetch_tile(weight, weight_strides, tl.program_id(0) % blocks * BLOCK_N, N, K, BLOCK_N, TRANSPOSED)
    pdl_wait()

    weight += column * weight_strides[2]
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, K, BLOCK_K):
        at = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + at[None, :], (token < tokens) & (at[None, :] < K), other=0.0)
        b = tl.load(weight + at[:, None] * weight_strides[1], (at[:, None] < K) & (column < N), other=0.0)
        acc = dot(a, b, acc)
    store_narrow(out + token * out_strides[0] + head * out_strides[1] + column, acc, (token < tokens) & (column < N))


@triton.jit
def _prefetch_tile(
    weight: tl.tensor, strides: tl.tuple, first: tl.tensor, N: tl.constexpr, K: tl.constexpr, BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr
) -> None:
    """Every 64 bytes of a program's weights. The kernels ahead leave memory idle."""
    APART: tl.constexpr = 512 // weight.dtype.element_ty.primitive_bitwidth
    for start in range(0, K, _PREFETCHED_K):
        if TRANSPOSED:
            k, column = tl.arange(0, _PREFETCHED_K), tl.arange(0, BLOCK_N // APART) * APART
        else:
            k, column = tl.arange(0, _PREFETCHED_K // APART) * APART, tl.arange(0, BLOCK_N)
        k, column = start + k[:, None], first + column[None, :]
        prefetch(weight + k * strides[1] + column * strides[2], (k < K) & (column < N))
