"""Decides what each step runs. It touches no tensor, and never waits for a token.

Requests are served in the order in which they came. Each that runs gets a token a step, and the room that is left goes
to prompts, a chunk at a time. There is less of it while a stream is decoding. When pages run out, the youngest loses
its own, and waits to compute them again.

A step may also verify drafts. A job's `computed` counts those only once they are known to be accepted.
"""

import itertools
import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from warploom.engine.batch import Rows, ScoredChunk, Step, token_buckets
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.manager import CacheManager
from warploom.engine.cache_layout import PAGE_SIZE, pages_for
from warploom.engine.limits import Limits
from warploom.engine.request import Request
from warploom.engine.speculation.choice import DraftCosts
from warploom.engine.speculation.planner import Draft, DraftPlanner

# Prompts get at least so many of a step's tokens, rounded up to a bucket. Fewer would be bound by reading the weights.
_FEWEST_PROMPT_TOKENS = 192


@dataclass
class Totals:
    """Counted since the engine started."""

    steps: int = 0
    computed_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(eq=False, slots=True, kw_only=True)
class _Job(Allocation):
    request: Request
    row: int = 0  # In the latest step.


class Plan(NamedTuple):
    step: Step
    drawing: list[Request]  # Of its first rows.
    scored: dict[Request, ScoredChunk]  # In the order of `Step.scoring`.
    drafts: Sequence[Draft] = ()  # Of the rows that `Step.speculation` tracks. They may be empty.


class _Room:
    """What a step has left for prompts, after its rows of one token. Streams among those limit its time."""
    def __init__(self, limits: Limits, lengths: list[int], repeats: int, has_streams: bool) -> None:
        policy, self._cost, self._used = limits.policy, limits.cost, len(lengths)
        self._size = self._least = policy.step_tokens
        self._larger, self._seconds = list[int](), 0.0  # Buckets that it may fill, if there is time.
        if has_streams and policy.stream_seconds is not None:
            *smaller, largest = token_buckets(policy)
            self._least, *self._larger = [*(s for s in smaller if s >= self._used + _FEWEST_PROMPT_TOKENS), largest]
            self._seconds = policy.stream_seconds - self._cost.fixed - self._cost.decoding(
                lengths, limits.shared_tokens(repeats)
            )

    @property
    def is_full(self) -> bool:
        return self._used >= self._size

    def take(self, start: int, end: int) -> int:
        """How far a prompt gets from `start`, which may be nowhere. If it falls short of `end`, the step is full."""
        def reach(size: int) -> int:
            return min(end, start + max(size - self._used, 0))

        def fits(size: int) -> bool:
            return size * self._cost.token + self._cost.chunk(start, reach(size)) <= self._seconds

        self._size = next(filter(fits, reversed(self._larger)), self._least)
        reached = reach(self._size)
        self._used += reached - start
        self._seconds -= self._cost.chunk(start, reached)
        return reached


