"""Which of the delta rule's GPU kernels run, and their tile sizes, from shapes and the device alone.

Those for heads of 128 were timed on an H200. The others follow from counts of registers and programs.
"""

from typing import NamedTuple

from torch import Tensor

from warploom.ops.delta_rule.call import CHUNK, Rule
from warploom.primitives.integers import next_power_of_2
from warploom.runtime.device import Gpu

# Sequences of at most so many tokens run a token at a time, and longer ones in chunks.
RECURRENT_TOKENS = 4
_SOLVED_AT_ONCE = 8 * CHUNK  # Tokens of one head, on an SM.
SM90_DIM = 128  # Of the heads that the Gluon kernels take.


class Tiles(NamedTuple):
    """A program's share of a state's columns, or of the tokens."""

    block: int
    warps: int
    stages: int = 1


CONV = Tiles(8, warps=4)  # Of runs of tokens. There must be as many runs as taps, and a run must be as long.
GATED_NORM = Tiles(16, warps=4)  # Of heads.
SOLVE_WARPS = 4
SM90_DECODE = Tiles(SM90_DIM, warps=8), Tiles(SM90_DIM, warps=8, stages=2), Tiles(SM90_DIM, warps=4, stages=2)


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


def sm90_decode_tiles(requests: int, heads: int, device: Gpu) -> Tiles:
    """For one request, for a few waves of programs, and for many. Four warps take longer over a head, but do less."""
    return SM90_DECODE[0 if requests == 1 else 1 if requests * heads <= 6 * device.multiprocessors else 2]


def sm90_decode_programs(tiles: Tiles) -> int:
    """That an SM holds."""
    return 3 if tiles.warps == 4 else 2


def has_many_heads(heads: int, device: Gpu) -> bool:
    """Whether a step's heads, over all requests, about fill the device uncut."""
    return 2 * heads > device.multiprocessors


def has_sm90_states(state: Tensor) -> bool:
    is_aligned = state.data_ptr() % 16 == state.stride(0) % 16 == state.stride(1) % 16 == 0
    return is_aligned and state.shape[2:] == (SM90_DIM, SM90_DIM) and state.stride(2) == SM90_DIM


def scan_tiles(key_dim: int, value_dim: int, device: Gpu) -> Tiles:
    """64 columns are the height of a `wgmma`. Two stages take 105 KiB."""
    if key_dim > 128:
        return Tiles(16, warps=8)
    return Tiles(min(64, padded(value_dim)), warps=4, stages=2 if device.capability in (90, 100) else 1)


class Sm90Chunks(NamedTuple):
    together: int  # Value heads that a warp of `sm90_solve` takes. With one, few chunks are done sooner.
    consumers: int  # Of a program of `sm90_scan`. With one, a head takes two SMs.


def sm90_chunks(call: Rule, device: Gpu) -> list[Sm90Chunks]:
    """All that such calls may need, with this one's first. None if the chunks must run in Triton."""
    is_aligned = all(
        x.data_ptr() % 16 == 0 and x.stride(0) % 16 == x.stride(1) % 16 == 0 for x in (call.q, call.k, call.v)
    )
    if not is_aligned or not has_sm90_states(call.state):
        return []
    (tokens, heads), most = call.g.shape, 2 - call.g.shape[1] // call.q.shape[1] % 2
    is_one_wave = tokens * heads <= _SOLVED_AT_ONCE * device.multiprocessors
    chosen = Sm90Chunks(1 if is_one_wave else most, 2 if has_many_heads(call.batch * heads, device) else 1)
    return [chosen, Sm90Chunks(1, 1), Sm90Chunks(most, 2)]
