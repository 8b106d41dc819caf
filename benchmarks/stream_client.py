"""The client of the servers' benchmarks. It runs in a process of its own, and needs no package.

While streams are open it only notes the time of each read. They are parsed when all have ended.
"""

import asyncio
import bisect
import gc
import itertools
import json
import subprocess
import sys
import time
from typing import NamedTuple


class Stream(NamedTuple):
    """Times are seconds since the run began."""

    due: float
    sent: float
    ended: float
    times: list  # Of each chunk that has text.
    texts: list


def stream_all(port, bodies, arrivals=None, timeout=600):
    """Posts each body to /v1/completions on loopback at its time, by default at once. Raises if a stream is amiss."""
    arrivals = arrivals or [0] * len(bodies)
    streaming = [body | {"stream": True, "stream_options": {"include_usage": True}} for body in bodies]
    order = json.dumps([port, streaming, arrivals, timeout])
    replies = json.loads(subprocess.check_output([sys.executable, "-I", __file__], input=order, text=True))
    return [checked(*each) for each in zip(bodies, arrivals, replies, strict=True)]


def checked(body, due, reply):
    sent, reads = reply
    events = [*_events(reads)]
    if not events or events[-1][1] != "[DONE]":
        raise RuntimeError(f"a stream was lost: {''.join(data for _, data in reads)[-400:]!r}")
    chunks = [(at, json.loads(event)) for at, event in events[:-1]]
    usage = (chunks[-1][1].get("usage") or {}) if chunks else {}
    if usage.get("completion_tokens") != body["max_tokens"]:
        raise RuntimeError(f"a stream of {body['max_tokens']} tokens was cut short: {events[-2:]}")
    pieces = [(at, choice["text"]) for at, chunk in chunks for choice in chunk["choices"] if choice["text"]]
    return Stream(due, sent, events[-1][0], [at for at, _ in pieces], [text for _, text in pieces])


def _events(reads):
    """The data of each server-sent event in a chunked reply, with the time of the read that completed it."""
    raw, ends = "".join(data for _, data in reads), [*itertools.accumulate(len(data) for _, data in reads)]
    if not raw.startswith("HTTP/1.1 200"):
        return
    at, pending = raw.find("\r\n\r\n") + 4, ""
    while (line_end := raw.find("\r\n", at)) > at and (size := int(raw[at:line_end], 16)):
        start, at = line_end + 2, line_end + size + 4
        end = start - len(pending)
        *whole, pending = (pending + raw[start:start + size]).split("\n\n")
        for event in whole:
            end += len(event) + 2
            if event.startswith("data: "):
                yield reads[bisect.bisect_left(ends, end)][0], event.removeprefix("data: ").encode("latin-1").decode()


class _Call(asyncio.BufferedProtocol):
    buffer = memoryview(bytearray(2**16))  # A plain protocol allocates 256 KiB for each read.

    def __init__(self, port, body):
        content = json.dumps(body)
        headers = f"Host: 127.0.0.1:{port}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
        self.request = f"POST /v1/completions HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{content}".encode()
        self.sent, self.reads, self.closed = 0.0, [], asyncio.Event()

    def connection_made(self, transport):
        self.sent = time.perf_counter()
        transport.write(self.request)

    def get_buffer(self, size_hint):
        return self.buffer

    def buffer_updated(self, size):
        self.reads.append((time.perf_counter(), self.buffer[:size].tobytes()))

    def connection_lost(self, error):
        self.closed.set()


async def _run(port, bodies, arrivals, timeout):
    async def make(call, due):
        await asyncio.sleep(start + due - time.perf_counter())
        try:
            await asyncio.get_running_loop().create_connection(lambda: call, "127.0.0.1", port)
            await call.closed.wait()
        except OSError as error:
            call.reads.append((time.perf_counter(), repr(error).encode()))

    calls = [_Call(port, body) for body in bodies]
    start = time.perf_counter()
    await asyncio.wait(
        [asyncio.create_task(make(*each)) for each in zip(calls, arrivals, strict=True)], timeout=timeout
    )
    return [(call.sent - start, [(at - start, data.decode("latin-1")) for at, data in call.reads]) for call in calls]


if __name__ == "__main__":
    gc.disable()
    print(json.dumps(asyncio.run(_run(*json.load(sys.stdin)))))
