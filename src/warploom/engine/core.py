"""The engine core: keeps a scheduler and a runner going, in whichever thread is waiting for tokens."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from queue import Empty

import numpy as np
from torch import Tensor

from warploom.engine.batch import RequestSlots, Shape, padded_shapes
from warploom.engine.bitmask import bitmask_words, fill_next_tokens
from warploom.engine.model_runner import ModelRunner
from warploom.engine.request import Inbox, Request
from warploom.engine.sampler import SamplerOutput
from warploom.engine.scheduler import Plan, Scheduler, Totals
from warploom.engine.speculation.bitmask import fill_drafts
from warploom.engine.speculation.choice import DraftCosts
from warploom.engine.speculation.cost import DecodeCost
from warploom.ops.sample import NO_TOKEN

_PATIENCE = 0.05  # Seconds. An interrupt may have kept the last thread from waking the others.


class EngineCore:
    """Any thread may call any method.

    An error or an interrupt goes to the thread that ran the step, and may leave the scheduler in any state. So the next
    step starts over with a new one, from the requests' tokens alone.
    """
    def __init__(self, runner: ModelRunner, prefix_cache: bool) -> None:
        self.runner, self.totals, self._prefix_cache = runner, Totals(), prefix_cache
        self._costs = _draft_costs(runner)
        self.scheduler = Scheduler(runner.limits, prefix_cache, self.totals, self._costs)
        self._arrivals, self._departures = deque[Request](), deque[Request]()
        self._unread: tuple[SamplerOutput, Plan] | None = None
        self._lock, self._is_sound = threading.Lock(), True
        self._sleepers = set[Inbox]()

    def submit(self, request: Request, inbox: Inbox) -> None:
        request.inbox, request.on_cancel = inbox, self._departures.append
        self._arrivals.append(request)

    def wait(self, inbox: Inbox) -> Request:
        """The next request in the inbox. Runs steps until there is one, unless another thread does.

        One of the inbox's requests must be unfinished.
        """
        while True:
            if inbox.empty() and not self._lock.locked():
                self.step()
            elif (request := self._next_in(inbox)) is not None:
                return request

    def step(self) -> bool:
        """Launches a step and hands out tokens: on a GPU, the step before's. False if idle."""
        with self._lock:
            self._begin()
            plan = self.scheduler.plan()
            launched = plan and (self.runner.launch(plan.step), plan)
            was_busy = self._hand_out()
            if launched and (processing := launched[1].step.processing):
                launched = self._draw(*launched, processing.masked)
            self._unread = launched
            if not self.runner.limits.policy.overlaps:
                self._hand_out()
            self._is_sound = True
        for inbox in self._sleepers.copy():
            inbox.put(None)
        return was_busy or plan is not None

    def logits(self, tokens: list[int]) -> Tensor:
        with self._paused():
            return self.runner.score(self.scheduler.plan_alone(tokens), len(tokens))

    def capture_graphs(self) -> None:
        """Does now, for every shape of a padded step, what its first use would."""
        policy = self.runner.limits.policy
        self._run_padding(padded_shapes(policy) if policy.pads else [])
        if (draft := self.runner.draft) and policy.pads:
            with self._paused():
                padding = RequestSlots(draft.limits).padding
                for shape in padded_shapes(draft.limits.policy):
                    if shape.decodes or shape.rows == 1:  # It catches up a request at a time.
                        draft.propose(padding(shape))

    def fail_step(self, error: Exception) -> None:
        """After `step` raised: ends the requests that were in it, or else all."""
        with self._lock:
            running = [job.request for job in self.scheduler.running]
            for request in running or self.scheduler.requests:
                request.fail(error)

    def _run_padding(self, shapes: list[Shape]) -> None:
        with self._paused():
            for shape in shapes:
                self.runner.launch(self.scheduler.request_slots.padding(shape)).read()

    def _next_in(self, inbox: Inbox) -> Request | None:
        try:
            self._sleepers.add(inbox)
            return inbox.get(self._lock.locked(), _PATIENCE)
        except Empty:
            return None
        finally:
            self._sleepers.discard(inbox)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with self._lock:
            self._begin()
            self._hand_out()
            yield
            self._is_sound = True

    def _begin(self) -> None:
        was_sound, self._is_sound = self._is_sound, False
        while self._arrivals:
            self.scheduler.add(self._arrivals[0])
            self._arrivals.popleft()
        if not was_sound:
            fresh = Scheduler(self.runner.limits, self._prefix_cache, self.totals, self._costs)
            for request in self.scheduler.requests:
                request.inbox.put(request)  # It may have news that it did not get to tell.
                fresh.add(request)
            self.scheduler, self._unread = fresh, None
        while self._departures:
            self.scheduler.dequeue(self._departures.popleft())

    def _draw(self, launched: SamplerOutput, plan: Plan, masked: list[int]) -> tuple[SamplerOutput, Plan]:
        """Ends a processed step. The tokens before it are known by now, and the device is busy with its model."""
        vocabulary = self.runner.limits.vocabulary
        bitmask = self.runner.empty_bitmask(len(masked), bitmask_words(plan.drawing, vocabulary))
        if plan.step.shape.verifies and masked:
            fill_drafts(plan.drawing, masked, launched.read()[0], plan.step.draw_ends, bitmask, vocabulary)
        else:
            fill_next_tokens([plan.drawing[row] for row in masked], range(len(masked)), bitmask, vocabulary)
        return self.runner.draw(plan.step, launched, bitmask), plan

    def _hand_out(self) -> bool:
        if self._unread is None:
            return False
        (draws, plan), self._unread = self._unread, None
        tokens, logprobs = draws.read()
        if plan.scored:
            self._hand_out_scores(plan, draws.read_scores())
        kept: Iterable[tuple[int, Request]] = enumerate(plan.drawing)
        if plan.drafts and draws.report is not None:
            self.scheduler.accept(plan, report := draws.report.tolist())
            kept = _kept_draws(plan, report) if plan.step.shape.verifies else kept
        for draw, request in kept:
            if request.done:  # It ended while this step was on its way, or with an earlier token of this step.
                continue
            if (token := tokens[draw]) == NO_TOKEN:
                request.fail(self.runner.nan_error())
            else:
                request.accept(token, logprobs.get(draw))
        return True

    def _hand_out_scores(self, plan: Plan, scores: np.ndarray) -> None:
        for request, chunk in plan.scored.items():
            own, scores = scores[:len(chunk.targets), :1 + chunk.best], scores[len(chunk.targets):]
            if request.done:
                continue
            if np.isnan(own["value"]).any():
                request.fail(self.runner.nan_error())
            else:
                request.accept_scores(chunk.position, own)


def _draft_costs(runner: ModelRunner) -> DraftCosts | None:
    if runner.limits.drafter is None:
        return None
    draft = DecodeCost(runner.draft.decoder, runner.draft.limits) if runner.draft else None
    return DraftCosts(DecodeCost(runner.decoder, runner.limits), draft)


def _kept_draws(plan: Plan, report: list[list[int]]) -> list[tuple[int, Request]]:
    """Of a step that verified drafts: the draws that are their requests' next tokens."""
    kept = []
    for request, end, draft, (accepted, _) in zip(plan.drawing, plan.step.draw_ends, plan.drafts, report, strict=True):
        first = end - 1 - draft.tokens
        kept += [(draw, request) for draw in range(first, first + accepted + 1)]
    return kept
