"""Rank 0's hold on its job: the other ranks' processes, and the thread that works with them."""

import contextlib
import contextvars
import functools
import os
import pickle
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from warploom.engine.parallel import follower
from warploom.engine.parallel.link import GRACE, Link
from warploom.engine.parallel.place import Place, Settings
from warploom.engine.parallel.rank import RankArgs
from warploom.runtime.errors import RankError
from warploom.runtime.processes import start_module

Result = TypeVar("Result")

_POLL = 0.1
_CLOSED = "the model has been closed"


class Job:
    """Steps run on a thread of their own, which the caller only waits for.

    So Ctrl-C never leaves the ranks in different collectives, and a caller is never stuck in one.
    """
    def __init__(self, link: Link, device: torch.device, threads: int) -> None:
        self.link, self.processes = link, list[subprocess.Popen[bytes]]()
        self.failure: str | None = None
        self.on_failure: Callable[[], None] = lambda: None
        self._folder: Path | None = None
        self._pid, self._lock = os.getpid(), threading.RLock()
        # gloo times each collective. In a CUDA graph nothing does, so there a whole step is timed.
        self._patience = link.settings.timeout if device.type == "cuda" else float("inf")
        self._tasks = SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]()
        self._worker = threading.Thread(target=self._work, name="rank 0", daemon=True)
        self._worker.start()
        own = torch.get_num_threads()
        if threads != own:
            self.run(torch.get_num_threads)  # A thread's first call would undo the next line.
            self.run(lambda: torch.set_num_threads(threads))
            torch.set_num_threads(own)  # Each thread keeps its count, and new ones take the latest.

    @classmethod
    def start(cls, order: RankArgs, ranks: int, settings: Settings) -> "Job":
        """Starts the other ranks on this host. They meet in a folder of this user's alone."""
        threads = max(torch.get_num_threads() // ranks, 1)
        pickled = pickle.dumps((order, ranks, settings, threads))
        folder = Path(tempfile.mkdtemp(prefix="warploom-"))
        link = Link(dist.FileStore(str(folder / "store")), Place(0, ranks, 0, ranks), settings)
        job = cls(link, order.device, threads)
        job._folder = folder
        try:
            (folder / "order").write_bytes(pickled)
            for rank in range(1, ranks):
                # The terminal's Ctrl-C is for rank 0 alone.
                process = start_module(
                    follower.__name__, folder, rank, os.getpid(), stdout=subprocess.DEVNULL, start_new_session=True
                )
                job.processes.append(process)
            threading.Thread(target=job._watch, name="ranks", daemon=True).start()
        except BaseException:
            job.abandon()
            raise
        return job

    def run(self, task: Callable[[], Result]) -> Result:
        """Tasks run in order, each to its end even if its caller is interrupted."""
        self.check()
        future, start = Future[Result](), time.monotonic()
        self._tasks.put((functools.partial(contextvars.copy_context().run, task), future))
        while not wait([future], _POLL).done:
            self.check()
            if time.monotonic() - start > self._patience:
                raise self.fail(RankError())
        return future.result()

    def check(self) -> None:
        if self.failure is not None:
            with self._lock:  # Until the processes are gone.
                raise RankError(self.failure)

    def fail(self, error: BaseException) -> RankError:
        """Ends the job. Gives the error to raise, which names the first cause."""
        with self._lock:
            if self.failure is None:
                self.link.report(error)
                time.sleep(_POLL)  # A process's sockets close just before its status shows.
                self._end(self.link.reported() or self._death() or self.link.silence)
                self.on_failure()
            return RankError(self.failure)

    def close(self, last_task: Callable[[], None]) -> None:
        """Lets the other ranks end by themselves. Any thread may call it, also as a finaliser."""
        if os.getpid() != self._pid:  # A fork.
            return
        with self._lock:
            if self.failure is not None:
                return
            self.failure = _CLOSED
        self._tasks.put((lambda: self.link.tell(None), Future()))
        self._tasks.put((last_task, done := Future[None]()))
        if threading.current_thread() is not self._worker:
            wait([done], GRACE)
        self._end(_CLOSED)

    def abandon(self) -> None:
        """Ends a job that has not got as far as its steps."""
        with self._lock:
            self._end(self.failure or _CLOSED)

    def _end(self, reason: str) -> None:
        self.failure = reason
        self._tasks.put(None)
        for process in self.processes:
            process.kill()
        for process in self.processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE)
        self.link.close()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)
        if threading.current_thread() is not self._worker:
            self._worker.join(_POLL)

    def _death(self) -> str | None:
        for rank, process in enumerate(self.processes, 1):
            if (status := process.poll()) not in (None, follower.GAVE_UP):
                if status and status < 0:
                    return (f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)})")
                return f"rank {rank} exited with status {status}"
        return None

    def _watch(self) -> None:
        while self.failure is None:
            if any(process.poll() is not None for process in self.processes):
                self.fail(RankError())
            time.sleep(_POLL)

    def _work(self) -> None:
        while (item := self._tasks.get()) is not None:
            try:
                item[1].set_result(item[0]())
            except BaseException as error:
                item[1].set_exception(error)
            del item  # It would keep the model alive.
