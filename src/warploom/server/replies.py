"""Answers as the protocol's objects.

A reply with log-probabilities can take hundreds of megabytes. So its long lists are iterators, and `json_parts` writes
it a part at a time.
"""

import functools
import operator
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from pydantic_core import to_json

from warploom.engine.outputs import LOWEST_LOGPROB, OutputProcessor
from warploom.engine.text.detokenizer import TokenText
from warploom.engine.text.tokenizer import Spelling

Json = dict[str, Any]
# Each call starts over the tokens that have a part in the text, with their indices in the answer.
Tokens = Callable[[], Iterable[tuple[int, TokenText]]]
# A token's text and bytes, as an alternative to the one that was drawn.
Name = tuple[str, tuple[int, ...]]

# In ASCII, since clients split a stream at Unicode's line breaks too. An iterator is written as a list.
dumps = functools.partial(to_json, ensure_ascii=True, inf_nan_mode="null")


def json_parts(value: Any) -> Iterator[bytes]:
    """`dumps`, with a part for each item of an iterator that stands alone or within dicts."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from json_parts(item)
        yield b"]"
    elif isinstance(value, dict) and _has_iterator(value):
        for index, (key, item) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", dumps(key))
            yield from json_parts(item)
        yield b"}"
    else:
        yield dumps(value)


def _has_iterator(value: Json) -> bool:
    return any(hasattr(item, "__next__") or (type(item) is dict and _has_iterator(item)) for item in value.values())


def namer(spell: Callable[[int], Spelling]) -> Callable[[int], Name]:
    @functools.cache
    def name(token: int) -> Name:
        utf8 = spell(token).within
        return utf8.decode(errors="backslashreplace"), tuple(utf8)

    return name


class TextReply:
    """Of `/v1/completions`."""

    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, streams: bool, answers: list[OutputProcessor], name: Callable[[int], Name]) -> None:
        self._streams, self._answers, self._name = streams, answers, name
        self._best = answers[0].request.params.logprobs
        self._reported = [0] * len(answers)  # Tokens of each choice that chunks have dealt with.
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "object": self._CHUNK if streams else self._WHOLE,
            "created": int(time.time()),
            "model": model.encode(errors="backslashreplace").decode(),  # A path may not be valid Unicode.
        }

    def opening(self) -> list[Json]:
        """The chunks that a stream starts with."""
        return []

    def chunk(self, index: int) -> Json | None:
        """What a choice has taken since its last chunk, or None. With log-probabilities, it has whole tokens."""
        answer, start, tokens = self._answers[index], self._reported[index], []
        if self._best is None:
            text, self._reported[index] = answer.detokenizer.text(start, answer.taken), answer.taken
        else:
            parts = list(answer.detokenizer.token_texts(start))
            self._reported[index] += len(parts)
            tokens = [(at, part) for at, part in enumerate(parts, start) if part]
            text = "".join([part.text for _, part in tokens])
        if not (text or tokens or answer.finish_reason):
            return None
        return self._head | {"choices": [self._choice(index, text, lambda: tokens)]}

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
            return {text: value for (text, _), value in reversed(self._report(answer, at, part))}

        return {
            "tokens": (part.text for _, part in tokens()),
            "token_logprobs": (max(next(answer.request.logprobs(at))[1], LOWEST_LOGPROB) for at, _ in tokens()),
            "top_logprobs": (top(*token) for token in tokens()),
            "text_offset": (part.offset for _, part in tokens()),
        }

    def _report(self, answer: OutputProcessor, at: int, part: TokenText) -> list[tuple[Name, float]]:
        """The drawn token as it stands in the text, and then the other best ones."""
        (drawn, own), *best = answer.request.logprobs(at)
        report = [((part.text, tuple(part.utf8)), max(own, LOWEST_LOGPROB))]
        for token, value in best:
            if token != drawn:
                report.append((self._name(token), value if value > LOWEST_LOGPROB else LOWEST_LOGPROB))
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
                {"token": text, "logprob": value, "bytes": utf8}
                for (text, utf8), value in self._report(answer, at, part)
            ]
            best = sorted(entries, key=operator.itemgetter("logprob"), reverse=True)[:self._best]
            return entries[0] | {"top_logprobs": best}

        return {"content": (with_best(*token) for token in tokens())}
