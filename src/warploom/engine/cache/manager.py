"""Gives requests their pages and recurrent states, and finds the prefixes that they can skip. It touches no tensor.

Pages and states change hands at once: the device runs steps in order, so a step that is still on its way has used them
before the next one does. Only what the step being planned uses must wait, until `settle`.
"""

from collections.abc import Iterator

from warploom.engine.batch import RequestSlots, Rows, Step
from warploom.engine.cache.allocation import Allocation
from warploom.engine.cache.pages import PagePool
from warploom.engine.cache.states import StatePool
from warploom.engine.cache_layout import PAGE_SIZE, first_page, pages_for
from warploom.engine.limits import Limits

_PAGES_WORTH_A_STEP = 4  # A prompt waits a step for a checkpoint that saves it so many.


class CacheManager:
    """A group with no window has pages for a whole prompt from the start. A window takes them a chunk at a time.

    A chunk is no longer than the pages allow.
    """
    def __init__(self, limits: Limits, prefix_cache: bool) -> None:
        self._limits, self._prefix_cache, self._windows = limits, prefix_cache, limits.layout.windows
        self.groups, self._full_groups = len(self._windows), self._windows.count(None)
        self.pool = PagePool(limits.pages, limits.policy.idle_pages * self.groups)
        self.request_slots = RequestSlots(limits)
        self.states = StatePool(limits, self.request_slots) if limits.states else None
        self._chunked: list[Allocation] = []  # In the latest step, if there are windows.

    def admit(self, request: Allocation, slot: int, spared_pages: int) -> bool:
        """Starts it after the longest prefix that is there, if its prompt then leaves `spared_pages`."""
        reusable = (len(request.tokens) - 1) // PAGE_SIZE if self._prefix_cache else 0  # The last token must run.
        request.extend_digests(reusable)
        seen, reused, found = self._find(request.digests[:reusable])
        shared = [page for pages in found for page in pages]
        least = self._limits.layout.least_pages(
            len(request.tokens), self._limits.policy.step_tokens, reused * PAGE_SIZE
        )
        if self.pool.available(beside=shared) < least - len(shared) + spared_pages:
            return False
        checkpoint = request.digests[reused - 1] if reused else None
        if self.states:
            should_wait = seen - reused >= _PAGES_WORTH_A_STEP and request.digests[seen - 1] in self.states.unwritten
            if should_wait or not self.states.has_room(checkpoint):
                return False
        request.seen_before = seen
        self._start(request, slot, reused, found, checkpoint)
        self._extend(request, len(request.tokens), range(self._full_groups))
        return True

    def reach(self, request: Allocation) -> int:
        """How far into its tokens the pages would last."""
        if not (windows := self.groups - self._full_groups):
            return len(request.tokens)
        return min(request.capacity + self.pool.available() // windows * PAGE_SIZE, len(request.tokens))

    def advance(self, request: Allocation, end: int) -> None:
        """Counts a prompt's chunk as computed. Checkpoints need each to start a page, so it may end before `end`."""
        start = request.computed
        request.computed = end - end % PAGE_SIZE if self.states and end < len(request.tokens) else end
        if self._full_groups < self.groups:
            self._extend(request, request.computed, range(self._full_groups, self.groups))
            self.slide_later(request)
        self._publish(request)
        if self.states and self._prefix_cache:
            self.states.checkpoint_prompt(request, start)

    def grow(self, request: Allocation) -> bool:
        """Gives a request one more page in each group whose pages are full, if there are enough."""
        self.slide(request)
        if self.pool.available() < sum(len(pages) * PAGE_SIZE == request.computed for pages in request.pages):
            return False
        self._extend(request, request.computed + 1, range(self.groups))
        if self.states and self._prefix_cache:
            self.states.checkpoint_answer(request)
        return True

    def reserve(self, request: Allocation, tokens: int, spared_pages: int = 0) -> bool:
        """Gives a request pages for so many tokens, unless that would leave fewer than `spared_pages`."""
        if tokens > request.capacity:
            needed = sum(max(pages_for(tokens) - len(pages), 0) for pages in request.pages)
            if self.pool.available() < needed + spared_pages:
                return False
            self._extend(request, tokens, range(self.groups))
        return True

    def slide_later(self, request: Allocation) -> None:
        """`slide`, for a request in the step being planned."""
        if self._full_groups < self.groups:
            self._chunked.append(request)

    def settle(self) -> None:
        """Between the planning of two steps."""
        while self._chunked:
            self.slide(self._chunked.pop())
        if self.states:
            self.states.settle()

    def release(self, request: Allocation) -> None:
        self._publish(request)
        for pages, dropped in zip(reversed(request.pages), reversed(request.dropped), strict=True):
            self.pool.release(pages[dropped:])
        request.pages, request.capacity = [], 0
        if self.states:
            self.states.release(request)

    def fits_alone(self, tokens: int) -> bool:
        """Whether `alone` can run so many now."""
        most = self._limits.layout.most_pages(tokens, self._limits.chunk_tokens)
        return self.pool.available() >= most and (not self.states or self.states.has_room(None))

    def alone(self, request: Allocation, slot: int) -> Iterator[Step]:
        """The whole steps that run the rest of its tokens, with no other row. They share no page."""
        if not request.pages:
            self._start(request, slot, 0, [[] for _ in self._windows], None)
            request.published = pages_for(self._limits.context)
        while (start := request.computed) < len(tokens := request.tokens):
            self.slide(request)
            request.computed = end = min(start + self._limits.chunk_tokens, len(tokens))
            self._extend(request, end, range(self.groups))
            yield self.request_slots.pack(Rows([slot], [end - start], [end], [], tokens[start:end], end // len(tokens)))

    def _find(self, digests: list[bytes]) -> tuple[int, int, list[list[int]]]:
        """How many first pages have been seen, how many can be skipped, and what each group then reads of them.

        The token after them needs every page of a group with no window, the last ones of a window, and a checkpoint.
        """
        found = [self.pool.find(_keys(digests, group)) for group in range(self._full_groups)]
        seen = count = min(map(len, found), default=len(digests))
        while count and (shorter := self._shorten(digests, count)) < count:
            count = shorter
        for group in range(self._full_groups, self.groups):
            first = first_page(self._windows[group], count * PAGE_SIZE)
            found.append(self.pool.find(_keys(digests[first:count], group)))
        return seen, count, [pages[:count] for pages in found]

    def _shorten(self, digests: list[bytes], count: int) -> int:
        """`count` if the windows and the states have what follows so many pages. Else the next count worth a try."""
        if self.states and digests[count - 1] not in self.states.pool:
            return count - 1
        for group in range(self._full_groups, self.groups):
            first = first_page(self._windows[group], count * PAGE_SIZE)
            if (missing := first + len(self.pool.find(_keys(digests[first:count], group)))) < count:
                return missing
        return count

    def _start(self, request: Allocation, slot: int, reused: int, found: list[list[int]], state: bytes | None) -> None:
        request.slot, request.published = slot, reused
        request.computed = request.capacity = reused * PAGE_SIZE
        request.dropped = [reused - len(pages) for pages in found]
        request.pages = []
        for group, pages in enumerate(found):
            request.pages.append([*[self._limits.null_page] * request.dropped[group], *map(self.pool.share, pages)])
            if reused:
                self.request_slots.pages[slot, group, :reused] = request.pages[group]
        if self.states:
            self.states.start(request, state)

    def _extend(self, request: Allocation, tokens: int, groups: range) -> None:
        """Gives these groups pages for so many tokens. There must be enough."""
        for group in groups:
            first, last = len(request.pages[group]), pages_for(tokens)
            if first < last:
                request.pages[group] += (new := [self.pool.take() for _ in range(first, last)])
                self.request_slots.pages[request.slot, group, first:last] = new
        request.capacity = len(request.pages[-1]) * PAGE_SIZE

    def slide(self, request: Allocation) -> None:
        """Gives back the pages that its next token's windows have left. They stay to be found."""
        for group in range(self._full_groups, self.groups):
            dropped, first = request.dropped[group], first_page(self._windows[group], request.computed)
            if dropped < first:
                self._publish(request)
                self.pool.release(request.pages[group][dropped:first])
                self.request_slots.pages[request.slot, group, dropped:first] = self._limits.null_page
                request.dropped[group] = first

    def _publish(self, request: Allocation) -> None:
        """Even a later row of the same step may use these: a layer stores before it attends."""
        full = min(request.computed, len(request.tokens)) // PAGE_SIZE
        if self._prefix_cache and request.published < full:
            request.extend_digests(full)
            for group, pages in enumerate(request.pages):
                for index, key in enumerate(_keys(request.digests[request.published:full], group), request.published):
                    self.pool.publish(pages[index], key)
            request.published = full


def _keys(digests: list[bytes], group: int) -> list[bytes]:
    """What a group's pages are found by."""
    return [digest + group.to_bytes(2) for digest in digests] if group else digests
