"""On the host: how long each request's draft is, and what the `History` lacks.

The step before may be unread, and may have drafts. A request's length is then known only within their length. Its pages
cover the most that it can be, and the device works out its positions.
"""

import functools
import itertools
import math
import operator
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warploom.engine.batch import Rows, Shape, Speculation, Step, packed_shapes, verifying_shapes
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.limits import Limits
from warploom.engine.request import Request
from warploom.engine.speculation.acceptance import LookupAcceptance, ModelAcceptance
from warploom.engine.speculation.cost import DecodeCost
from warploom.engine.speculation.draft_cache import DraftCache, DraftRow

_LEAST_GAIN = 1.03  # In tokens a second, for a step to have drafts. Both its tokens and its time are estimates.
_LEAST_CHANCE = 0.02  # That a draft's last token is accepted;
_LEAST_PACKED_CHANCE = 0.1  # and a packed one's, which may cost the host a grammar's mask.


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


class Choice(NamedTuple):
    packed: Shape | None  # Without it, rows are padded to one width.
    drafts: list[int]  # Their lengths. It may be empty if there are none.


class DraftPlanner:
    """A step of too many rows for any draft is not tracked, and costs nothing here or on the device."""
    def __init__(self, limits: Limits, costs: DraftCosts, cache: CacheManager, prefix_cache: bool) -> None:
        self._policy, self._costs, self._cache = limits.policy, costs, cache
        self._draft_cache = costs.draft_model and DraftCache(costs.draft_model.limits, prefix_cache)
        self._shapes = functools.cache(functools.partial(verifying_shapes, limits.policy))
        self._packed_shapes = packed_shapes(limits.policy) if limits.policy.pads else []
        self._packed_rows = max((shape.rows - 1 for shape in self._packed_shapes), default=0)
        self._tracked: dict[Allocation, _Tracked] = {}
        self._step = self._most_drafted = 0  # The second is of a row in the latest step.

    def plan(self, jobs: Sequence[Allocation], requests: list[Request], rows: Rows) -> tuple[Step, list[Draft]]:
        """Packs a step that has been planned without drafts. `requests` are those of the rows that draw."""
        self._step += 1
        fed, pack = len(rows.sources), self._cache.request_slots.pack
        unverified, self._most_drafted = self._most_drafted if fed else 0, 0
        gathered = fed if unverified else 0
        may_draft = rows.drawing > 0 and (rows.drawing <= self._packed_rows or self._shapes(rows.drawing))
        if not (count := rows.drawing if may_draft else gathered):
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

        packed, drafts = self._choose(chances, lengths, rows, catching_up) if any(chances) else (None, [])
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

    def _choose(self, chances: list[list[float]], lengths: list[int], rows: Rows, lag: float) -> Choice:
        """The drafts that give the most tokens a second, which may be none. The time of prompts does not count.

        `chances` are those of each row's draft, token by token. A draft model must first compute `lag` tokens for each
        that is left to draw.
        """
        count, policy = len(lengths), self._policy
        plain = Shape(count, count, True).padded(policy).tokens if policy.pads else count
        seconds = self._costs.model.seconds(plain, 1, lengths, rows.shared_pages)
        rated = [(_LEAST_GAIN * count / seconds, Choice(None, []))]
        if count == len(rows.slots):
            rated += self._of_one_width(chances, lengths, rows.shared_pages, plain, lag)
        if 1 < len(rows.slots) <= self._packed_rows:
            rated += self._packed(chances, lengths, rows, plain, seconds)
        return max(rated, key=operator.itemgetter(0))[1]

    def _of_one_width(self, chances: list[list[float]], lengths: list[int], shared_pages: int, plain: int,
                      lag: float) -> Iterator[tuple[float, Choice]]:
        """Choices in which rows are padded to one width, with their rates. A step with no drafts has `plain` tokens."""
        count, (model, draft_model), longest, narrower = len(lengths), self._costs, max(map(len, chances)), 1
        drafting, catching_up = (draft_model.seconds(plain, 1, lengths),
                                 lag * draft_model.token) if draft_model else (0, 0)
        for shape in self._shapes(count):
            if narrower > longest:
                break
            verifying = model.seconds(shape.tokens, shape.width, lengths, shared_pages)
            most = min(shape.width - 1, longest)
            for length in range(narrower if draft_model else most, most + 1):
                tokens = count + sum(sum(own[:length]) for own in chances)
                rate = tokens / (verifying + length * drafting + catching_up * tokens / count)
                yield rate, Choice(None, [min(length, len(own)) for own in chances])
            narrower = shape.width

    def _packed(self, chances: list[list[float]], lengths: list[int], rows: Rows, plain: int,
                seconds: float) -> Iterator[tuple[float, Choice]]:
        """For each packed shape, the likeliest tokens that fit. Without drafts and prompts, a step takes `seconds`."""
        count, model, used, policy = len(lengths), self._costs.model, sum(rows.counts), self._policy
        each, has_prompts = model.drafted_token(lengths, rows.shared_pages), count < len(rows.slots)
        least = max(_LEAST_PACKED_CHANCE, each * count / seconds)
        ranked = sorted(
            ((chance, row) for row, own in enumerate(chances) for chance in own if chance >= least), reverse=True
        )
        plain = Shape(used, len(rows.slots), False).padded(policy).tokens if has_prompts else plain
        for shape in (shape for shape in self._packed_shapes if shape.tokens >= used):
            if shape.tokens > plain and seconds + shape.tokens * model.limits.cost.token > (policy.stream_seconds
                                                                                            or math.inf):
                break
            taken, drafts = ranked[:min(shape.tokens - used, shape.draws - len(rows.slots))], [0] * count
            for _, row in taken:
                drafts[row] += 1
            time = seconds + model.packed_seconds(shape.tokens, plain, has_prompts) + len(taken) * each
            yield (count + sum(chance for chance, _ in taken)) / time, Choice(shape, drafts)
            if len(taken) < shape.tokens - used:
                break
