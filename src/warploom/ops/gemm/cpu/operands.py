"""Where both CPU kernels find a group's rows, and the scales.

A kernel gets the scales of 4-bit weights as `group_scales`, and any other weight's scales as `w_scale`.
"""

import numpy as np

from warploom.quant.formats import BLOCK
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import Pointer

GEMV_MAX_ROWS = 4

Steps = tuple[int, ...]


@cpu_function
def rows_of(group: int, offsets: Pointer | None, counts: Pointer | None, rows: int) -> tuple[int, int]:
    """A group's first row, and how many it has."""
    if offsets is None:
        return 0, rows
    if counts is None:
        return offsets[group], offsets[group + 1] - offsets[group]
    return offsets[group], counts[group]


@cpu_function
def source_of(row: int, sources: Pointer | None) -> int:
    if sources is None:
        return row
    return sources[row]


@cpu_function
def row_scale(scale: Pointer | None, steps: Steps, row: int, k: int) -> np.float32:
    if scale is None:
        return np.float32(1)
    return scale[row * steps[0] + k // BLOCK * steps[1]]


@cpu_function
def weight_scale(scale: Pointer | None, steps: Steps, group: int, column: int, k: int) -> np.float32:
    if scale is None:
        return np.float32(1)
    return scale[group * steps[0] + (column >> steps[3]) * steps[1] + k // BLOCK * steps[2]]
