"""The requests of `benchmarks.soak`, each with a check of its reply that holds for any weights."""

import http.client
import io
import json
import re
import types
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import agent_traffic
from benchmarks.stream_client import STREAMING, Post, message_of

CONTEXT = 1024
LEAVING = 0.15  # The share of clients that disconnect.
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_WORDS = re.findall(r"\w+", __doc__ + http.client.__doc__)
_PROBE_TOLERANCE = 0.1  # Of a log-probability. Batches round differently, and so do a prefill and the cache.


class Case(NamedTuple):
    kind: str
    post: Post
    check: Callable | None  # Takes a `Reply`, and raises `Fault`. A client that leaves has none.


class Fault(Exception):
    """A reply is missing or wrong."""


def _expect(holds, what):
    if not holds:
        raise Fault(what)


class Reply(NamedTuple):
    status: int
    objects: list  # Its JSON, or that of each event.

    @classmethod
    def of(cls, reads):
        raw = "".join(data for _, data in reads).encode("latin-1")
        response = http.client.HTTPResponse(types.SimpleNamespace(makefile=lambda _: io.BytesIO(raw)))
        try:
            response.begin()
            text = response.read().decode()
        except (http.client.HTTPException, OSError):
            raise Fault(f"lost: {raw[-200:]!r}") from None
        if not response.getheader("content-type", "").startswith("text/event-stream"):
            return cls(response.status, [json.loads(text)])
        events = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
        return cls(response.status, [json.loads(event) for event in events if event != "[DONE]"])

    def last(self):
        _expect(self.status == 200 and self.objects and not self.objects[-1].get("error"), f"failed: {self!r:.300}")
        return self.objects[-1]

    def choice(self, index=0):
        """Its text, its calls, and why it ended."""
        _expect(self.last().get("usage"), "lost: it has no usage")
        parts = [part for each in self.objects for part in each["choices"] if part["index"] == index]
        _expect(parts and parts[-1]["finish_reason"], f"lost: choice {index} did not end")
        deltas = (part.get("delta") or part.get("message") or {"content": part.get("text")} for part in parts)
        return *message_of(deltas), parts[-1]["finish_reason"]


