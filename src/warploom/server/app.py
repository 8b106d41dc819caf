"""The routes, and the HTTP server around them."""

import contextlib
import hmac
import time
from collections.abc import AsyncIterator

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException

from warploom.engine.llm import LLM
from warploom.server import metrics
from warploom.server.bodies import ChatBody, TextBody
from warploom.server.errors import ApiError, json_response
from warploom.server.service import Call, Service
from warploom.server.settings import Settings


def make_server(llm: LLM, settings: Settings) -> uvicorn.Server:
    """Its `run([listener])` serves until a signal comes, or until `should_exit` is set."""
    config = uvicorn.Config(
        _make_app(Service(llm, settings)), log_level="warning", ws="none", lifespan="on",
        timeout_graceful_shutdown=settings.drain_seconds
    )
    return uvicorn.Server(config)


def _make_app(service: Service) -> FastAPI:
    name, key = service.settings.name, service.settings.api_key
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "warploom"}

    @contextlib.asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        with service.worker.running():
            yield

    async def check_key(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(given.strip().encode(), (key or "").encode())
        if key is not None and not (matches and scheme.lower() == "bearer"):
            message = "expected the server's API key, as Authorization: Bearer KEY"
            raise ApiError(401, message)

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    guarded = APIRouter(dependencies=[Depends(check_key)])

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        if isinstance(error, ApiError):
            return error.response
        message = f"{request.method} {request.url.path:.80}: {error.detail}"
        return json_response(ApiError(error.status_code, message).body, error.status_code, error.headers)

    @app.get("/health")
    async def health() -> Response:
        if not service.worker.is_healthy:
            raise ApiError(503, "the latest steps all failed")
        return json_response({"status": "ok"})

    @guarded.get("/metrics")
    async def report() -> Response:
        return Response(service.metrics.text(service.llm), media_type=metrics.CONTENT_TYPE)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @guarded.get("/v1/models/{model:path}")
    async def one_model(model: str) -> Response:
        service.check_model(model)
        return json_response(card)

    @guarded.post("/v1/completions")
    async def complete() -> Response:
        return Call(service, TextBody)

    @guarded.post("/v1/chat/completions")
    async def chat() -> Response:
        return Call(service, ChatBody)

    app.include_router(guarded)
    return app
