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

STREAMING = {"stream": True, "stream_options": {"include_usage": True}}


class Post(NamedTuple):
    route: str
    body: dict
    most_reads: int | None = None  # The client then disconnects.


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
    replies = post_all(port, [[Post("/v1/completions", body | STREAMING)] for body in bodies], arrivals, timeout)
    return [checked(body, due, reply) for body, due, (reply,) in zip(bodies, arrivals, replies, strict=True)]


def post_all(port, sessions, arrivals=None, timeout=600):
    """A session's posts are sent in turn. For each it gives a reply: the time of sending, and the timed reads."""
    order = json.dumps([port, sessions, arrivals or [0] * len(sessions), timeout])
    return json.loads(subprocess.check_output([sys.executable, "-I", __file__], input=order, text=True))


def chunks_of(reply):
    """A whole stream's chunks with their times, and the time of its end."""
    events = [*_events(reads := reply[1])]
    if not events or events[-1][1] != "[DONE]":
        raise RuntimeError(f"a stream was lost: {''.join(data for _, data in reads)[-400:] or 'no reply in time'!r}")
    return [(at, json.loads(event)) for at, event in events[:-1]], events[-1][0]


def message_of(deltas):
    """The text that a chat's deltas add up to, and the name and the arguments of each call."""
    text, calls = "", {}
    for delta in deltas:
        text += delta.get("content") or ""
        for index, call in enumerate(delta.get("tool_calls") or ()):
            parts = calls.setdefault(call.get("index", index), ["", ""])
            for at, key in enumerate(("name", "arguments")):
                parts[at] += (call.get("function") or {}).get(key) or ""
    return text, [*calls.values()]


def checked(body, due, reply):
    chunks, ended = chunks_of(reply)
    usage = (chunks[-1][1].get("usage") or {}) if chunks else {}
    if usage.get("completion_tokens") != body["max_tokens"]:
        raise RuntimeError(f"a stream of {body['max_tokens']} tokens was cut short: {chunks[-1:]}")
    pieces = [(at, choice["text"]) for at, chunk in chunks for choice in chunk["choices"] if choice["text"]]
    return Stream(due, reply[0], ended, [at for at, _ in pieces], [text for _, text in pieces])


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

    def __init__(self, port, route, body, most_reads):
        content = json.dumps(body)
        headers = f"Host: 127.0.0.1:{port}\r\nContent-Type: application/json\r\nContent-Length: {len(content)}"
        self.request = f"POST {route} HTTP/1.1\r\n{headers}\r\nConnection: close\r\n\r\n{content}".encode()
        self.sent, self.reads, self.closed = 0.0, [], asyncio.Event()
        self.most_reads = most_reads

    def connection_made(self, transport):
        self.sent, self.transport = time.perf_counter(), transport
        transport.write(self.request)
        self._leave_if_due()

    def get_buffer(self, size_hint):
        return self.buffer

    def buffer_updated(self, size):
        self.reads.append((time.perf_counter(), self.buffer[:size].tobytes()))
        self._leave_if_due()

    def connection_lost(self, error):
        self.closed.set()

    def _leave_if_due(self):
        if len(self.reads) == self.most_reads:
            self.transport.close()


async def _run(port, sessions, arrivals, timeout):
    async def make(calls, due):
        await asyncio.sleep(start + due - time.perf_counter())
        for call in calls:
            try:
                await asyncio.get_running_loop().create_connection(lambda call=call: call, "127.0.0.1", port)
                await call.closed.wait()
            except OSError as error:
                call.reads.append((time.perf_counter(), repr(error).encode()))

    def reply(call):
        return call.sent - start, [(at - start, data.decode("latin-1")) for at, data in call.reads]

    sessions = [[_Call(port, *post) for post in posts] for posts in sessions]
    start = time.perf_counter()
    tasks = [asyncio.create_task(make(*each)) for each in zip(sessions, arrivals, strict=True)]
    await asyncio.wait(tasks, timeout=timeout)
    return [[*map(reply, calls)] for calls in sessions]


if __name__ == "__main__":
    gc.disable()
    print(json.dumps(asyncio.run(_run(*json.load(sys.stdin)))))
