"""The tokens that requests may draw after each token of their drafts."""

import bisect
import functools
import itertools
from collections.abc import Sequence

import numpy as np

from warploom.engine.bitmask import fill_next_tokens, forbid
from warploom.engine.grammar import fill_draft_bitmask
from warploom.engine.request import Request


def fill_drafts(
    requests: list[Request], masked: list[int], ids: list[int], draw_ends: Sequence[int], bitmask: np.ndarray,
    vocabulary: int
) -> None:
    """A line for each of the `masked` draws of a step. Those of a row are its first ones. `ids` are by draw.

    Past the point at which a draft leaves its grammar, a line allows nothing. So that token is never accepted.
    """
    rows = [
        (requests[row], [*draws])
        for row, draws in itertools.groupby(masked, functools.partial(bisect.bisect_right, draw_ends))
    ]
    firsts, drafts = [*itertools.accumulate((len(draws) for _, draws in rows[:-1]), initial=0)], []
    fill_next_tokens([request for request, _ in rows], firsts, bitmask, vocabulary)
    next_lines = bitmask[firsts]  # A draft's fill writes them too, and a grammar may fail in that.
    for (request, draws), first in zip(rows, firsts, strict=True):
        if request.matcher and not request.done:
            drafts.append((request.matcher, first, ids[draws[0] + 1:draws[-1] + 1]))
        else:
            bitmask[first + 1:first + len(draws)] = -1
    if drafts:
        fill_draft_bitmask(drafts, bitmask)
        bitmask[firsts] = next_lines
    for (request, draws), first in zip(rows, firsts, strict=True):
        for index in range(1, min(len(draws), request.least - len(request.tokens))):
            forbid(request.stop_ids, bitmask[first + index].view(np.uint32), vocabulary)
