"""On the host: a draft model's pages, and its steps.

It runs only for requests that get a draft, and first catches up on their tokens. So a step with no drafts pays nothing
for it. A request for which its cache has no room gets no draft.
"""

import dataclasses
from typing import NamedTuple

from warploom.engine.batch import Rows, Speculation, Step
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.limits import Limits
from warploom.engine.request import Request

# A draft starts from so many last tokens. The draft model never saw the first, if all of its last draft was accepted.
FIRST_WIDTH = 2


class DraftRow(NamedTuple):
    job: Allocation
    request: Request
    length: int  # The most that the request can have by now. The least is `job.computed`.
    tokens: int  # Of the draft.
    is_current: bool  # It had a draft in the step before.


class DraftCache:
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self.context, self._chunk_tokens = limits.context, limits.chunk_tokens
        self._cache, self._free_slots = CacheManager(limits, prefix_cache), [*range(limits.policy.max_batch)]
        self._own: dict[Allocation, Allocation] = {}  # By the model's.

    def lag(self, job: Allocation) -> int:
        """The tokens to catch up on, if no prefix is found."""
        return job.computed - (self._own[job].computed if job in self._own else 0)

    def plan(self, rows: list[DraftRow]) -> tuple[list[int], list[Step]]:
        """The length of each draft, or 0 if it has no room; and the steps that draw them."""
        steps = list[Step]()
        drafts = [row.tokens if row.tokens and self._catch_up(row, steps) else 0 for row in rows]
        for index in range(max(drafts)):
            steps.append(self._step([row for row, tokens in zip(rows, drafts, strict=True) if tokens > index], index))
        return drafts, steps

    def release(self, job: Allocation) -> None:
        if own := self._own.pop(job, None):
            self._cache.release(own)
            self._free_slots.append(own.slot)

    def _catch_up(self, row: DraftRow, steps: list[Step]) -> bool:
        """Adds the steps that run all but its last tokens, and gives it pages for its draft. False if they run out."""
        if (own := self._own.get(row.job) or self._admit(row)) is None:
            return False
        end = row.job.computed - FIRST_WIDTH
        if row.is_current:
            own.computed = max(own.computed, end)
        while (start := own.computed) < end and self._reserve(own, stop := min(start + self._chunk_tokens, end)):
            own.computed = stop
            steps.append(
                self._cache.request_slots.pack(Rows([own.slot], [stop - start], [stop], [], own.tokens[start:stop], 0))
            )
        return own.computed >= end and self._reserve(own, row.length + row.tokens - 1)

    def _admit(self, row: DraftRow) -> Allocation | None:
        own = Allocation(row.job.tokens)
        if not (self._free_slots and self._cache.admit(own, self._free_slots[-1], 0)):
            return None
        params = dataclasses.replace(row.request.params, repetition_penalty=1, logprobs=None)
        self._cache.request_slots.assign(self._free_slots.pop(), params, row.request.seed, [])
        return self._own.setdefault(row.job, own)

    def _reserve(self, own: Allocation, tokens: int) -> bool:
        """Its windows first give back what lies behind `own.computed`."""
        self._cache.slide(own)
        return self._cache.reserve(own, tokens)

    def _step(self, rows: list[DraftRow], index: int) -> Step:
        """The one that draws each draft's token at `index`."""
        count, width = len(rows), 1 if index else FIRST_WIDTH
        slots, ends = [self._own[row.job].slot for row in rows], [row.job.computed + index for row in rows]
        packed = Rows(
            slots, [width] * count, ends, [], [0] * count if index else [], count, width=width,
            unverified=max(row.length - row.job.computed for row in rows), histories=[row.job.slot for row in rows]
        )
        speculation = Speculation(count, count, shift=index + 1 - width)
        return self._cache.request_slots.pack(packed)._replace(speculation=speculation)
