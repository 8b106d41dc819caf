"""The reply of `/v1/completions`."""

import itertools
from collections.abc import Iterable, Iterator

from warploom.engine.outputs import LOWEST_LOGPROB, OutputProcessor
from warploom.engine.text.detokenizer import TokenText
from warploom.server.bodies import TextBody
from warploom.server.completions import CompletionsReply, Token, Tokens, scores_of
from warploom.server.replies import Json, Served

_ECHOED_A_CHUNK = 32  # Tokens.


class TextReply(CompletionsReply[TextBody]):
    def _content(self, text: str) -> Json:
        return {"text": text}

    def _whole_choice(self, index: int) -> Json:
        return super()._whole_choice(index) | self._prompt_logprobs(self._answers[index])

    def _logprobs(self, answer: OutputProcessor, tokens: Tokens) -> Json:
        def top(at: int, part: TokenText) -> Json | None:  # Of two that are spelled alike, the first.
            return {text: value for (text, _), value in reversed(self._report(answer, at, part))} or None

        def own(at: int) -> float | None:
            return max(scores[0][1], LOWEST_LOGPROB) if (scores := scores_of(answer, at)) else None

        return {
            "tokens": (part.text for _, part in tokens()),
            "token_logprobs": (own(at) for at, _ in tokens()),
            "top_logprobs": (top(*token) for token in tokens()),
            "text_offset": (part.offset for _, part in tokens()),
        }


class EchoReply(TextReply):
    """Each choice starts with its prompt. Clients count on positions here, so every token has an entry."""
    def __init__(self, served: Served, body: TextBody, answers: list[OutputProcessor]) -> None:
        super().__init__(served, body, answers)
        prompts = zip(body.prompt, answers[::body.n], strict=True)
        self._prompts = [self._echo(given, answer.request.tokens) for given, answer in prompts]
        self._lengths: dict[int, int] = {}  # Of the text that each choice's chunks have had.

    def chunks(self, index: int) -> Iterator[bytes]:
        if index not in self._lengths:
            prompt = self._prompts[index // self._body.n]
            self._lengths[index] = sum(len(part.text) for _, part in prompt)
            for start in range(0, len(prompt), _ECHOED_A_CHUNK):
                tokens = prompt[start:start + _ECHOED_A_CHUNK]
                content = self._content("".join(part.text for _, part in tokens))
                yield self._chunk(self._choice(index, content, tokens.copy, None))
        yield from super().chunks(index)

    def _echo(self, given: str | list[int], ids: list[int]) -> list[Token]:
        """Special tokens have their names, but for a BOS that the tokenizer put before a string."""
        frontend = self._served.frontend
        name, _, is_special = frontend.tokenizer.spell(ids[0])
        has_bos = isinstance(given, str) and is_special and len(ids) > 1 and not given.encode().startswith(name)
        parts: Iterable[TokenText
                        | None] = [None, *frontend.token_texts(ids[1:])] if has_bos else frontend.token_texts(ids)
        return [*_in_a_row(parts, -len(ids), 0)]

    def _new_tokens(self, index: int) -> list[Token]:
        start = self._reported[index]
        tokens = [*_in_a_row(self._answers[index].detokenizer.token_texts(start), start, self._lengths[index])]
        self._reported[index] += len(tokens)
        self._lengths[index] += sum(len(part.text) for _, part in tokens)
        return tokens

    def _all_tokens(self, index: int) -> Iterable[Token]:
        prompt = self._prompts[index // self._body.n]
        last = prompt[-1][1]
        answer = _in_a_row(self._answers[index].detokenizer.token_texts(0), 0, last.offset + len(last.text))
        return itertools.chain(prompt, answer)

    def _whole_text(self, index: int) -> str:
        return "".join([part.text for _, part in self._prompts[index // self._body.n]]) + super()._whole_text(index)


def _in_a_row(parts: Iterable[TokenText | None], start: int, offset: int) -> Iterator[Token]:
    for at, part in enumerate(parts, start):
        yield at, part._replace(offset=offset) if part else TokenText(offset, "", b"")
        offset += len(part.text) if part else 0


def text_reply(served: Served, body: TextBody, answers: list[OutputProcessor]) -> TextReply:
    return (EchoReply if body.echo else TextReply)(served, body, answers)
