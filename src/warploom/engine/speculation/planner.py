"""On the host: which requests have drafts, their pages, and what the `History` lacks.

The step before may be unread, and may have drafts. A request's length is then known only within their length. Its pages
cover the most that it can be, and the device works out its positions.
"""

import itertools
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warploom.engine.batch import Rows, Shape, Speculation, Step
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.limits import Limits
from warploom.engine.request import Request
from warploom.engine.speculation.acceptance import LookupAcceptance, ModelAcceptance
from warploom.engine.speculation.choice import DraftChooser, DraftCosts
from warploom.engine.speculation.draft_cache import DraftCache, DraftRow

_LEAST_CHANCE = 0.02  # That a draft's last token is accepted.


@dataclass(slots=True)
class _Tracked:
    """A running request that has a line in the `History`."""

    job: Allocation
    acceptance: LookupAcceptance | ModelAcceptance
    uploaded: int = 0  # The line has at least so many of its tokens,
    step: int = -1  # and all that were drawn up to this step.
    drafted: int = 0  # In that step.


class Draft(NamedTuple):
    """One row's."""

    request: _Tracked
    tokens: int


class DraftPlanner:
    """A step of too many rows for any draft is not tracked, and costs nothing here or on the device."""
    def __init__(self, limits: Limits, costs: DraftCosts, cache: CacheManager, prefix_cache: bool) -> None:
        self._policy, self._chooser, self._cache = limits.policy, DraftChooser(limits.policy, costs), cache
        self._draft_cache = costs.draft_model and DraftCache(costs.draft_model.limits, prefix_cache)
        self._tracked: dict[Allocation, _Tracked] = {}
        self._step = self._most_drafted = 0  # The second is of a row in the latest step.

    def plan(self, jobs: Sequence[Allocation], requests: list[Request], rows: Rows) -> tuple[Step, list[Draft]]:
        """Packs a step that has been planned without drafts. `requests` are those of the rows that draw."""
        self._step += 1
        fed, pack = len(rows.sources), self._cache.request_slots.pack
        unverified, self._most_drafted = self._most_drafted if fed else 0, 0
        gathered = fed if unverified else 0
        if not (count := rows.drawing if self._chooser.may_draft(rows.drawing) else gathered):
            return pack(rows), []

        tracked, uploads = self._track(jobs[:count], requests)
        rows = rows._replace(unverified=unverified, histories=rows.slots[:count])
        # Rows that the step before tracked come first. Only those have their last token, and a draft, on the device.
        ready, packed, drafts, draft_steps = count - len(uploads), None, list[int](), list[Step]()
        if count == len(jobs) and ready >= max(fed, 1) and all(line not in rows.slots[:ready] for line, *_ in uploads):
            packed, drafts, draft_steps = self._draft(tracked[:ready], requests, rows)
        if most := max(drafts, default=0):
            self._most_drafted, gathered = most, ready
            if packed:
                ids = [0] * (ready + sum(drafts)) + rows.ids[ready - fed:]
                rows = rows._replace(sources=[], ids=ids, packed=packed, drafts=drafts)
            else:
                width = next(width for width in self._policy.widths if width > most)
                rows = rows._replace(counts=[1 + tokens for tokens in drafts], sources=[], ids=[], width=width)
        drafts = drafts + [0] * (count - len(drafts))
        for each, tokens in zip(tracked, drafts, strict=True):
            each.drafted = tokens
        step = pack(rows)._replace(speculation=Speculation(count, gathered, uploads, draft_steps))
        return step, [*map(Draft, tracked, drafts)]

    def accept(self, draft: Draft, accepted: int, matched: int) -> None:
        draft.request.job.computed += accepted
        draft.request.acceptance.note(draft.tokens, accepted, matched)

    def release(self, job: Allocation) -> None:
        self._tracked.pop(job, None)
        if self._draft_cache:
            self._draft_cache.release(job)

    def _track(self, jobs: Sequence[Allocation],
               requests: list[Request]) -> tuple[list[_Tracked], list[tuple[int, int, np.ndarray]]]:
        """And `Speculation.uploads`, for those that the step before did not track."""
        tracked, uploads = [], []
        for job, request in zip(jobs, requests, strict=False):
            if (each := self._tracked.get(job)) is None:
                acceptance = ModelAcceptance() if self._draft_cache else LookupAcceptance(request.matcher is not None)
                self._tracked[job] = each = _Tracked(job, acceptance)
            if each.step != self._step - 1:
                uploads.append(
                    (job.slot, each.uploaded, np.frombuffer(array("I", job.tokens[each.uploaded:]), np.int32))
                )
            each.uploaded, each.step = len(job.tokens), self._step
            tracked.append(each)
        return tracked, uploads

    def _draft(self, tracked: list[_Tracked], requests: list[Request],
               rows: Rows) -> tuple[Shape | None, list[int], list[Step]]:
        """The shape, if the drafts of these first rows are packed; their lengths; and the draft model's steps."""
        fed, lengths, chances, catching_up = len(rows.sources), [], [], 0.0
        for row, (each, request) in enumerate(zip(tracked, requests, strict=False)):
            unread = 1 + each.drafted if row < fed else 0
            lengths.append(length := each.job.computed + max(unread - 1, 0))
            # A draft leaves the last token to a later step, which is planned before anyone knows that it is needed.
            room = request.limit - 2 - length
            if self._draft_cache:
                room = min(room, self._draft_cache.context - length)
                catching_up += self._draft_cache.lag(each.job) / max(room, 1)
            own = each.acceptance.chances(unread)[:min(max(room, 0), self._policy.widths[-1] - 1)]
            chances.append([*itertools.takewhile(_LEAST_CHANCE.__le__, own)])

        packed, drafts = self._chooser.choose(chances, lengths, rows, catching_up) if any(chances) else (None, [])
        most = max(drafts, default=0)
        spared = self._cache.groups * (len(tracked) - 1)  # So that no draft pre-empts a request.
        for row, each in enumerate(tracked if most else ()):
            self._cache.slide_later(each.job)  # It may never be at the end of its pages, where `grow` does that.
            if drafts[row] and not self._cache.reserve(each.job, lengths[row] + drafts[row] + 1, spared):
                drafts[row] = max(each.job.capacity - lengths[row] - 1, 0)
        if not (self._draft_cache and most):
            return packed, drafts, []
        wanted = zip(tracked, requests, lengths, drafts, strict=True)
        return None, *self._draft_cache.plan(
            [DraftRow(each.job, request, length, tokens, each.drafted > 0) for each, request, length, tokens in wanted]
        )
