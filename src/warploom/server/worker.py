"""The thread that runs steps, and how the event loop hears of their tokens."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue

from warploom.engine.core import EngineCore
from warploom.engine.request import Inbox, Request
from warploom.server.errors import ApiError, log

# Sending a chunk holds the interpreter for about 0.1 ms, and steps need it too. So a stream's tokens are gathered for
# this long for each open request. A first or last token never waits.
_PAUSE_EACH, _LONGEST_PAUSE = 0.001, 0.1
_FAILURES_OF_A_BROKEN_DEVICE = 3


class Worker:
    """Its methods are for the event loop's thread."""
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._inbox: Inbox = SimpleQueue()
        self._listeners: dict[Request, Callable[[], None]] = {}
        self._has_work, self._closing = threading.Event(), False
        self._failures = 0  # In a row.

    @property
    def is_healthy(self) -> bool:
        return self._failures < _FAILURES_OF_A_BROKEN_DEVICE

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._run, args=(loop,), name="steps", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._has_work.set()
            thread.join()

    @contextlib.contextmanager
    def serving(self, requests: list[Request], streams: bool, on_news: Callable[[], None]) -> Iterator[None]:
        """Leaving it cancels the requests."""
        try:
            for request in requests:
                self._listeners[request], request.streams = on_news, streams
                self._core.submit(request, self._inbox)
            self._has_work.set()
            yield
        finally:
            for request in requests:
                request.cancel()
                self._listeners.pop(request, None)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        held, due = set[Request](), 0.0
        while not self._closing:
            self._has_work.clear()
            is_busy, news = self._step(), set[Request]()
            while not self._inbox.empty() and (request := self._inbox.get()) is not None:
                is_first = len(request.tokens) == request.prompt_tokens + 1
                (news if is_first or request.done else held).add(request)
            if (now := time.monotonic()) >= due or not is_busy:
                news, held = news | held, set()
                due = now + min(_PAUSE_EACH * len(self._listeners), _LONGEST_PAUSE)
            if news:
                loop.call_soon_threadsafe(self._tell, news)
            if not (is_busy or self._closing):
                self._has_work.wait()

    def _step(self) -> bool:
        try:
            is_busy = self._core.step()
        except Exception as error:
            log.exception("A step failed")
            self._failures += 1
            self._core.fail_step(ApiError(500, f"the step failed: {type(error).__name__}"))
            return True
        if is_busy:
            self._failures = 0
        return is_busy

    def _tell(self, requests: set[Request]) -> None:
        for request in requests:
            if on_news := self._listeners.get(request):
                on_news()
