"""All that shapes a conversation's prompt, beside its messages."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from warploom.engine.text.messages import is_named
from warploom.runtime.errors import InputError

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

Tools = Sequence[Mapping[str, Any] | Callable[..., Any]]


@dataclass(frozen=True)
class ChatOptions:
    """What `LLM.chat` takes after its messages and its params.

    Attributes:
        tool_choice: "auto", "none", "required", or `{"type": "function", "function": {"name": ...}}`.
        parallel_tool_calls: Whether an answer may have several calls.
        reasoning_effort: One of `EFFORTS`. "none" turns reasoning off, and any other on, where the template can.
        continue_final_message: Goes on with the last message, which is the assistant's, and opens no new one.
    """

    tools: Tools | None = None
    template_kwargs: Mapping[str, Any] | None = None
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    continue_final_message: bool = False

    def __post_init__(self) -> None:
        if self.reasoning_effort not in (None, *EFFORTS):
            raise InputError(
                f"reasoning_effort: expected one of {', '.join(EFFORTS)}, got {self.reasoning_effort!r:.40}"
            )
        if not isinstance(self.continue_final_message, bool):
            raise InputError(f"continue_final_message: expected true or false, got {self.continue_final_message!r:.40}")
        if not isinstance(self.template_kwargs, Mapping | None):
            raise InputError(f"template_kwargs: expected a dict, got a {type(self.template_kwargs).__name__}")
        for key in self.template_kwargs or ():
            if not isinstance(key, str) or key in _reserved():
                raise InputError(f"template_kwargs: {key!r:.40} is not a variable that a request may set")

    def variables(self, template: str) -> dict[str, Any]:
        variables: dict[str, Any] = {}
        if (effort := self.reasoning_effort) is not None:
            variables = dict.fromkeys(("enable_thinking", "thinking"), effort != "none")
            is_hunyuan = effort == "none" and is_named("no_think", template)
            variables["reasoning_effort"] = "no_think" if is_hunyuan else effort
        return {**variables, **(self.template_kwargs or {})}


@functools.cache
def _reserved() -> set[str]:
    """These would steer transformers and not the template. `chat_template`, for one, would run the caller's own."""
    from transformers import PreTrainedTokenizerBase
    from transformers.utils.chat_template_utils import render_jinja_template

    functions = PreTrainedTokenizerBase.apply_chat_template, render_jinja_template
    return {"messages", *(name for each in functions for name in inspect.signature(each).parameters)} - {"documents"}
