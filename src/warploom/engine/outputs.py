"""What a request gives back, and how its tokens become that, in the caller's thread."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from warploom.engine.request import Request
from warploom.engine.text.detokenizer import Detokenizer

FinishReason = Literal["stop", "length"]
LOWEST_LOGPROB = -9999.0  # Where one is written as JSON, which has no infinity.


@dataclass(frozen=True)
class Completion:
    """A whole answer or, from `LLM.stream`, what one more token added to it.

    Attributes:
        token_ids: Every token drawn, an end-of-text token and a stop string's included.
        finish_reason: "stop" after either of those, "length" at `max_tokens` or the end of the context, and None while
            a stream goes on.
        logprobs: If asked for, a dict from id to log-probability for each token, with the drawn id first. They are the
            model's own, before penalty and temperature.
        prompt_tokens: The length of the prompt.
    """

    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[dict[int, float]] | None
    prompt_tokens: int
    _spell: Callable[[], str] = field(repr=False, compare=False)

    @functools.cached_property
    def text(self) -> str:
        """Decoded on first use, so that work on ids alone needs no tokenizer."""
        return self._spell()


class OutputProcessor:
    """The engine core knows no text. Here a stop string is found, and what was drawn after it left."""
    def __init__(self, request: Request, detokenizer: Detokenizer) -> None:
        self.request, self.detokenizer = request, detokenizer
        self.stops = request.params.stop_strings
        self.finish_reason: FinishReason | None = None
        self.taken = 0  # Tokens of the answer.

    @property
    def has_news(self) -> bool:
        request = self.request
        return request.prompt_tokens + self.taken < len(request.tokens) or request.error is not None

    def take(self, most: int | None = None) -> Completion:
        """What is new, in up to `most` tokens. Raises the request's error if nothing else is."""
        taken = self.advance(most)
        return self._completion(self.taken - taken)

    def whole(self) -> Completion:
        """The answer of a request that is done."""
        while self.finish_reason is None and self.has_news:
            self.advance()
        return self._completion(0)

    def advance(self, most: int | None = None) -> int:
        """`take`, for a caller that needs only the count of tokens."""
        request, start = self.request, self.taken
        error, end = request.error, request.drawn
        if error is not None and self.taken == end:
            raise error
        if most is not None and self.taken + most < end:
            end = self.taken + most
        while self.taken < end and self.finish_reason is None:
            tokens = request.answer(self.taken, self.taken + 1 if self.stops else end)
            self.taken += len(tokens)
            ended = tokens[-1] in request.stop_ids
            full = request.prompt_tokens + self.taken == request.limit
            stopped = self.detokenizer.push(tokens, last=ended or full, has_eos=ended)
            if ended or stopped or full:
                self.finish_reason = "stop" if ended or stopped else "length"
                request.cancel()
        return self.taken - start

    def _completion(self, start: int) -> Completion:
        request, end = self.request, self.taken
        reports = request.params.logprobs is not None
        logprobs = [dict(request.logprobs(index)) for index in range(start, end)] if reports else None
        text = functools.partial(self.detokenizer.text, start, end)
        return Completion(request.answer(start, end), self.finish_reason, logprobs, request.prompt_tokens, text)
