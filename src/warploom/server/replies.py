"""What the replies of all calls share.

A reply with log-probabilities can take hundreds of megabytes. So its long lists are iterators, and `json_parts` writes
it a part at a time.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

from pydantic_core import to_json

from warploom.engine.frontend import Frontend
from warploom.engine.outputs import OutputProcessor
from warploom.engine.text.tokenizer import Spelling
from warploom.server.bodies import Generation
from warploom.server.errors import ApiError

Asked = TypeVar("Asked", bound=Generation)
Json = dict[str, Any]
# A token's text and bytes, as an alternative to the one that was drawn.
Name = tuple[str, tuple[int, ...]]

# In ASCII, since clients split a stream at Unicode's line breaks too. An iterator is written as a list.
dumps = functools.partial(to_json, ensure_ascii=True, inf_nan_mode="null")


def json_parts(value: Any) -> Iterator[bytes]:
    """`dumps`, with a part for each item of an iterator that stands alone or within dicts."""
    if isinstance(value, Iterator):
        yield b"["
        for index, item in enumerate(value):
            yield b"," * bool(index)
            yield from json_parts(item)
        yield b"]"
    elif isinstance(value, dict) and _has_iterator(value):
        for index, (key, item) in enumerate(value.items()):
            yield b"%s%s:" % (b"," if index else b"{", dumps(key))
            yield from json_parts(item)
        yield b"}"
    else:
        yield dumps(value)


def _has_iterator(value: Json) -> bool:
    return any(hasattr(item, "__next__") or (type(item) is dict and _has_iterator(item)) for item in value.values())


def _namer(spell: Callable[[int], Spelling]) -> Callable[[int], Name]:
    @functools.cache
    def name(token: int) -> Name:
        utf8 = spell(token).within
        return utf8.decode(errors="backslashreplace"), tuple(utf8)

    return name


def valid_unicode(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


class Served(NamedTuple):
    """What all replies share."""

    frontend: Frontend
    model: str
    name: Callable[[int], Name]

    @classmethod
    def of(cls, frontend: Frontend, model: str) -> "Served":
        return cls(frontend, valid_unicode(model), _namer(frontend.tokenizer.spell))  # The name may be a path.


class Reply(Generic[Asked]):
    """A stream is `opening`, `chunks` and `closing`. A whole reply is `digest` and `whole`."""
    def __init__(self, served: Served, body: Asked, answers: list[OutputProcessor]) -> None:
        self._served, self._body, self._answers = served, body, answers

    def opening(self) -> bytes:
        return b""

    def chunks(self, index: int) -> Iterable[bytes]:
        """The events for what a choice has taken since the last time."""
        raise NotImplementedError

    def closing(self) -> bytes:
        raise NotImplementedError

    def failure(self, error: ApiError) -> bytes:
        """Takes the place of `closing`."""
        raise NotImplementedError

    def digest(self, index: int) -> None:
        """Works on what a choice has taken, so that `whole` costs no long turn at the end."""
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError
