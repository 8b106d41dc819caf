"""The tools of a request, as they are read from the caller, and the calls that come back."""

import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from warploom.runtime.errors import InputError

MOST_TOOLS = 512
NAME = re.compile(r"[A-Za-z0-9_.-]{1,128}")

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is JSON text. It may be broken, unless the tool is strict and the answer was not cut short."""

    name: str
    arguments: str
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}", compare=False)

    def as_dict(self) -> dict[str, Any]:
        """As it stands in a message's `tool_calls`."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Tool(NamedTuple):
    where: str  # What errors call it.
    function: Mapping[str, Any]  # What the template is shown.
    strict: bool

    @property
    def name(self) -> str:
        return self.function["name"]

    @property
    def parameters(self) -> Schema:
        return self.function["parameters"]


class ToolUse(NamedTuple):
    """What the model is shown, and what it may do with that."""

    tools: Mapping[str, Tool] = {}
    mode: Literal["auto", "none", "required"] = "auto"
    only: str | None = None  # The one tool that it must call.
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        return self.mode != "auto" or not self.parallel or any(tool.strict for tool in self.tools.values())

    @property
    def definitions(self) -> list[Mapping[str, Any]]:
        return [{"type": "function", "function": tool.function} for tool in self.tools.values()]


def read_tools(given: Any, choice: Any, parallel: Any) -> ToolUse:
    if not isinstance(given, list | tuple | None):
        raise InputError(f"tools: expected a list, got a {type(given).__name__}")
    if len(given or ()) > MOST_TOOLS:
        raise InputError(f"tools: expected at most {MOST_TOOLS}, got {len(given or ()):,}")
    if not isinstance(parallel, bool):
        raise InputError(f"parallel_tool_calls: expected true or false, got {parallel!r:.40}")
    tools: dict[str, Tool] = {}
    for index, each in enumerate(given or ()):
        tool = _read_tool(each, f"tools[{index}]")
        if tools.setdefault(tool.name, tool) is not tool:
            raise InputError(f"{tool.where}: an earlier tool is also named {tool.name!r}")

    if choice in ("auto", "none") and not tools:
        return ToolUse()
    if choice == "none":
        return ToolUse(mode="none")
    if not tools:
        raise InputError(f"tool_choice: {choice!r:.60} needs tools")
    if choice in ("auto", "required"):
        return ToolUse(tools, choice, parallel=parallel)
    if not isinstance(name := (function_of(choice) or {}).get("name"), str):
        expected = '"auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
        raise InputError(f"tool_choice: expected {expected}, got {choice!r:.60}")
    if name not in tools:
        raise InputError(f"tool_choice: no tool is named {name!r:.60}")
    return ToolUse(tools, "required", name, parallel=False)


def function_of(given: Any) -> Mapping[str, Any] | None:
    """Of a tool, a choice or a call. It stands under `function`, or beside `type` as in the Responses protocol."""
    if not isinstance(given, Mapping) or given.get("type", "function") != "function":
        return None
    function = given.get("function", given)
    if not isinstance(function, Mapping):
        return None
    return {key: value for key, value in function.items() if key != "type" and value is not None}


def _read_tool(given: Any, where: str) -> Tool:
    if inspect.isfunction(given) or inspect.ismethod(given):
        given = _described(given, where)
    if (found := function_of(given)) is None:
        raise InputError(f'{where}: expected {{"type": "function", "function": {{...}}}}, got {given!r:.60}')
    function = dict(found)
    if not (isinstance(name := function.get("name"), str) and NAME.fullmatch(name)):
        raise InputError(f"{where}.name: expected 1 to 128 ASCII letters, digits, '_', '.' or '-', got {name!r:.60}")
    function.setdefault("description", "")  # Templates count on these two.
    function.setdefault("parameters", {"type": "object", "properties": {}, "additionalProperties": False})
    checks: Sequence[tuple[str, Any, type, str]] = (
        ("description", function["description"], str, "a string"),
        ("parameters", function["parameters"], Mapping, "a JSON Schema"),
        ("strict", strict := function.pop("strict", False), bool, "true or false"),
    )
    for key, value, kind, expected in checks:
        if not isinstance(value, kind):
            raise InputError(f"{where}.{key}: expected {expected}, got {value!r:.60}")
    if (kind := function["parameters"].get("type", "object")) != "object":
        raise InputError(f"{where}.parameters: expected the type 'object', got {kind!r:.60}")
    return Tool(where, function, strict)


def _described(function: Any, where: str) -> Mapping[str, Any]:
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        return get_json_schema(function)
    except Exception as error:  # Its errors have no common type.
        raise InputError(f"{where}: a function needs type hints and a docstring with Args: {error}") from error
