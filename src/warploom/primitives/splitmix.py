"""SplitMix64, the random numbers that every backend shares. This is its PyTorch form.

Output number n of the stream that starts at s is `mix(s + n * GOLDEN)`, so any of them can be computed alone.
"""

from torch import Tensor

# The increment and the multipliers, as signed 64-bit integers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64


def mix(z: Tensor) -> Tensor:
    z = (z ^ shift_right(z, 30)) * MIX_1
    z = (z ^ shift_right(z, 27)) * MIX_2
    return z ^ shift_right(z, 31)


def shift_right(z: Tensor, bits: int) -> Tensor:
    """As if z were unsigned."""
    return (z >> bits) & ((1 << (64 - bits)) - 1)
