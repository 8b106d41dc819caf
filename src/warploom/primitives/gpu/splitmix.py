"""SplitMix64 in a Triton kernel, on uint64."""

import triton
import triton.language as tl

from warploom.primitives import splitmix

GOLDEN = tl.constexpr(splitmix.GOLDEN % 2**64)
_MIX_1, _MIX_2 = tl.constexpr(splitmix.MIX_1 % 2**64), tl.constexpr(splitmix.MIX_2 % 2**64)


@triton.jit
def mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 30)) * _MIX_1
    z = (z ^ (z >> 27)) * _MIX_2
    return z ^ (z >> 31)
