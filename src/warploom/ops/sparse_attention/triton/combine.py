"""Combines the parts of cut windows, in their order."""

import functools
from collections.abc import Hashable

import torch
import triton
import triton.language as tl
from torch import Tensor

from warploom.ops.sparse_attention.triton import tiles, tuning
from warploom.ops.sparse_attention.triton.preprocess import CUT_FIELDS, ROWS, WINDOW_ROWS
from warploom.ops.sparse_attention.triton.windows import Windows
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.primitives.gpu.softmax import online_softmax
from warploom.primitives.integers import next_power_of_2
from warploom.runtime.gpu_kernel import gpu_kernel, run_config


def scratch_for(windows: Windows, width: int, like: Tensor) -> Tensor:
    """Room for the parts of a result whose rows are this wide."""
    if not windows.partials:
        return _no_scratch(like.device)
    return like.new_empty(windows.partials * ROWS * width, dtype=torch.float32)


@functools.cache
def _no_scratch(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.float32, device=device)


def combine(
    sides: tuple[Windows, Windows], shape: tuple[int, int], results: tuple[Tensor, ...],
    lses: tuple[Tensor, Tensor] | None, copy: tuple | None, signature: Hashable
) -> None:
    """Adds the parts, or with LSEs takes their mean, weighted by their softmax sums.

    `results` and `lses` hold each result's scratch and then its output. The first result is of the first side, and any
    others of the second. The third may have a head dim of its own. `copy` is of the first, as `store_result` takes it.
    """
    (rows, columns), first, last = sides, results[1], results[-1]
    (_, heads, dim), last_dim = first.shape, last.shape[2]

    def launch(count: int) -> None:
        if not count:
            return
        tables = (
            (rows.cuts, rows.num_cuts, shape[0], rows.slots), (columns.cuts, columns.num_cuts, shape[1], columns.slots)
        )
        signed = signature and (signature, len(rows.slots), len(columns.slots))
        _combine_windows(
            (count * heads, ROWS // tuning.COMBINE_ROWS, len(results) // 2), results, *tables, lses, copy, heads,
            DIM=dim, LAST_DIM=last_dim, BLOCK_D=next_power_of_2(max(dim, last_dim)), BLOCK_ROWS=tuning.COMBINE_ROWS,
            BLOCK_PARTS=tuning.COMBINE_PIECES, num_warps=tuning.COMBINE_WARPS, signature=signed
        )

    if count := max(rows.num_cuts, columns.num_cuts):
        launch(count)
    else:
        forms = (len(results), len(rows.slots), len(columns.slots), copy and (len(copy), copy[0].dtype))
        run_config(launch, 0, (1,), (__name__, first.device, dim, last_dim, first.dtype, forms))


@gpu_kernel("rows", "columns", "lses", "heads")
def _combine_windows(
    results: tl.tuple, rows: tl.tuple, columns: tl.tuple, lses: tl.tuple | None, copy: tl.tuple | None,
    heads: tl.tensor, DIM: tl.constexpr, LAST_DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr,
    BLOCK_PARTS: tl.constexpr
) -> None:
    """A program takes one head of a few rows of one result."""
    pdl_sync()

    if tl.program_id(2) == 0:
        _combine_rows(results[0], results[1], rows, lses, copy, heads, DIM, BLOCK_D, BLOCK_ROWS, BLOCK_PARTS)
    if len(results) > 2:
        if tl.program_id(2) == 1:
            _combine_rows(results[2], results[3], columns, None, None, heads, DIM, BLOCK_D, BLOCK_ROWS, BLOCK_PARTS)
    if len(results) > 4:
        if tl.program_id(2) == 2:
            _combine_rows(
                results[4], results[5], columns, None, None, heads, LAST_DIM, BLOCK_D, BLOCK_ROWS, BLOCK_PARTS
            )


@triton.jit
def _combine_rows(
    partials: tl.tensor, out: tl.tensor, table: tl.tuple, lses: tl.tuple | None, copy: tl.tuple | None,
    heads: tl.tensor, DIM: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_PARTS: tl.constexpr
) -> None:
    """Its tiles are rows by parts by features. `table` holds a side's cuts, their and its nodes' number, its slots."""
    cut, head, nodes = tl.program_id(0) // heads, tl.program_id(0) % heads, table[2]
    lane = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None, None]
    feature = tl.arange(0, BLOCK_D)[None, None, :]
    entry = table[0] + cut * CUT_FIELDS
    count = tl.load(entry + 2, cut < table[1], other=0)
    if count > 0:
        node, first = tiles.nodes_at(table[3], tl.load(entry).to(tl.int64) * WINDOW_ROWS + lane), tl.load(entry + 1)
        row_max = tl.full([BLOCK_ROWS, 1, 1], -3e38, tl.float32)
        row_sum = tl.full([BLOCK_ROWS, 1, 1], 0.0, tl.float32)
        acc = tl.full([BLOCK_ROWS, 1, BLOCK_D], 0.0, tl.float32)
        for step in range(0, count, BLOCK_PARTS):
            part = step + tl.arange(0, BLOCK_PARTS)[None, :, None]
            at = ((first + part).to(tl.int64) * WINDOW_ROWS + lane) * heads + head
            is_there = (part < count) & (node < nodes)
            results = tl.load(partials + at * DIM + feature, is_there & (feature < DIM), other=0.0)
            if lses is not None:
                log = tl.load(lses[0] + at, is_there, other=-float("inf"))
                weights, rescale, row_max, row_sum = online_softmax(log, row_max, row_sum)
                acc, results = acc * rescale, results * weights
            acc += tl.sum(results, 1, keep_dims=True)
        if lses is not None:
            acc /= row_sum
            tl.store(lses[1] + node * heads + head, row_max + tl.log2(row_sum), node < nodes)
        is_stored = (node < nodes) & (feature < DIM)
        tiles.store_result(acc, (out,), node, heads, head, feature, is_stored, DIM)
        if copy is not None:
            tiles.store_result(acc, copy, node, heads, head, feature, is_stored, DIM)
