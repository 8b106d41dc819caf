"""Starts servers on loopback, and talks to them."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys

import pytest

from tests.parallel.helpers import wait_until

pytest.importorskip("starlette")
openai = pytest.importorskip("openai")

KEY, NAME = "test-key", "tiny/talker"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
ENDLESS = {"prompt": "Hi", "max_tokens": 130_000, "ignore_eos": True}


class Endpoint(contextlib.ExitStack):
    def __init__(self, port):
        super().__init__()
        self.port, direct = port, openai.DefaultHttpxClient(trust_env=False)  # Never by a proxy.
        url = f"http://127.0.0.1:{port}/v1"
        client = openai.OpenAI(base_url=url, api_key=KEY, max_retries=0, http_client=direct)
        self.client = self.enter_context(client)

    def send(self, path, body=None, headers=HEADERS):
        """The connection, with the reply still unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        self.callback(connection.close)
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, *arguments):
        response = self.send(*arguments).getresponse()
        return response.status, json.loads(response.read())

    def metrics(self):
        lines = self.send("/metrics").getresponse().read().decode().splitlines()
        samples = (line.removeprefix("warploom_").split() for line in lines if line[0] != "#")
        return {name: float(value) for name, value in samples}

    def wait_for(self, **expected):
        wait_until(lambda: expected.items() <= self.metrics().items())


@contextlib.contextmanager
def serving(model, placement="--http-process"):
    command = [sys.executable, "-m", "warploom", "serve", "--model", model, "--name", NAME, placement]
    with subprocess.Popen([*command, "--port=0", "--device=cpu", "--max-batch=4", "--max-body-bytes=200000"],
                          stderr=subprocess.PIPE, text=True, env=os.environ | {"WARPLOOM_API_KEY": KEY}) as process:
        try:
            ready = re.compile(rf"Serving {NAME} at http://127.0.0.1:(\d+)/v1")
            port = next(int(found[1]) for line in process.stderr if (found := ready.match(line)))
            with Endpoint(port) as endpoint:
                yield process, endpoint
        finally:
            process.kill()
