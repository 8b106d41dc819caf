"""Ways to run a thread's operator calls other than the usual one: to compile them only, or to trace them."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

Value = TypeVar("Value")


class Tracer(Protocol):
    def operator(self, name: str, args: tuple) -> contextlib.AbstractContextManager[None]:
        """Stands round a backend's work."""

    def kernel(self, name: str) -> None:
        """Hears of each launch on a GPU."""


compiled_only: ContextVar[set[Any] | None] = ContextVar("compiled_only", default=None)  # Gathers the GPU kernels.
fixed_lengths = ContextVar("fixed_lengths", default=False)  # Whether kernels for other lengths would go unused.
verifying = ContextVar("verifying", default=False)  # Whether the rows of a call are those of drafts.
tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


@contextlib.contextmanager
def setting(mode: ContextVar[Value], value: Value) -> Iterator[Value]:
    token = mode.set(value)
    try:
        yield value
    finally:
        mode.reset(token)
