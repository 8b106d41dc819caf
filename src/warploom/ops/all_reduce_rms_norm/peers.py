"""The memory through which ranks add their rows up. Each has a buffer that all others write."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from warploom.runtime import compat
from warploom.runtime.collectives import all_reduce
from warploom.runtime.device import resolve_device
from warploom.runtime.errors import InputError, RankError

# Each row has a cache line of int64 words. The first two count arrivals, in even and odd rounds.
WORDS, ROUND, FAILED = 16, 2, 3

# A row stays in registers, and the programs of all rows are resident at once.
_MAX_RANKS, _MAX_ROWS, _MAX_WIDTH = 8, 128, 16384
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class PeerBuffers:
    """What lets `all_reduce_rms_norm` run as one kernel. Calls that share one must not overlap.

    `connect` makes one. The constructor takes memory that is mapped already: for each rank, `size` bytes of zeros.
    """
    def __init__(
        self, buffers: Sequence[Tensor], rank: int, width: int, dtype: torch.dtype, rows: int = 64,
        timeout: float = 300.0, group: ProcessGroup | None = None
    ) -> None:
        size, split = self.size(len(buffers), width, dtype, rows), 8 * WORDS * rows
        _check_range("rank", rank, 0, len(buffers) - 1)
        _check_range("timeout", timeout, 0.001, 10**6)
        if any(buffer.shape != (size,) or buffer.dtype != torch.uint8 for buffer in buffers):
            raise InputError(f"buffers: expected uint8 tensors of shape [{size}]")
        self.rank, self.width, self.dtype, self.rows = rank, width, dtype, rows
        self.group, self.device = group, buffers[rank].device
        self.patience_ms = math.ceil(1000 * timeout)
        self.words = [buffer[:split].view(torch.int64).view(rows, WORDS) for buffer in buffers]
        self.slots = [buffer[split:].view(dtype) for buffer in buffers]  # [rows, 2, ranks, width]
        self._mapping: object = None

    @staticmethod
    def size(ranks: int, width: int, dtype: torch.dtype, rows: int = 64) -> int:
        """The bytes of one rank's buffer."""
        _check_range("ranks", ranks, 1, _MAX_RANKS)
        _check_range("width", width, 1, _MAX_WIDTH)
        _check_range("rows", rows, 1, _MAX_ROWS)
        if dtype not in _DTYPES:
            raise InputError(f"dtype: expected {' or '.join(map(str, _DTYPES))}, got {dtype}")
        return rows * (8 * WORDS + 2 * ranks * width * dtype.itemsize)

    @classmethod
    def connect(
        cls, group: ProcessGroup, width: int, dtype: torch.dtype, device: torch.device | str, rows: int = 64,
        timeout: float = 300.0
    ) -> "PeerBuffers | None":
        """Every rank calls this. All get None unless all can map each other's GPU memory."""
        size, device = cls.size(group.size(), width, dtype, rows), resolve_device(device)
        if device.type != "cuda":
            return None
        symmetric, peers = compat.symmetric_memory(), None
        with torch.cuda.device(device), torch.inference_mode(False):
            try:
                own = symmetric.empty(size, dtype=torch.uint8, device=device).zero_()
                handle = symmetric.rendezvous(own, group)
                buffers = [handle.get_buffer(r, (size,), torch.uint8) for r in range(group.size())]
                buffers[group.rank()] = own
                peers = cls(buffers, group.rank(), width, dtype, rows, timeout, group)
                peers._mapping = handle
            except RuntimeError as error:  # Other hosts, no peer access, two ranks on one GPU.
                warnings.warn(f"the ranks cannot map each other's memory: {error}", stacklevel=2)
            # Also keeps any rank from writing a buffer that its owner has yet to clear.
            all_reduce(refusals := torch.tensor([float(peers is None)], device=device), group)
            return None if refusals.item() else peers

    def check(self) -> None:
        """Waits for the device, and raises if a kernel has given up on a rank."""
        if self.words[self.rank][:, FAILED].any():
            seconds = self.patience_ms / 1000
            raise RankError(f"a rank did not reach all_reduce_rms_norm within {seconds:g} s")


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{name}: expected a number from {low:,} to {high:,}, got {value!r}")
