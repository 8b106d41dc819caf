"""What the HTTP server and the worker tell each other, as pickles over a socket pair that is theirs alone.

Each has a `Request` of its own for every choice, and they know it by a number.
"""

import asyncio
import pickle
import struct
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from warploom.engine.request import Request
from warploom.engine.scheduler import Totals

_LENGTH = struct.Struct("=Q")


class Submit(NamedTuple):
    number: int
    request: Request


class Cancel(NamedTuple):
    number: int


class AskForStatus(NamedTuple):
    pass


class Status(NamedTuple):
    totals: Totals
    running: int
    waiting: int
    pages: int
    used_pages: int
    gpu_bytes: int


class Outcome(NamedTuple):
    """Comes with a request's first tokens, and with an error."""

    cached_tokens: int | None
    prompt_logprobs: np.ndarray | None
    is_scored: bool
    error: Exception | None


# A request's number, its new tokens, and their `LOGPROB` entries or None. As a plain tuple, since a step has hundreds.
Update = tuple[int, list[int], list[bytes] | None, Outcome | None]


class Stepped(NamedTuple):
    updates: list[Update]
    is_healthy: bool


def encode(message: Any) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read(file: BinaryIO) -> Any:
    """Raises `EOFError` once the other side has gone."""
    def exactly(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise EOFError
        return data

    return pickle.loads(exactly(*_LENGTH.unpack(exactly(_LENGTH.size))))


async def receive(reader: asyncio.StreamReader) -> Any:
    """The same for an event loop."""
    return pickle.loads(await reader.readexactly(*_LENGTH.unpack(await reader.readexactly(_LENGTH.size))))
