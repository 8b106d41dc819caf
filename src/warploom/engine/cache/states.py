"""Which slots of the recurrent states are in use, and which hold a *checkpoint*: the state at the end of some page.

A request can skip a prefix only as far as a checkpoint. No state is ever copied for that: a step may read a request's
state from one slot and write it to another, and may write a prompt's state at any page's end to a third.
"""

from typing import NamedTuple

from warploom.engine.batch import RequestSlots
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.pages import PagePool
from warploom.engine.cache_layout import PAGE_SIZE
from warploom.engine.limits import Limits

_CHECKPOINT_PAGES = 64  # A long prompt has a checkpoint every so many, for the first other prompt that starts like it.
# Slots that hold nothing get checkpoints at these pages, so that a shorter start is at least half reused.
_EARLY_PAGES = (2, 4, 8, 16, 32)


class _Checkpoint(NamedTuple):
    state: int
    tokens: int


class StatePool:
    """Each request of a batch has a slot. Checkpoints have the spare ones, and any that no request is using."""
    def __init__(self, limits: Limits, request_slots: RequestSlots) -> None:
        self.pool, self._request_slots = PagePool(limits.states, limits.policy.idle_states), request_slots
        self._spare = limits.states - limits.policy.max_batch
        self._own: dict[Allocation, int] = {}
        self._sources: dict[Allocation, _Checkpoint] = {}  # Where requests start, until their first step is planned.
        self._answers: dict[Allocation, _Checkpoint] = {}  # At each answer's last full page. Published when it ends.
        self.unwritten: dict[bytes, int] = {}  # By digest, those that the step being planned will write.
        self._early: list[int] = []  # Those of them that are at `_EARLY_PAGES`.

    def has_room(self, digest: bytes | None) -> bool:
        """For a request that starts from this checkpoint, or from nothing."""
        return self.pool.available(beside=self.pool.find([digest] if digest else [])) > 0

    def start(self, request: Allocation, digest: bytes | None) -> None:
        source = -1
        for source in self.pool.find([digest] if digest else []):
            self._sources[request] = _Checkpoint(self.pool.share(source), request.computed)
        self._own[request] = self.pool.take()
        self._request_slots.states[:, request.slot] = source, self._own[request], 0

    def checkpoint_prompt(self, request: Allocation, start: int) -> None:
        """Has the chunk from `start` leave the checkpoints that are likely to be used, the likeliest first.

        Those are where the prompt parts from an earlier one, as after a system message, and at its last page. Early
        ones are a guess: they drive out no other, and are the first to go.
        """
        first, last = start // PAGE_SIZE + 1, min(request.computed, len(request.tokens) - 1) // PAGE_SIZE
        regular = range(last - last % _CHECKPOINT_PAGES, first - 1, -_CHECKPOINT_PAGES)
        for pages in (request.seen_before, (len(request.tokens) - 1) // PAGE_SIZE, *regular):
            if first <= pages <= last and self.pool.available():
                self._checkpoint(request, pages, self._spare)
        for pages in reversed(_EARLY_PAGES):
            if max(first, request.seen_before) <= pages <= last and self.pool.has_blank:
                self._early += self._checkpoint(request, pages, self._spare // 2)

    def _checkpoint(self, request: Allocation, pages: int, most: int) -> list[int]:
        """The slot that it takes. It takes none if the checkpoint is there, or if `most` spare slots are in use."""
        digest = request.digests[pages - 1]
        if len(self._answers) + len(self.unwritten) >= most or digest in self.pool or digest in self.unwritten:
            return []
        self.unwritten[digest] = state = self.pool.take()
        self._request_slots.checkpoint(request.slot, pages * PAGE_SIZE, state)
        return [state]

    def checkpoint_answer(self, request: Allocation) -> None:
        """At a page's end: leaves the state where it is, and goes on in the slot of its last such checkpoint.

        Answers get half of the spare slots at most, so that they cannot drive out every prompt's checkpoint.
        """
        if request in self._sources or not request.computed:  # Its own slot has yet to be written.
            return
        if request in self._answers:
            state = self._answers[request].state
        elif len(self._answers) < self._spare // 2 and self.pool.available():
            state = self.pool.take()
        else:
            return
        self._answers[request] = _Checkpoint(self._own[request], request.computed)
        self._own[request] = self._request_slots.states[1, request.slot] = state

    def settle(self) -> None:
        """After a step has been planned. Its rows run side by side, so none could use what another reads or writes."""
        for request in [request for request, source in self._sources.items() if request.computed > source.tokens]:
            self.pool.release([self._sources.pop(request).state])
        for digest, state in self.unwritten.items():
            self.pool.publish(state, digest)
        self.pool.release([*self.unwritten.values()])
        self.unwritten.clear()
        while self._early:
            self.pool.demote(self._early.pop())

    def release(self, request: Allocation) -> None:
        if answer := self._answers.get(request):
            self.pool.publish(answer.state, request.digests[answer.tokens // PAGE_SIZE - 1])
        held = (each.pop(request).state for each in (self._sources, self._answers) if request in each)
        self.pool.release([self._own.pop(request), *held])