class Scheduler:
    """A step may be planned while the tokens of the one before are unread, but no earlier ones."""
    def __init__(self, limits: Limits, prefix_cache: bool, totals: Totals, costs: DraftCosts | None = None) -> None:
        self._limits, self._totals, self.cache = limits, totals, CacheManager(limits, prefix_cache)
        self.pool, self.request_slots = self.cache.pool, self.cache.request_slots
        self.drafts = costs and DraftPlanner(limits, costs, self.cache, prefix_cache)
        self._free_slots = list(reversed(range(limits.policy.max_batch)))
        self.requests: dict[Request, None] = {}  # Right even after an interrupt, unlike the rest.
        self.waiting = OrderedDict[Request, _Job]()
        self.running: list[_Job] = []

    def add(self, request: Request) -> None:
        if not request.done:
            self.requests[request] = None
            # A cached page has no logits. Pages are named after the first, so a prompt that is scored finds only its
            # own, after pre-emption, and those have been scored.
            digests = [os.urandom(32)] if request.needs_scores else []
            self.waiting[request] = _Job(request.tokens, digests, request=request)

    def dequeue(self, request: Request) -> None:
        """Forgets a cancelled request that waits, wherever it stands. `sweep` finds the others."""
        if self.waiting.pop(request, None):
            del self.requests[request]

    def sweep(self) -> None:
        """Forgets the requests that are done. One that failed as it waited goes in its turn."""
        self.cache.settle()
        for job in [job for job in self.running if job.request.done]:
            self._release(job)
            del self.requests[job.request]
        while self.waiting and (first := next(iter(self.waiting))).done:
            self.dequeue(first)

    def plan(self) -> Plan | None:
        """The next step. None if nothing can run."""
        self.sweep()
        may_admit = self._grow()
        # Not one within its prompt, nor one whose last token is on its way.
        jobs = [job for job in self.running if len(job.tokens) <= job.computed + 1 < job.request.limit]
        # If any are fed, only the youngest may not be: its prompt has one token left.
        sources = [job.row for job in jobs if job.computed == len(job.tokens)]
        ids, counts = [job.tokens[-1] for job in jobs[len(sources):]], [1] * len(jobs)
        for row, job in enumerate(jobs):
            job.computed += 1
            job.row = row
        scored = {}
        for job, chunk in self._chunks(jobs, may_admit):
            job.row = len(jobs)
            if job.request.needs_scores and (part := self._scored_chunk(job, len(chunk))).targets:
                scored[job.request] = part
            jobs.append(job)
            counts.append(len(chunk))
            ids += chunk
        if not jobs:
            return None
        self._totals.steps += 1
        self._totals.computed_tokens += len(sources) + len(ids)
        drawing = len(jobs) - _is_in_prompt(jobs[-1])
        rows = Rows(
            [job.slot for job in jobs], counts, [job.computed for job in jobs], sources, ids, drawing,
            [*scored.values()], self.pool.repeats
        )
        requests = [job.request for job in jobs[:drawing]]
        if self.drafts is None:
            return Plan(self.request_slots.pack(rows), requests, scored)
        step, drafts = self.drafts.plan(jobs, requests, rows)
        return Plan(step, requests, scored, drafts)

    def accept(self, plan: Plan, report: list[list[int]]) -> None:
        """Takes a step's `Accept.report`, before its tokens are handed out."""
        assert self.drafts is not None
        for request, draft, (accepted, matched) in zip(plan.drawing, plan.drafts, report, strict=False):
            self._totals.computed_tokens += draft.tokens
            if not request.done:
                self._totals.drafted_tokens += draft.tokens
                self._totals.accepted_tokens += accepted
                self.drafts.accept(draft, accepted, matched)

    def plan_alone(self, tokens: list[int]) -> Iterator[Step]:
        """Steps that run all of `tokens` and draw nothing. No token may be unread."""
        self.sweep()
        while not self.cache.fits_alone(len(tokens)):
            self._preempt()
        yield from self.cache.alone(allocation := Allocation(tokens), self.request_slots.spare)
        self.cache.release(allocation)

    def _grow(self) -> bool:
        """Gives pages to each request whose next token needs them. Says if there were enough."""
        enough = True
        for job in self.running:  # Pre-emption shortens the list from its end.
            if job.computed == job.capacity and job.computed + 1 < job.request.limit:
                while job.pages and not self.cache.grow(job):
                    self._preempt()
                    enough = False
        return enough

    def _chunks(self, decoding: list[_Job], may_admit: bool) -> list[tuple[_Job, list[int]]]:
        """The tokens of prompts that fill a step beside these jobs. They count as computed from here on."""
        begun = [job for job in self.running[-1:] if _is_in_prompt(job)]
        if not (begun or (may_admit and self.waiting and self._free_slots)):
            return []
        lengths, has_streams = [job.computed for job in decoding], any(job.request.streams for job in decoding)
        room = _Room(self._limits, lengths, self.pool.repeats, has_streams)
        chunks, prompts = [], itertools.chain(begun, self._admitted() if may_admit else ())
        while not room.is_full and (job := next(prompts, None)):
            start = job.computed
            self.cache.advance(job, room.take(start, self.cache.reach(job)))
            if job.computed > start:
                chunks.append((job, job.tokens[start:job.computed]))
            if _is_in_prompt(job):  # Only the youngest may be.
                break
        return chunks

    def _scored_chunk(self, job: _Job, count: int) -> ScoredChunk:
        start, best = job.computed - count, min(job.request.params.prompt_logprobs or 0, self._limits.vocabulary)
        return ScoredChunk(job.row, start, job.tokens[start + 1:job.computed + 1], best)

    def _admitted(self) -> Iterator[_Job]:
        """Waiting requests, each admitted only when it is asked for."""
        if not (self.waiting and self._free_slots):
            return
        # Pages are left for each request that will need more, or the newcomer would soon go.
        growing = sum(map(_will_grow, self.running))
        while self.waiting and self._free_slots:
            job = next(iter(self.waiting.values()))
            if job.request.done:
                self.dequeue(job.request)
            elif self._admit(job, growing := growing + _will_grow(job)):
                self.running.append(self.waiting.pop(job.request))
                yield job
            else:
                return

    def _admit(self, job: _Job, growing: int) -> bool:
        """Gives it a slot and its part of the cache, if there is room. Alone, it always has enough to grow."""
        if not self.cache.admit(job, self._free_slots[-1], growing * self.cache.groups if self.running else 0):
            return False
        self.request_slots.assign(self._free_slots.pop(), job.request.params, job.request.seed, job.tokens)
        self.request_slots.processors.assign(job.slot, job.request)
        self._totals.reused_tokens += job.computed
        if job.request.cached_tokens is None:
            job.request.cached_tokens = job.computed
        return True

    def _release(self, job: _Job) -> None:
        self.cache.release(job)
        if self.drafts:
            self.drafts.release(job)
        self.request_slots.processors.release(job.slot)
        self._free_slots.append(job.slot)
        self.running.remove(job)

    def _preempt(self) -> None:
        job = self.running[-1]
        self.waiting[job.request] = job
        self.waiting.move_to_end(job.request, last=False)
        self._release(job)
        self._totals.preemptions += 1


def _is_in_prompt(job: _Job) -> bool:
    """Or within what it computes again after pre-emption."""
    return job.computed < len(job.tokens)


def _will_grow(job: _Job) -> bool:
    return (job.capacity or pages_for(len(job.tokens)) * PAGE_SIZE) < job.request.limit - 1
