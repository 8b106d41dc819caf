"""How much of a request's next draft is likely to be accepted. It follows from counts, so steps are repeatable.

Both classes `note` each step's results, and give the `chances` that a draft is accepted up to each of its tokens.
"""

import functools
import itertools
import operator
from collections.abc import Iterable

from warploom.ops.drafts.call import MAX_WIDTH

# The odds that a match of n tokens goes on are about `n / doubt`. The doubt is low in code and in answers from
# documents, and high in open chat. The constants suit what SmolLM2-360M and SmolLM3-3B answer in `benchmarks.drafts`.
# A request starts as if it had this doubt after so many hits. The second pair is for one with a grammar, such as a call
# of a tool, and suits `benchmarks.agents`.
_FREE_START, _STRUCTURED_START = (6, 4), (2, 12)
_SHORT_MATCH, _LONG_MATCH = 8, 64  # Up to the first, matches count for the doubt. Beyond the second, all are alike.
_AFTER_A_MATCH = 0.97  # What is left of the counts.

_MODEL_HITS, _MODEL_MISSES = 2, 1  # A request starts as if its draft model had so many.
# What is left of the counts after a step. Without drafts they fade slowly, until the model gets another try.
_AFTER_A_DRAFT, _AFTER_NONE = 0.9, 0.998


def _chances(odds: Iterable[float]) -> list[float]:
    return [*itertools.accumulate((each / (1 + each) for each in odds), operator.mul)]


class LookupAcceptance:
    """Every step shows whether a match went on, so it learns with no draft too."""
    def __init__(self, is_structured: bool) -> None:
        self._first_doubt, self._first_hits = _STRUCTURED_START if is_structured else _FREE_START
        self._matched, self._hits, self._misses = 0, 0.0, 0.0

    def note(self, drafted: int, accepted: int, matched: int) -> None:
        if 0 < self._matched <= _SHORT_MATCH:
            is_hit = accepted > 0 if drafted else matched > self._matched
            self._hits = self._hits * _AFTER_A_MATCH + is_hit
            self._misses = self._misses * _AFTER_A_MATCH + (not is_hit) * self._matched
        self._matched = min(matched, _LONG_MATCH)

    def chances(self, unread: int) -> list[float]:
        """`unread` is the most tokens that have been drawn since `note`."""
        doubt = (self._misses + self._first_doubt * self._first_hits) / (self._hits + self._first_hits)
        return _lookup_chances(self._matched, unread, max(round(doubt), 1))


@functools.lru_cache(4096)
def _lookup_chances(matched: int, unread: int, doubt: int) -> list[float]:
    if not unread:
        return _chances((matched + more) / doubt for more in range(MAX_WIDTH))
    lasts = _lookup_chances(matched, 0, doubt)[unread - 1]
    after = zip(_lookup_chances(matched + unread, 0, doubt), _lookup_chances(1, 0, doubt), strict=True)
    return [lasts * same + (1 - lasts) * other * 0.6 for same, other in after]  # Some new tokens match nothing.


class ModelAcceptance:
    """Counts the tokens that were accepted, and the drafts that were cut short."""
    def __init__(self) -> None:
        self._hits = self._misses = 0.0

    def note(self, drafted: int, accepted: int, matched: int) -> None:
        kept = _AFTER_A_DRAFT if drafted else _AFTER_NONE
        self._hits, self._misses = self._hits * kept + accepted, self._misses * kept + (accepted < drafted)

    def chances(self, unread: int) -> list[float]:
        return _chances((self._hits + _MODEL_HITS + more) / (self._misses + _MODEL_MISSES) for more in range(MAX_WIDTH))
