"""Starting, clients that leave, a full queue, steps that fail, and stopping."""

import os
import signal
import socket
import sys
from unittest.mock import MagicMock

import psutil
import pytest

from tests.cli.conftest import cli  # noqa: F401 (a fixture)
from tests.server.helpers import ENDLESS, NAME, openai, serving
from warploom import InputError
from warploom.engine.model_runner import ModelRunner
from warploom.server.settings import listen

TEXT = "/v1/completions"


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_until_clients_leave(threaded, device, stream):
    _, server = threaded(device, max_queue=1)
    clients = [server.send(TEXT, ENDLESS | {"stream": stream}) for _ in range(3)]
    server.wait_for(requests_running=2, requests_waiting=1)
    with pytest.raises(openai.RateLimitError, match="the queue is full"):
        server.client.completions.create(model=NAME, prompt="Hi")
    assert server.metrics()["cache_pages_used"] >= 2
    for client in clients:
        client.close()
    server.wait_for(requests_running=0, requests_waiting=0, cache_pages_used=0)
    assert server.metrics()['calls_total{outcome="abandoned"}'] == 3
    assert len(server.client.completions.create(model=NAME, prompt="Hi", n=3).choices) == 3


def test_clients_that_leave_the_queue_leave_nothing_in_it(threaded):
    _, server = threaded(max_queue=2)
    for count in (1, 2, 3):
        server.send(TEXT, ENDLESS)
        server.wait_for(requests_running=min(count, 2), requests_waiting=count // 3)
    for _ in range(5):
        behind = server.send(TEXT, ENDLESS)
        server.wait_for(requests_waiting=2)
        behind.close()
        server.wait_for(requests_waiting=1)


def test_a_failed_step_fails_its_requests_and_no_others(threaded, device, monkeypatch):
    (_, server), launch, faults = threaded(device), ModelRunner.launch, []

    def launching(runner, step):
        if faults:
            raise faults.pop()
        return launch(runner, step)

    monkeypatch.setattr(ModelRunner, "launch", launching)
    whole = server.send(TEXT, ENDLESS)
    streamed = server.client.completions.create(model=NAME, prompt="", stream=True, extra_body=ENDLESS)
    server.wait_for(requests_running=2)
    waiting = server.send(TEXT, {"prompt": "Hi"})
    server.wait_for(requests_waiting=1)
    faults.append(RuntimeError("a private detail"))
    with pytest.raises(openai.APIError, match=r"^the step failed: RuntimeError$"):
        list(streamed)
    assert (whole.getresponse().status, waiting.getresponse().status) == (500, 200)

    faults += [RuntimeError()] * 3
    for health in (200, 200, 503):
        assert server.ask(TEXT, {"prompt": "Hi"})[1]["error"]["type"] == "server_error"
        assert server.ask("/health")[0] == health
    assert (server.ask(TEXT, {"prompt": "Hi"})[0], server.ask("/health")[0]) == (200, 200)
    server.wait_for(cache_pages_used=0)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("placement", "number", "ending"), [
        ("--no-http-process", signal.SIGTERM, (0, "")), ("--http-process", signal.SIGTERM, (0, "")),
        ("--http-process", signal.SIGINT, (130, "\nInterrupted.\n"))
    ]
)
def test_a_signal_drains(model, placement, number, ending):
    with serving(model, placement) as (process, server):
        # These fill the batch, so the next call is still open when the signal comes.
        blocker = server.send(TEXT, ENDLESS | {"n": 4})
        server.wait_for(requests_running=4)
        chunks = server.client.completions.create(
            model=NAME, prompt="Hi", max_tokens=50, stream=True, extra_body={"ignore_eos": True},
            stream_options={"include_usage": True}
        )
        idle = server.send("/health")
        idle.getresponse().read()
        process.send_signal(number)
        assert idle.sock.recv(1) == b""  # It has begun to drain.
        blocker.close()
        assert list(chunks)[-1].usage.completion_tokens == 50
        assert (process.wait(timeout=120), process.stderr.read()) == ending


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("killed", ["engine", "http"])
def test_neither_process_outlives_the_other(model, killed):
    with serving(model) as (process, server):
        [http], call = psutil.Process(process.pid).children(), server.send(TEXT, ENDLESS)
        server.wait_for(requests_running=1)
        (process if killed == "engine" else http).kill()
        said = process.stderr.read()  # It ends when both have.
        if killed == "engine":
            reply = call.getresponse()
            assert (reply.status, b"the engine has stopped" in reply.read(), said) == (503, True, "")
        else:
            assert (process.wait(timeout=120), said) == (1, "error: the HTTP server's process was ended by signal 9\n")


def test_a_call_that_outlasts_the_drain_is_told_why(threaded):
    placed, server = threaded(drain_seconds=0)
    client = server.send(TEXT, ENDLESS)
    server.wait_for(requests_running=1)
    placed.stop()
    response = client.getresponse()
    assert (response.status, b"the server is stopping" in response.read()) == (503, True)


def test_beyond_loopback_it_needs_a_key_or_an_opt_out(cli, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(socket, "create_server", create := MagicMock())  # Nothing is bound.
    monkeypatch.delenv("WARPLOOM_API_KEY", raising=False)

    def error(*options):
        return cli("serve", "--model", tmp_path, *options).err.splitlines()[-1]

    for host in ("0.0.0.0", "::"):
        assert "lets other machines in" in error("--host", host)
    assert "--api-key: expected" in error("--host", "0.0.0.0", "--api-key", "")
    assert not create.called
    assert "holds no model" in error()
    assert create.call_args.args == (("127.0.0.1", 8000),)
    for option in ("--api-key=k", "--allow-anyone"):
        assert "holds no model" in error("--host", "0.0.0.0", option)


def test_a_port_that_is_taken():
    with listen("127.0.0.1", 0, False) as first, pytest.raises(InputError, match="cannot listen"):
        listen(*first.getsockname(), False)


def test_without_the_extra(cli, monkeypatch):  # noqa: F811
    for module in ("app", "placement"):
        monkeypatch.delitem(sys.modules, f"warploom.server.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    monkeypatch.setattr(socket, "create_server", None)
    assert "needs uvicorn: install it with `pip install 'warploom[serve]'`" in cli("serve").err
