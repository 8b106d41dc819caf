"""How a request is sampled, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warploom.ops.sample import check_setting
from warploom.runtime.checks import whole_number
from warploom.runtime.errors import InputError

# The settings that may be left unset, each with the value that changes nothing.
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings of one request. A value out of range is refused here, before any work.

    Of temperature, top-p, top-k and penalty, one that is None comes from the checkpoint's `generation_config.json`, or
    else changes nothing.

    Attributes:
        max_tokens: The most tokens to generate. The context may end a request sooner.
        temperature: 0 is greedy.
        top_p: 1 keeps all.
        top_k: 0 keeps all.
        repetition_penalty: Covers the prompt and what has been generated. 1 is none.
        stop: Strings that end the text. They are left out of it.
        seed: Makes the draws repeatable. None takes one from torch's generator.
        logprobs: Reports each drawn token's log-probability, and those of this many best tokens.
        ignore_eos: Goes on past the model's end-of-text tokens.
    """

    max_tokens: int = 256
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    repetition_penalty: float | None = None
    stop: str | Sequence[str] | None = None
    seed: int | None = None
    logprobs: int | None = None
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        whole_number("max_tokens", self.max_tokens, 1)
        for name in NEUTRAL:
            if (value := getattr(self, name)) is not None:
                check_setting(name, value)
        if self.ignore_eos not in (True, False):
            raise InputError(f"ignore_eos: expected true or false, got {self.ignore_eos!r:.40}")
        if self.seed is not None:
            whole_number("seed", self.seed)
        if self.logprobs is not None:
            whole_number("logprobs", self.logprobs, 0)
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InputError(f"stop: expected a string or a list of strings, none empty, got {self.stop!r}")

    def with_defaults(self, defaults: Mapping[str, Any]) -> "SamplingParams":
        """These settings, with those that are unset taken from `defaults`."""
        unset = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, **unset) if unset else self

    def setting(self, name: str) -> float:
        """One of `NEUTRAL`'s, which it falls back to."""
        return NEUTRAL[name] if (value := getattr(self, name)) is None else value

    @property
    def stop_strings(self) -> tuple[str, ...]:
        if self.stop is None:
            return ()
        return (self.stop,) if isinstance(self.stop, str) or not isinstance(self.stop, Sequence) else tuple(self.stop)
