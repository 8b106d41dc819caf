"""A request, as the batcher and its caller share it."""

from collections.abc import Callable
from queue import SimpleQueue
from typing import TypeAlias

import numpy as np
import torch

from warploom.engine.params import SamplingParams

# A request is put here whenever it has news. None only wakes the reader.
Inbox: TypeAlias = "SimpleQueue[Request | None]"

# A token's log-probabilities are kept as bytes of these, the drawn token's first. As a dict they
# would take ten times the memory.
LOGPROB = np.dtype([("token", np.int32), ("value", np.float32)])


def random_seed() -> int:
    """A seed that follows `torch.manual_seed`."""
    return int(torch.randint(2**62, (), device="cpu"))


class Request:
    """All that is needed to go on with a text, whatever has become of its pages.

    Each change is one assignment or one append, so any thread may read or cancel it with no lock.
    """

    inbox: Inbox  # Set when it is submitted, as is `on_cancel`.

    def __init__(
        self, prompt: list[int], params: SamplingParams, context: int, stop_ids: frozenset[int]
    ) -> None:
        self.tokens, self.prompt_tokens, self.params = prompt, len(prompt), params
        self.limit = min(len(prompt) + params.max_tokens, context)  # Of `tokens`.
        self.stop_ids = frozenset[int]() if params.ignore_eos else stop_ids
        self.seed = random_seed() if params.seed is None else params.seed
        self._logprobs: dict[int, bytes] = {}  # By index in the answer.
        self.error: Exception | None = None
        self.cancelled = False
        self.on_cancel: Callable[[Request], None] = lambda _: None

    @property
    def drawn(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def done(self) -> bool:
        length = len(self.tokens)
        ended = self.tokens[-1] in self.stop_ids and length > self.prompt_tokens
        return ended or length == self.limit or self.cancelled or self.error is not None

    def answer(self, start: int, end: int) -> list[int]:
        return self.tokens[self.prompt_tokens + start : self.prompt_tokens + end]

    def logprobs(self, index: int) -> dict[int, float]:
        return dict(np.frombuffer(self._logprobs[index], LOGPROB).tolist())

    def accept(self, token: int, logprobs: bytes | None) -> None:
        if logprobs is not None:
            self._logprobs[self.drawn] = logprobs
        self.tokens.append(token)
        self.inbox.put(self)

    def fail(self, error: Exception) -> None:
        self.error = error
        self.inbox.put(self)

    def cancel(self) -> None:
        """Its pages, or its place in the queue, go to others from the next step on."""
        was_open, self.cancelled = not self.done, True
        if was_open:
            self.on_cancel(self)
