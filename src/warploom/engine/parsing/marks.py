"""The marks of a format, such as `<tool_call>`, which may be tokens or plain text."""

import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

_MARK = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
_FIRST_SIGN = 0xD800
SIGNS = "\ud800-\udfff"  # For a regex's character class.


@functools.cache
def words(literal: str) -> tuple[str, ...]:
    """Its marks, its runs of white space, and the text between those."""
    return tuple(filter(None, re.split(rf"({_MARK}|\s+)", literal)))


def is_mark(name: str) -> bool:
    return re.fullmatch(_MARK, name) is not None


class Marks:
    """Where a mark is a token, only that token counts. So a model that quotes a call from a message makes none.

    A parser reads text in which such a token is one *sign*: a lone surrogate, which no decoded text can hold.
    """
    def __init__(self, literals: Iterable[str], added_tokens: Mapping[int, Any]) -> None:
        wanted = {word for literal in literals for word in words(literal) if is_mark(word)}
        self.ids = {token.content: id for id, token in added_tokens.items() if token.content in wanted}
        self.signs = {id: chr(code) for code, id in enumerate(self.ids.values(), _FIRST_SIGN)}
        self._texts = {
            ord(sign): "" if added_tokens[id].special else added_tokens[id].content
            for id, sign in self.signs.items()
        }

    def signed(self, literal: str) -> str:
        """As a parser meets it."""
        return "".join([self.signs[self.ids[word]] if word in self.ids else word for word in words(literal)])

    def unsigned(self, text: str) -> str:
        """With the text that those tokens have in any other answer."""
        return text if text.isascii() else text.translate(self._texts)
