"""`InputBuffers` as two kernels that read and write the host's pinned memory themselves.

Between two steps, the two copies and four operators that they replace took 30 us of an H200.
"""

import itertools
import weakref

import torch
import triton.language as tl
from torch import Tensor

from warploom.engine import input_buffers
from warploom.engine.batch import Inputs, Step
from warploom.ops.sample import NO_TOKEN
from warploom.primitives.gpu.pdl import pdl_sync
from warploom.runtime.gpu_kernel import gpu_kernel

_NO_TOKEN, _BLOCK = tl.constexpr(NO_TOKEN), tl.constexpr(256)
_HOST_BUFFERS = 4  # Tokens are read one step late at most.


class _HostBuffer:
    """One step's memory on the host. In Triton's interpreter, nothing is under way."""
    def __init__(self, words: Tensor, rows: int) -> None:
        both = torch.zeros(len(words) + 3 * rows, dtype=torch.int64, pin_memory=words.is_cuda)
        self.words, self.tokens, self.report = both.split([len(words), rows, 2 * rows])
        self.array, self.done = self.words.numpy(), torch.cuda.Event() if words.is_cuda else None

    def wait(self) -> None:
        if self.done is not None:
            self.done.synchronize()


class MappedInputBuffers(input_buffers.InputBuffers):
    def __init__(self, words: Tensor, logits: Tensor, seen: Tensor) -> None:
        super().__init__(words, logits, seen)
        buffers = [_HostBuffer(words, len(logits)) for _ in range(_HOST_BUFFERS)]
        self._turns, self._buffer = itertools.cycle(buffers), buffers[0]
        for buffer in buffers:  # torch knows nothing of these kernels, and would lend their memory.
            weakref.finalize(self, buffer.wait).atexit = False

    def open(self, step: Step, inputs: Inputs, drawn: Tensor) -> None:
        self._buffer = buffer = next(self._turns)
        buffer.wait()
        count, sources = len(step.words), inputs.sources.storage_offset()
        buffer.array[:count] = step.words
        _read_words((-(-count // _BLOCK.value),), self._words, buffer.words, count, drawn, sources, step.fed)

    def take_tokens(self, step: Step, inputs: Inputs, drawn: Tensor) -> Tensor:
        rows, logits, seen = step.shape.draws, self._logits, self._seen
        _write_tokens(
            (-(-rows // _BLOCK.value),), drawn, rows, logits, logits.stride(0), inputs.request_slots, seen,
            seen.stride(0), self._buffer.tokens
        )
        return self._buffer.tokens[:rows]

    def report(self, rows: int) -> Tensor:
        return self._buffer.report[:2 * rows].view(rows, 2)

    def close(self) -> torch.cuda.Event | None:
        if self._buffer.done is not None:
            self._buffer.done.record()
        return self._buffer.done


@gpu_kernel("count", "drawn", "sources", "fed")
def _read_words(
    words: tl.tensor, host: tl.tensor, count: tl.tensor, drawn: tl.tensor, sources: tl.tensor, fed: tl.tensor
) -> None:
    """The words start with the ids."""
    at = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    # No kernel writes these, so their long way overlaps the end of the step before.
    given = tl.load(host + at + tl.where(at < fed, sources, 0), at < count, volatile=True)
    pdl_sync(LAUNCH_EARLY=False)
    token = tl.maximum(tl.load(drawn + given, at < fed), 0)
    tl.store(words + at, tl.where(at < fed, token, given), at < count)


@gpu_kernel("drawn", "rows", "logits_stride", "request_slots", "host")
def _write_tokens(
    drawn: tl.tensor, rows: tl.tensor, logits: tl.tensor, logits_stride: tl.tensor, request_slots: tl.tensor,
    seen: tl.tensor, seen_stride: tl.tensor, host: tl.tensor
) -> None:
    """Rows without a penalty share one line of `seen`, which changes nothing for them."""
    row = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    pdl_sync()
    token, slot = tl.load(drawn + row, row < rows), tl.load(request_slots + row, row < rows)
    has_token = (row < rows) & (token != _NO_TOKEN)
    logit = tl.load(logits + row * logits_stride + token, has_token, other=0.0)
    tl.store(seen + slot * seen_stride + token, True, has_token)
    tl.store(host + row, tl.where(logit == float("inf"), _NO_TOKEN, token), row < rows)
