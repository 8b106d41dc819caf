"""torch.distributed's collectives, in a form that a `Graph` replays on either device."""

import time
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from warploom.runtime import compat
from warploom.runtime.errors import RankError
from warploom.runtime.graph import between_kernels

_PATIENCE = 1.0  # Seconds. A collective that has failed may never let go.
_aliases = WeakValueDictionary[int, Tensor]()


def all_reduce(x: Tensor, group: ProcessGroup) -> None:
    """Replaces a contiguous x with its sum over the ranks."""
    if torch.compiler.is_compiling():
        dist.all_reduce(x, group=group)
    else:
        _replayable(group.allreduce, [x], options=dist.AllreduceOptions())


def all_gather(x: Tensor, out: Tensor, group: ProcessGroup) -> None:
    """Fills `out[r]` with rank r's x. Both are contiguous."""
    options = dist.distributed_c10d.AllgatherOptions()
    _replayable(compat.all_gather_into, group, out.view(-1), x.view(-1), options=options)


def broadcast(x: Tensor, group: ProcessGroup) -> None:
    """Replaces x with rank 0's."""
    _replayable(group.broadcast, [x], options=dist.BroadcastOptions())


def _replayable(collective: Callable[..., Any], *tensors: Any, options: Any) -> None:
    options.asyncOp = False  # NCCL then runs it on the current stream.
    between_kernels(lambda: finish(collective, *tensors, options))


def finish(collective: Callable[..., Any], *arguments: Any) -> None:
    """Runs a group's method. torch's functions fail on an error of a group that it did not make."""
    try:
        if (work := collective(*map(_lent, arguments))) is not None:
            work.wait()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise RankError(f"a collective failed: {error}") from error


def _lent(argument: Any) -> Any:
    """An alias of a CPU tensor lives just as long as gloo holds it."""
    if isinstance(argument, list):
        return [*map(_lent, argument)]
    if isinstance(argument, Tensor) and argument.is_cpu:
        argument = argument.detach()
        _aliases[id(argument)] = argument
    return argument


def wait_for_lent_tensors() -> None:
    """gloo's threads take the GIL to let go of them, which aborts a Python that is exiting."""
    deadline = time.monotonic() + _PATIENCE
    while _aliases and time.monotonic() < deadline:
        time.sleep(0.005)
