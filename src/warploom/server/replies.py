"""Answers as the protocol's objects.

A reply with log-probabilities can take hundreds of megabytes. So its long lists are iterators, and `json_parts` writes
it a part at a time.
"""

import json
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from warploom.engine.outputs import LOWEST_LOGPROB, Completion, OutputProcessor
from warploom.engine.text.detokenizer import TokenText
from warploom.engine.text.tokenizer import Spelling

Json = dict[str, Any]
# Each call starts over the tokens that have a part in the text, with their indices in the answer.
Tokens = Callable[[], Iterable[tuple[int, TokenText]]]

_dumps = json.JSONEncoder(allow_nan=False).encode


def json_parts(value: Any) -> Iterator[str]:
    """JSON in ASCII. An iterator, alone or within dicts, is written as a list."""
    if isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " * bool(index)
            yield from json_parts(item)
        yield "]"
    elif isinstance(value, dict) and _has_iterator(value):
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{_dumps(key)}: "
            yield from json_parts(item)
        yield "}"
    else:
        yield _dumps(value)


def _has_iterator(value: Json) -> bool:
    return any(hasattr(item, "__next__") or (type(item) is dict and _has_iterator(item)) for item in value.values())


class TextReply:
    """Of `/v1/completions`."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, model: str, streams: bool, answers: list[OutputProcessor], spell: Callable[[int], Spelling]
    ) -> None:
        self._streams, self._answers, self._spell = streams, answers, spell
        self._best = answers[0].request.params.logprobs
        self._reported = [0] * len(answers)  # Tokens of each choice that chunks have dealt with.
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "object": self._CHUNK if streams else self._WHOLE,
            "created": int(time.time()),
            "model": model,
        }

    def opening(self) -> list[Json]:
        """The chunks that a stream starts with."""
        return []

    def chunk(self, index: int, piece: Completion) -> Json | None:
        """None if there is nothing to tell yet. With log-probabilities, it has whole tokens."""
        text, tokens = piece.text, []
        if self._best is not None:
            start = self._reported[index]
            parts = list(self._answers[index].detokenizer.token_texts(start))
            self._reported[index] += len(parts)
            tokens = [(at, part) for at, part in enumerate(parts, start) if part]
            text = "".join(part.text for _, part in tokens)
        if not (text or tokens or piece.finish_reason):
            return None
        choice = self._choice(index, text, lambda: tokens)
        return self._head | {"choices": [choice] if self._best is None else iter([choice])}

    def whole(self, n: int) -> Json:
        return self.usage(n) | {"choices": map(self._whole_choice, range(len(self._answers)))}

    def usage(self, n: int) -> Json:
        """Each `n` answers have one prompt."""
        prompt = sum(answer.request.prompt_tokens for answer in self._answers[::n])
        drawn = sum(answer.taken for answer in self._answers)
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": drawn,
            "total_tokens": prompt + drawn,
        }
        return self._head | {"choices": [], "usage": counts}

    def _whole_choice(self, index: int) -> Json:
        detokenizer = self._answers[index].detokenizer
        return self._choice(
            index, detokenizer.text(0, self._answers[index].taken), lambda:
            ((at, part) for at, part in enumerate(detokenizer.token_texts(0)) if part)
        )

    def _choice(self, index: int, text: str, tokens: Tokens) -> Json:
        answer = self._answers[index]
        return {
            "index": index,
            **self._content(text),
            "logprobs": None if self._best is None else self._logprobs(answer, tokens),
            "finish_reason": answer.finish_reason,
        }

    def _content(self, text: str) -> Json:
        return {"text": text}

    def _logprobs(self, answer: OutputProcessor, tokens: Tokens) -> Json:
        def top(at: int, part: TokenText) -> Json:  # Of two that are spelled alike, the first.
            return {text: value for text, _, value in reversed(self._report(answer, at, part))}

        return {
            "tokens": (part.text for _, part in tokens()),
            "token_logprobs": (self._report(answer, *token, most=1)[0][2] for token in tokens()),
            "top_logprobs": (top(*token) for token in tokens()),
            "text_offset": (part.offset for _, part in tokens()),
        }

    def _report(self, answer: OutputProcessor, at: int, part: TokenText,
                most: int | None = None) -> list[tuple[str, bytes, float]]:
        """The drawn token as it stands in the text, and then the other best ones."""
        (_, own), *others = list(answer.request.logprobs(at).items())[:most]
        report = [(part.text, part.utf8, max(own, LOWEST_LOGPROB))]
        for token, value in others:
            utf8 = self._spell(token).within
            report.append((utf8.decode(errors="backslashreplace"), utf8, max(value, LOWEST_LOGPROB)))
        return report


class ChatReply(TextReply):
    _PREFIX, _WHOLE, _CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        """Clients rely on meeting the choices in order."""
        start = {"delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        indices = range(len(self._answers))
        return [self._head | {"choices": [{"index": index, **start}]} for index in indices]

    def _content(self, text: str) -> Json:
        if self._streams:
            return {"delta": {"content": text}}
        return {"message": {"role": "assistant", "content": text}}

    def _logprobs(self, answer: OutputProcessor, tokens: Tokens) -> Json:
        def with_best(at: int, part: TokenText) -> Json:
            entries: list[Json] = [
                {"token": text, "logprob": value, "bytes": list(utf8)}
                for text, utf8, value in self._report(answer, at, part)
            ]
            best = sorted(entries, key=lambda entry: -entry["logprob"])[:self._best]
            return entries[0] | {"top_logprobs": best}

        return {"content": (with_best(*token) for token in tokens())}
