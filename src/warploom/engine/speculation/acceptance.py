"""How much of a request's next draft is likely to be accepted. It follows from counts, so steps are repeatable."""

import functools
import itertools
import operator

from warploom.ops.drafts.call import MAX_WIDTH

_LOOKUP_MISSES = 2.5
_LONGEST_COUNTED = 256
_MODEL_PRIOR = 2.0, 1.0
# What is left of a draft model's counts after a step. Without drafts they fade slowly, until it gets another try.
_AFTER_A_DRAFT, _AFTER_NONE = 0.9, 0.998


def _chances(hits: float, misses: float) -> list[float]:
    """That a draft is accepted up to each of its tokens, by the rule of succession: a hit makes the next likelier."""
    return [*itertools.accumulate(((hits + more) / (hits + more + misses) for more in range(MAX_WIDTH)), operator.mul)]


class LookupAcceptance:
    """Each token of the match that a draft goes on from counts as a hit. So a rejection starts the count anew."""
    def __init__(self) -> None:
        self._matched = 0

    def note(self, drafted: int, accepted: int, matched: int) -> None:
        self._matched = min(matched, _LONGEST_COUNTED)

    def chances(self, unread: int) -> list[float]:
        """`unread` is the most tokens that have been drawn since `note`."""
        return _lookup_chances(self._matched, unread)


@functools.cache
def _lookup_chances(matched: int, unread: int) -> list[float]:
    if not unread:
        return _chances(matched, _LOOKUP_MISSES)
    lasts = _lookup_chances(matched, 0)[unread - 1]
    after = zip(_lookup_chances(matched + unread, 0), _lookup_chances(1, 0), strict=True)
    return [lasts * same + (1 - lasts) * other / 2 for same, other in after]  # Half of all new tokens match nothing.


class ModelAcceptance:
    """Counts the tokens that were accepted, and the drafts that were cut short."""
    def __init__(self) -> None:
        self._hits = self._misses = 0.0

    def note(self, drafted: int, accepted: int, matched: int) -> None:
        kept = _AFTER_A_DRAFT if drafted else _AFTER_NONE
        self._hits, self._misses = self._hits * kept + accepted, self._misses * kept + (accepted < drafted)

    def chances(self, unread: int) -> list[float]:
        return _chances(self._hits + _MODEL_PRIOR[0], self._misses + _MODEL_PRIOR[1])
