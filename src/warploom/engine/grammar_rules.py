"""JSON Schemas and regular expressions as the right-hand sides of Lark rules, which is what `grammar` compiles.

The limits here keep compiling short, and llguidance's recursion within a thread's stack: beyond it the process ends.
"""

import json
from collections.abc import Mapping
from typing import Any

from warploom.engine.params import SamplingParams
from warploom.runtime.errors import InputError

_MOST_CHARACTERS = 2**18  # Of a schema.
_MOST_REGEX_CHARACTERS = 4096
_MOST_MEMBERS = 1000  # Of an object, or of an array other than an enum. Time grows with the square of the properties.
_DEEPEST = 64
_DEEPEST_THROUGH_REFS = 1500

# With no bound, a weak model may write white space until `max_tokens`. llguidance 1.7, which vLLM pins, repeats a
# `whitespace_pattern` without end.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": r",\x20?", "key_separator": r":\x20?"}


def answer_rule(params: SamplingParams) -> str | None:
    """For their `json_schema` or their `regex`. None if they have neither."""
    if params.json_schema is not None:
        return json_rule(params.json_schema)
    return None if params.regex is None else regex_rule(params.regex)


def json_rule(schema: Mapping[str, Any] | str | bool, name: str = "json_schema") -> str:
    """One JSON value that fits the schema, with no white space around it. Errors call the schema `name`."""
    if isinstance(schema, str):
        schema = _parsed(schema, name)
    if schema is False:
        raise InputError(f"{name}: no value fits the schema false")
    if not isinstance(schema, Mapping | bool):
        raise InputError(f"{name}: expected a JSON object or true, got a {type(schema).__name__}")
    root = {} if isinstance(schema, bool) else schema
    _check_size(root, name)
    try:
        text = json.dumps({**root, "x-guidance": _JSON_OPTIONS}, allow_nan=False, ensure_ascii=False, default=_as_dict)
        text.encode()  # Refuses half a surrogate pair.
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: not valid JSON: {error}") from None
    return f"%json {text}"


def regex_rule(regex: str) -> str:
    """Text that matches as a whole. As in JSON Schema, `\\d` means the ASCII digits."""
    import llguidance

    _check_regex(regex, "regex")
    if (len(regex) - len(regex.rstrip("\\"))) % 2:
        raise InputError("regex: it ends in a backslash that escapes nothing")
    try:
        return f"/{llguidance.regex_to_lark(regex, 'd')}/"
    except UnicodeEncodeError as error:
        raise InputError(f"regex: not valid Unicode at character {error.start}") from None


def _parsed(text: str, name: str) -> Any:
    if len(text) > _MOST_CHARACTERS:
        raise _too_large(name)
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep(name) from None
    except ValueError as error:
        raise InputError(f"{name}: not valid JSON: {error}") from None


def _as_dict(value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _check_size(schema: Mapping[str, Any], name: str) -> None:
    """It stops at the first excess, so even a dict that holds itself takes little time."""
    characters, ref_depths = 0, dict[str, int]()
    unvisited: list[tuple[Any, Any, int]] = [("", schema, 0)]
    while unvisited:
        key, value, depth = unvisited.pop()
        characters += 2 + sum(len(text) for text in (key, value) if isinstance(text, str))
        if isinstance(value, Mapping | list | tuple):
            if depth == _DEEPEST:
                raise _too_deep(name)
            if len(value) > (most := _MOST_CHARACTERS // 2 if key == "enum" else _MOST_MEMBERS):
                raise InputError(f"{name}: too large: {key!r:.40} has {len(value):,} members, and may have {most:,}")
            members = value.items() if isinstance(value, Mapping) else enumerate(value)
            unvisited += [(inner, member, depth + 1) for inner, member in members]
            for pattern in value if key == "patternProperties" else ():
                _check_regex(str(pattern), f"{name}: patternProperties")
        elif key == "pattern" and isinstance(value, str):
            _check_regex(value, f"{name}: pattern")
        elif key == "$ref" and isinstance(value, str):
            ref_depths[value] = max(ref_depths.get(value, 0), depth)
        if characters > _MOST_CHARACTERS:
            raise _too_large(name)
    # A path through the references takes each once at most, from the deepest place where it stands.
    if (deepest := sum(ref_depths.values())) > _DEEPEST_THROUGH_REFS:
        raise InputError(
            f"{name}: too deep: its {len(ref_depths):,} different $ref may nest {deepest:,} levels, "
            f"and the most is {_DEEPEST_THROUGH_REFS:,}"
        )


def _check_regex(regex: str, name: str) -> None:
    if len(regex) > _MOST_REGEX_CHARACTERS:
        raise InputError(
            f"{name}: too large: it has {len(regex):,} characters, and may have {_MOST_REGEX_CHARACTERS:,}"
        )


def _too_large(name: str) -> InputError:
    return InputError(f"{name}: too large: it may have {_MOST_CHARACTERS:,} characters")


def _too_deep(name: str) -> InputError:
    return InputError(f"{name}: too deep: it may nest {_DEEPEST} objects and arrays")
