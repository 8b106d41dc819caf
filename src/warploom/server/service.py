"""The life of one call for completions: from its body to its last byte, or its client's leaving."""

import asyncio
import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from warploom.engine.llm import LLM
from warploom.engine.outputs import OutputProcessor
from warploom.server.bodies import MAX_CHOICES, Body, ChatBody
from warploom.server.errors import ApiError
from warploom.server.metrics import Metrics
from warploom.server.replies import ChatReply, Json, TextReply, dumps, json_parts, namer
from warploom.server.settings import Settings
from warploom.server.worker import News, Worker

Result = TypeVar("Result")

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

# The event loop takes so many tokens of a choice, or parts of a reply, and then lets others run.
_TOKENS_A_TURN, _PARTS_A_TURN = 32, 128
# It tokenizes a body of up to this size itself, in a millisecond or so. A thread would cost about as much.
_BYTES_A_TURN = 4096


class Service:
    """What all calls share."""
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings, self.token_name = llm, settings, namer(llm.tokenizer.spell)
        self.worker, self.metrics, self._open = Worker(llm.core), Metrics(), 0

    def check_model(self, name: str | None) -> None:
        if name not in (None, self.settings.name):
            message = f"model: expected {self.settings.name!r}, got {name!r:.80}"
            raise ApiError(404, message, "model", "model_not_found")

    @contextlib.contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        room = self.llm.max_batch + self.settings.max_queue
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
    def __init__(self, service: Service, kind: type[Body]) -> None:
        super().__init__()
        self._service, self._kind = service, kind
        self._is_streaming = self._is_sending = False
        self._began: float | None = time.monotonic()  # Until the first token.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        outcome = "abandoned"
        try:
            await self._serve(Request(scope, receive), send)
            outcome = "answered"
        except ClientDisconnect:
            pass
        except (Exception, asyncio.CancelledError) as cause:
            error = ApiError.of(cause, self._kind.PROMPT)
            outcome = "refused" if error.status_code < 500 else "failed"
            if self._is_streaming:
                await _send_events(send, json.dumps(error.body).encode(), more=False)
            elif not self._is_sending:  # Else the connection closes, short of the body's end.
                await error.response(scope, receive, send)
        finally:
            self._service.metrics.outcomes[outcome] += 1

    async def _serve(self, request: Request, send: Send) -> None:
        service = self._service
        content = await _read(request, service.settings.max_body_bytes)
        body = await _work(len(content), lambda: self._kind.parse(content))
        service.check_model(body.model)
        with service.room_for(body.choices):
            answers = await _work(len(content) * body.choices, lambda: body.prepare(service.llm))
            requests = [answer.request for answer in answers]
            service.metrics.prompt_tokens += sum(r.prompt_tokens for r in requests[::body.n])
            form = ChatReply if isinstance(body, ChatBody) else TextReply
            reply = form(service.settings.name, body.stream, answers, service.token_name)

            with contextlib.ExitStack() as stack:
                news = stack.enter_context(service.worker.serving(requests, body.stream))
                # After the body, the only message left to receive is that the client has gone.
                gone = asyncio.ensure_future(request.receive())
                gone.add_done_callback(lambda _: news.event.set())
                stack.callback(gone.cancel)
                advanced = self._advanced(answers, news, gone)
                if body.stream:
                    await self._stream(body, advanced, reply, send)
                else:
                    async for index in advanced:
                        answers[index].detokenizer.decode()  # Now it costs no long turn at the end.
                    await self._send_whole(reply.whole(body.n), send, gone)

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

    async def _stream(self, body: Body, advanced: AsyncIterator[int], reply: TextReply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        if opening := reply.opening():
            await _send_events(send, *map(dumps, opening))
        async for index in advanced:
            if chunk := reply.chunk(index):
                await _send_events(send, dumps(chunk))
        usage = [dumps(reply.usage(body.n))] if body.stream_options.include_usage else []
        await _send_events(send, *usage, b"[DONE]", more=False)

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
            await send({"type": "http.response.body", "body": content, "more_body": more})
            await asyncio.sleep(0)


async def _work(size: int, work: Callable[[], Result]) -> Result:
    return work() if size <= _BYTES_A_TURN else await asyncio.to_thread(work)


async def _send_events(send: Send, *events: bytes, more: bool = True) -> None:
    content = b"data: %s\n\n" % b"\n\ndata: ".join(events)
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
