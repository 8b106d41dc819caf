"""How a chat template takes tools and earlier calls, found by trying it on an example."""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warploom.engine.parsing.formats import HARMONY_CALLS, REASONING_KEYS, as_text, find_call_format
from warploom.engine.parsing.tools import ToolUse, function_of
from warploom.engine.text.messages import Message
from warploom.runtime.errors import InputError

Variables = dict[str, Any]
Render = Callable[[Sequence[Message], Variables], str]

# Texts that no template has of its own.
_QUESTION, _RESULT, _ID = "7429506138", "6318495027", "520738491"
_NAME, _ARGUMENTS = "f4196273805", {"k1": "v1", "k2": "v2"}
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": key} for key in _ARGUMENTS}}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "Does it.", "parameters": _PARAMETERS}}]


class ToolTemplate:
    """
    Attributes:
        format: That of the model's calls, or None if it is not known.
        sample: A conversation with a tool, a call and its result, as the template writes it.
        after_call: The part of that from the call's arguments on.
    """
    def __init__(self, source: str, render: Render) -> None:
        self._render, self._takes_tools_in_message = render, False
        self._writes_calls, self._takes_json_text, self.format = True, False, None
        question: list[Message] = [{"role": "user", "content": _QUESTION}]
        if _NAME not in (prompt := self._try(question)):
            self._takes_tools_in_message = True  # As Phi-4-mini's does.
            prompt = self._try(question)
        self._takes_tools = _NAME in prompt
        self._takes_tools_in_message &= self._takes_tools

        call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _ID}
        if not (text := self._try([*question, answer, result])):
            self._takes_json_text = True  # As DeepSeek's do, which join the arguments to a string.
            text = self._try([*question, answer, result])
            self._takes_json_text = bool(text)
        turn, header = text.rpartition(_QUESTION)[2], prompt.rpartition(_QUESTION)[2]
        self._writes_calls, self.sample = _NAME in turn, text or prompt
        self.format = find_call_format(source, header, turn, (_NAME, _ARGUMENTS), _ID)
        self.after_call = turn.rpartition("v2")[2]

    def check(self, use: ToolUse, has_parser: bool) -> None:
        """`has_parser`: the tokenizer brings a response template."""
        if use.tools and not self._takes_tools:
            raise InputError("tools: the model's chat template has no place for tools")
        if use.tools and self.format is None and not has_parser:
            raise InputError(
                "tools: the format of this model's calls is not known, and its tokenizer has no response_template"
            )
        if use.tools and self.format is None and use.needs_grammar:
            raise InputError(
                "tools: the format of this model's calls is known only from its response_template, which cannot "
                "enforce strict, tool_choice or parallel_tool_calls"
            )

    def read_calls(self, messages: list[Message]) -> list[Message]:
        """With each call's arguments parsed, so that no name of a token can hide in JSON's escapes."""
        read = list(messages)
        for index, message in enumerate(messages):
            calls, where = message.get("tool_calls"), f"messages[{index}].tool_calls"
            if not calls or message["role"] != "assistant":
                continue
            if isinstance(calls, list | tuple) and (self.format or all(map(function_of, calls))):
                if not (self.format or self._writes_calls or message["content"]):
                    raise InputError(f"{where}: the model's chat template has no place for calls")
                read[index] = {**message, "tool_calls": [_call(c, f"{where}[{at}]") for at, c in enumerate(calls)]}
            elif self.format:
                raise InputError(f"{where}: expected a list, got {calls!r:.60}")
        return read

    def adapt(self, messages: list[Message], variables: Variables) -> tuple[list[Message], Variables]:
        """Gives the template its tools and the calls in the shape that it takes."""
        messages = [*map(self._adapted, messages)]
        if self._takes_tools_in_message and "tools" in variables:
            system = messages.pop(0) if messages[0]["role"] == "system" else {"role": "system", "content": ""}
            messages.insert(0, {**system, "tools": as_text([tool["function"] for tool in variables["tools"]])})
        return messages, variables

    def _adapted(self, message: Message) -> Message:
        form, adapted = self.format, dict(message)
        if "tool_call_id" in message:
            adapted["tool_call_id"] = self._id(message["tool_call_id"])
        if message["role"] != "assistant" or not message.get("tool_calls") or not (form or self._takes_json_text):
            return adapted
        calls = message["tool_calls"]
        if form and not self._writes_calls:  # The model wrote them into its content, and there it finds them again.
            written = form.write((call["function"]["name"], call["function"]["arguments"]) for call in calls)
            del adapted["tool_calls"]
            return adapted | {"content": "\n".join(filter(None, (message["content"], written)))}
        if form is HARMONY_CALLS and message["content"] and message.get("thinking"):  # It takes only one of them.
            adapted |= {"content": "", **dict.fromkeys(REASONING_KEYS, f"{message['thinking']}\n{message['content']}")}
        adapted["tool_calls"] = [{**call, **({"id": self._id(call["id"])} if "id" in call else {})} for call in calls]
        for call in adapted["tool_calls"] if self._takes_json_text else ():
            call["function"] = {**call["function"], "arguments": as_text(call["function"]["arguments"])}
        return adapted

    def _id(self, given: Any) -> Any:
        length = self.format and self.format.id_length
        if not length or (isinstance(given, str) and len(given) == length and given.isalnum()):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:length]

    def _try(self, messages: list[Message]) -> str:
        """Nothing if the template refuses them."""
        with contextlib.suppress(InputError):
            return self._render(*self.adapt(messages, {"tools": _TOOLS}))
        return ""


def _call(given: Any, where: str) -> dict[str, Any]:
    """Arguments that are no JSON object stay text: a model may have written them so, and is now told of its mistake."""
    function = function_of(given) or {}
    name, arguments = function.get("name"), function.get("arguments") or {}
    if not (isinstance(name, str) and isinstance(arguments, str | Mapping)):
        expected = '{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}'
        raise InputError(f"{where}: expected {expected}, got {given!r:.60}")
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = parsed if isinstance(parsed := json.loads(arguments), dict) else arguments
    id = {} if given.get("id") is None else {"id": given["id"]}
    return {**id, "type": "function", "function": {"name": name, "arguments": arguments}}
