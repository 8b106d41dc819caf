"""The one reading of a conversation, for `LLM`, the command line and the server."""

import difflib
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from warploom.engine.parsing.formats import REASONING_KEYS
from warploom.runtime.errors import InputError

Message = Mapping[str, Any]

_PARTS = ("tool_calls", *REASONING_KEYS)  # Of an answer, beside its content. Templates stumble over empty ones.
_ROLES = ("system", "user", "assistant")
# What other libraries and data sets call them.
_ALIASES = {"human": "user", **dict.fromkeys(("ai", "bot", "gpt", "model"), "assistant")}


def without_nulls(given: Mapping[str, Any]) -> dict[str, Any]:
    """In a request, a null is the same as leaving the key out."""
    return {key: value for key, value in given.items() if value is not None}


def read_messages(messages: Any, template: str) -> list[Message]:
    """New messages, each with a string for its role and its content."""
    if not isinstance(messages, Sequence) or isinstance(messages, str) or not messages:
        raise InputError(f"messages: expected a list that is not empty, got {messages!r:.60}")
    read: list[Message] = []
    roles: dict[str, str] = {}
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if isinstance(message, list | tuple):
            raise InputError(f"{where}: expected a dict, got a list: give one conversation")
        if not (isinstance(message, Mapping) and isinstance(role := message.get("role"), str)):
            raise InputError(f"{where}: expected a dict whose 'role' is a string, got {message!r:.60}")
        roles[role] = roles.get(role) or _role(role, template, where)
        kept = {key: value for key, value in without_nulls(message).items() if value or key not in _PARTS}
        read.append(kept | {"role": roles[role], "content": _text(message, where)})
        if role == "assistant" and (reasoning := _reasoning(message, where)):
            read[-1] = {**read[-1], **dict.fromkeys(REASONING_KEYS, reasoning)}
    if not any(message["content"] for message in read):
        raise InputError("the prompt is empty")
    return read


def check_turns_are_kept(messages: list[Message], template: str, render: Callable[[list[Message]], str]) -> None:
    """Many templates skip a turn that they do not expect, or give it to another speaker.

    So this renders marks in place of the contents, and of the roles that the template does not name, and looks for
    each. They are digits, which survive a change of case.
    """
    mark = str(10**19 + secrets.randbelow(10**19))
    known = {r for r in {m["role"] for m in messages} if r in _ROLES or is_named(r, template)}
    probes: list[Message] = []
    marks: dict[str, int] = {}
    for index, message in enumerate(messages):
        keys = [] if message["role"] in known else ["role"]
        # A template may show a turn's calls in place of its text.
        keys += ["content"] if message["content"] and not message.get("tool_calls") else []
        marked = {key: f"{mark}{len(marks) + at:09}" for at, key in enumerate(keys)}
        marks |= dict.fromkeys(marked.values(), index)
        probes.append({**message, **marked})
    found = set(re.findall(rf"{mark}\d{{9}}", render(probes)))
    if lost := [index for text, index in marks.items() if text not in found]:
        raise InputError(
            f"messages[{lost[0]}]: the model's chat template has no place there for the role "
            f"{messages[lost[0]]['role']!r:.40}, so the turn would be lost or given to another"
        )


def is_named(role: str, template: str) -> bool:
    return f"'{role}'" in template or f'"{role}"' in template


def _role(role: str, template: str, where: str) -> str:
    """Many templates copy any role, and the model then sees a speaker that it does not know."""
    if not role.strip():
        raise InputError(f"{where}: the role is empty")
    if role in _ROLES or is_named(role, template):
        return role
    if role == "developer":
        return "system"
    plain = role.strip().lower()[:40]
    if meant := difflib.get_close_matches(_ALIASES.get(plain, plain), _ROLES, 1, cutoff=0.82):
        raise InputError(f"{where}: the model has no role {role!r:.40}: write {meant[0]!r}")
    return role


def _reasoning(message: Message, where: str) -> str | None:
    key = next((key for key in REASONING_KEYS if message.get(key)), None)
    if key and not isinstance(message[key], str):
        raise InputError(f"{where}.{key}: expected a string, got {message[key]!r:.60}")
    return key and message[key]


def _text(message: Message, where: str) -> str:
    if isinstance(content := message.get("content"), str):
        return content
    if content is None and message["role"] == "assistant" and any(map(message.get, _PARTS)):
        return ""
    if not isinstance(content, list | tuple):
        raise InputError(
            f"{where}: expected a dict whose 'content' is a string or a list of text parts, "
            f"got {message!r:.60}"
        )
    for index, part in enumerate(content):
        given = part if isinstance(part, Mapping) else {}
        is_text = given.get("type") == "text" and isinstance(given.get("text"), str)
        if not is_text or any(given[key] for key in given.keys() - {"type", "text"}):
            raise InputError(
                f'{where}.content[{index}]: expected a text part, {{"type": "text", "text": ...}}, '
                f"got {part!r:.60}"
            )
    return "\n".join(part["text"] for part in content)
