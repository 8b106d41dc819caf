"""Remembers what backends work out from a mask's edges, for as long as those live.

An operator gets only the tensor of edges, so what is built on first use stays out of sight of autograd and
torch.compile. Both may pass on an alias of that tensor, hence its storage is the key.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

Layout = TypeVar("Layout")

# With each layout, an event that is recorded after its kernels, until they are seen to be done.
_known: WeakKeyDictionary[Any, dict[Hashable, tuple[Any, Any]]] = WeakKeyDictionary()


def layout(edges: Tensor, key: Hashable, build: Callable[[], Layout]) -> Layout:
    """`build()`, or what it gave before for this key. That must hold no view of `edges`."""
    layouts = _known.setdefault(edges.untyped_storage(), {})
    found, event = layouts.get(key, (None, None))
    if found is not None and event is None:
        return found
    if edges.is_cuda and torch.cuda.is_current_stream_capturing():
        # A capture runs nothing, so what it builds is not kept. It starts on an idle device.
        return build() if found is None else found
    if found is None:
        found = build()
        layouts[key] = found, torch.cuda.current_stream().record_event() if edges.is_cuda else None
    elif event.query():
        layouts[key] = found, None
    else:
        event.wait()  # Another stream may still be building it. The host does not wait.
    return found


def remember(edges: Tensor, finished: dict[Hashable, Any]) -> None:
    """Keeps the first layouts of new edges, by their keys. The device has finished them."""
    _known[edges.untyped_storage()] = {key: (found, None) for key, found in finished.items()}
