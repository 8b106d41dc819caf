"""The life of one call for completions: from its body to its last byte, or its client's leaving."""

import asyncio
import contextlib
import itertools
import time
from collections.abc import AsyncIterator, Iterator

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from warploom.engine.llm import LLM
from warploom.engine.outputs import Completion, OutputProcessor
from warploom.server.bodies import MAX_CHOICES, Body, ChatBody
from warploom.server.errors import ApiError
from warploom.server.metrics import Metrics
from warploom.server.replies import ChatReply, Json, TextReply, json_parts
from warploom.server.settings import Settings
from warploom.server.worker import Worker

Pieces = AsyncIterator[tuple[int, Completion]]

_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]

# The event loop takes so many tokens of a choice, or parts of a reply, and then lets others run.
_TOKENS_A_TURN, _PARTS_A_TURN = 32, 128


class Service:
    """What all calls share."""
    def __init__(self, llm: LLM, settings: Settings) -> None:
        self.llm, self.settings = llm, settings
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
                await _send_event(send, error.body, more=False)
            elif not self._is_sending:  # Else the connection closes, short of the body's end.
                await error.response(scope, receive, send)
        finally:
            self._service.metrics.outcomes[outcome] += 1

    async def _serve(self, request: Request, send: Send) -> None:
        service = self._service
        content = await _read(request, service.settings.max_body_bytes)
        body = await asyncio.to_thread(self._kind.parse, content)
        service.check_model(body.model)
        with service.room_for(body.choices):
            answers = await asyncio.to_thread(body.prepare, service.llm)
            requests, news = [answer.request for answer in answers], asyncio.Event()
            service.metrics.prompt_tokens += sum(r.prompt_tokens for r in requests[::body.n])
            form = ChatReply if isinstance(body, ChatBody) else TextReply
            reply = form(service.settings.name, body.stream, answers, service.llm.tokenizer.spell)

            # After the body, the only message left to receive is that the client has gone.
            gone = asyncio.ensure_future(request.receive())
            gone.add_done_callback(lambda _: news.set())
            with contextlib.ExitStack() as stack:
                stack.callback(gone.cancel)
                stack.enter_context(service.worker.serving(requests, body.stream, news.set))
                pieces = self._pieces(answers, news, gone)
                if body.stream:
                    await self._stream(body, pieces, reply, send)
                else:
                    async for _, piece in pieces:
                        _ = piece.text  # Decoded now, it costs no long turn at the end.
                    await self._send_whole(reply.whole(body.n), send, gone)

    async def _pieces(self, answers: list[OutputProcessor], news: asyncio.Event, gone: asyncio.Future) -> Pieces:
        metrics = self._service.metrics
        while any(answer.finish_reason is None for answer in answers):
            await news.wait()
            news.clear()
            if gone.done():
                raise ClientDisconnect
            for index, answer in enumerate(answers):
                if answer.finish_reason is None and answer.has_news:
                    piece = answer.take(_TOKENS_A_TURN)
                    metrics.completion_tokens += len(piece.token_ids)
                    if self._began is not None:
                        metrics.note_first_token(time.monotonic() - self._began)
                        self._began = None
                    yield index, piece
                    if answer.finish_reason is None and answer.has_news:
                        news.set()
                    if len(piece.token_ids) == _TOKENS_A_TURN or piece.logprobs:
                        await asyncio.sleep(0)

    async def _stream(self, body: Body, pieces: Pieces, reply: TextReply, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._is_streaming = True
        for opening in reply.opening():
            await _send_event(send, opening)
        async for index, piece in pieces:
            if chunk := reply.chunk(index, piece):
                await _send_event(send, chunk)
        if body.stream_options.include_usage:
            await _send_event(send, reply.usage(body.n))
        await _send_event(send, "[DONE]", more=False)

    async def _send_whole(self, reply: Json, send: Send, gone: asyncio.Future) -> None:
        """A long reply goes out as fast as the client reads, and is never whole in memory."""
        parts, headers = json_parts(reply), [(b"content-type", b"application/json")]
        more = True
        while more:
            turn = list(itertools.islice(parts, _PARTS_A_TURN))
            content, more = "".join(turn).encode(), len(turn) == _PARTS_A_TURN
            if not self._is_sending:
                headers += [] if more else [(b"content-length", b"%d" % len(content))]
                await send({"type": "http.response.start", "status": 200, "headers": headers})
                self._is_sending = True
            elif gone.done():
                raise ClientDisconnect
            await send({"type": "http.response.body", "body": content, "more_body": more})
            await asyncio.sleep(0)


async def _send_event(send: Send, data: Json | str, more: bool = True) -> None:
    event = f"data: {data if isinstance(data, str) else ''.join(json_parts(data))}\n\n"
    await send({"type": "http.response.body", "body": event.encode(), "more_body": more})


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
