"""Reads a text that is still being written.

A parser is a generator that calls these steps with `yield from`. A step that cannot decide yet yields, and goes on when
there is more text. So the result does not depend on how the text was cut into pieces.
"""

import functools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from warploom.engine.parsing.marks import SIGNS, Marks

Result = TypeVar("Result")
Step = Generator[None, None, Result]
Sink = Callable[[str], object]

_IN_STRING = re.compile(r'"|\\.?', re.DOTALL)
_BETWEEN_STRINGS = re.compile(rf'["{{}}\[\],<`{SIGNS}]')  # The last three are no JSON: a broken value ends there.


def start_of(wanted: str, text: str) -> int:
    """Where it first starts, even if the text ends within it. The text's length if nowhere."""
    at = text.find(wanted[0])
    while at >= 0 and not wanted.startswith(text[at:at + len(wanted)]):
        at = text.find(wanted[0], at + 1)
    return at if at >= 0 else len(text)


def discard(_text: str) -> None:
    pass


class Scanner:
    """It is given literals with the names of their marks, and gives out text with those."""
    def __init__(self, marks: Marks) -> None:
        self._marks, self.rest, self.has_ended = marks, "", False
        self.taken: list[str] | None = None  # While this is a list, it collects all that is taken.

    def take(self, count: int) -> str:
        text, self.rest = self._marks.unsigned(self.rest[:count]), self.rest[count:]
        if self.taken is not None:
            self.taken.append(text)
        return text

    def accept(self, literal: str) -> Step[bool]:
        """Takes it if it comes next, with any white space before and within it."""
        whole, begun = _patterns(self._marks.signed(literal))
        while not (found := whole.match(self.rest)):
            if self.has_ended or not begun.fullmatch(self.rest):
                return False
            yield
        self.take(found.end())
        return True

    def run(self, characters: str) -> Step[str]:
        """Takes all that come next of a regex's character class."""
        pattern, pieces = re.compile(f"[{characters}]*"), []
        while True:
            found = pattern.match(self.rest)
            assert found is not None
            pieces.append(self.take(found.end()))
            if self.rest or self.has_ended:
                return "".join(pieces)
            yield

    def until(self, literals: Sequence[str], sink: Sink, trims: bool = True) -> Step[str | None]:
        """Hands on the text before the first of these, and gives that one; or all text, and None.

        The literal is left to be taken, and with `trims` also the white space before it.
        """
        wanted = {self._marks.signed(literal): literal for literal in literals}
        while True:
            end, found = len(self.rest), None
            for each, literal in wanted.items():
                if (at := start_of(each, self.rest)) < end:
                    end, found = at, literal if self.rest.startswith(each, at) else None
            if found is None and self.has_ended:
                end = len(self.rest)
            elif trims and wanted:
                end = len(self.rest[:end].rstrip())
            if end:
                sink(self.take(end))
            if found is not None or self.has_ended:
                return found
            yield

    def text_until(self, literals: Sequence[str], trims: bool = True) -> Step[str | None]:
        """The text before the first of these. None, and all text taken, if none comes."""
        pieces: list[str] = []
        return "".join(pieces) if (yield from self.until(literals, pieces.append, trims)) is not None else None

    def json_value(self, sink: Sink) -> Step[None]:
        """Hands on one value as it is written. It only follows strings and brackets, and checks nothing."""
        yield from self.run(r"\s")
        depth, in_string, is_whole = 0, False, False
        while True:
            at, end = 0, len(self.rest)
            while not is_whole and (found := (_IN_STRING if in_string else _BETWEEN_STRINGS).search(self.rest, at)):
                letter, at = found[0], found.end()
                if letter == "\\":  # What it escapes has yet to come.
                    end -= not self.has_ended
                elif letter == '"':
                    in_string = not in_string
                    is_whole, end = (True, at) if depth == 0 and not in_string else (False, end)
                elif letter in "{[":
                    depth += 1
                elif letter in "}]" and depth:
                    depth -= 1
                    is_whole, end = (True, at) if depth == 0 else (False, end)
                elif not in_string and (letter != "," or depth == 0):
                    is_whole, end = True, found.start()
            if end:
                sink(self.take(end))
            if is_whole or self.has_ended:
                return
            yield

    def json_text(self) -> Step[str]:
        pieces: list[str] = []
        yield from self.json_value(pieces.append)
        return "".join(pieces)


@functools.cache
def _patterns(literal: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """For all of it, and for any start of it."""
    letters = [re.escape(letter) for letter in literal if not letter.isspace()]
    whole = "".join(rf"\s*+{letter}" for letter in letters)
    return re.compile(whole), re.compile("".join(rf"\s*+(?:{letter}|\Z)" for letter in letters))
