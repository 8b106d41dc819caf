"""Ctrl-C while Numba compiles.

LLVM calls back into Python, and its objects have finalisers. Python drops a KeyboardInterrupt in either, and leaves
their work half done. So the signal waits for the start of Numba's next pass.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import event


class _HeldSignal(event.Listener):
    def __init__(self, handler: Callable[..., object]) -> None:
        self._handler = handler
        self._held: tuple | None = None

    def hold(self, *arguments: Any) -> None:
        self._held = arguments

    def deliver(self) -> None:
        if self._held and _on_main_thread():  # A listener hears every thread's passes.
            arguments, self._held = self._held, None
            self._handler(*arguments)

    def on_start(self, _event: Any) -> None:
        self.deliver()

    def on_end(self, _event: Any) -> None:
        pass


@contextlib.contextmanager
def interrupts_between_passes() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not (callable(handler) and _on_main_thread()):  # Then no signal runs Python here.
        yield
        return
    held = _HeldSignal(handler)
    signal.signal(signal.SIGINT, held.hold)
    try:
        with event.install_listener("numba:run_pass", held):
            yield
    finally:
        signal.signal(signal.SIGINT, handler)
        held.deliver()


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
