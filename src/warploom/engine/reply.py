"""Feeds a parser the tokens of an answer, and adds up what it finds."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from warploom.engine.parsing.parser import Delta, Parser
from warploom.engine.parsing.tools import ToolCall
from warploom.engine.request import Request
from warploom.engine.text.detokenizer import Detokenizer
from warploom.engine.text.tokenizer import Spelling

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
        self._tokens_read = 0
        self.finish_reason: FinishReason | None = None
        self.reasoning_tokens = 0  # Exact where the reasoning ends in a mark that is a token.

    @property
    def deltas(self) -> list[Delta]:
        """All so far."""
        return self._parser.deltas

    def read(self, finish_reason: FinishReason | None) -> list[Delta]:
        """Parses the tokens that the detokenizer has settled since the last time, and gives what they add."""
        parser, deltas, start = self._parser, self.deltas, self._tokens_read
        known, pieces = len(deltas), list[str]()
        parts = list(self._detokenizer.token_texts(start))
        for token, part in zip(self._request.answer(start, start + len(parts)), parts, strict=True):
            if token in parser.signs and (part or self._spell(token).is_special):  # Or it lies in a stop string.
                self._feed(pieces)
                pieces = [parser.signs[token]]
            else:
                pieces.append(part.text if part else "")
        self._feed(pieces)
        if finish_reason is not None and self.finish_reason is None:
            parser.end(is_cut=finish_reason == "length")
            has_calls = finish_reason == "stop" and any(delta.kind == "call" for delta in deltas)
            self.finish_reason = "tool_calls" if has_calls else finish_reason
        return deltas[known:]

    def take(self, finish_reason: FinishReason | None) -> Parts:
        """The reasoning and the text that are new. All calls come with the last of these."""
        new = Parts.of(self.read(finish_reason))
        return new._replace(tool_calls=Parts.of(self.deltas).tool_calls if finish_reason else [])

    def _feed(self, pieces: list[str]) -> None:
        """One for each token."""
        deltas, known = self.deltas, len(self.deltas)
        self._tokens_read += len(pieces)
        self._parser.feed("".join(pieces))
        if len(deltas) > known and deltas[known].kind == "reasoning":
            self.reasoning_tokens = self._tokens_read
