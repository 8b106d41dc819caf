"""`merge_attention` on the CPU. A unit is a token."""

import math

from torch import Tensor

from warploom.primitives.cpu.rows import Strides
from warploom.primitives.cpu.vector import LANES, load_until, splat, store_until
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def run(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    tokens, heads, head_dim = out.shape
    _merge_halves(
        tokens, 2 * heads * head_dim, out_a, out_a.stride(), lse_a, lse_a.stride(0),
        out_b, out_b.stride(), lse_b, lse_b.stride(0), out, lse, heads, head_dim,
    )  # fmt: skip


@CpuKernel
def _merge_halves(
    first: int, last: int, out_a: Pointer, a_strides: Strides, lse_a: Pointer, lse_a_stride: int,
    out_b: Pointer, b_strides: Strides, lse_b: Pointer, lse_b_stride: int,
    out: Pointer, lse: Pointer, heads: int, head_dim: int,
) -> None:  # fmt: skip
    for token in range(first, last):
        for head in range(heads):
            a = out_a + (token * a_strides[0] + head * a_strides[1])
            b = out_b + (token * b_strides[0] + head * b_strides[1])
            log_a, log_b = lse_a[token * lse_a_stride + head], lse_b[token * lse_b_stride + head]
            has_a, has_b = log_a != -math.inf, log_b != -math.inf
            top = log_b if log_a < log_b or not has_a else log_a
            weight_a, weight_b = math.exp(log_a - top), math.exp(log_b - top)
            total, row = weight_a + weight_b, token * heads + head
            lse[row] = top + math.log(total) if has_a or has_b else top
            for at in range(0, head_dim, LANES):
                merged = splat(0.0)
                if has_a:
                    merged += load_until(a, at, head_dim) * (weight_a / total)
                if has_b:
                    merged += load_until(b, at, head_dim) * (weight_b / total)
                store_until(out + row * head_dim, at, head_dim, merged)
