"""The tokens that requests may draw next, by their grammars and `min_tokens`."""

import numpy as np

from warploom.engine.grammar import Matcher, fill_bitmask
from warploom.engine.request import Request
from warploom.ops.sample.processors import MASK_BITS
from warploom.primitives.integers import cdiv


def next_token_bitmask(requests: list[Request], vocabulary: int) -> np.ndarray:
    """A line for each, as in `Processors`. Their tokens must all have been read. One whose grammar fails is ended."""
    matchers = []
    for line, request in enumerate(requests):
        if (matcher := request.matcher) and not request.done:
            matcher.follow(request.tokens)
            matchers.append((matcher, line))
    bitmask = allow_all(len(requests), matchers[0][0] if matchers else None, vocabulary)
    if matchers:
        fill_bitmask(matchers, bitmask)
    for matcher, line in matchers:
        if error := matcher.error:
            requests[line].fail(error)
    for line, request in enumerate(requests):
        if len(request.tokens) < request.least:
            forbid(request.stop_ids, bitmask[line].view(np.uint32), vocabulary)
    return bitmask[:, :cdiv(vocabulary, MASK_BITS)]


def allow_all(lines: int, matcher: Matcher | None, vocabulary: int) -> np.ndarray:
    """Wide enough for matchers like this one to fill: a tokenizer may have more tokens than its model."""
    return np.full((lines, cdiv(matcher.vocabulary if matcher else vocabulary, MASK_BITS)), -1, np.int32)


def forbid(tokens: frozenset[int], line: np.ndarray, vocabulary: int) -> None:
    """Unless that leaves nothing, as at the end of a grammar."""
    rest = line[:cdiv(vocabulary, MASK_BITS)].copy()
    rest[-1] &= 2**MASK_BITS - 1 >> -vocabulary % MASK_BITS
    for token in tokens:
        if 0 <= token < vocabulary:
            rest[token // MASK_BITS] &= ~np.uint32(1 << token % MASK_BITS)
    if rest.any():
        line[:len(rest)] = rest
