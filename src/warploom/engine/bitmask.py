"""The tokens that requests may draw next, by their grammars and `min_tokens`."""

from collections.abc import Sequence

import numpy as np

from warploom.engine.grammar import fill_bitmask, follow
from warploom.engine.request import Request
from warploom.ops.sample.processors import MASK_BITS
from warploom.primitives.integers import cdiv


def bitmask_words(requests: list[Request], vocabulary: int) -> int:
    """Of a line that their matchers can fill: a tokenizer may have more tokens than its model."""
    return cdiv(next((each.matcher.vocabulary for each in requests if each.matcher), vocabulary), MASK_BITS)


def fill_next_tokens(requests: list[Request], lines: Sequence[int], bitmask: np.ndarray, vocabulary: int) -> None:
    """Each one's line, as in `Processors`. Their tokens must all have been read. One whose grammar fails is ended."""
    matchers, followed = [], []
    for request, line in zip(requests, lines, strict=True):
        if (matcher := request.matcher) and not request.done:
            matchers.append((matcher, line))
            followed.append((matcher, request.tokens))
        else:
            bitmask[line] = -1
    if matchers:
        follow(followed)
        fill_bitmask(matchers, bitmask)
    for request, line in zip(requests, lines, strict=True):
        if request.matcher and not request.done and (error := request.matcher.error):
            request.fail(error)
        if len(request.tokens) < request.least:
            forbid(request.stop_ids, bitmask[line].view(np.uint32), vocabulary)


def forbid(tokens: frozenset[int], line: np.ndarray, vocabulary: int) -> None:
    """Unless that leaves nothing, as at the end of a grammar."""
    rest = line[:cdiv(vocabulary, MASK_BITS)].copy()
    rest[-1] &= 2**MASK_BITS - 1 >> -vocabulary % MASK_BITS
    for token in tokens:
        if 0 <= token < vocabulary:
            rest[token // MASK_BITS] &= ~np.uint32(1 << token % MASK_BITS)
    if rest.any():
        line[:len(rest)] = rest
