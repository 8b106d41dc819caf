"""The life of one call for completions: from its body to its last byte, or its client's leaving."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warploom.engine.frontend import Frontend
from warploom.engine.outputs import OutputProcessor
from warploom.server.bodies import MAX_CHOICES, Generation
from warploom.server.engine_client import EngineClient, News, Submissions
from warploom.server.errors import ApiError, json_response
from warploom.server.metrics import Metrics
from warploom.server.objects import Body
from warploom.server.replies import Json, Reply, Served, json_parts
from warploom.server.settings import Settings
from warploom.server.tokens import Query

Result = TypeVar("Result")
Kind = TypeVar("Kind", bound=Body)

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

# The event loop takes so many tokens of a choice, or parts of a reply, and then lets others run.
_TOKENS_A_TURN, _PARTS_A_TURN = 32, 128
# It tokenizes a body of up to this size itself, in a millisecond or so. A thread would cost about as much.
_BYTES_A_TURN = 4096


class Service:
    """What all calls share."""
    def __init__(self, frontend: Frontend, engine: EngineClient, settings: Settings) -> None:
        self.frontend, self.settings, self.served = frontend, settings, Served.of(frontend, settings.name)
        self.engine, self.metrics, self._open = engine, Metrics(), 0

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.name):
            message = f"model: expected {self.settings.name!r}, got {name!r:.80}"
            raise ApiError(404, message, "model", "model_not_found")

    async def read(self, request: Request, kind: type[Kind]) -> tuple[Kind, int]:
        """A body, and its size."""
        content = await _read(request, self.settings.max_body_bytes)
        body = await _work(len(content) <= _BYTES_A_TURN, lambda: kind.parse(content))
        self.check_model(body.model)
        return body, len(content)

    async def answer(self, request: Request, kind: type[Query]) -> Response:
        try:
            body, size = await self.read(request, kind)
            return await _work(size <= _BYTES_A_TURN, lambda: json_response(body.answer(self.frontend)))
        except ClientDisconnect:
            return Response(status_code=400)
        except Exception as error:
            return ApiError.of(error, kind.KEYS).response

    @contextlib.contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        room = self.frontend.max_batch + self.settings.max_queue
        if choices > (most := min(room, MAX_CHOICES)):
            raise ApiError(400, f"expected at most {most} choices in a call, got {choices}", "n")
        if self._open + choices > room:
            raise ApiError(429, "the queue is full: try again later")
        self._open += choices
        try:
            yield
        finally:
            self._open -= choices


class Call(Response):
    """All of its work happens while it is being sent, so that leaving early frees everything."""
    def __init__(self, service: Service, kind: type[Generation], reply: Callable[..., Reply]) -> None:
        super().__init__()
        self._service, self._kind, self._make_reply = service, kind, reply
        self._streamed: Reply | None = None  # Once its stream has begun.
        self._is_sending = False
        self._began: float | None = time.monotonic()  # Until the first token.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = "abandoned"
        try:
            await self._serve(Request(scope, receive), send)
            outcome = "answered"
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as cause:
            error = ApiError.of(cause, self._kind.KEYS)
            outcome = "refused" if error.status_code < 500 else "failed"
            if self._streamed is not None:
                await _send(send, self._streamed.failure(error), more=False)
            elif not self._is_sending:  # Else the connection closes, short of the body's end.
                await error.response(scope, receive, send)
        finally:
            self._service.metrics.outcomes[outcome] += 1

    async def _serve(self, request: Request, send: Send) -> None:
        service = self._service
        body, size = await service.read(request, self._kind)

        def prepare() -> tuple[list[OutputProcessor], Submissions, Reply]:
            answers = body.prepare(service.frontend)
            requests = [answer.request for answer in answers]
            for grammar in {request.matcher.grammar for request in requests if request.matcher}:
                service.frontend.grammars.check(grammar)
            return answers, service.engine.pack(requests, body.stream), self._make_reply(service.served, body, answers)

        with service.room_for(body.choices):
            answers, packed, reply = await _work(size * body.choices <= _BYTES_A_TURN and not body.may_compile, prepare)
            service.metrics.prompt_tokens += sum(answer.request.prompt_tokens for answer in answers[::body.each])

            with contextlib.ExitStack() as stack:
                news = stack.enter_context(service.engine.serving(packed))
                # After the body, the only message left to receive is that the client has gone.
                gone = asyncio.ensure_future(request.receive())
                gone.add_done_callback(lambda _: news.event.set())
                stack.callback(gone.cancel)
                advanced = self._advanced(answers, news, gone)
                if body.stream:
                    await self._stream(advanced, reply, send)
                else:
                    async for index in advanced:
                        reply.digest(index)
                    await self._send_whole(reply.whole(), send, gone)

    async def _advanced(self, answers: list[OutputProcessor], news: News, gone: asyncio.Future) -> AsyncIterator[int]:
        """The index of a choice, whenever it has taken more tokens."""
        metrics, unfinished = self._service.metrics, len(answers)
        while unfinished:
            await news.event.wait()
            news.event.clear()
            if gone.done():
                raise ClientDisconnect
            in_turn = 0
            for index, answer in enumerate(answers):
                due = news.told[answer.request] - answer.taken
                if answer.finish_reason is not None or not due:
                    continue
                taken = answer.advance(min(due, _TOKENS_A_TURN))
                metrics.completion_tokens += taken
                if self._began is not None:
                    metrics.note_first_token(time.monotonic() - self._began)
                    self._began = None
                yield index
                if answer.finish_reason is not None:
                    unfinished -= 1
                elif taken < due:
                    news.event.set()
                if (in_turn := in_turn + taken) >= _TOKENS_A_TURN:
                    in_turn = 0
                    await asyncio.sleep(0)

    async def _stream(self, advanced: AsyncIterator[int], reply: Reply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._streamed = reply
        if opening := reply.opening():
            await _send(send, opening)
        async for index in advanced:
            for count, chunk in enumerate(reply.chunks(index)):
                await _send(send, chunk)
                if count:  # An echo has many.
                    await asyncio.sleep(0)
        await _send(send, reply.closing(), more=False)

    async def _send_whole(self, reply: Json, send: Send, gone: asyncio.Future) -> None:
        """A long reply goes out as fast as the client reads, and is never whole in memory."""
        parts, headers = json_parts(reply), [(b"content-type", b"application/json")]
        more = True
        while more:
            turn = list(itertools.islice(parts, _PARTS_A_TURN))
            content, more = b"".join(turn), len(turn) == _PARTS_A_TURN
            if not self._is_sending:
                headers += [] if more else [(b"content-length", b"%d" % len(content))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._is_sending = True
            elif gone.done():
                raise ClientDisconnect
            await _send(send, content, more)
            await asyncio.sleep(0)


async def _work(is_short: bool, work: Callable[[], Result]) -> Result:
    return work() if is_short else await asyncio.to_thread(work)


async def _send(send: Send, content: bytes, more: bool = True) -> None:
    await send({"type": "http.response.body", "body": content, "more_body": more})


async def _read(request: Request, most: int) -> bytes:
    # A web page can send other types to a loopback address without asking first.
    if not request.headers.get("content-type", "").lower().startswith("application/json"):
        raise ApiError(415, "expected the header Content-Type: application/json")
    content, declared = bytearray(), int(request.headers.get("content-length", 0))
    if declared <= most:
        async for chunk in request.stream():
            content += chunk
            if len(content) > most:
                break
    if max(declared, len(content)) > most:
        raise ApiError(413, f"the body is too large: the limit is {most:,} bytes")
    return bytes(content)
