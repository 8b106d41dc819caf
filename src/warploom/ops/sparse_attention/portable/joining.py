"""Joins the parts of cut windows, in their order."""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.sparse_attention.portable import tuning
from warploom.ops.sparse_attention.portable.building import CUT_FIELDS, ROWS, WINDOW_ROWS
from warploom.ops.sparse_attention.portable.windows import Windows
from warploom.primitives.gpu.arithmetic import store_narrow
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel, run_schedule


def scratch_for(out: Tensor, windows: Windows) -> Tensor:
    """Room for the parts of `out`."""
    if not windows.parts:
        return _no_scratch(out.device)
    return out.new_empty(windows.parts * ROWS * math.prod(out.shape[1:]), dtype=torch.float32)


@functools.cache
def _no_scratch(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def join(
    windows: Windows, parts: Tensor, out: Tensor, part_logs: Tensor | None = None,
    logs: Tensor | None = None,
) -> None:  # fmt: skip
    """Adds the parts, or with logs takes their mean, weighted by their softmax sums."""
    nodes, heads, dim = out.shape

    def launch(count: int) -> None:
        if count:
            _join(
                (count * heads, ROWS // tuning.JOIN_ROWS), windows.cuts, parts, out, part_logs,
                logs, nodes, heads, DIM=dim, BLOCK_D=triton.next_power_of_2(dim),
                BLOCK_ROWS=tuning.JOIN_ROWS, BLOCK_PARTS=tuning.JOIN_PIECES,
                num_warps=tuning.JOIN_WARPS,
            )  # fmt: skip

    key = (__name__, out.device, dim, out.dtype, logs is None)
    run_schedule(launch, windows.num_cuts, (1,), key)


@gpu_kernel("cuts", "part_logs", "logs", "nodes", "heads")
def _join(
    cuts: tl.tensor, parts: tl.tensor, out: tl.tensor, part_logs: tl.tensor | None,
    logs: tl.tensor | None, nodes: tl.tensor, heads: tl.tensor, DIM: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one head of a few rows. Its tiles are rows by parts by features."""
    entry, head = cuts + tl.program_id(0) // heads * CUT_FIELDS, tl.program_id(0) % heads
    lane = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    feature = tl.arange(0, BLOCK_D)[None, None, :]
    pdl_sync()

    window, first, count = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if count == 0:
        return
    node = window.to(tl.int64) * WINDOW_ROWS + lane
    top = tl.full([BLOCK_ROWS, 1, 1], -3e38, tl.float32)
    mass = tl.full([BLOCK_ROWS, 1, 1], 0.0, tl.float32)
    sums = tl.full([BLOCK_ROWS, 1, BLOCK_D], 0.0, tl.float32)
    for step in range(0, count, BLOCK_PARTS):
        part = step + tl.arange(0, BLOCK_PARTS)[None, :, None]
        at = ((first + part).to(tl.int64) * WINDOW_ROWS + lane) * heads + head
        is_there = (part < count) & (node < nodes)
        results = tl.load(parts + at * DIM + feature, is_there & (feature < DIM), other=0.0)
        if logs is not None:
            log = tl.load(part_logs + at, is_there, other=-float("inf"))
            new_top = tl.maximum(top, tl.max(log, 1, keep_dims=True))
            weights, decay = tl.exp2(log - new_top), tl.exp2(top - new_top)
            top, mass = new_top, mass * decay + tl.sum(weights, 1, keep_dims=True)
            sums, results = sums * decay, results * weights
        sums += tl.sum(results, 1, keep_dims=True)
    if logs is not None:
        sums /= mass
        tl.store(logs + node * heads + head, top + tl.log2(mass), node < nodes)
    store_narrow(
        out + (node * heads + head) * DIM + feature, sums, (node < nodes) & (feature < DIM)
    )
