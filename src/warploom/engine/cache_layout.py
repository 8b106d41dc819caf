"""How layers share the cache's memory.

All pages are of one size and come from one pool. A page holds `PAGE_SIZE` tokens of one *group*: layers with the same
`CacheSpec`, which share a page table. Most models are a single group. With several, a page that a window gives back can
serve any other layer. The memory is cut into *columns*, each with one layer of every group, or several narrower ones.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch

from warploom.layers.cache import CacheSpec, StateSpec
from warploom.primitives.integers import cdiv
from warploom.quant.kv import INT4, SCALE_DTYPE
from warploom.runtime.checks import FP8

PAGE_SIZE = 64
# Where pages are short, a prompt runs in chunks of as few tokens as this, since each window also holds a whole chunk.
LEAST_CHUNK = 256

# The dtype and the shape of a head's scales, which are 4 bytes.
SCALES = {FP8: (torch.float32, ()), INT4: (SCALE_DTYPE, (2,))}

# A kind's last group may have empty columns: at most this share of its layers. A window keeps few pages anyway.
_FULL_WASTE, _WINDOW_WASTE = 0.05, 0.25


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def token_bytes(spec: CacheSpec, kv_dtype: torch.dtype) -> int:
    """What a token's keys and values take in a layer, with their scales."""
    return _bytes(spec.planes, spec.width, spec.kv_heads, kv_dtype)


def state_bytes(spec: StateSpec, dtype: torch.dtype, updates: int = 0) -> int:
    """With room for so many deferred updates."""
    floats = spec.elements + updates * spec.heads * spec.update_width
    return floats * torch.float32.itemsize + spec.taps * spec.channels * dtype.itemsize


def stored_width(features: int, kv_dtype: torch.dtype) -> int:
    return features // 2 if kv_dtype == INT4 else features


def _bytes(planes: int, width: int, heads: int, kv_dtype: torch.dtype) -> int:
    return planes * (stored_width(width, kv_dtype) * kv_dtype.itemsize + heads * 4 * (kv_dtype in SCALES))


class Place(NamedTuple):
    """A layer's."""

    group: int
    column: int
    part: int  # Its turn among those that share the column.


class CacheLayout(NamedTuple):
    windows: tuple[int | None, ...]  # Each group's. Those with none come first.
    places: tuple[Place, ...]
    columns: int
    planes: int  # This and the next two are a column's.
    width: int
    heads: int

    @classmethod
    def of(cls, specs: Sequence[CacheSpec], context: int) -> "CacheLayout":
        """With the fewest groups that waste little. A window that holds a whole context counts as none."""
        if not specs:  # Pages then hold nothing, but still tell which prefixes have been seen.
            return cls((None,), (), 1, 1, 1, 0)
        specs = [spec._replace(window=None) if (spec.window or 0) >= context else spec for spec in specs]
        width, layers = max(spec.width for spec in specs), Counter(sorted(specs, key=lambda spec: spec.window or 0))
        sharers = {kind: width // kind.width for kind in layers}
        needs = {kind: cdiv(count, sharers[kind]) for kind, count in layers.items()}

        def wastes_little(columns: int) -> bool:
            return all(
                -need % columns <= need * (_WINDOW_WASTE if kind.window else _FULL_WASTE)
                for kind, need in needs.items()
            )

        columns = next(filter(wastes_little, range(min(needs.values()), 0, -1)))
        groups = [kind for kind, need in needs.items() for _ in range(cdiv(need, columns))]
        places = []
        for layer, kind in enumerate(specs):
            column, part = divmod(specs[:layer].count(kind), sharers[kind])
            places.append(Place(groups.index(kind) + column // columns, column % columns, part))
        planes, heads = max(kind.planes for kind in layers), max(kind.kv_heads * sharers[kind] for kind in layers)
        return cls(tuple(kind.window for kind in groups), tuple(places), columns, planes, width, heads)

    @property
    def groups(self) -> int:
        return len(self.windows)

    @property
    def has_windows(self) -> bool:
        return self.windows[-1] is not None

    def page_bytes(self, kv_dtype: torch.dtype) -> int:
        return PAGE_SIZE * self.columns * _bytes(self.planes, self.width, self.heads, kv_dtype)

    def most_pages(self, tokens: int, step_tokens: int, reused: int = 0) -> int:
        """What a request holds at most on its way to so many tokens, if it starts after `reused` of them."""
        pages = pages_for(tokens)
        return sum(
            min(pages - first_page(window, reused),
                pages_for(window + step_tokens) + 1) if window else pages for window in self.windows
        )

    def least_pages(self, tokens: int, step_tokens: int, reused: int = 0) -> int:
        """With which it still gets there, in small chunks."""
        return self.most_pages(tokens, min(step_tokens, LEAST_CHUNK), reused)


def first_page(window: int | None, position: int) -> int:
    """The first that a token at this position reads."""
    return max(position - window + 1, 0) // PAGE_SIZE if window else 0
