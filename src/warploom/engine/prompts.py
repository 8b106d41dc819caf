"""Checks on the token ids that a caller gives."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from warploom.runtime.errors import ContextLengthError, InputError


def as_python(value: Any) -> Any:
    """A tensor or an array as a list or a number. Anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_one_prompt(
    prompt: Any,
    for_messages: str = "messages go to `chat`, one conversation a call",
    for_several: str = "`generate` takes several prompts, in one flat list",
) -> None:
    """Says what was given in place of a prompt, and where that belongs."""
    first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
    if isinstance(prompt, Mapping):
        got = f"a {type(prompt).__name__} ({for_messages})"
    elif isinstance(first, Mapping):
        got = f"a list of messages ({for_messages})"
    elif isinstance(first, str | list | tuple):
        got = f"a list of {'strings' if isinstance(first, str) else 'lists'} ({for_several})"
    elif isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        got = f"a {type(prompt).__name__}"
    else:
        return
    raise InputError(f"prompt: expected a string or a list of token ids, got {got}")


def checked_ids(ids: Any, vocabulary: int, limit: int) -> list[int]:
    """A new list of the ids, of which there may be 1 to `limit`."""
    ids = as_python(ids)
    if not isinstance(ids, Sequence) or isinstance(ids, str | bytes):
        raise InputError(f"expected a list of token ids, got a {type(ids).__name__}")
    if len(ids) == 0:
        raise InputError("the prompt is empty")
    if len(ids) > limit:
        raise ContextLengthError(
            f"the prompt is too long: it has {len(ids):,} tokens, "
            f"and the context has room for {limit:,}"
        )
    if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < vocabulary:
        return list(ids)  # The loop below takes as long as a GPU's prefill.
    for index, token in enumerate(ids):
        if not isinstance(token, Integral) or isinstance(token, bool):
            raise InputError(f"expected a token id at index {index}, got {token!r:.40}")
        if not 0 <= int(token) < vocabulary:
            raise InputError(
                f"token id {token} at index {index} is out of range: "
                f"the model's ids go from 0 to {vocabulary - 1}"
            )
    return [int(token) for token in ids]
