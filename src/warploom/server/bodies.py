"""The bodies of the calls for completions, and the requests that they ask of the engine."""

import dataclasses
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from warploom.engine.frontend import Frontend
from warploom.engine.outputs import OutputProcessor
from warploom.engine.params import SamplingParams
from warploom.engine.request import check_one_prompt
from warploom.engine.text.chat_options import ChatOptions
from warploom.server.errors import ApiError
from warploom.server.objects import Body, Object

MAX_CHOICES, MAX_LOGPROBS, MAX_STOPS, MAX_STOP_LENGTH = 128, 20, 16, 256

# These go to `SamplingParams` as they are.
_SETTINGS = (
    "temperature", "repetition_penalty", "ignore_eos", "min_p", "frequency_penalty", "presence_penalty", "min_tokens",
    "stop_token_ids", "regex", "stop"
)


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


class StreamOptions(Object):
    include_usage: bool = False


class Schema(Object):
    """It is always enforced. The model is shown none of this."""

    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: Schema | None = None


def schema_of(kind: str, given: Schema | None, where: str) -> dict[str, Any] | None:
    if kind != "json_schema":
        return {"type": "object"} if kind == "json_object" else None
    if given is None or given.schema_ is None:
        raise ApiError(400, f"{where}: Field required", where, "missing_required_parameter")
    return given.schema_


class Generation(Body):
    """What the calls that run the model share."""

    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] = {}
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS, fail_fast=True), BeforeValidator(_stops)] = []
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond the protocol.
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    min_tokens: int = 0
    stop_token_ids: Annotated[list[int], Field(fail_fast=True)] | None = None
    regex: str | None = None

    @property
    def each(self) -> int:
        """Answers to a prompt."""
        return 1

    @property
    def choices(self) -> int:
        return self.each

    @property
    def may_compile(self) -> bool:
        """A grammar, which takes long even for a short body."""
        return self.regex is not None

    def prepare(self, frontend: Frontend) -> list[OutputProcessor]:
        """`each` answers for each prompt. This tokenizes, which may take a while."""
        raise NotImplementedError

    def _params(self, **own: Any) -> list[SamplingParams]:
        first = SamplingParams(
            top_p=self.top_p or None, top_k=0 if self.top_k == -1 else self.top_k,
            logit_bias={_token_id(key): bias
                        for key, bias in self.logit_bias.items()} or None, **own,
            **{name: getattr(self, name)
               for name in _SETTINGS}
        )
        if self.top_p == 0:  # It keeps only the best token.
            first = dataclasses.replace(first, temperature=0)
        if self.seed is None:
            return [first] * self.each
        return [dataclasses.replace(first, seed=self.seed + index) for index in range(self.each)]


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise ApiError(400, f"logit_bias: expected a token id for a key, got {key!r:.40}", "logit_bias")
    return int(key)


class Completions(Generation):
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat()
    prompt_logprobs: Best | None = None  # Beyond the protocol.

    @property
    def each(self) -> int:
        return self.n

    @property
    def may_compile(self) -> bool:
        return super().may_compile or self.response_format.type != "text"

    def _params(self, **own: Any) -> list[SamplingParams]:
        if self.stream and self.prompt_logprobs is not None:
            raise ApiError(400, "prompt_logprobs: not supported in a stream", "prompt_logprobs")
        form = self.response_format
        schema = schema_of(form.type, form.json_schema, "response_format.json_schema.schema")
        return super()._params(**{"json_schema": schema, "prompt_logprobs": self.prompt_logprobs, **own})


class TextBody(Completions):
    KEYS: ClassVar = {"prompt": "prompt", "json_schema": "response_format"}

    prompt: Annotated[list[Any], Field(min_length=1), BeforeValidator(_prompts)]
    max_tokens: Annotated[int, Field(ge=0)] = 16
    logprobs: Best | None = None
    echo: bool = False

    @property
    def choices(self) -> int:
        return self.n * len(self.prompt)

    def prepare(self, frontend: Frontend) -> list[OutputProcessor]:
        scores = {}
        if self.echo and (self.logprobs is not None or self.max_tokens == 0):
            scores["prompt_logprobs"] = max(self.logprobs or 0, self.prompt_logprobs or 0)
        if self.max_tokens == 0 and not self.echo and self.prompt_logprobs is None:
            raise ApiError(400, "max_tokens: 0 only scores the prompt, and needs echo or prompt_logprobs", "max_tokens")
        each = self._params(max_tokens=self.max_tokens, logprobs=self.logprobs, **scores)
        for prompt in self.prompt:
            check_one_prompt(prompt, "messages go to /v1/chat/completions", "use one flat list")
        prompts = (frontend.tokenizer.encode(p) if isinstance(p, str) else p for p in self.prompt)
        return [frontend.make_request(ids, params) for ids in prompts for params in each]


class Message(Object):
    """The protocol's roles and keys. The engine reads what they hold."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Any = None
    name: str | None = None
    tool_calls: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class Conversation(Object):
    """The keys that make a `ChatOptions`, but for the effort, which each call has in a place of its own."""

    tools: list[Any] | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    # Beyond the protocol.
    chat_template_kwargs: dict[str, Any] | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None  # vLLM's clients turn it off to continue a message.

    def options(self, effort: str | None) -> ChatOptions:
        if self.add_generation_prompt == self.continue_final_message:
            raise ApiError(
                400, "add_generation_prompt: expected the opposite of continue_final_message", "add_generation_prompt"
            )
        return ChatOptions(
            self.tools, self.chat_template_kwargs, self.tool_choice, self.parallel_tool_calls, effort,
            self.continue_final_message
        )


class ChatBody(Completions, Conversation):
    KEYS: ClassVar = {"prompt": "messages", "json_schema": "response_format", "template_kwargs": "chat_template_kwargs"}

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Best = 0
    reasoning_effort: str | None = None

    @property
    def may_compile(self) -> bool:
        return super().may_compile or bool(self.tools)

    def prepare(self, frontend: Frontend) -> list[OutputProcessor]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs: needs logprobs to be true", "top_logprobs")
        most = self.max_completion_tokens or self.max_tokens or frontend.max_context
        each = self._params(max_tokens=most, logprobs=self.top_logprobs if self.logprobs else None)
        ids = frontend.tokenizer.encode_chat([*map(vars, self.messages)], self.options(self.reasoning_effort))
        return [frontend.make_request(ids, params) for params in each]
