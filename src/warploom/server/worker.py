"""The thread that runs steps, and how the event loop hears of their tokens."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator
from queue import SimpleQueue

from warploom.engine.core import EngineCore
from warploom.engine.request import Inbox, Request
from warploom.server.errors import ApiError, log

# A chunk takes the event loop some 50 us, half of it with the GIL, which steps need too. So a stream's tokens are
# gathered for this long for each open request.
_PAUSE_EACH, _LONGEST_PAUSE = 0.001, 0.016
_FAILURES_OF_A_BROKEN_DEVICE = 3


class News:
    """What one call has been told of its requests.

    It takes no later tokens, even if they come before its turn. So all calls have something after the next step, and
    their chunks keep their order and their gaps.
    """
    def __init__(self, requests: list[Request]) -> None:
        self.event = asyncio.Event()
        self.told = dict.fromkeys(requests, 0)  # Tokens, and one more for an error or for a prompt that is only scored.

    def note(self, request: Request) -> bool:
        """False if it has nothing new."""
        count = (request.error is not None or request.is_scored) + request.drawn
        if count == self.told[request]:
            return False
        self.told[request] = count
        self.event.set()
        return True


class Worker:
    """Its methods are for the event loop's thread.

    After each pause, every call is told of its new tokens. A request that has none by then tells of the next at once,
    as it does of its first and its last. So no gap is longer than both a pause and a step.
    """
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._inbox: Inbox = SimpleQueue()
        self._listeners: dict[Request, News] = {}
        self._has_work, self._closing = threading.Event(), False
        self._failures = 0  # In a row.
        self._timer: asyncio.TimerHandle | None = None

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
    def serving(self, requests: list[Request], streams: bool) -> Iterator[News]:
        """Leaving it cancels the requests."""
        news = News(requests)
        try:
            for request in requests:
                self._listeners[request], request.streams = news, streams
                self._core.submit(request, self._inbox)
            self._has_work.set()
            yield news
        finally:
            for request in requests:
                request.cancel()
                self._listeners.pop(request, None)

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._closing:
            self._has_work.clear()
            is_busy, requests = self._step(), list[Request]()
            while not self._inbox.empty() and (request := self._inbox.get()) is not None:
                request.tells_each_token = False
                requests.append(request)
            if requests:
                loop.call_soon_threadsafe(self._tell, requests)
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

    def _tell(self, requests: list[Request]) -> None:
        for request in requests:
            if news := self._listeners.get(request):
                news.note(request)
        self._pause()

    def _end_pause(self) -> None:
        self._timer = None
        for request, news in self._listeners.items():
            request.tells_each_token = True  # Before the look, or a token could come between the two.
            if news.note(request):
                request.tells_each_token = False
                self._pause()

    def _pause(self) -> None:
        if self._timer is None:
            seconds = min(_PAUSE_EACH * len(self._listeners), _LONGEST_PAUSE)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._end_pause)
