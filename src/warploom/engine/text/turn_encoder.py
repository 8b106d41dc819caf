"""Tokenizes conversations, whose long turns come again with every request."""

import functools
import itertools
from array import array
from typing import Any

from warploom.engine.text.control_tokens import pattern_of

_LONG_TURN, _KEPT_TURNS = 2048, 128  # Characters, and a count.


class TurnEncoder:
    """Gives the ids that the tokenizer gives for a whole text. With `keeps_turns`, it remembers those of long turns.

    A fast tokenizer first cuts a text at its added tokens. So a text may be cut before one that takes no notice of
    what precedes it. A *turn* runs from one such token to the next.
    """
    def __init__(self, tokenizer: Any, keeps_turns: bool) -> None:
        added = tokenizer.added_tokens_decoder.values() if keeps_turns and tokenizer.is_fast else ()
        self._names = pattern_of(token.content for token in added if not token.normalized)
        self._starts = {token.content for token in added if token.special and not token.lstrip}
        if any(token.single_word for token in added):  # Such a one looks at both of its neighbours.
            self._starts.clear()
        self._encode = encode = functools.partial(
            tokenizer.encode, add_special_tokens=False, split_special_tokens=False, verbose=False
        )
        self._kept = functools.lru_cache(_KEPT_TURNS)(lambda turn: array("i", encode(turn)))

    def __call__(self, text: str) -> list[int]:
        if not self._starts:
            return self._encode(text)
        cuts = [0, *(name.start() for name in self._names.finditer(text) if name[0] in self._starts), len(text)]
        ids, turns = list[int](), (text[start:end] for start, end in itertools.pairwise(cuts))
        for is_long, run in itertools.groupby(turns, lambda turn: len(turn) >= _LONG_TURN):
            for part in map(self._kept, run) if is_long else [self._encode("".join(run))]:
                ids += part
        return ids
