"""Feeds a parser the tokens of an answer, and adds up what it finds."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from warploom.engine.parsing.parser import Delta, Parser
from warploom.engine.parsing.tools import ToolCall
from warploom.engine.request import Request
from warploom.engine.text.detokenizer import Detokenizer
from warploom.engine.text.tokenizer import REPLACEMENT, Spelling

FinishReason = Literal["stop", "length", "tool_calls"]


class Parts(NamedTuple):
    reasoning: str
    text: str
    tool_calls: list[ToolCall]

    @classmethod
    def of(cls, deltas: Sequence[Delta]) -> "Parts":
        texts: dict[str, list[str]] = {"reasoning": [], "text": [], "arguments": []}
        calls = []
        for kind, text in deltas:
            if kind == "call":
                texts["arguments"] = []
                calls.append((text, texts["arguments"]))
            else:
                texts[kind].append(text)
        made = [ToolCall(name, "".join(arguments)) for name, arguments in calls]
        return cls("".join(texts["reasoning"]), "".join(texts["text"]), made)

    @property
    def message(self) -> dict[str, Any]:
        """In the OpenAI protocol's shape, which `chat` takes back."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text or (None if self.tool_calls else "")}
        message |= {"reasoning_content": self.reasoning} if self.reasoning else {}
        return message | ({"tool_calls": [call.as_dict() for call in self.tool_calls]} if self.tool_calls else {})


class ReplyReader:
    def __init__(
        self, parser: Parser, request: Request, detokenizer: Detokenizer, spell: Callable[[int], Spelling]
    ) -> None:
        self._parser, self._request, self._detokenizer, self._spell = parser, request, detokenizer, spell
        self._tokens_read, self._has_stops = 0, bool(request.params.stop_strings)
        self.finish_reason: FinishReason | None = None
        self.reasoning_tokens = 0  # Exact where the reasoning ends in a mark that is a token.

    @property
    def deltas(self) -> list[Delta]:
        """All so far."""
        return self._parser.deltas

    def read(self, finish_reason: FinishReason | None) -> list[Delta]:
        """Parses the tokens that the detokenizer has settled since the last time, and gives what they add."""
        parser, deltas = self._parser, self._parser.deltas
        known = len(deltas)
        for count, text in self._settled_runs() if self._has_stops else self._runs():
            before = len(deltas)
            parser.feed(text)
            self._tokens_read += count
            if len(deltas) > before and deltas[before].kind == "reasoning":
                self.reasoning_tokens = self._tokens_read
        if finish_reason is not None and self.finish_reason is None:
            parser.end(is_cut=finish_reason == "length")
            has_calls = finish_reason == "stop" and any(delta.kind == "call" for delta in deltas)
            self.finish_reason = "tool_calls" if has_calls else finish_reason
        return deltas[known:]

    def take(self, finish_reason: FinishReason | None) -> Parts:
        """The reasoning and the text that are new. All calls come with the last of these."""
        new = Parts.of(self.read(finish_reason))
        return new._replace(tool_calls=Parts.of(self.deltas).tool_calls if finish_reason else [])

    def _runs(self) -> list[tuple[int, str]]:
        """The new tokens' text, cut at marks, with each run's count of tokens. Without stop strings all is settled."""
        start, end = self._tokens_read, self._detokenizer.pushed
        signs, text, runs = self._parser.signs, self._detokenizer.text, []
        for at, token in enumerate(self._request.answer(start, end), start):
            if token in signs:
                broken = REPLACEMENT * text(at, at + 1).startswith(REPLACEMENT)  # It may end part of a character.
                runs += [(at - start, text(start, at) + broken), (1, signs[token])]
                start = at + 1
        return [*runs, (end - start, text(start, end))]

    def _settled_runs(self) -> list[tuple[int, str]]:
        """A token at a time, and none that a stop string may yet take."""
        start, signs, runs = self._tokens_read, self._parser.signs, []
        parts = list(self._detokenizer.token_texts(start))
        for token, part in zip(self._request.answer(start, start + len(parts)), parts, strict=True):
            is_mark = token in signs and (part or self._spell(token).is_special)  # Or it lies in a stop string.
            runs.append((1, signs[token] if is_mark else part.text if part else ""))
        return runs
