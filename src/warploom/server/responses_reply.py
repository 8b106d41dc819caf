"""The reply of `/v1/responses`: a row of items, each of which a stream opens, fills and closes."""

import itertools
import operator
import time
import uuid
from collections.abc import Iterable, Iterator

from warploom.engine.outputs import OutputProcessor
from warploom.engine.parsing.parser import Delta
from warploom.engine.parsing.tools import ToolCall, function_of
from warploom.server.errors import ApiError
from warploom.server.replies import Json, Reply, Served, dumps, valid_unicode
from warploom.server.responses_body import ResponsesBody

# For each type of item: the start of its id, and the name of its text in events.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text"), "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments")
}


class ResponsesReply(Reply[ResponsesBody]):
    def __init__(self, served: Served, body: ResponsesBody, answers: list[OutputProcessor]) -> None:
        super().__init__(served, body, answers)
        [self._answer], self._numbers, self._taken = answers, itertools.count(), 0
        self._output: list[Json] = []  # The items that are closed.
        self._item: Json | None = None
        self._pieces: list[str] = []  # Of the open item's text.
        self._head = {
            "id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": int(time.time()),
            "model": served.model, "error": None, "incomplete_details": None, "usage": None, "store": False,
            **_settings(body)
        }
        try:
            dumps(self._head)
        except ValueError as error:
            raise ApiError(400, f"the body cannot be repeated in the response: {error!s:.200}") from None

    def frame(self, *events: Json) -> bytes:
        numbered = (event | {"sequence_number": next(self._numbers)} for event in events)
        return b"".join(
            [b"event: %s\ndata: %s\n\n" % (str(event["type"]).encode(), dumps(event)) for event in numbered]
        )

    def opening(self) -> bytes:
        response = self._head | {"status": "in_progress", "output": []}
        return self.frame(*({"type": f"response.{name}", "response": response} for name in ("created", "in_progress")))

    def chunks(self, index: int) -> Iterable[bytes]:
        return [self.frame(*events)] if (events := [*self._advance()]) else []

    def closing(self) -> bytes:
        events = [*self._close_last()]
        response = self._response()
        return self.frame(*events, {"type": f"response.{response['status']}", "response": response})

    def failure(self, error: ApiError) -> bytes:
        cause = {
            "code": "server_error" if error.status_code >= 500 else "invalid_prompt",
            "message": valid_unicode(error.detail)
        }
        response = self._head | {"status": "failed", "output": self._output, "error": cause}
        return self.frame({"type": "response.failed", "response": response})

    def digest(self, index: int) -> None:
        list(self._advance())

    def whole(self) -> Json:
        list(self._close_last())
        return self._response()

    @property
    def _status(self) -> str:
        return "incomplete" if self._answer.finish_reason == "length" else "completed"

    def _response(self) -> Json:
        answer, request = self._answer, self._answer.request
        reasoning_tokens = answer.reply.reasoning_tokens if answer.reply else 0
        usage = {
            "input_tokens": request.prompt_tokens,
            "input_tokens_details": {"cached_tokens": request.cached_tokens or 0, "cache_write_tokens": 0},
            "output_tokens": answer.taken,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": request.prompt_tokens + answer.taken,
        }
        details = {"reason": "max_output_tokens"} if self._status == "incomplete" else None
        return self._head | {
            "status": self._status, "output": self._output, "usage": usage, "incomplete_details": details
        }

    def _advance(self) -> Iterator[Json]:
        answer = self._answer
        if answer.reply:
            deltas = answer.reply.read(answer.finish_reason)
        else:
            deltas, self._taken = [Delta("text", answer.detokenizer.text(self._taken, answer.taken))], answer.taken
        for kind, group in itertools.groupby(deltas, operator.attrgetter("kind")):
            if kind == "call":
                for _, name in group:
                    yield from self._open("function_call", name=name, call_id=ToolCall(name, "").id)
            elif text := "".join([delta.text for delta in group]):
                wanted = {"reasoning": "reasoning", "text": "message", "arguments": "function_call"}[kind]
                if self._item is None or self._item["type"] != wanted:
                    yield from self._open(wanted)
                self._pieces.append(text)
                yield self._text_event("delta", delta=text)

    def _open(self, kind: str, **fields: str) -> Iterator[Json]:
        yield from self._close("completed")
        own: Json = {"role": "assistant"} if kind == "message" else {"summary": []} if kind == "reasoning" else fields
        self._item, self._pieces = {"type": kind, "id": f"{_ITEMS[kind][0]}_{uuid.uuid4().hex}", **own}, []
        empty: Json = {"arguments": ""} if kind == "function_call" else {"content": []}
        yield self._event("output_item.added", item=self._item | empty | {"status": "in_progress"})
        if kind != "function_call":
            yield self._part_event("added", _part(kind, ""))

    def _close(self, status: str) -> Iterator[Json]:
        if (item := self._item) is None:
            return
        text = "".join(self._pieces)
        if item["type"] == "function_call":
            yield self._text_event("done", name=item["name"], arguments=text)
            closed = item | {"arguments": text, "status": status}
        else:
            yield self._text_event("done", text=text)
            yield self._part_event("done", part := _part(item["type"], text))
            closed = item | {"content": [part], "status": status}
        yield self._event("output_item.done", item=closed)
        self._output.append(closed)
        self._item = None

    def _close_last(self) -> Iterator[Json]:
        if self._item is None:  # An answer with no text is still a message.
            yield from self._open("message")
        yield from self._close(self._status)

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "output_index": len(self._output), **fields}

    def _part_event(self, name: str, part: Json) -> Json:
        assert self._item is not None
        return self._event(f"content_part.{name}", item_id=self._item["id"], content_index=0, part=part)

    def _text_event(self, name: str, /, **fields: object) -> Json:
        assert self._item is not None
        kind = self._item["type"]
        fields |= {} if kind == "function_call" else {"content_index": 0}
        fields |= {"logprobs": []} if kind == "message" else {}
        return self._event(f"{_ITEMS[kind][1]}.{name}", item_id=self._item["id"], **fields)


def _part(kind: str, text: str) -> Json:
    return {"type": _ITEMS[kind][1], "text": text} | ({"annotations": [], "logprobs": []} if kind == "message" else {})


def _settings(body: ResponsesBody) -> Json:
    """A response repeats what it was asked with."""
    tools = [
        {"type": "function", "parameters": None, "strict": False, **(function_of(tool) or {})}
        for tool in body.tools or ()
    ]
    choice = function_of(body.tool_choice)
    settings = body.model_dump(
        include={
            "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "temperature", "top_p", "reasoning"
        }
    )
    return settings | {
        "tools": tools,
        "tool_choice": {"type": "function", **choice} if choice else body.tool_choice,
        "text": body.text.model_dump(by_alias=True, exclude_none=True),
    }
