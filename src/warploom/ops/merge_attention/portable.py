"""`merge_attention` in Triton. A program takes a few rows, each one head of one token."""

import triton
import triton.language as tl
from torch import Tensor

from warploom.primitives.gpu.arithmetic import load_wide, store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_BLOCK_ROWS = 8


def run(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, out: Tensor, lse: Tensor
) -> None:
    tokens, heads, head_dim = out.shape
    _merge_halves(
        (triton.cdiv(tokens * heads, _BLOCK_ROWS),), out_a, out_a.stride(), lse_a, lse_a.stride(0),
        out_b, out_b.stride(), lse_b, lse_b.stride(0), out, lse, tokens, HEADS=heads,
        HEAD_DIM=head_dim, BLOCK_ROWS=_BLOCK_ROWS, BLOCK_DIM=triton.next_power_of_2(head_dim),
    )  # fmt: skip


@gpu_kernel("lse_a", "lse_a_stride", "lse_b", "lse_b_stride", "tokens")
def _merge_halves(
    out_a: tl.tensor, a_strides: tl.tuple, lse_a: tl.tensor, lse_a_stride: tl.tensor,
    out_b: tl.tensor, b_strides: tl.tuple, lse_b: tl.tensor, lse_b_stride: tl.tensor,
    out: tl.tensor, lse: tl.tensor, tokens: tl.tensor, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_DIM: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS))[:, None]
    token, head, feature = row // HEADS, row % HEADS, tl.arange(0, BLOCK_DIM)[None, :]
    is_row = token < tokens
    inside = is_row & (feature < HEAD_DIM)
    pdl_sync()

    log_a = load_wide(lse_a + token * lse_a_stride + head, is_row)
    log_b = load_wide(lse_b + token * lse_b_stride + head, is_row)
    a = load_wide(out_a + token * a_strides[0] + head * a_strides[1] + feature, inside)
    b = load_wide(out_b + token * b_strides[0] + head * b_strides[1] + feature, inside)

    top = tl.maximum(log_a, log_b)
    weight_a, weight_b = tl.exp(log_a - top), tl.exp(log_b - top)
    total = weight_a + weight_b  # NaN if both halves are empty, and then never used.
    has_a, has_b = log_a != float("-inf"), log_b != float("-inf")
    a = tl.where(has_a, a * (weight_a / total), 0.0)
    b = tl.where(has_b, b * (weight_b / total), 0.0)
    store_narrow(out + row * HEAD_DIM + feature, a + b, inside)
    tl.store(lse + row, tl.where(has_a | has_b, top + tl.log(total), top), is_row)
