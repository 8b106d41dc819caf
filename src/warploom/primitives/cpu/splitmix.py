"""SplitMix64 in a CPU kernel, on int64."""

import numpy as np

from warploom.primitives.splitmix import MIX_1, MIX_2
from warploom.runtime.cpu.compiler import cpu_function


@cpu_function
def mix(z: int) -> int:
    z = (z ^ shift_right(z, 30)) * MIX_1
    z = (z ^ shift_right(z, 27)) * MIX_2
    return z ^ shift_right(z, 31)


@cpu_function
def shift_right(z: int, bits: int) -> np.int64:
    """As if z were unsigned."""
    return np.int64(np.uint64(z) >> np.uint64(bits))
