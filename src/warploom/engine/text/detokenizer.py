"""Turns drawn tokens into text that never has to be taken back, at a constant cost for each."""

import bisect
import codecs
import copy
import itertools
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from warploom.engine.parsing.scanner import start_of
from warploom.engine.text.tokenizer import REPLACEMENT, Spelling

_LONGEST_CHARACTER = 4  # Bytes.
_TOKENS_A_TURN = 64  # With the lock, which streams need too.

# Any thread may ask for text. A lock in each detokenizer would keep a Completion from pickling.
_lock = threading.RLock()


class TokenText(NamedTuple):
    """A token's part in the answer."""

    offset: int
    text: str  # Empty until a character is whole.
    utf8: bytes


class Detokenizer:
    """Decodes only when it is asked, unless there are stop strings to look for.

    An *offset* counts characters of the answer. The text is *settled* up to the first character that a stop string may
    yet take. A character belongs to the token that has its last byte. Bytes that are no character become U+FFFD, and
    spoil nothing around them.
    """
    def __init__(self, spell: Callable[[int], Spelling], prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        """`prompt` is the text that the answer continues, if any. It may grow meanwhile."""
        self._spell, self._prompt, self._prompt_tokens = spell, prompt, len(prompt)
        self._tokens: list[int] = []
        self._has_eos = self._is_ended = self._is_stopped = False
        # A stop string is sought in the text and, from the first special token on, also in the text with their names.
        self._searches = [_StopSearch(stops)] if stops else []
        self._pending: bytes | None = None  # Part of a character. None before any text.
        self._first = self._latest = -1  # Of the tokens with text. Only a text's start is first.
        # For each token: its text, that text's offset, and how much of the answer is then settled.
        self._texts, self._starts, self._settled = list[str](), array("q"), array("q")
        self._length = 0

    def push(self, tokens: list[int], last: bool, has_eos: bool = False) -> bool:
        """`has_eos`: the last token ends the text. Says if a stop string has appeared."""
        with _lock:
            self._tokens += tokens
            self._is_ended, self._has_eos = last, has_eos
            while self._searches and len(self._settled) < len(self._tokens):
                self._decode_next()
        return self._is_stopped

    @property
    def pushed(self) -> int:
        return len(self._tokens)

    def decode(self) -> None:
        """Does now what asking for text would."""
        self._decode(len(self._tokens))

    def text(self, start: int, end: int) -> str:
        """What tokens `start` to `end - 1` have settled."""
        if start == end:
            return ""
        self._decode(end)
        low, high = self._settled[start - 1] if start else 0, self._settled[end - 1]
        first = bisect.bisect_right(self._starts, low, hi=end) - 1
        skipped = self._starts[first]
        return "".join(self._texts[first:end])[low - skipped:high - skipped]

    def token_texts(self, start: int) -> Iterator[TokenText | None]:
        """From token `start` on, as far as all of a token's text is settled.

        None for one that has no part in the answer: it is special, or lies within a stop string.
        """
        self._decode(end := len(self._tokens))
        settled = self._settled[-1] if end else 0
        for index in range(start, end):
            if (utf8 := self._utf8(index)) is None:
                yield None
                continue
            offset, text = self._starts[index], self._texts[index]
            whole = utf8 if utf8.isascii() else utf8[:codecs.utf_8_decode(utf8, "ignore", False)[1]]
            # The characters that it has a byte of, even if a later token has their last.
            is_settled = offset + (len(text) + (whole != utf8) or 1) <= settled
            if is_settled or (self._is_ended and not self._is_stopped):
                yield TokenText(offset, text, utf8)
            elif not self._is_stopped:
                return
            elif offset >= settled:
                yield None
            elif lost := text[settled - offset:]:
                kept = text.removesuffix(lost)
                yield TokenText(offset, kept, utf8.rpartition(lost.encode())[0] or kept.encode())
            else:
                yield TokenText(offset, text, utf8 if text.endswith(REPLACEMENT) else whole)

    def _utf8(self, index: int) -> bytes | None:
        """None for a token that has no text."""
        within, first, is_special = self._spell(self._tokens[index])
        if is_special or (self._has_eos and index == len(self._tokens) - 1):
            return None
        return first if index == self._first else within

    def _decode(self, end: int) -> None:
        if len(self._settled) < end:
            with _lock:
                for _ in range(len(self._settled), end):
                    self._decode_next()

    def _decode_next(self) -> None:
        index = len(self._settled)
        utf8, is_last = self._utf8(index), self._is_ended and index + 1 == len(self._tokens)
        if index == 0:
            self._pending = self._end_of_prompt()
        if self._pending is None and utf8 is not None:
            self._first, self._pending = index, b""
            utf8 = self._utf8(index)

        text = ""
        if self._pending is not None:
            data = self._pending + (utf8 or b"")
            text, used = codecs.utf_8_decode(data, "replace", is_last)
            if self._pending and text and not data.startswith(text[0].encode()):
                self._end_broken_character(text[0])
                text = text[1:]
            self._pending = data[used:]
        self._starts.append(self._length)
        self._texts.append(text)
        self._add(text)
        if utf8 is not None:
            self._latest = index
        elif self._searches:
            self._add_name(self._spell(self._tokens[index]).within.decode(errors="replace"))
        self._settled.append(self._settle(is_last) if self._searches else self._length)

    def _settle(self, is_last: bool) -> int:
        """How much of the text no stop string can take any more."""
        settled = self._length
        for search in self._searches:
            if search.found is not None:
                self._is_stopped = True
                return min(each.found for each in self._searches if each.found is not None)
            if search.offsets and not is_last:
                settled = min(settled, search.offsets[0])
        return settled

    def _add_name(self, name: str) -> None:
        if len(self._searches) == 1:
            self._searches.append(copy.copy(self._searches[0]))
        self._searches[1].add(name, [self._length] * len(name))

    def _end_broken_character(self, replacement: str) -> None:
        """It goes to the token that had its last byte, unless that was the prompt's."""
        if self._latest >= 0:
            self._texts[self._latest] += replacement
            for later in range(self._latest + 1, len(self._starts)):
                self._starts[later] += 1
            self._add(replacement)

    def _add(self, text: str) -> None:
        for search in self._searches:
            search.add(text, range(self._length, self._length + len(text)))
        self._length += len(text)

    def _end_of_prompt(self) -> bytes | None:
        """The part of a character that it ends in. None if it has no text."""
        spellings = (self._spell(self._prompt[at]) for at in reversed(range(self._prompt_tokens)))
        with_text = (spelling.within for spelling in spellings if not spelling.is_special)
        if not (last := list(itertools.islice(with_text, _LONGEST_CHARACTER))):
            return None
        tail = b"".join(reversed(last))
        return tail[codecs.utf_8_decode(tail, "replace", False)[1]:]


def prompt_texts(spell: Callable[[int], Spelling], ids: list[int]) -> list[TokenText]:
    """Each token's part in the text of a prompt, where special tokens have their names."""
    detokenizer = Detokenizer(lambda token: Spelling(*spell(token)[:2], is_special=False), [])
    for start in range(0, len(ids), _TOKENS_A_TURN):
        detokenizer.push(ids[start:start + _TOKENS_A_TURN], last=start + _TOKENS_A_TURN >= len(ids))
        detokenizer.decode()
    return [part for part in detokenizer.token_texts(0) if part]


class _StopSearch:
    """Keeps only the end of a text that may begin a stop string, and its characters' offsets."""
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._tail, self.offsets = stops, "", list[int]()
        self.found: int | None = None  # The offset of the first stop string.

    def add(self, text: str, offsets: Sequence[int]) -> None:
        if not text or self.found is not None:
            return
        tail = self._tail + text
        begun = whole = end = len(tail)  # Where the first stop string starts, and the first that is all there.
        for stop in self._stops:
            if stop[0] in tail and (at := start_of(stop, tail)) < whole:
                begun = min(begun, at)
                whole = at if at + len(stop) <= end else whole
        if whole < end:
            self.found = [*self.offsets, *offsets][whole]
        elif begun < end or self._tail:
            self._tail, self.offsets = tail[begun:], [*self.offsets, *offsets][begun:]
