"""On the host: how long each request's draft is, and what the `History` lacks.

The step before may be unread, and may have drafts. A request's length is then known only within their length. Its pages
cover the most that it can be, and the device works out its positions.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warploom.engine.batch import Rows, Shape, Speculation, Step, verifying_shapes
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.limits import Limits
from warploom.engine.request import Request
from warploom.engine.speculation.acceptance import LookupAcceptance, ModelAcceptance
from warploom.engine.speculation.cost import DecodeCost
from warploom.engine.speculation.draft_cache import DraftCache, DraftRow

_LEAST_GAIN = 1.03  # In tokens a second, for a step to have drafts. Both its tokens and its time are estimates.
_LEAST_CHANCE = 0.02  # That a draft's last token is accepted.


class DraftCosts(NamedTuple):
    model: DecodeCost
    draft_model: DecodeCost | None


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
        self._policy, self._costs, self._cache = limits.policy, costs, cache
        self._draft_cache = costs.draft_model and DraftCache(costs.draft_model.limits, prefix_cache)
        self._shapes = functools.cache(functools.partial(verifying_shapes, limits.policy))
        self._tracked: dict[Allocation, _Tracked] = {}
        self._step = self._most_drafted = 0  # The second is of a row in the latest step.

    def plan(self, jobs: Sequence[Allocation], requests: list[Request], rows: Rows) -> tuple[Step, list[Draft]]:
        """Packs a step that has been planned without drafts. `requests` are those of the rows that draw."""
        self._step += 1
        fed, pack = len(rows.sources), self._cache.request_slots.pack
        unverified, self._most_drafted = self._most_drafted if fed else 0, 0
        gathered = fed if unverified else 0
        if not (count := rows.drawing if rows.drawing and self._shapes(rows.drawing) else gathered):
            return pack(rows), []

        tracked, uploads = self._track(jobs[:count])
        rows = rows._replace(unverified=unverified, histories=rows.slots[:count])
        drafts, draft_steps = [0] * count, list[Step]()
        if count == len(jobs) and not uploads:
            drafts, draft_steps = self._draft(tracked, requests, rows)
        for each, tokens in zip(tracked, drafts, strict=True):
            each.drafted = tokens
        if most := max(drafts):
            width = next(width for width in self._policy.widths if width > most)
            rows = rows._replace(counts=[1 + tokens for tokens in drafts], sources=[], ids=[], width=width)
            self._most_drafted, gathered = most, count
        step = pack(rows)._replace(speculation=Speculation(count, gathered, uploads, draft_steps))
        return step, [*map(Draft, tracked, drafts)]

    def accept(self, draft: Draft, accepted: int, matched: int) -> None:
        draft.request.job.computed += accepted
        draft.request.acceptance.note(draft.tokens, accepted, matched)

    def release(self, job: Allocation) -> None:
        self._tracked.pop(job, None)
        if self._draft_cache:
            self._draft_cache.release(job)

    def _track(self, jobs: Sequence[Allocation]) -> tuple[list[_Tracked], list[tuple[int, int, np.ndarray]]]:
        """And `Speculation.uploads`, for those that the step before did not track."""
        tracked, uploads = [], []
        for job in jobs:
            if (each := self._tracked.get(job)) is None:
                self._tracked[job] = each = _Tracked(
                    job,
                    ModelAcceptance() if self._draft_cache else LookupAcceptance()
                )
            if each.step != self._step - 1:
                uploads.append((job.slot, each.uploaded, np.array(job.tokens[each.uploaded:], np.int32)))
            each.uploaded, each.step = len(job.tokens), self._step
            tracked.append(each)
        return tracked, uploads

    def _draft(self, tracked: list[_Tracked], requests: list[Request], rows: Rows) -> tuple[list[int], list[Step]]:
        """The length of each row's draft, which then has its pages; and the draft model's steps."""
        fed, lengths, expected, catching_up = len(rows.sources), [], [], 0.0
        for row, (each, request) in enumerate(zip(tracked, requests, strict=True)):
            unread = 1 + each.drafted if row < fed else 0
            lengths.append(length := each.job.computed + max(unread - 1, 0))
            # A draft leaves the last token to a later step, which is planned before anyone knows that it is needed.
            room = request.limit - 2 - length
            if self._draft_cache:
                room = min(room, self._draft_cache.context - length)
                catching_up += self._draft_cache.lag(each.job) / max(room, 1)
            chances = itertools.takewhile(_LEAST_CHANCE.__le__, each.acceptance.chances(unread)[:max(room, 0)])
            expected.append([*itertools.accumulate(chances, initial=0.0)])

        most = self._best_length(expected, lengths, rows.shared_pages, catching_up)
        drafts = [min(most, len(sums) - 1) for sums in expected]
        spared = self._cache.groups * (len(tracked) - 1)  # So that no draft pre-empts a request.
        for row, each in enumerate(tracked if most else ()):
            self._cache.slide_later(each.job)  # It may never be at the end of its pages, where `grow` does that.
            if drafts[row] and not self._cache.reserve(each.job, lengths[row] + drafts[row] + 1, spared):
                drafts[row] = max(each.job.capacity - lengths[row] - 1, 0)
        if not (self._draft_cache and most):
            return drafts, []
        wanted = zip(tracked, requests, lengths, drafts, strict=True)
        return self._draft_cache.plan(
            [DraftRow(each.job, request, length, tokens, each.drafted > 0) for each, request, length, tokens in wanted]
        )

    def _best_length(self, expected: list[list[float]], lengths: list[int], shared_pages: int, lag: float) -> int:
        """The one that gives the most tokens a second, which may be 0.

        `expected` has what each row would gain from a draft of each length that it can have. A draft model must first
        compute `lag` tokens for each that is left to draw.
        """
        if not (longest := max(map(len, expected)) - 1):
            return 0
        count, (model, draft_model), policy = len(lengths), self._costs, self._policy
        plain = Shape(count, count, True).padded(policy).tokens if policy.pads else count
        best, best_rate, narrower = 0, _LEAST_GAIN * count / model.seconds(plain, 1, lengths, shared_pages), 1
        drafting, catching_up = (draft_model.seconds(plain, 1, lengths),
                                 lag * draft_model.token) if draft_model else (0, 0)
        for shape in self._shapes(count):
            if narrower > longest:
                break
            verifying = model.seconds(shape.tokens, shape.width, lengths, shared_pages)
            most = min(shape.width - 1, longest)
            for length in range(narrower if draft_model else most, most + 1):
                tokens = count + sum(sums[min(length, len(sums) - 1)] for sums in expected)
                if (rate := tokens / (verifying + length * drafting + catching_up * tokens / count)) > best_rate:
                    best, best_rate = length, rate
            narrower = shape.width
        return best
