"""Captures a step once and replays it with no Python between its kernels, on either device."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import torch

from warploom.runtime import modes
from warploom.runtime.backends import backend

Result = TypeVar("Result")

_capturing = threading.Lock()  # torch captures one graph at a time in a process.
_program: ContextVar["_Program | None"] = ContextVar("program", default=None)


class Graph(Generic[Result]):
    """A CUDA graph of `step`, or on the CPU a recording of its kernels.

    Making one runs `step` once, which gives `first_result`. A replay reads the same input tensors, and writes those of
    `result`. On the CPU these are the same, and `step` may use Warploom's operators, views and `torch.empty`, and
    anything else only through `between_kernels`.

    On a GPU it can share the memory of the graph `beside`, and of all that share with that. They must replay one at a
    time, and each replay may overwrite the results of the others.
    """
    def __init__(self, step: Callable[[], Result], device: torch.device, beside: "Graph[Any] | None" = None) -> None:
        self._replay: Callable[[], None]
        if device.type == "cuda":
            self.first_result = step()  # Compiling and loading kernels is not allowed during a capture.
            self._graph = torch.cuda.CUDAGraph()
            # torch reuses a block only on the stream that it was allocated for.
            self._stream: Any = beside._stream if beside else torch.cuda.Stream(device)
            pool: Any = beside._graph.pool() if beside else None
            capture = torch.cuda.graph(self._graph, pool, self._stream, capture_error_mode="thread_local")
            with _capturing, _no_collection(), torch.cuda.device(device), capture:
                self.result = step()
            self._replay = self._graph.replay
        else:
            program = _Program()
            with backend("cpu"), program.recording():
                self.result = self.first_result = step()
            self._replay = program.replay

    def replay(self) -> Result:
        self._replay()
        return self.result


def between_kernels(work: Callable[[], object]) -> None:
    """Runs `work`, which launches none of our CPU kernels. A `Graph` repeats it in its place."""
    if modes.compiled_only.get() is None:
        work()
    if (program := _program.get()) is not None:
        program.add(work)


class _Program:
    """Recordings of CPU kernels, and the Python between them."""
    def __init__(self) -> None:
        self._parts: list[Callable[[], object]] = []
        self._open = contextlib.ExitStack()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with modes.setting(_program, self), self._open:
            self._record()
            yield

    def add(self, work: Callable[[], object]) -> None:
        self._open.close()
        self._parts.append(work)
        self._record()

    def replay(self) -> None:
        for part in self._parts:
            part()

    def _record(self) -> None:
        from warploom.runtime.cpu.kernel import record  # Imports Numba.

        self._parts.append(self._open.enter_context(record()).replay)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Garbage may hold another graph, and destroying that would spoil a capture."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
