"""The time that memory alone takes: a kernel that reads two tensors once, and does nothing else."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def _read(a, b, words, flag, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    both = tl.load(a + at, at < words, other=0) ^ tl.load(b + at, at < words, other=0)
    tl.store(flag, 1, tl.sum(both) == 0x5EEDBEEF)  # Keeps the loads, and almost never stores.


def read(a, b):
    """`a` and `b` are contiguous, and of one size."""
    a, b = (x.view(torch.int32) for x in (a, b))
    _read[(triton.cdiv(a.numel(), BLOCK),)](a, b, a.numel(), a.new_empty(1), BLOCK, num_warps=8)
