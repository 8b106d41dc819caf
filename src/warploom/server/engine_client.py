"""The HTTP server's side of the engine: it sends requests to a `Worker`, and tells calls of their tokens."""

import asyncio
import contextlib
import functools
import itertools
import socket
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from queue import SimpleQueue

from warploom.engine.request import Inbox, Request
from warploom.server import messages
from warploom.server.errors import ApiError
from warploom.server.messages import AskForStatus, Cancel, Status, Stepped, Submit

# A chunk takes the event loop some 50 us. So a stream's tokens are gathered for this long for each open request.
_PAUSE_EACH, _LONGEST_PAUSE = 0.001, 0.016

Submissions = dict[int, tuple[Request, bytes]]  # By number, each with its message.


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


class EngineClient:
    """Its methods are for the event loop's thread, but for `pack`.

    After each pause, every call is told of its new tokens. A request that has none by then tells of the next at once,
    as it does of its first and its last. So no gap is longer than both a pause and a step.
    """
    def __init__(self, connection: socket.socket) -> None:
        self._connection, self._numbers = connection, itertools.count()
        self._inbox: Inbox = SimpleQueue()
        self._requests, self._listeners = dict[int, Request](), dict[Request, News]()
        self._questions = deque[asyncio.Future[Status]]()
        self._timer: asyncio.TimerHandle | None = None
        self._writer: asyncio.StreamWriter | None = None  # While the worker is there.
        self.is_healthy = True
        self.on_loss: Callable[[], None] = lambda: None

    @contextlib.asynccontextmanager
    async def connected(self) -> AsyncIterator[None]:
        """Leaving it ends the worker."""
        reader, writer = await asyncio.open_connection(sock=self._connection)
        self._writer, listening = writer, asyncio.create_task(self._listen(reader))
        try:
            yield
        finally:
            listening.cancel()
            self._writer = None
            writer.transport.abort()
            await asyncio.sleep(0)  # The socket closes in the loop's next turn.

    def pack(self, requests: list[Request], streams: bool) -> Submissions:
        """For `serving`. With long prompts this takes a while."""
        packed = {}
        for request, number in zip(requests, self._numbers, strict=False):
            request.streams = streams
            packed[number] = request, messages.encode(Submit(number, request))
        return packed

    @contextlib.contextmanager
    def serving(self, packed: Submissions) -> Iterator[News]:
        """Leaving it cancels the requests."""
        news = News([request for request, _ in packed.values()])
        self._send(b"".join(message for _, message in packed.values()))
        for number, (request, _) in packed.items():
            request.inbox, request.on_cancel = self._inbox, functools.partial(self._forget, number)
            self._requests[number], self._listeners[request] = request, news
        try:
            yield news
        finally:
            for number, (request, _) in packed.items():
                self._forget(number, request)
                del self._listeners[request]

    async def status(self) -> Status:
        self._send(messages.encode(AskForStatus()))
        self._questions.append(answer := asyncio.get_running_loop().create_future())
        return await asyncio.shield(answer)

    def _send(self, data: bytes) -> None:
        if self._writer is None:
            raise _lost()
        self._writer.write(data)

    def _forget(self, number: int, _request: Request) -> None:
        if self._requests.pop(number, None) and self._writer:
            self._send(messages.encode(Cancel(number)))

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                if isinstance(message := await messages.receive(reader), Status):
                    self._questions.popleft().set_result(message)
                else:
                    self._follow(message)
        self._writer, self.is_healthy = None, False
        for answer in self._questions:
            answer.set_exception(_lost())
        for request in self._requests.values():
            request.fail(_lost())
        self._tell([*self._requests.values()])
        self.on_loss()

    def _follow(self, message: Stepped) -> None:
        """Has each request go through what the worker's has."""
        self.is_healthy = message.is_healthy
        for number, tokens, entries, outcome in message.updates:
            if (request := self._requests.get(number)) is None or request.done:
                continue
            if outcome:
                request.cached_tokens, request.prompt_logprobs = outcome.cached_tokens, outcome.prompt_logprobs
            for index, token in enumerate(tokens):
                request.accept(token, entries[index] if entries else None)
            if outcome and outcome.is_scored:
                request.accept(0, None)
            elif outcome and outcome.error:
                request.fail(outcome.error)
        if requests := [request for _ in range(self._inbox.qsize()) if (request := self._inbox.get())]:
            self._tell(requests)

    def _tell(self, requests: list[Request]) -> None:
        for request in requests:
            request.tells_each_token = False
            if news := self._listeners.get(request):
                news.note(request)
        self._pause()

    def _end_pause(self) -> None:
        self._timer = None
        for request, news in self._listeners.items():
            request.tells_each_token = not news.note(request)
            if not request.tells_each_token:
                self._pause()

    def _pause(self) -> None:
        if self._timer is None:
            seconds = min(_PAUSE_EACH * len(self._listeners), _LONGEST_PAUSE)
            self._timer = asyncio.get_running_loop().call_later(seconds, self._end_pause)


def _lost() -> ApiError:
    return ApiError(503, "the engine has stopped")