class Mix:
    """Prompts start with one of a few prefixes, so that pages are shared, kept and driven out."""
    def __init__(self, draw, vocabulary):
        self._draw, self._ids, self._probed = draw, range(2, vocabulary - 2), {}
        self._prefixes = [draw.choices(self._ids, k=draw.randint(60, 330)) for _ in range(12)]
        self._systems = [self._text(draw.randint(20, 90)) for _ in range(6)]
        self._weights = {
            self._plain: 20, self._repeating: 15, self._long: 1, self._tools: 20, self._schema: 15, self._regex: 8,
            self._responses: 8, self._probe: 8, self._too_long: 3
        }

    def case(self):
        [make] = self._draw.choices([*self._weights], self._weights.values())
        route, body, check = make()
        if self._draw.random() < LEAVING:  # A reply that is no stream has nothing to read before its end.
            most_reads = self._draw.choice([0, 1, 2, 4]) if body.get("stream") else 0
            return Case("disconnect", Post(route, body, most_reads), None)
        return Case(make.__name__[1:].replace("_", " "), Post(route, body), check)

    def _plain(self):
        draw = self._draw
        extras = {"logprobs": 3}, {"repetition_penalty": 1.2}, {"frequency_penalty": 0.5, "min_p": 0.05}, {"top_k": 5}
        body = {"prompt": self._prompt(), "n": draw.choice([1, 1, 1, 3]), **draw.choice([{}, {}, *extras])}
        return self._fixed(body | self._sampling(), draw.randint(1, 48))

    def _repeating(self):
        """It can draw only two tokens, so lookup finds drafts, and many of them are accepted."""
        bias = dict.fromkeys(map(str, pair := self._draw.sample(self._ids, 2)), 100)
        body = {"prompt": self._prompt() + pair[:1] * 8 + pair[1:] * 8, "logit_bias": bias, **self._sampling()}
        return self._fixed(body, self._draw.randint(16, 64))

    def _long(self):
        """Its choices outgrow the cache, so that some are pre-empted."""
        return self._fixed({"prompt": self._prompt(), "n": 8, **self._sampling()}, self._draw.randint(300, 400))

    def _fixed(self, body, tokens):
        def check(reply):
            reasons = [reply.choice(index)[2] for index in range(body.get("n", 1))]
            count = reply.last()["usage"]["completion_tokens"]
            _expect({*reasons} == {"length"} and count == len(reasons) * tokens, f"{count} tokens, and {reasons}")

        return _COMPLETIONS, body | {"max_tokens": tokens, "ignore_eos": True}, check

    def _tools(self):
        draw, names = self._draw, self._draw.sample(_WORDS, 2)
        tools = [
            {"type": "function", "function": {"name": f"{name}{at}", "parameters": self._object(), "strict": True}}
            for at, name in enumerate(names)
        ]
        choice = draw.choice(["auto", "required", {"type": "function", "function": {"name": f"{names[0]}0"}}])
        body = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}

        def check(reply):
            _, calls, reason = reply.choice()
            if choice != "auto":
                _expect(reason == "tool_calls" and len(calls) == 1, f"expected one call, got {calls} and {reason}")
            for call in calls if reason == "tool_calls" else ():
                _expect(not (fault := agent_traffic.fault_of(*call, tools)), fault)

        return self._chat(body, 24 if choice == "auto" else 200, check)

    def _schema(self):
        schema = self._object()

        def check(reply):
            text, _, reason = reply.choice()
            tools = [{"function": {"name": "the answer", "parameters": schema}}]
            _expect(reason == "stop", f"{text!r} ended with {reason}")
            _expect(not (fault := agent_traffic.fault_of("the answer", text, tools)), fault)

        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        return self._chat({"response_format": form}, 200, check)

    def _regex(self):
        regex = f"({self._draw.choice(_WORDS)} [a-c]{{1,3}};){{{self._draw.randint(1, 4)}}}[0-9]{{2}}"

        def check(reply):
            text, _, reason = reply.choice()
            _expect(reason == "stop" and re.fullmatch(regex, text), f"{text!r} and {reason}, for {regex}")

        return self._chat({"regex": regex}, 200, check)

    def _responses(self):
        def check(reply):
            response = reply.last().get("response", reply.last())
            _expect(response.get("status") in ("completed", "incomplete"), f"lost: {response!r:.200}")

        body = {"instructions": self._draw.choice(self._systems), "input": self._text(10), "max_output_tokens": 24}
        return "/v1/responses", body | {"stream": self._draw.random() < 0.5}, check

    def _probe(self):
        """A prefix's best log-probabilities stay the same, whether its pages are new, shared or kept."""
        def check(reply):
            best = sorted(reply.last()["choices"][0]["logprobs"]["top_logprobs"][0].values())[-2:]
            first = self._probed.setdefault(at, best)
            _expect(max(abs(a - b) for a, b in zip(best, first, strict=True)) < _PROBE_TOLERANCE, f"{best} for {first}")

        at = self._draw.randrange(len(self._prefixes))
        return _COMPLETIONS, {"prompt": self._prefixes[at], "max_tokens": 1, "logprobs": 5, "temperature": 0}, check

    def _too_long(self):
        body = {"prompt": self._draw.choices(self._ids, k=CONTEXT + 1)}
        return _COMPLETIONS, body, lambda reply: _expect(reply.status == 400, f"expected a refusal, got {reply.status}")

    def _chat(self, body, tokens, check):
        contents = {"system": self._draw.choice(self._systems), "user": self._text(self._draw.randint(1, 20))}
        messages = [{"role": role, "content": content} for role, content in contents.items()]
        return _CHAT, body | {"messages": messages, "max_tokens": tokens, **self._sampling()}, check

    def _object(self):
        """Nearly each is new to the compiler, and all its values are short."""
        kinds = [
            {"type": "boolean"}, {"type": "integer", "minimum": 0, "maximum": self._draw.randint(1, 999)},
            {"type": "string", "maxLength": 6}, {"type": "string", "enum": self._draw.sample(_WORDS, 3)}
        ]
        properties = dict(zip(self._draw.sample(_WORDS, 2), self._draw.sample(kinds, 2), strict=True))
        return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}

    def _prompt(self):
        return self._draw.choice(self._prefixes) + self._draw.choices(self._ids, k=self._draw.randint(0, 80))

    def _text(self, words):
        return " ".join(self._draw.choices(_WORDS, k=words))

    def _sampling(self):
        sampled = {"temperature": 0.8, "top_p": 0.9, "seed": self._draw.getrandbits(31)}
        return self._draw.choice([{"temperature": 0}, sampled]) | self._draw.choice([{}, STREAMING])
