"""Captures a step once and replays it with no Python between its kernels, on either device."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

from warploom.runtime.backends import backend

Result = TypeVar("Result")

_capturing = threading.Lock()  # torch captures one graph at a time in a process.


class Graph(Generic[Result]):
    """A CUDA graph of `step`, or on the CPU a recording of its kernels.

    Making one runs `step`, so running it twice must do no harm. A replay reads the same input
    tensors, and writes the tensors that `step` returned. On the CPU, `step` may use Warploom's
    operators, views and `torch.empty`, and nothing else.
    """

    def __init__(self, step: Callable[[], Result], device: torch.device) -> None:
        self._replay: Callable[[], None]
        if device.type == "cuda":
            step()  # Compiling and loading kernels is not allowed during a capture.
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(
                graph, stream=torch.cuda.Stream(device), capture_error_mode="thread_local"
            )
            with _capturing, torch.cuda.device(device), capture:
                self._result = step()
            self._replay = graph.replay
        else:
            from warploom.runtime.cpu.kernel import record  # Imports Numba.

            with backend("cpu"), record() as recording:
                self._result = step()
            self._replay = recording.replay

    def replay(self) -> Result:
        self._replay()
        return self._result
