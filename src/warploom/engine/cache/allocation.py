"""What one request holds of the cache."""

import hashlib
from array import array
from dataclasses import dataclass, field

from warploom.engine.cache_layout import PAGE_SIZE


@dataclass(eq=False, slots=True)
class Allocation:
    tokens: list[int]  # The request's own list, which grows.
    digests: list[bytes] = field(default_factory=list)
    # These mean something only while it runs.
    slot: int = 0
    computed: int = 0  # Tokens in steps that have been planned.
    capacity: int = 0  # Tokens that have a page in every group. 0 while it waits.
    pages: list[list[int]] = field(default_factory=list)  # By group, from the first token on.
    dropped: list[int] = field(default_factory=list)  # By group: so many first pages are not its own any more.
    published: int = 0  # Pages that others can find.
    seen_before: int = 0  # Its first pages that were there when it came, whether or not it could start after them.

    def extend_digests(self, pages: int) -> None:
        """Names the first `pages` full pages, each after all the tokens up to its end."""
        digests = self.digests
        for start in range(len(digests) * PAGE_SIZE, pages * PAGE_SIZE, PAGE_SIZE):
            content = array("I", self.tokens[start:start + PAGE_SIZE]).tobytes()  # "i" takes three times as long.
            digests.append(hashlib.sha256((digests[-1] if digests else b"") + content).digest())
