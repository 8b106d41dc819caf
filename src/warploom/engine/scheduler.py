"""Decides what each step runs. It touches no tensor, and never waits for a token.

Requests are served in the order in which they came. Each that runs gets a token a step, and the room that is left goes
to prompts, a chunk at a time. When pages run out, the youngest loses its own, and waits to compute them again.
"""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from warploom.engine.batch import RequestSlots, Row, Step
from warploom.engine.cache.pages import PagePool, extend_digests
from warploom.engine.limits import PAGE_SIZE, Limits, pages_for
from warploom.engine.request import Request


@dataclass
class Totals:
    """Counted since the engine started."""

    steps: int = 0
    computed_tokens: int = 0
    reused_tokens: int = 0
    preemptions: int = 0


@dataclass(eq=False, slots=True)
class _Job:
    request: Request
    digests: list[bytes] = field(default_factory=list)
    # These mean something only while it runs.
    slot: int = 0
    pages: list[int] = field(default_factory=list)
    computed: int = 0  # Tokens in steps that have been planned.
    published: int = 0
    row: int = 0  # In the latest step.


class Scheduler:
    """A step may be planned while the tokens of the one before are unread, but no earlier ones.

    Pages and slots change hands at once: the device runs steps in order, so a step that is still on its way has written
    them before the next one does.
    """
    def __init__(self, limits: Limits, prefix_cache: bool, totals: Totals) -> None:
        self._policy, self._prefix_cache, self._totals = limits.policy, prefix_cache, totals
        self.pool, self.request_slots = PagePool(limits.pages, limits.policy.idle_pages), RequestSlots(limits)
        self._free_slots = list(reversed(range(limits.policy.max_batch)))
        self.requests: dict[Request, None] = {}  # Right even after an interrupt, unlike the rest.
        self.waiting = OrderedDict[Request, _Job]()
        self.running: list[_Job] = []

    def add(self, request: Request) -> None:
        if not request.done:
            self.requests[request] = None
            self.waiting[request] = _Job(request)

    def dequeue(self, request: Request) -> None:
        """Forgets a cancelled request that waits, wherever it stands. `sweep` finds the others."""
        if self.waiting.pop(request, None):
            del self.requests[request]

    def sweep(self) -> None:
        """Forgets the requests that are done. One that failed as it waited goes in its turn."""
        for job in [job for job in self.running if job.request.done]:
            self._release(job)
            del self.requests[job.request]
        while self.waiting and (first := next(iter(self.waiting))).done:
            self.dequeue(first)

    def plan(self) -> tuple[Step, list[Request | None]] | None:
        """The next step and, for each row that draws, its request. None if nothing can run."""
        self.sweep()
        may_admit, room = self._grow(), self._policy.step_tokens
        rows, ids, sources, drawers = list[Row](), list[int](), list[int](), list[Request | None]()
        # Only the youngest can be within its prompt, so the rows that are fed come first.
        for job in self._in_turn(may_admit):
            request, start = job.request, job.computed
            if start + 1 >= request.limit:  # Its last token is on its way.
                continue
            known = len(request.tokens)
            if start == known:
                sources.append(job.row)
                end = start + 1
            else:
                end = min(known, start + room)
                ids += request.tokens[start:end]
            job.computed, job.row = end, len(rows)
            rows.append(Row(job.slot, end - start, end, end >= known))
            drawers.append(request if end >= known else None)
            if end - start > 1:
                self._publish(job)
            if (room := room - (end - start)) == 0:
                break
        if not rows:
            return None
        self._totals.steps += 1
        self._totals.computed_tokens += self._policy.step_tokens - room
        return self.request_slots.pack(rows, ids, sources), drawers

    def plan_alone(self, tokens: list[int]) -> Iterator[Step]:
        """Steps that run all of `tokens` and draw nothing. No token may be unread."""
        self.sweep()
        while self.pool.available() < pages_for(len(tokens)):
            self._preempt()
        pages = [self.pool.take() for _ in range(pages_for(len(tokens)))]
        self.request_slots.pages[self.request_slots.spare, :len(pages)] = pages
        yield from self.request_slots.alone(self.request_slots.spare, tokens)
        self.pool.release(pages)

    def _grow(self) -> bool:
        """Gives a page to each request whose next token needs one. Says if there were enough."""
        enough = True
        for job in self.running:  # Pre-emption shortens the list from its end.
            if job.computed == len(job.pages) * PAGE_SIZE and job.computed + 1 < job.request.limit:
                while job.pages and not self.pool.available():
                    self._preempt()
                    enough = False
                if job.pages:
                    job.pages.append(self.pool.take())
                    self.request_slots.pages[job.slot, len(job.pages) - 1] = job.pages[-1]
        return enough

    def _in_turn(self, may_admit: bool) -> Iterator[_Job]:
        """The running requests, and then waiting ones, each admitted only when it is asked for."""
        yield from self.running
        if not (may_admit and self.waiting and self._free_slots):
            return
        # A page is left for each request that will need another, or the newcomer would soon go.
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

    def _admit(self, job: _Job, spared_pages: int) -> bool:
        """Gives it a slot and pages for all its tokens, if there are enough."""
        request, tokens = job.request, job.request.tokens
        reusable = (len(tokens) - 1) // PAGE_SIZE if self._prefix_cache else 0  # The last must run.
        extend_digests(job.digests, tokens, reusable)
        found = self.pool.find(job.digests[:reusable])
        missing = pages_for(len(tokens)) - len(found)
        if self.pool.available(beside=found) < missing + spared_pages:
            return False
        job.pages = [*map(self.pool.share, found), *(self.pool.take() for _ in range(missing))]
        job.slot = self._free_slots.pop()
        job.computed, job.published = len(found) * PAGE_SIZE, len(found)
        self.request_slots.pages[job.slot, :len(job.pages)] = job.pages
        self.request_slots.assign(job.slot, request.params, request.seed, tokens)
        self._totals.reused_tokens += job.computed
        return True

    def _publish(self, job: _Job) -> None:
        """Even a later row of the same step may use these: a layer stores before it attends."""
        if self._prefix_cache:
            full = min(job.computed, len(job.request.tokens)) // PAGE_SIZE
            extend_digests(job.digests, job.request.tokens, full)
            for index in range(job.published, full):
                self.pool.publish(job.pages[index], job.digests[index])
            job.published = full

    def _release(self, job: _Job) -> None:
        self._publish(job)
        self.pool.release(job.pages)
        job.pages = []
        self._free_slots.append(job.slot)
        self.running.remove(job)

    def _preempt(self) -> None:
        job = self.running[-1]
        self.waiting[job.request] = job
        self.waiting.move_to_end(job.request, last=False)
        self._release(job)
        self._totals.preemptions += 1


def _will_grow(job: _Job) -> bool:
    pages = len(job.pages) or pages_for(len(job.request.tokens))
    return pages * PAGE_SIZE < job.request.limit - 1
