"""Every setting that changes only the speed of the Triton kernels.

They are read in each call, or when a mask is laid out, so a sweep may assign to them.
"""

from typing import NamedTuple

import torch

from warploom.ops.sparse_attention.call import Call


class Tile(NamedTuple):
    columns: int  # Of a window, in one step.
    warps: int
    stages: int
    registers: int | None = None  # The most that a thread may have.


class Product(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    # How tensor cores stand for float32. They read tf32 only along the depth, so other tiles are transposed first.
    # "bf16x6" is as exact, takes as long on them, and needs no transposes.
    precision: str = "tf32x3"


# By the bytes of a head: a call takes the first entry that holds its own. Those for 256 come from a sweep on an H200.
# All fit the 99 KiB of shared memory of sm_86.
FORWARD = {256: Tile(32, 1, 3), 512: Tile(32, 2, 3)}
# For float32 results, which training also asks for.
WIDE_FORWARD = {256: Tile(32, 1, 3), 512: Tile(32, 2, 3), 1024: Tile(16, 8, 2)}
COLUMN_GRADIENTS = {128: Tile(32, 1, 3), 256: Tile(32, 2, 3), 512: Tile(32, 4, 3), 1024: Tile(16, 8, 2)}
ROW_GRADIENTS = COLUMN_GRADIENTS | {256: Tile(32, 2, 3, 168)}
# For all three kernels with additive scores or edge features, by the head dim. They are chosen to spill few registers,
# and have not been timed.
BY_EDGE = {16: Tile(32, 1, 2), 32: Tile(32, 2, 2), 64: Tile(32, 4, 2), 128: Tile(16, 4, 2), 256: Tile(16, 8, 1)}
# The row-wise schedule: a step of one row, over as many heads as fill this many features.
ROW_WISE = Tile(4, 1, 1)
ROW_WISE_WIDTH = 128
# The most runs of edges whose sums make the gradient of the features' weight.
FEATURE_RUNS = 1024

# A long window is cut into even pieces. A small graph takes as long as its longest piece and the combine step after it,
# so their length follows the square root of the slots, within these bounds. A plain mask's are the longest, since a
# small graph then needs no combine step, which the host would have to launch.
PIECE_ROOTS = 0.63
MIN_PIECE_COLUMNS = 64
PIECE_COLUMNS = 512
# Pieces grow where a graph could need more cuts than this, which bounds their scratch memory.
MAX_CUTS = 4096
# Pieces start in the order of their lengths, which count in units of `LENGTH_UNIT` columns.
LONGEST_FIRST = True
LENGTH_UNIT = 32

# A program that combines pieces takes this many rows of a window, and this many pieces a step.
COMBINE_ROWS = 4
COMBINE_PIECES = 4
COMBINE_WARPS = 4

# Up to this many edges, rows and columns in all, launches cost more than the work in them. Such a mask gets its
# transpose and its numbering at once, from the same launches.
ALL_AT_ONCE = 2**21
# A program that lays out a window takes this many edges a step.
COMPACT_EDGES = 512
COMPACT_WARPS = 4
# A graph is sorted in chunks if it has few enough chunks, windows, and chunks times windows.
CHUNK_BITS, CHUNK_WARPS = 12, 16
CHUNK_COUNT_BITS = 9
MOST_CHUNKED_WINDOWS = 2**16
MOST_RUNS = 2**22
# That shares fewer slots in long windows. So where slots are shared, it also needs few edges, or few for each node.
FEW_EDGES = 2**16
LOW_DEGREE = 12
# A mask for reuse renumbers its nodes if that leaves less than this share of the slots.
RENUMBERED_SLOTS = 0.9

# A layer's own projections: rows, columns and depth of a step. Above this many products, cuBLAS runs them.
# On an H200, of four or five tiles each, these were the fastest at 20,000 nodes and within 5% of it at 120,000.
PROJECTION = Product(128, 64, 32, 4, 3)
PROJECTION_GRADIENTS = Product(64, 64, 32, 4, 3, "bf16x6")
MOST_PROJECTED = 2**34
# About this many programs sum a weight's gradient, each over a run of the nodes.
WEIGHT_PROGRAMS = 512


def is_row_wise(call: Call) -> bool:
    """For a layout with a slot for each edge, where a tile on tensor cores is a sixteenth full.

    In float32 such a tile takes three products. Edge features need tensor cores for their projection.
    """
    return call.q.dtype == torch.float32 and call.edge_attr is None
