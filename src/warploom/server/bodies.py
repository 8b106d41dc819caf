"""The bodies of the two calls: what is taken, what is ignored, and what is refused."""

import dataclasses
import itertools
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from warploom.engine.llm import LLM
from warploom.engine.outputs import OutputProcessor
from warploom.engine.params import SamplingParams
from warploom.engine.request import check_one_prompt
from warploom.server.errors import ApiError

MAX_CHOICES, MAX_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 128, 20, 16, 256

# These change no answer.
_IGNORED = (
    "include_obfuscation", "metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_retention",
    "safety_identifier", "service_tier", "user"
)
# These are not offered. Clients send them anyway, with a value that asks for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "annotations": [[]], "best_of": [1], "echo": [False], "frequency_penalty": [0], "function_call": ["none", "auto"],
    "functions": [[]], "logit_bias": [{}], "min_p": [0], "min_tokens": [0], "modalities": [["text"]],
    "presence_penalty": [0], "reasoning_content": [""], "refusal": [""], "response_format": [{"type": "text"}],
    "skip_special_tokens": [True], "stop_token_ids": [[]], "store": [False], "suffix": [""], "tool_calls": [[]],
    "tool_choice": ["none", "auto"], "tools": [[]], "verbosity": ["medium"]
}


def _is_idle(key: str, value: Any) -> bool:
    return value is None or key in _IGNORED or value in _NEUTRAL.get(key, ())


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _stops(value: Any) -> Any:
    listed = _listed(value)
    return [stop for stop in listed if stop != ""] if isinstance(listed, list) else listed


def _prompts(value: Any) -> Any:
    is_one = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if is_one else _listed(value)


Count = Annotated[int, Field(ge=1)]
Best = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    kind, cause, path = first["type"], first["msg"], first["loc"]
    code = "invalid_type" if kind.endswith("_type") else "invalid_value"
    if kind == "extra_forbidden":
        cause, code = (
            "not supported",
            "unsupported_parameter" if path[-1] in _NEUTRAL else "unknown_parameter",
        )
    elif kind == "missing":
        code = "missing_required_parameter"
    elif kind == "model_type":
        cause = "expected an object"
    param = ".".join(map(str, path))[:80] or None
    return ApiError(400, f"{param or 'the body'}: {cause}", param, code)


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        asked = (key for key, value in given.items() if not _is_idle(key, value))
        unknown = itertools.islice((key for key in asked if key not in fields), 1)  # Each is an error.
        return {key: given[key] for key in (*fields, *unknown) if given.get(key) is not None}


class StreamOptions(_Object):
    include_usage: bool = False


class Body(_Object):
    PROMPT: ClassVar[str]  # The key that holds it.

    model: str | None = None
    max_tokens: Count | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_stops)] = []
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond the protocol.
    top_k: int | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(content))
        except ValidationError as error:
            raise _refusal(error) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None

    @property
    def choices(self) -> int:
        return self.n

    def prepare(self, llm: LLM) -> list[OutputProcessor]:
        """`n` answers for each prompt. This tokenizes, which may take a while."""
        raise NotImplementedError

    def _params(self, max_tokens: int, logprobs: int | None) -> list[SamplingParams]:
        first = SamplingParams(
            max_tokens=max_tokens, temperature=self.temperature, top_p=self.top_p or None,
            top_k=0 if self.top_k == -1 else self.top_k, repetition_penalty=self.repetition_penalty, stop=self.stop,
            logprobs=logprobs, ignore_eos=self.ignore_eos
        )
        if self.top_p == 0:  # It keeps only the best token.
            first = dataclasses.replace(first, temperature=0)
        seeds = [None if self.seed is None else self.seed + index for index in range(self.n)]
        return [dataclasses.replace(first, seed=seed) for seed in seeds]


class TextBody(Body):
    PROMPT = "prompt"

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_prompts)]
    logprobs: Best | None = None

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def prepare(self, llm: LLM) -> list[OutputProcessor]:
        each = self._params(self.max_tokens or 16, self.logprobs)
        for prompt in self.prompt:
            check_one_prompt(prompt, "messages go to /v1/chat/completions", "use one flat list")
        prompts = (llm.tokenizer.encode(p) if isinstance(p, str) else p for p in self.prompt)
        return [llm.prepare(ids, params) for ids in prompts for params in each]


class Message(_Object):
    """The protocol's roles and keys. The engine reads what they hold."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Any
    name: str | None = None


class ChatBody(Body):
    PROMPT = "messages"

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Best = 0

    def prepare(self, llm: LLM) -> list[OutputProcessor]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs: needs logprobs to be true", "top_logprobs")
        most = self.max_completion_tokens or self.max_tokens or llm.max_context
        each = self._params(most, self.top_logprobs if self.logprobs else None)
        ids = llm.tokenizer.encode_chat([vars(message) for message in self.messages])
        return [llm.prepare(ids, params) for params in each]
