"""When a stream's tokens are sent, and what the server tells the engine of it."""

import asyncio
import json
import threading
from unittest.mock import MagicMock

import pytest

from tests.engine.helpers import greedy, script, spell
from tests.server.helpers import HEADERS
from warploom.engine.core import EngineCore
from warploom.engine.model_runner import ModelRunner
from warploom.engine.request import Request
from warploom.server.engine_client import EngineClient
from warploom.server.messages import Stepped

TEXT, BODY = "/v1/completions", {"prompt": "Hi", "max_tokens": 5, "stream": True}


def texts_of(response):
    events = (line.removeprefix(b"data: ") for line in response if line.startswith(b"data: {"))
    return (json.loads(event)["choices"][0]["text"] for event in events)


@pytest.fixture
def steps(monkeypatch):
    """Each step waits for a release. They spell "abcde"."""
    allowed, launch = threading.Semaphore(0), ModelRunner.launch
    script(monkeypatch, spell("abcde"))
    monkeypatch.setattr(ModelRunner, "launch", lambda *args: allowed.acquire(timeout=120) and launch(*args))
    return allowed


def test_no_token_waits_for_another_step(threaded, steps):
    texts = texts_of(threaded()[1].send(TEXT, BODY).getresponse())
    for letter in "abcde":
        steps.release()
        assert next(texts) == letter


def test_the_first_and_the_last_token_wait_for_no_pause(threaded, steps, monkeypatch):
    for name in ("_PAUSE_EACH", "_LONGEST_PAUSE"):
        monkeypatch.setattr(f"warploom.server.engine_client.{name}", 1e6)
    texts = texts_of(threaded()[1].send(TEXT, BODY).getresponse())
    steps.release()
    assert next(texts) == "a"
    steps.release(4)
    assert list(texts) == ["bcde"]


def test_a_token_that_misses_the_end_of_a_pause_does_not_wait_for_the_next(monkeypatch):
    loop, client = MagicMock(), EngineClient(None)
    monkeypatch.setattr(asyncio, "get_running_loop", lambda: loop)
    client._writer, requests = MagicMock(), [Request([5], greedy(9), 99, frozenset()) for _ in range(256)]

    def told_after(*numbers):
        client._follow(Stepped([(number, [5], None, None) for number in numbers], True))
        return [news.told[request] for request in requests[:2]]

    with client.serving(client.pack(requests, streams=True)) as news:
        assert told_after(0, 1) == told_after(0) == [1, 1]
        [((pause, end_pause), _)] = loop.call_later.call_args_list
        end_pause()
        assert (pause, told_after()) == (0.016, [2, 1])
        assert told_after(0, 1) == [2, 2]


def test_only_a_streamed_call_shortens_steps(threaded, monkeypatch):
    streams, submit = [], EngineCore.submit
    monkeypatch.setattr(EngineCore, "submit", lambda *args: streams.append(args[1].streams) or submit(*args))
    _, server = threaded()
    for stream in (False, True):
        server.send(TEXT, BODY | {"stream": stream}).getresponse().read()
    assert streams == [False, True]


def test_a_chunk_is_ascii_whatever_the_text(threaded, monkeypatch):
    script(monkeypatch, ids := spell(text := '\u2028"语🙂\n'))
    lines = list(threaded()[1].send(TEXT, BODY | {"max_tokens": len(ids)}).getresponse())
    assert (b"".join(lines).isascii(), "".join(texts_of(lines))) == (True, text)


def test_a_call_may_offer_an_upgrade(threaded):
    offer = {"Connection": "Upgrade", "Upgrade": "h2c"}
    assert threaded()[1].ask(TEXT, {"prompt": "Hi"}, HEADERS | offer)[0] == 200
