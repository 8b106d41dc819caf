"""Every setting that changes only the speed of the Triton kernels.

They are read in each call, or when a mask is laid out, so a sweep may assign to them.
"""

from typing import NamedTuple


class Tile(NamedTuple):
    columns: int  # Of a window, in one step.
    warps: int
    stages: int


# By the bytes of a head: a call takes the first entry that holds its own. Each has the fewest warps
# that leave ptxas little or nothing to spill, and fits the 99 KiB of shared memory of sm_86.
FORWARD = {256: Tile(32, 1, 3), 512: Tile(32, 2, 3)}
# For float32 results, which training also asks for.
WIDE_FORWARD = {128: Tile(32, 1, 3), 512: Tile(32, 2, 3), 1024: Tile(16, 8, 2)}
ROW_GRADIENTS = {
    128: Tile(32, 1, 3), 256: Tile(32, 2, 3), 512: Tile(32, 4, 3), 1024: Tile(16, 8, 2),
}  # fmt: skip
COLUMN_GRADIENTS = dict(ROW_GRADIENTS)

# A longer window is cut into pieces of this many columns.
PIECE_COLUMNS = 512
# Pieces grow where a graph could need more cuts than this, which bounds their scratch memory.
MAX_CUTS = 4096
# Pieces start in the order of their lengths, counted in units of `LENGTH_UNIT` columns. Equals
# keep their order, in which neighbours tend to share columns.
LONGEST_FIRST = True
LENGTH_UNIT = 32

# A program that joins pieces takes this many rows of a window, and this many pieces a step.
JOIN_ROWS = 4
JOIN_PIECES = 8
JOIN_WARPS = 4

# A program that lays out a window takes this many edges a step.
COMPACT_EDGES = 512
COMPACT_WARPS = 4
