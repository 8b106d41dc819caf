"""Which pages of the cache are in use, and which hold a prefix that may come again."""

from collections import Counter, OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page is untouched, in use, blank, or *idle*: unused, but still found by its digest. So is a state."""
    def __init__(self, pages: int, idle_pages: float) -> None:
        self._pages, self._most_idle, self._touched = pages, idle_pages, 0
        self._users, self.repeats = Counter[int](), 0  # The second counts users after each page's first.
        self._blank: list[int] = []
        self._idle = OrderedDict[int, None]()  # The longest unused comes first.
        self._page_of: dict[bytes, int] = {}
        self._digest_of: dict[int, bytes] = {}

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._page_of

    @property
    def used(self) -> int:
        return len(self._users)

    def available(self, beside: Iterable[int] = ()) -> int:
        """How many could be taken, after sharing these."""
        return self._pages - self.used - sum(page in self._idle for page in beside)

    @property
    def has_blank(self) -> bool:
        """Whether `take` would drive out nothing."""
        return bool(self._blank) or (self._touched < self._pages and len(self._idle) <= self._most_idle)

    def find(self, digests: list[bytes]) -> list[int]:
        """The pages of the longest prefix that is there."""
        found = []
        for digest in digests:
            if digest not in self._page_of:
                break
            found.append(self._page_of[digest])
        return found

    def share(self, page: int) -> int:
        self._idle.pop(page, None)
        self.repeats += page in self._users
        self._users[page] += 1
        return page

    def take(self) -> int:
        """A page to write to. One must be available."""
        if self._blank:
            page = self._blank.pop()
        elif self.has_blank:
            page, self._touched = self._touched, self._touched + 1
        else:
            page = next(iter(self._idle))
            del self._idle[page], self._page_of[self._digest_of.pop(page)]
        self._users[page] = 1
        return page

    def publish(self, page: int, digest: bytes) -> None:
        """Lets others find a full page, which nobody may write to again."""
        if digest not in self._page_of:
            self._page_of[digest], self._digest_of[page] = page, digest

    def demote(self, page: int) -> None:
        """Makes an idle page the first to go."""
        self._idle.move_to_end(page, last=False)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A prefix then loses its end before its start.
            self._users[page] -= 1
            if self._users[page]:
                self.repeats -= 1
            else:
                del self._users[page]
                if page in self._digest_of:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
