"""How any object in a body is read: what is ignored, what is refused, and in what words."""

import functools
import itertools
import json
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from warploom.server.errors import ApiError

# Where an object does not take them, these change no answer.
_IGNORED = (
    "cache_control", "include_obfuscation", "metadata", "parallel_tool_calls", "parsed", "prompt_cache_key",
    "prompt_cache_retention", "safety_identifier", "service_tier", "user"
)
# Nor are these offered there. Clients send them anyway, with a value that asks for nothing.
_NEUTRAL: dict[str, list[Any]] = {
    "annotations": [[]], "audio": [], "background": [False], "best_of": [1], "conversation": [], "echo": [False],
    "function_call": ["none", "auto"], "functions": [[]], "max_tool_calls": [], "modalities": [["text"]],
    "previous_response_id": [], "refusal": [""], "skip_special_tokens": [True], "store": [False], "suffix": [""],
    "tool_choice": ["none", "auto"], "tools": [[]], "top_logprobs": [0], "truncation": ["disabled"],
    "verbosity": ["medium"]
}


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True)  # Or each call would copy the defaults.

    @classmethod
    @functools.cache
    def _keys(cls) -> dict[str, None]:
        return dict.fromkeys(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _without_idle_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = cls._keys()
        asked = (key for key, value in given.items() if key not in fields and not _is_idle(key, value))
        unknown = itertools.islice(asked, 1)  # Each is an error.
        return {key: given[key] for key in (*fields, *unknown) if given.get(key) is not None}


class Body(Object):
    # The protocol's keys, where the engine's errors have other names. "prompt" also takes those that name nothing.
    KEYS: ClassVar[dict[str, str]] = {"prompt": "prompt"}

    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            return cls.model_validate(json.loads(content))
        except ValidationError as error:
            raise _refusal(error) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}", code="invalid_json") from None


def _is_idle(key: str, value: Any) -> bool:
    return value is None or key in _IGNORED or value in _NEUTRAL.get(key, ())


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    kind, cause, path = first["type"], first["msg"], first["loc"]
    code = "invalid_type" if kind.endswith("_type") else "invalid_value"
    if kind == "extra_forbidden":
        cause, code = "not supported", "unsupported_parameter" if path[-1] in _NEUTRAL else "unknown_parameter"
    elif kind == "missing":
        code = "missing_required_parameter"
    elif kind == "model_type":
        cause = "expected an object"
    param = ".".join(map(str, path))[:80] or None
    return ApiError(400, f"{param or 'the body'}: {cause:.300}", param, code)
