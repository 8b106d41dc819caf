"""The tokens that requests may draw after each token of their drafts."""

import itertools

import numpy as np

from warploom.engine.bitmask import allow_all, forbid, next_token_bitmask
from warploom.engine.grammar import fill_draft_bitmask
from warploom.engine.request import Request


def draft_bitmask(
    requests: list[Request], masked: list[int], ids: list[int], width: int, vocabulary: int
) -> np.ndarray:
    """A line for each of the `masked` draws of a step with these rows and ids. Those of a row are its first ones.

    Past the point at which a draft leaves its grammar, a line allows nothing. So that token is never accepted.
    """
    rows = [(requests[row], [*draws]) for row, draws in itertools.groupby(masked, lambda draw: draw // width)]
    firsts = [*itertools.accumulate((len(draws) for _, draws in rows[:-1]), initial=0)]
    next_lines = next_token_bitmask([request for request, _ in rows], vocabulary)
    drafts = [
        (request.matcher, first, ids[draws[0] + 1:draws[-1] + 1])
        for (request, draws), first in zip(rows, firsts, strict=True) if request.matcher and not request.done
    ]
    words = next_lines.shape[1]
    bitmask = allow_all(len(masked), drafts[0][0] if drafts else None, vocabulary)
    if drafts:
        fill_draft_bitmask(drafts, bitmask)
    bitmask[firsts, :words] = next_lines
    for (request, draws), first in zip(rows, firsts, strict=True):
        for index in range(1, min(len(draws), request.least - len(request.tokens))):
            forbid(request.stop_ids, bitmask[first + index].view(np.uint32), vocabulary)
    return bitmask[:, :words]
