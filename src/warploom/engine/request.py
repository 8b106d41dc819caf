"""A request, as the engine core and its caller share it, and the checks of its prompt."""

import contextlib
import operator
import struct
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np
import torch

from warploom.engine.grammar import Matcher
from warploom.engine.params import SamplingParams
from warploom.runtime.errors import ContextLengthError, InputError

# A request is put here when it ends, and with each token if it `tells_each_token`. None only wakes the reader.
Inbox: TypeAlias = "SimpleQueue[Request | None]"

# A token's log-probabilities are kept as bytes of these, the drawn token's first. As a dict they would take ten times
# the memory.
LOGPROB = np.dtype([("token", np.int32), ("value", np.float32)])
_unpack_logprobs = struct.Struct("=if").iter_unpack  # The same layout, and quicker for a few.


def random_seed() -> int:
    """A seed that follows `torch.manual_seed`."""
    return int(torch.randint(2**62, (), device="cpu"))


class Request:
    """All that is needed to go on with a text, whatever has become of its pages.

    Each change is one assignment or one append, and `done` is set after its cause. So any thread may read or cancel it
    with no lock.
    """

    inbox: Inbox  # Set when it is submitted, as is `on_cancel`. Until then it can be pickled.

    def __init__(
        self, prompt: list[int], params: SamplingParams, context: int, stop_ids: frozenset[int],
        matcher: Matcher | None = None
    ) -> None:
        self.tokens, self.prompt_tokens, self.params = prompt, len(prompt), params
        self.limit = min(len(prompt) + params.max_tokens, context)  # Of `tokens`.
        self.least = len(prompt) + params.min_tokens  # Of `tokens`, before one of `stop_ids` may come.
        self.stop_ids, self.matcher = frozenset(params.stop_token_ids or ()), matcher
        if matcher or not params.ignore_eos:
            self.stop_ids |= stop_ids
        self.seed = random_seed() if params.seed is None else params.seed
        self._logprobs: dict[int, bytes] = {}  # By index in the answer.
        # From the prompt's second token on, a row of `LOGPROB` each. It is whole before the first token is accepted.
        self.prompt_logprobs: np.ndarray | None = None
        self.cached_tokens: int | None = None  # Set when it first runs.
        self.is_scored = False  # The prompt has run, of a request that draws nothing.
        self.error: Exception | None = None
        self.done = False
        self.tells_each_token = True
        self.streams = False  # Somebody sees each token as it comes, so steps should be short while it decodes.
        self.on_cancel: Callable[[Request], None] | None = None

    @property
    def drawn(self) -> int:
        return len(self.tokens) - self.prompt_tokens

    @property
    def needs_scores(self) -> bool:
        return self.params.prompt_logprobs is not None and not self.drawn

    def answer(self, start: int, end: int) -> list[int]:
        return self.tokens[self.prompt_tokens + start:self.prompt_tokens + end]

    def logprobs(self, index: int) -> Iterator[tuple[int, float]]:
        """The drawn token's, and then the best tokens', among which it may come again."""
        return _unpack_logprobs(self._logprobs[index])

    def logprob_entries(self, start: int, end: int) -> list[bytes] | None:
        """What `accept` was given with these tokens of the answer."""
        return None if self.params.logprobs is None else [self._logprobs[index] for index in range(start, end)]

    def accept_scores(self, position: int, entries: np.ndarray) -> None:
        """What the model said of the prompt's next tokens, from `position` on. The same may come again."""
        if self.prompt_logprobs is None:
            self.prompt_logprobs = np.zeros((self.prompt_tokens - 1, entries.shape[1]), LOGPROB)
        self.prompt_logprobs[position:position + len(entries)] = entries

    def accept(self, token: int, logprobs: bytes | None) -> None:
        tokens = self.tokens
        if len(tokens) == self.limit:
            self.is_scored, self.done = True, True
            self.inbox.put(self)
            return
        if logprobs is not None:
            self._logprobs[len(tokens) - self.prompt_tokens] = logprobs
        ends = token in self.stop_ids or len(tokens) + 1 == self.limit
        try:
            tokens.append(token)
        finally:  # Ctrl-C as `append` returns must not leave a request open after its last token.
            if ends:
                self.done = True
        if ends or self.tells_each_token:
            self.inbox.put(self)

    def fail(self, error: Exception) -> None:
        self.error, self.done = error, True
        self.inbox.put(self)

    def cancel(self) -> None:
        """Its pages, or its place in the queue, go to others from the next step on."""
        was_open, self.done = not self.done, True
        if was_open and self.on_cancel:
            self.on_cancel(self)


def as_python(value: Any) -> Any:
    """A tensor or an array as a list or a number. Anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_one_prompt(
    prompt: Any, for_messages: str = "messages go to `chat`, one conversation a call",
    for_several: str = "`generate` takes several prompts, in one flat list"
) -> None:
    """Says what was given in place of a prompt, and where that belongs."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    if isinstance(prompt, Mapping):
        got = f"a {type(prompt).__name__} ({for_messages})"
    elif isinstance(first, Mapping):
        got = f"a list of messages ({for_messages})"
    elif isinstance(first, str | list | tuple):
        got = f"a list of {'strings' if isinstance(first, str) else 'lists'} ({for_several})"
    elif isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        got = f"a {type(prompt).__name__}"
    else:
        return
    raise InputError(f"prompt: expected a string or a list of token ids, got {got}")


def checked_ids(ids: Any, vocabulary: int, limit: int) -> list[int]:
    """A new list of the ids, of which there may be 1 to `limit`."""
    ids = as_python(ids)
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes):
        raise InputError(f"expected a list of token ids, got a {type(ids).__name__}")
    if len(ids) == 0:
        raise InputError("the prompt is empty")
    if len(ids) > limit:
        raise ContextLengthError(
            f"the prompt is too long: it has {len(ids):,} tokens, "
            f"and the context has room for {limit:,}"
        )
    if operator.countOf(map(type, ids), int) == len(ids) and _are_below(ids, vocabulary):
        return list(ids)  # The loop below takes as long as a GPU's prefill.
    for index, token in enumerate(ids):
        if not isinstance(token, Integral) or isinstance(token, bool):
            raise InputError(f"expected a token id at index {index}, got {token!r:.40}")
        if not 0 <= int(token) < vocabulary:
            raise InputError(
                f"token id {token} at index {index} is out of range: "
                f"the model's ids go from 0 to {vocabulary - 1}"
            )
    return [int(token) for token in ids]


def _are_below(ids: Sequence[int], end: int) -> bool:
    """And none is negative. This takes a third of the time of `min` and `max`."""
    with contextlib.suppress(OverflowError):
        return bool(np.asarray(array("I", ids)).max() < end)
    return False
