"""Errors in the protocol's shape."""

import asyncio
import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from warploom.runtime.errors import ContextLengthError, InputError, WarploomError

log = logging.getLogger("warploom.server")

# Where an error has no finer one.
_CODES = {
    400: "invalid_value", 401: "invalid_api_key", 404: "unknown_url", 405: "method_not_allowed",
    413: "request_too_large", 415: "unsupported_media_type", 429: "rate_limit_exceeded", 500: "server_error",
    503: "service_unavailable"
}


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        super().__init__(status, message, headers.get(status))
        self.param, self.code = param, code or _CODES.get(status)

    @classmethod
    def of(cls, error: BaseException, keys: Mapping[str, str]) -> "ApiError":
        """Only an error that was written for users shows its message. `keys` are the call's `Body.KEYS`."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, asyncio.CancelledError):
            return cls(503, "the server is stopping, and the time to drain is over")
        if isinstance(error, ContextLengthError):
            return cls(400, str(error), keys["prompt"], "context_length_exceeded")
        if isinstance(error, InputError):
            named = re.match(r"([a-z_]+)[\w\[\].]*: ", str(error))
            name = named[1] if named else "prompt"
            return cls(400, str(error), keys.get(name, name))
        if isinstance(error, WarploomError):
            return cls(500, str(error))
        log.error("A request failed", exc_info=error)
        return cls(500, "the server failed: its log has the cause")

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status_code >= 500 else "invalid_request_error"
        fields = {"message": self.detail, "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    @property
    def response(self) -> Response:
        return json_response(self.body, self.status_code, self.headers)


def json_response(body: dict[str, Any], status: int = 200, headers: Any = None) -> Response:
    """In ASCII, which can also hold a stray surrogate that a client sent."""
    return Response(json.dumps(body), status, headers, "application/json")
