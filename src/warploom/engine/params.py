"""How a request is sampled, and when it ends."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warploom.ops.sample import check_setting
from warploom.runtime.checks import whole_number
from warploom.runtime.errors import InputError

# The settings that may be left unset, each with the value that changes nothing.
NEUTRAL = {
    "temperature": 1.0, "top_p": 1.0, "top_k": 0, "repetition_penalty": 1.0, "min_p": 0.0, "frequency_penalty": 0.0,
    "presence_penalty": 0.0
}

_MOST_PROMPT_LOGPROBS = 100  # A step keeps so many for each of its tokens.


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings of one request. A value out of range is refused here, before any work.

    A sampling setting that is None comes from the checkpoint's `generation_config.json`, or else changes nothing. They
    apply in vLLM's order: grammar, bias, the three penalties, temperature, min-p, top-k, top-p.

    Attributes:
        max_tokens: The most tokens to generate. The context may end a request sooner. 0 only scores the prompt, and
            needs `prompt_logprobs`.
        temperature: 0 is greedy.
        top_p: 1 keeps all.
        top_k: 0 keeps all.
        repetition_penalty: Covers the prompt and what has been generated. 1 is none.
        stop: Strings that end the text. They are left out of it.
        seed: Makes the draws repeatable. None takes one from torch's generator.
        logprobs: Reports each drawn token's log-probability, and those of this many best tokens.
        ignore_eos: Goes on past the model's end-of-text tokens. The end of a grammar still ends the answer.
        min_p: Drops tokens less likely than this share of the best one's probability. 0 keeps all.
        frequency_penalty: Taken off a token's logit for each time that the answer has it.
        presence_penalty: Taken off a token's logit if the answer has it.
        logit_bias: From token id to what is added to its logit.
        min_tokens: No end-of-text token or stop token is drawn before the answer has so many.
        stop_token_ids: End the answer as an end-of-text token does, even with `ignore_eos`.
        prompt_logprobs: As `logprobs`, for the prompt's tokens.
        json_schema: The answer is JSON that fits this schema: a dict, or JSON text. `{}` and True mean any JSON.
        regex: The whole answer matches this regular expression.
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
    min_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int = 0
    stop_token_ids: Sequence[int] | None = None
    prompt_logprobs: int | None = None
    json_schema: Mapping[str, Any] | str | bool | None = None
    regex: str | None = None

    def __post_init__(self) -> None:
        whole_number("max_tokens", self.max_tokens, 1 if self.prompt_logprobs is None else 0)
        whole_number("min_tokens", self.min_tokens, 0, self.max_tokens)
        for name in NEUTRAL:
            if (value := getattr(self, name)) is not None:
                check_setting(name, value)
        if self.ignore_eos not in (True, False):
            raise InputError(f"ignore_eos: expected true or false, got {self.ignore_eos!r:.40}")
        if self.seed is not None:
            whole_number("seed", self.seed)
        if self.logprobs is not None:
            whole_number("logprobs", self.logprobs, 0)
        if self.prompt_logprobs is not None:
            whole_number("prompt_logprobs", self.prompt_logprobs, 0, _MOST_PROMPT_LOGPROBS)
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise InputError(f"stop: expected a string or a list of strings, none empty, got {self.stop!r}")
        self._check_token_settings()
        self._check_grammar_settings()

    def check_ids(self, vocabulary: int) -> None:
        """What only a model can tell: that the tokens named here exist."""
        for name in ("logit_bias", "stop_token_ids"):
            if (token := max(getattr(self, name) or [0])) >= vocabulary:
                raise InputError(
                    f"{name}: token id {token} is out of range: the model's ids go from 0 to {vocabulary - 1}"
                )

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

    def _check_token_settings(self) -> None:
        """Keeps copies, so that the caller cannot change what has been checked."""
        if (bias := self.logit_bias) is not None:
            if not isinstance(bias, Mapping):
                raise InputError(f"logit_bias: expected a dict from token id to bias, got a {type(bias).__name__}")
            for value in bias.values():
                check_setting("logit_bias", value)
            checked = {whole_number("logit_bias: token id", token, 0): float(bias[token]) for token in bias}
            object.__setattr__(self, "logit_bias", checked)
        if (ids := self.stop_token_ids) is not None:
            if not isinstance(ids, Iterable) or isinstance(ids, str | bytes):
                raise InputError(f"stop_token_ids: expected a list of token ids, got a {type(ids).__name__}")
            object.__setattr__(self, "stop_token_ids", tuple(whole_number("stop_token_ids", each, 0) for each in ids))

    def _check_grammar_settings(self) -> None:
        """What is in them is checked when they are compiled."""
        if not isinstance(self.json_schema, Mapping | str | bool | None):
            raise InputError(f"json_schema: expected a dict or JSON text, got a {type(self.json_schema).__name__}")
        if not isinstance(self.regex, str | None):
            raise InputError(f"regex: expected a string, got a {type(self.regex).__name__}")
        if self.json_schema is not None and self.regex is not None:
            raise InputError("regex: expected None, since json_schema is given")
