"""Remembers what backends work out from a call's edges, for as long as its `lifetime` says.

An operator gets only tensors, so what is built on first use stays out of sight of autograd and torch.compile. A mask's
layouts go with its edges, and a call's with its LSEs. Both may arrive as aliases, hence their storage is the key.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from warploom.ops.sparse_attention.call import MASK, PASS, Call
from warploom.runtime import compat

Layout = TypeVar("Layout")


class _Pending(NamedTuple):
    """A build on a GPU that has not been seen to finish."""

    stream: int
    event: Any


_known: WeakKeyDictionary[Any, dict[Hashable, tuple[Any, _Pending | None]]] = WeakKeyDictionary()


def layout(call: Call, key: Hashable, build: Callable[..., Layout], *args: Any) -> Layout:
    """`build(*args)`, or what it gave before for this key. That must hold no view of the call's tensors."""
    if call.lifetime == PASS:
        return build(*args)
    is_shared, edges = call.lifetime == MASK, call.edges
    owner = (edges if is_shared else call.lse).untyped_storage()
    layouts = _known.get(owner) or _known.setdefault(owner, {})
    found, pending = layouts.get(key, (None, None))
    if found is not None and (pending is None or pending.stream == compat.current_stream(edges.get_device())):
        return found
    if is_shared and _is_captured(edges):
        # A capture runs nothing, so what it builds is not kept. It starts on an idle device.
        return build(*args) if found is None else found
    if pending is None:
        found = build(*args)
        layouts[key] = found, _pending(edges) if is_shared else None  # Autograd keeps a call on its stream.
    elif pending.event.query():
        layouts[key] = found, None
    else:
        pending.event.wait()  # Another stream may still be building it. The host does not wait.
    return found


def of_call(lse: Tensor) -> dict[Hashable, tuple[Any, _Pending | None]]:
    """The layouts that last until a call's backward pass, by their keys."""
    return _known.setdefault(lse.untyped_storage(), {})


def remember(edges: Tensor, built: dict[Any, Any], is_finished: bool) -> None:
    """Keeps the first layouts of a new mask, by their keys."""
    if is_finished or not _is_captured(edges):
        pending = None if is_finished else _pending(edges)
        _known[edges.untyped_storage()] = {key: (found, pending) for key, found in built.items()}


def _is_captured(edges: Tensor) -> bool:
    return edges.is_cuda and torch.cuda.is_current_stream_capturing()


def _pending(edges: Tensor) -> _Pending | None:
    if not edges.is_cuda:
        return None
    stream = torch.cuda.current_stream(edges.get_device())
    return _Pending(stream.cuda_stream, stream.record_event())
