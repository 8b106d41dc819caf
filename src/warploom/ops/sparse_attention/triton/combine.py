"""Combines the parts of cut windows, in their order."""

import functools
import math

import torch
import triton.language as tl
from torch import Tensor

from warploom.ops.sparse_attention.triton import tuning
from warploom.ops.sparse_attention.triton.preprocess import CUT_FIELDS, ROWS, WINDOW_ROWS
from warploom.ops.sparse_attention.triton.windows import Windows
from warploom.primitives.gpu.arithmetic import store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.softmax import online_softmax
from warploom.primitives.integers import next_power_of_2
from warploom.runtime.gpu_kernel import gpu_kernel, run_config


def scratch_for(out: Tensor, windows: Windows) -> Tensor:
    """Room for the parts of `out`."""
    if not windows.partials:
        return _no_scratch(out.device)
    return out.new_empty(windows.partials * ROWS * math.prod(out.shape[1:]), dtype=torch.float32)


@functools.cache
def _no_scratch(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def combine(
    windows: Windows, partials: Tensor, out: Tensor, partial_lse: Tensor | None = None, lse: Tensor | None = None
) -> None:
    """Adds the parts, or with LSEs takes their mean, weighted by their softmax sums."""
    nodes, heads, dim = out.shape
    form = (heads, dim, out.dtype, lse is None)

    def launch(count: int) -> None:
        if count:
            _combine_windows(
                (count * heads, ROWS // tuning.COMBINE_ROWS), windows.cuts, partials, out, partial_lse, lse, nodes,
                heads, DIM=dim, BLOCK_D=next_power_of_2(dim), BLOCK_ROWS=tuning.COMBINE_ROWS,
                BLOCK_PARTS=tuning.COMBINE_PIECES, num_warps=tuning.COMBINE_WARPS,
                signature=None if out.data_ptr() % 16 else form
            )

    run_config(launch, windows.num_cuts, (1,), (__name__, out.get_device(), form[1:]))


@gpu_kernel("cuts", "partial_lse", "lse", "nodes", "heads")
def _combine_windows(
    cuts: tl.tensor, partials: tl.tensor, out: tl.tensor, partial_lse: tl.tensor | None, lse: tl.tensor | None,
    nodes: tl.tensor, heads: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr
) -> None:
    """A program takes one head of a few rows. Its tiles are rows by parts by features."""
    entry, head = cuts + tl.program_id(0) // heads * CUT_FIELDS, tl.program_id(0) % heads
    lane = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    feature = tl.arange(0, BLOCK_D)[None, None, :]
    pdl_sync()

    window, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if count == 0:
        return
    node = window.to(tl.int64) * WINDOW_ROWS + lane
    row_max = tl.full([BLOCK_ROWS, 1, 1], -3e38, tl.float32)
    row_sum = tl.full([BLOCK_ROWS, 1, 1], 0.0, tl.float32)
    acc = tl.full([BLOCK_ROWS, 1, BLOCK_D], 0.0, tl.float32)
    for step in range(0, count, BLOCK_PARTS):
        part = step + tl.arange(0, BLOCK_PARTS)[None, :, None]
        at = ((first + part).to(tl.int64) * WINDOW_ROWS + lane) * heads + head
        is_there = (part < count) & (node < nodes)
        results = tl.load(partials + at * DIM + feature, is_there & (feature < DIM), other=0.0)
        if lse is not None:
            log = tl.load(partial_lse + at, is_there, other=-float("inf"))
            weights, rescale, row_max, row_sum = online_softmax(log, row_max, row_sum)
            acc, results = acc * rescale, results * weights
        acc += tl.sum(results, 1, keep_dims=True)
    if lse is not None:
        acc /= row_sum
        tl.store(lse + node * heads + head, row_max + tl.log2(row_sum), node < nodes)
    store_narrow(out + (node * heads + head) * DIM + feature, acc, (node < nodes) & (feature < DIM))
