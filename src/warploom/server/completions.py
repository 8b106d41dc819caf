"""What the replies of `/v1/completions` and `/v1/chat/completions` share: choices, chunks and usage."""

import json
import time
import uuid
from collections.abc import Callable, Iterable
from typing import TypeVar

from warploom.engine.outputs import LOWEST_LOGPROB, OutputProcessor
from warploom.engine.text.detokenizer import TokenText
from warploom.server.bodies import Completions
from warploom.server.errors import ApiError
from warploom.server.replies import Json, Name, Reply, Served, dumps

Asked = TypeVar("Asked", bound=Completions)
# A token with its index in the answer. The prompt's have negative ones.
Token = tuple[int, TokenText]
# Each call starts over the tokens that have an entry.
Tokens = Callable[[], Iterable[Token]]


def _event(value: Json) -> bytes:
    return b"data: %s\n\n" % dumps(value)


class CompletionsReply(Reply[Asked]):
    _PREFIX, _WHOLE, _CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: Served, body: Asked, answers: list[OutputProcessor]) -> None:
        super().__init__(served, body, answers)
        self._best = answers[0].request.params.logprobs
        self._reported = [0] * len(answers)  # Tokens of each choice that chunks have dealt with.
        self._head = {
            "id": f"{self._PREFIX}-{uuid.uuid4().hex}",
            "object": self._CHUNK if body.stream else self._WHOLE,
            "created": int(time.time()),
            "model": served.model,
        }

    def chunks(self, index: int) -> Iterable[bytes]:
        """With log-probabilities, a chunk has whole tokens."""
        answer, start, tokens = self._answers[index], self._reported[index], []
        if self._best is None:
            text, self._reported[index] = answer.detokenizer.text(start, answer.taken), answer.taken
        else:
            tokens = self._new_tokens(index)
            text = "".join([part.text for _, part in tokens])
        if not (text or tokens or answer.finish_reason):
            return ()
        return (self._chunk(self._choice(index, self._content(text), lambda: tokens, answer.finish_reason)),)

    def closing(self) -> bytes:
        usage = _event(self._usage()) if self._body.stream_options.include_usage else b""
        return usage + b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> bytes:
        return b"data: %s\n\n" % json.dumps(error.body).encode()

    def digest(self, index: int) -> None:
        self._answers[index].detokenizer.decode()

    def whole(self) -> Json:
        return self._usage() | {"choices": map(self._whole_choice, range(len(self._answers)))}

    def _chunk(self, choice: Json) -> bytes:
        return _event(self._head | {"choices": [choice]})

    def _usage(self) -> Json:
        requests = [answer.request for answer in self._answers[::self._body.n]]  # One for each prompt.
        prompt, drawn = sum(r.prompt_tokens for r in requests), sum(answer.taken for answer in self._answers)
        counts = {
            "prompt_tokens": prompt,
            "completion_tokens": drawn,
            "total_tokens": prompt + drawn,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens or 0 for r in requests)},
        }
        if replies := [answer.reply for answer in self._answers if answer.reply]:
            counts["completion_tokens_details"] = {"reasoning_tokens": sum(each.reasoning_tokens for each in replies)}
        return self._head | {"choices": [], "usage": counts}

    def _new_tokens(self, index: int) -> list[Token]:
        start = self._reported[index]
        parts = list(self._answers[index].detokenizer.token_texts(start))
        self._reported[index] += len(parts)
        return [(at, part) for at, part in enumerate(parts, start) if part]

    def _all_tokens(self, index: int) -> Iterable[Token]:
        return ((at, part) for at, part in enumerate(self._answers[index].detokenizer.token_texts(0)) if part)

    def _whole_text(self, index: int) -> str:
        return self._answers[index].detokenizer.text(0, self._answers[index].taken)

    def _whole_choice(self, index: int) -> Json:
        content, reason = self._content(self._whole_text(index)), self._answers[index].finish_reason
        return self._choice(index, content, lambda: self._all_tokens(index), reason)

    def _choice(self, index: int, content: Json, tokens: Tokens, finish_reason: str | None) -> Json:
        return {
            "index": index,
            **content,
            "logprobs": None if self._best is None else self._logprobs(self._answers[index], tokens),
            "finish_reason": finish_reason,
        }

    def _content(self, text: str) -> Json:
        raise NotImplementedError

    def _logprobs(self, answer: OutputProcessor, tokens: Tokens) -> Json:
        raise NotImplementedError

    def _report(self, answer: OutputProcessor, at: int, part: TokenText) -> list[tuple[Name, float]]:
        """The token as it stands in the text, and then the other best ones. Nothing for a prompt's first."""
        if not (scores := scores_of(answer, at)[:1 + (self._best or 0)]):
            return []
        (drawn, own), *best = scores
        report = [((part.text, tuple(part.utf8)), max(own, LOWEST_LOGPROB))]
        for token, value in best:
            if token != drawn:
                report.append((self._served.name(token), value if value > LOWEST_LOGPROB else LOWEST_LOGPROB))
        return report

    def _prompt_logprobs(self, answer: OutputProcessor) -> Json:
        """In vLLM's shape. The prompt's own token comes first, and has a rank only if it is among the best."""
        def entries(at: int) -> Json | None:
            scores = scores_of(answer, at)[:1 + count]
            ranks = {token: rank for rank, (token, _) in enumerate(scores) if rank}
            return {
                str(token): {
                    "logprob": max(value, LOWEST_LOGPROB), "rank": ranks.get(token),
                    "decoded_token": self._served.name(token)[0]
                }
                for token, value in scores
            } or None

        if self._body.prompt_logprobs is None:
            return {}
        count = self._body.prompt_logprobs
        return {"prompt_logprobs": map(entries, range(-answer.request.prompt_tokens, 0))}


def scores_of(answer: OutputProcessor, at: int) -> list[tuple[int, float]]:
    request = answer.request
    if at >= 0:
        return list(request.logprobs(at))
    return [] if at == -request.prompt_tokens or request.prompt_logprobs is None else request.prompt_logprobs[at
                                                                                                              ].tolist()
