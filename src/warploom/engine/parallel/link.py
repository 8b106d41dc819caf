"""How ranks reach each other: a store while they start, then process groups.

The groups are private, so a program may have torch's default group, or other models, beside them.
"""

import contextlib
import os
import pickle
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from warploom.engine.parallel.place import Place, Settings
from warploom.runtime import compat
from warploom.runtime.collectives import all_reduce, finish, wait_for_lent_tensors
from warploom.runtime.errors import RankError, WarploomError

_FOR_EVER = timedelta(days=36500)
_FIRST_BYTES = 4096  # Most decode steps fit, and then take one broadcast.
_POLL = 0.02
GRACE = 5.0  # Seconds for an orderly end.


class Link:
    def __init__(self, store: "dist.Store", place: Place, settings: Settings) -> None:
        self.store, self.place, self.settings = store, place, settings
        self.group: ProcessGroup  # For tensors on the device, from `connect` on.
        self.is_capturable = True
        self._gloo: Any = None
        self._nccl: Any = None
        self._name: str | None = None

    def meet(self, name: str, number: int, check: Callable[[], None]) -> list[int]:
        """Waits for all ranks, and gives each one's number. `check` raises if one never will."""
        keys = [f"{name}/{rank}" for rank in range(self.place.ranks)]
        self.store.set(keys[self.place.rank], str(number))
        deadline = time.monotonic() + self.settings.timeout
        while not self.store.check(keys):
            check()
            if failure := self.reported():
                raise RankError(failure)
            if time.monotonic() > deadline:
                raise RankError(self.silence)
            time.sleep(_POLL)
        return [int(self.store.get(key)) for key in keys]

    def connect(self, device: torch.device) -> None:
        rank, ranks, _, local_ranks = self.place
        timeout = timedelta(seconds=self.settings.timeout)
        store = dist.PrefixStore("gloo", self.store)
        gloo: Any = compat.gloo_on_loopback if local_ranks == ranks else dist.ProcessGroupGloo
        self._gloo = gloo(store, rank, ranks, timeout)
        if device.type == "cpu" or self.settings.collectives == "gloo":
            self.is_capturable = device.type == "cpu"
            self._make_group(device, self._gloo, ProcessGroup.BackendType.GLOO)
            return
        # Mode 2 aborts what has failed. By default torch would end the process as well.
        variables = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
        variables |= {"NCCL_SOCKET_IFNAME": "lo"} if local_ranks == ranks else {}
        with _environment(variables), torch.cuda.device(device):
            self._nccl = compat.nccl(dist.PrefixStore("nccl", self.store), rank, ranks, timeout)
            self._make_group(device, self._nccl, ProcessGroup.BackendType.NCCL)
            # NCCL opens its sockets and takes its memory in the first collective.
            all_reduce(torch.zeros(1, device=device), self.group)
            torch.cuda.synchronize()

    def tell(self, message: Any) -> None:
        """From rank 0 to all others."""
        body = pickle.dumps(message)
        data = bytearray(len(body).to_bytes(8) + body).ljust(_FIRST_BYTES, b"\0")
        self._share(data, 0, _FIRST_BYTES)
        self._share(data, _FIRST_BYTES, len(data))

    def hear(self) -> Any:
        """Waits as long as rank 0 lives: it may have nothing to do for days."""
        self._share(first := bytearray(_FIRST_BYTES), 0, _FIRST_BYTES, _FOR_EVER)
        data = first.ljust(8 + int.from_bytes(first[:8]), b"\0")
        self._share(data, _FIRST_BYTES, len(data))
        return pickle.loads(data[8:])

    def report(self, error: BaseException) -> None:
        """Keeps the job's first error for the others. Losing a rank is an effect, not a cause."""
        if not isinstance(error, RankError):
            cause = str(error) if isinstance(error, WarploomError) else repr(error)
            with contextlib.suppress(RuntimeError):
                self.store.compare_set("failure", "", f"rank {self.place.rank} failed: {cause}")

    def reported(self) -> str | None:
        with contextlib.suppress(RuntimeError):  # The store may have gone with rank 0's host.
            if self.store.check(["failure"]):
                return self.store.get("failure").decode()
        return None

    @property
    def silence(self) -> str:
        return (f"a rank was lost, or did not answer within {self.settings.timeout:g} s "
                "(WARPLOOM_RANK_TIMEOUT)")

    def close(self) -> None:
        """Also stops NCCL's kernels, which would wait for a lost rank for ever."""
        wait_for_lent_tensors()
        name, self._name = self._name, None
        if name is not None:
            compat.unregister_group(name)
        if name is not None and self._nccl is not None:
            # NCCL then waits until the graphs that hold its kernels are gone.
            aborting = threading.Thread(target=self._nccl.abort, daemon=True)
            with contextlib.suppress(RuntimeError):  # Python 3.12 starts no thread as it exits.
                aborting.start()
                aborting.join(GRACE)

    def _share(self, data: bytearray, start: int, end: int, wait: timedelta | None = None) -> None:
        if end > start:
            options = dist.BroadcastOptions()
            options.timeout = wait or timedelta(seconds=self.settings.timeout)
            view = torch.frombuffer(data, dtype=torch.uint8)[start:end]
            finish(self._gloo.broadcast, [view], options)

    def _make_group(self, device: torch.device, backend: Any, kind: Any) -> None:
        group = ProcessGroup(dist.PrefixStore("group", self.store), *self.place[:2])
        name: Any = self.store.compare_set("name", "", uuid.uuid4().hex).decode()
        compat.set_up_group(group, name, device, kind, backend)
        self.group = group
        if kind == ProcessGroup.BackendType.NCCL:
            self._name = name


@contextlib.contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            del os.environ[name]
        os.environ.update(before)


def torchrun_store(settings: Settings) -> "dist.Store":
    store, _, _ = next(dist.rendezvous("env://", timeout=timedelta(seconds=settings.timeout)))
    return dist.PrefixStore(f"warploom/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
