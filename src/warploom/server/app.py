"""The routes, and the HTTP server around them."""

import contextlib
import functools
import hmac
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from warploom.engine.frontend import Frontend
from warploom.server import metrics
from warploom.server.bodies import ChatBody, TextBody
from warploom.server.chat_reply import ChatReply
from warploom.server.engine_client import EngineClient
from warploom.server.errors import ApiError, json_response
from warploom.server.responses_body import ResponsesBody
from warploom.server.responses_reply import ResponsesReply
from warploom.server.service import Call, Service
from warploom.server.settings import Settings
from warploom.server.text_reply import text_reply
from warploom.server.tokens import Detokenize, Tokenize

Respond = Callable[[Request], Response | Awaitable[Response]]


def make_server(frontend: Frontend, connection: socket.socket, settings: Settings) -> uvicorn.Server:
    """Its `run([listener])` serves until a signal comes, or until `should_exit` is set.

    A `Worker` has the other end of `connection`. Each of the two ends when the other does.
    """
    engine = EngineClient(connection)
    # httptools would take headers of any size, and lose the body of a call that offers an upgrade to HTTP/2. uvloop
    # would keep the GIL from the steps while it writes.
    config = uvicorn.Config(
        _make_app(Service(frontend, engine, settings)), log_level="warning", access_log=False, http="h11",
        loop="asyncio", ws="none", lifespan="on", timeout_graceful_shutdown=settings.drain_seconds
    )
    server = uvicorn.Server(config)
    engine.on_loss = functools.partial(setattr, server, "should_exit", True)
    return server


def _make_app(service: Service) -> Starlette:
    name, key = service.settings.name, service.settings.api_key
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "warploom"}

    @contextlib.asynccontextmanager
    async def lifespan(_app: Starlette) -> AsyncIterator[None]:
        async with service.engine.connected():
            yield

    def route(method: str, path: str, respond: Respond, is_open: bool = False) -> Route:
        async def endpoint(request: Request) -> Response:
            if key is not None and not is_open:
                _check_key(request, key)
            response = respond(request)
            return response if isinstance(response, Response) else await response

        return Route(path, endpoint, methods=[method])

    async def refuse(request: Request, error: Exception) -> Response:
        assert isinstance(error, HTTPException)
        if isinstance(error, ApiError):
            return error.response
        message = f"{request.method} {request.url.path:.80}: {error.detail}"
        return json_response(ApiError(error.status_code, message).body, error.status_code, error.headers)

    def health(_request: Request) -> Response:
        if not service.engine.is_healthy:
            raise ApiError(503, "the latest steps all failed")
        return json_response({"status": "ok"})

    async def report(_request: Request) -> Response:
        return Response(service.metrics.text(await service.engine.status()), media_type=metrics.CONTENT_TYPE)

    def one_model(request: Request) -> Response:
        service.check_model(request.path_params["model"])
        return json_response(card)

    routes = [
        route("POST", "/v1/chat/completions", lambda _: Call(service, ChatBody, ChatReply)),
        route("POST", "/v1/completions", lambda _: Call(service, TextBody, text_reply)),
        route("POST", "/v1/responses", lambda _: Call(service, ResponsesBody, ResponsesReply)),
        route("POST", "/tokenize", lambda request: service.answer(request, Tokenize)),
        route("POST", "/detokenize", lambda request: service.answer(request, Detokenize)),
        route("GET", "/v1/models", lambda _: json_response({"object": "list", "data": [card]})),
        route("GET", "/v1/models/{model:path}", one_model),
        route("GET", "/metrics", report),
        route("GET", "/health", health, is_open=True),
    ]
    origins = service.settings.origins
    cors = Middleware(CORSMiddleware, allow_origins=origins, allow_methods=("GET", "POST"), allow_headers=("*",))
    return Starlette(
        routes=routes, middleware=[cors] if origins else [], exception_handlers={HTTPException: refuse},
        lifespan=lifespan
    )


def _check_key(request: Request, key: str) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if not (hmac.compare_digest(given.strip().encode(), key.encode()) and scheme.lower() == "bearer"):
        raise ApiError(401, "expected the server's API key, as Authorization: Bearer KEY")
