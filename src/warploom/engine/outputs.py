"""What a request gives back, and how its tokens become that, in the caller's thread."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from warploom.engine.parsing.tools import ToolCall
from warploom.engine.reply import FinishReason, Parts, ReplyReader
from warploom.engine.request import Request
from warploom.engine.text.detokenizer import Detokenizer

LOWEST_LOGPROB = -9999.0  # Where one is written as JSON, which has no infinity.


@dataclass(frozen=True)
class Completion:
    """A whole answer or, from `LLM.stream`, what one more token added to it.

    Attributes:
        token_ids: Every token drawn, an end-of-text or stop token and a stop string's included.
        finish_reason: "stop" after either of those, "length" at `max_tokens` or the end of the context, and None while
            a stream goes on. "tool_calls" takes the place of "stop" if there are any.
        logprobs: If asked for, a dict from id to log-probability for each token, with the drawn id first. They are the
            model's own, before any setting or grammar.
        prompt_tokens: The length of the prompt.
        prompt_logprobs: If asked for, the same for each token of the prompt, with None for the first. In a stream,
            only the first piece has them.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        reasoning: In a chat, what the model thought before it answered. It is not in `text`, nor are the calls.
        tool_calls: In a stream, they all come with the last piece.
    """

    token_ids: list[int]
    finish_reason: FinishReason | None
    logprobs: list[dict[int, float]] | None
    prompt_tokens: int
    _spell: Callable[[], str] = field(repr=False, compare=False)
    prompt_logprobs: list[dict[int, float] | None] | None = None
    cached_tokens: int = field(default=0, compare=False)
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    @functools.cached_property
    def text(self) -> str:
        """Decoded on first use, so that work on ids alone needs no tokenizer."""
        return self._spell()

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        return Parts(self.reasoning, self.text, self.tool_calls).message


class OutputProcessor:
    """The engine core knows no text. Here a stop string is found, and what was drawn after it left."""
    def __init__(self, request: Request, detokenizer: Detokenizer, reply: ReplyReader | None = None) -> None:
        self.request, self.detokenizer, self.reply = request, detokenizer, reply
        self.stops = request.params.stop_strings
        self.finish_reason: FinishReason | None = None
        self.taken = 0  # Tokens of the answer.

    @property
    def has_news(self) -> bool:
        request = self.request
        has_tokens = request.prompt_tokens + self.taken < len(request.tokens)
        return has_tokens or request.error is not None or (request.is_scored and self.finish_reason is None)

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
        if request.is_scored:
            self.finish_reason = "length"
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
        completion = Completion(
            request.answer(start, end), self.finish_reason, logprobs, request.prompt_tokens, text,
            None if start or request.params.prompt_logprobs is None else self._prompt_logprobs(), request.cached_tokens
            or 0
        )
        if self.reply is None:
            return completion
        reasoning, said, calls = self.reply.take(self.finish_reason)
        return replace(
            completion, finish_reason=self.reply.finish_reason, _spell=functools.partial(str, said),
            reasoning=reasoning, tool_calls=calls
        )

    def _prompt_logprobs(self) -> list[dict[int, float] | None]:
        rows = self.request.prompt_logprobs  # A prompt of one token has none.
        return [None, *(dict(row.tolist()) for row in (() if rows is None else rows))]
