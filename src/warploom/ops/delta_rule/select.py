"""Which of the delta rule's GPU kernels run, and their tile sizes, from shapes and the device alone.

The Triton kernels' sizes follow from counts of registers and programs, and have not been tuned by timing.
"""

from typing import NamedTuple

from warploom.ops.delta_rule.call import Rule
from warploom.primitives.integers import next_power_of_2
from warploom.runtime.device import Gpu

# Sequences of at most so many tokens run a token at a time, and longer ones in chunks.
RECURRENT_TOKENS = 4
SM90_DIM = 128  # Of the heads that Hopper's chunked kernels take.


class Tiles(NamedTuple):
    """A program's share of a state's columns, or of the tokens."""

    block: int
    warps: int
    stages: int = 1


CONV = Tiles(16, warps=4)  # Its block divides a chunk, and holds the most taps.
GATED_NORM = Tiles(16, warps=4)  # Of heads.
SOLVE_WARPS = 4


def padded(dim: int) -> int:
    """A head's width in a tile. Tensor cores take no less than 16."""
    return max(next_power_of_2(dim), 16)


def recurrent_tiles(key_dim: int, value_dim: int, columns: int = 32) -> Tiles:
    """32 columns are one cache line of each row, and make 128 programs of one request's 32 heads of 128.

    A thread has one feature of q and k. With more threads than features, each would load and convolve many.
    """
    return Tiles(min(columns, padded(value_dim)), max(padded(key_dim) // 32, 1))


def decode_tiles(key_dim: int, value_dim: int) -> tuple[Tiles, Tiles]:
    """For few heads and for many. A program with all of a head's columns also applies the gated norm."""
    return recurrent_tiles(key_dim, value_dim), recurrent_tiles(key_dim, value_dim, columns=128)


def has_many_heads(heads: int, device: Gpu) -> bool:
    """Whether a step's heads, over all requests, about fill the device uncut."""
    return 2 * heads > device.multiprocessors


def scan_tiles(key_dim: int, value_dim: int, device: Gpu) -> Tiles:
    """64 columns are the height of a `wgmma`. Two stages take 105 KiB."""
    if key_dim > 128:
        return Tiles(16, warps=8)
    return Tiles(min(64, padded(value_dim)), warps=4, stages=2 if device.capability in (90, 100) else 1)


def sm90_consumers(call: Rule, device: Gpu) -> int:
    """Of a program of `sm90_scan`, or 0 if the chunks must run in Triton. With one, a head takes two SMs."""
    is_aligned = all(
        x.data_ptr() % 16 == 0 and x.stride(0) % 16 == x.stride(1) % 16 == 0 for x in (call.q, call.k, call.v)
    )
    if not is_aligned or call.state.shape[2:] != (SM90_DIM, SM90_DIM) or call.state.stride(2) != SM90_DIM:
        return 0
    return 2 if has_many_heads(call.batch * call.state.shape[1], device) else 1
