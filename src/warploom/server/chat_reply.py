"""The reply of `/v1/chat/completions`."""

import operator
from collections.abc import Iterable

from warploom.engine.outputs import OutputProcessor
from warploom.engine.parsing.parser import Delta
from warploom.engine.parsing.tools import ToolCall
from warploom.engine.reply import Parts
from warploom.engine.text.detokenizer import TokenText
from warploom.server.bodies import ChatBody
from warploom.server.completions import CompletionsReply, Tokens
from warploom.server.replies import Json, Served


class ChatReply(CompletionsReply[ChatBody]):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, body: ChatBody, answers: list[OutputProcessor]) -> None:
        super().__init__(served, body, answers)
        self._calls = [0] * len(answers)  # That each choice's chunks have begun.

    def opening(self) -> bytes:
        """Clients rely on meeting the choices in order."""
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        return b"".join([self._chunk({"index": index, **start}) for index in range(len(self._answers))])

    def chunks(self, index: int) -> Iterable[bytes]:
        if (reply := (answer := self._answers[index]).reply) is None:
            return super().chunks(index)
        deltas, tokens = reply.read(answer.finish_reason), [] if self._best is None else self._new_tokens(index)
        if not (deltas or tokens or answer.finish_reason):
            return ()
        content = {"delta": self._delta(index, deltas)}
        return (self._chunk(self._choice(index, content, lambda: tokens, reply.finish_reason)),)

    def digest(self, index: int) -> None:
        super().digest(index)
        if reply := (answer := self._answers[index]).reply:
            reply.read(answer.finish_reason)

    def whole(self) -> Json:
        return super().whole() | self._prompt_logprobs(self._answers[0])

    def _delta(self, index: int, deltas: list[Delta]) -> Json:
        delta: Json = {}
        for kind, text in deltas:
            if kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif kind == "reasoning":
                delta["reasoning"] = delta["reasoning_content"] = delta.get("reasoning", "") + text
            elif kind == "call":
                delta.setdefault("tool_calls", []).append({"index": self._calls[index], **ToolCall(text, "").as_dict()})
                self._calls[index] += 1
            else:
                calls = delta.setdefault(
                    "tool_calls", [{"index": self._calls[index] - 1, "function": {"arguments": ""}}]
                )
                calls[-1]["function"]["arguments"] += text
        return delta

    def _whole_choice(self, index: int) -> Json:
        if (reply := self._answers[index].reply) is None:
            return super()._whole_choice(index)
        parts = Parts.of(reply.deltas)
        message = parts.message | ({"reasoning": parts.reasoning} if parts.reasoning else {})
        return self._choice(index, {"message": message}, lambda: self._all_tokens(index), reply.finish_reason)

    def _content(self, text: str) -> Json:
        if self._body.stream:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, answer: OutputProcessor, tokens: Tokens) -> Json:
        def with_best(at: int, part: TokenText) -> Json:
            entries: list[Json] = [
                {"token": text, "logprob": value, "bytes": utf8}
                for (text, utf8), value in self._report(answer, at, part)
            ]
            best = sorted(entries, key=operator.itemgetter("logprob"), reverse=True)[:self._best]
            return entries[0] | {"top_logprobs": best}

        return {"content": (with_best(*token) for token in tokens())}
