"""Arguments that are written in tags carry no type. Their schema says what is a string, and what is JSON."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any

from warploom.engine.parsing.tools import Schema

ANNOTATIONS = frozenset({"title", "description", "default", "examples", "deprecated", "$comment", "$schema"})

_MOST_VISITS = 256
_PYTHON = {"True": "true", "False": "false", "None": "null"}  # As templates show them to the model.
_TYPES = {
    str: {"string"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"integer", "number"}, list: {"array"},
    dict: {"object"},
    type(None): {"null"}
}


def alternatives(schema: Any, root: Schema) -> list[Any]:
    """Schemas of which a value must fit one, without the unions and references that lead to them."""
    found, unvisited = list[Any](), [schema]
    for _ in range(_MOST_VISITS):  # References may form a circle.
        if not unvisited:
            return found or [schema]
        each = unvisited.pop()
        keys = each.keys() - ANNOTATIONS if isinstance(each, Mapping) else set()
        if keys == {"$ref"} and (target := _resolved(each["$ref"], root)) is not None:
            unvisited.append(target)
        elif keys == {"anyOf"} and isinstance(each["anyOf"], list):
            unvisited += reversed(each["anyOf"])
        elif "type" in keys and isinstance(each["type"], list):
            unvisited += [{**each, "type": kind} for kind in reversed(each["type"])]
        else:
            found.append(each)
    return [schema]


def is_any_string(schema: Any) -> bool:
    return isinstance(schema, Mapping) and schema.keys() - ANNOTATIONS == {"type"} and schema["type"] == "string"


def listed_strings(schema: Any) -> list[str] | None:
    """The values of a schema that is no more than a list of strings."""
    if not isinstance(schema, Mapping) or schema.get("type", "string") != "string":
        return None
    keys = schema.keys() - ANNOTATIONS - {"type"}
    values = [schema["const"]] if keys == {"const"} else schema["enum"] if keys == {"enum"} else None
    return values if isinstance(values, list) and values and all(isinstance(v, str) for v in values) else None


def as_json(text: str, choices: list[Any]) -> str:
    """What a value's text stands for. Text that is nothing else which its `alternatives` allow is a string."""
    if not any(text in (listed_strings(choice) or ()) for choice in choices):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(_PYTHON.get(text.strip(), text))
            if any(_may_hold(choice, value) for choice in choices):
                return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()
    return json.dumps(text, ensure_ascii=False)


def _may_hold(schema: Any, value: Any) -> bool:
    """A string is taken out of its quotes only where a grammar would put it in them."""
    if is_any_string(schema) or listed_strings(schema):
        return False
    kind = schema.get("type") if isinstance(schema, Mapping) else None
    return not isinstance(kind, str) or kind in _TYPES[type(value)]


def _resolved(reference: Any, root: Schema) -> Any:
    if not (isinstance(reference, str) and reference.startswith("#/")):
        return None
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
    return target
