"""The threads that run CPU kernels.

A *program* is a run of launches, each a few int64 words: its own length, the kernel's address, a count of independent
units, the fewest units worth claiming at once, then the arguments. The calling thread leads: it posts one launch at a
time, and works on it like every helper.

Each thread's queue gets a run of neighbouring units, so that it reads memory sequentially. It claims them bit by bit,
and then steals what is left in the others' queues. The leader waits only for claimed units, never for a thread. A
helper whose core is busy elsewhere therefore just takes less of the work. A waiting thread spins briefly, which makes a
launch cost about a microsecond on an idle machine, and then sleeps, which frees its core for the thread that it waits
for.

Numba's own thread pools do not fit: OpenMP's barriers wait for every thread and break after a fork, and its work queue
aborts when two Python threads call at once.
"""

import atexit
import ctypes
import functools
import os
import threading
from collections.abc import Callable

import numpy as np
import torch
from numba import types

from warploom.runtime.cpu import atomics
from warploom.runtime.cpu.compiler import compile_native, cpu_function
from warploom.runtime.cpu.pointer import Pointer
from warploom.runtime.memory import needs_host_memory

_LENGTH, _KERNEL, _UNITS, _GRAIN, HEADER_WORDS = range(5)

# The board that the threads share. Words that different threads write lie a cache line apart.
_LINE = 16
_THREADS, _CLOSED = range(2)
_UNFINISHED = _LINE
_QUEUES = 2 * _LINE  # One line a thread, the leader's first.
_UNCLAIMED, _LAUNCH, _POSTED_GRAIN, _END, _ASLEEP, _LOCK = range(6)

# A spin takes 30 to 60 ns. Helpers stay awake through the Python between two launches.
_HELPER_SPINS = 4096
_LEADER_SPINS = 2048


@cpu_function
def _queue(board: Pointer, index: int) -> Pointer:
    return board + (_QUEUES + index * _LINE)


@cpu_function
def _wake(queue: Pointer) -> None:
    if atomics.read(queue + _ASLEEP) and atomics.exchange(queue + _ASLEEP, 0):
        atomics.release(queue[_LOCK])


@cpu_function
def _has_news(board: Pointer, index: int) -> bool:
    if index == 0:
        return atomics.read(board + _UNFINISHED) == 0
    return atomics.read(_queue(board, index) + _UNCLAIMED) > 0 or atomics.read(board + _CLOSED) != 0


@cpu_function
def _wait(board: Pointer, index: int, spins: int) -> None:
    """Returns once the leader's launch is finished, or once a helper has something to do."""
    for _ in range(spins):
        if _has_news(board, index):
            return
        atomics.pause()
    queue = _queue(board, index)
    if queue[_LOCK] == 0:
        queue[_LOCK] = atomics.new_lock()
        atomics.acquire(queue[_LOCK])
    while not _has_news(board, index):
        atomics.exchange(queue + _ASLEEP, 1)
        # News that came just before the flag was set wakes nobody, so look again. Whoever clears the flag decides: a
        # waker that did has released the lock, which must then be taken.
        if not (_has_news(board, index) and atomics.exchange(queue + _ASLEEP, 0)):
            atomics.acquire(queue[_LOCK])


@cpu_function
def _work(board: Pointer, index: int) -> None:
    """Runs units until none is unclaimed: this thread's own, and then those of the others."""
    threads = max(atomics.read(board + _THREADS), index + 1)
    for turn in range(threads):
        _drain(board, _queue(board, (index + turn) % threads))


@cpu_function
def _drain(board: Pointer, queue: Pointer) -> None:
    """Runs a queue's units. Claims shrink, so that threads finish together."""
    done = 0
    while True:
        left = atomics.read(queue + _UNCLAIMED)
        if left == 0:
            break
        count = min(left, max(left // 2, atomics.read(queue + _POSTED_GRAIN)))
        if atomics.replace(queue + _UNCLAIMED, left, left - count):
            # Only now is the launch safe to read: a claim keeps the leader from moving on.
            launch, first = atomics.words_at(queue[_LAUNCH]), queue[_END] - left
            atomics.call_kernel(launch[_KERNEL], launch + HEADER_WORDS, first, first + count)
            done += count
    if done and atomics.subtract(board + _UNFINISHED, done) == done:
        _wake(_queue(board, 0))


def _lead(board: Pointer, program: Pointer, length: int, threads: int) -> None:
    at = 0
    if threads > 1:
        atomics.exchange(board + _THREADS, threads)
    while at < length:
        launch = program + at
        at += launch[_LENGTH]
        units, grain = launch[_UNITS], launch[_GRAIN]
        if threads == 1 or units <= grain:
            atomics.call_kernel(launch[_KERNEL], launch + HEADER_WORDS, 0, units)
            continue
        board[_UNFINISHED] = units
        workers = min(threads, (units + grain - 1) // grain)
        for index in range(workers - 1, -1, -1):
            queue, end = _queue(board, index), (index + 1) * units // workers
            queue[_LAUNCH], queue[_POSTED_GRAIN], queue[_END] = atomics.address_of(launch), grain, end
            atomics.exchange(queue + _UNCLAIMED, end - index * units // workers)  # Publishes them.
            _wake(queue)
        _work(board, 0)
        _wait(board, 0, _LEADER_SPINS)


def _help(board: Pointer, index: int) -> None:
    while atomics.read(board + _CLOSED) == 0:
        _work(board, index)
        _wait(board, index, _HELPER_SPINS)


def _close(board: Pointer, threads: int) -> None:
    atomics.exchange(board + _CLOSED, 1)
    for index in range(1, threads):
        _wake(_queue(board, index))


@functools.cache
def _native(function: Callable[..., None], pointers: int, numbers: int) -> Callable[..., None]:
    """A loop above, callable from Python. ctypes releases the GIL while it runs."""
    signature = types.void(*[atomics.Words] * pointers, *[types.int64] * numbers)
    compiled = compile_native(function, signature, f"team{function.__name__}")
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * pointers, *[ctypes.c_int64] * numbers)
    call = prototype(compiled.address)
    call.owner = compiled  # type: ignore[attr-defined]
    return call


class _Team:
    def __init__(self) -> None:
        self._capacity = os.cpu_count() or 1
        self._board = np.zeros(_QUEUES + self._capacity * _LINE, np.int64)
        self._address = self._board.ctypes.data
        self._helpers: list[threading.Thread] = []
        self._leader = threading.Lock()

    def run(self, program: bytes) -> None:
        lead, length = _native(_lead, 2, 2), len(program) // 8
        threads = min(torch.get_num_threads(), self._capacity)
        if threads == 1 or self._leader.locked():
            lead(None, program, length, 1)  # The helpers are taken: work alone rather than wait.
            return
        with self._leader:
            while len(self._helpers) < threads - 1:
                self._add_helper()
            lead(self._address, program, length, threads)

    def _add_helper(self) -> None:
        _native(_close, 1, 1)  # Compiling must not be left to interpreter shutdown.
        queue = (self._address, len(self._helpers) + 1)
        helper = threading.Thread(None, _native(_help, 1, 1), "warploom", queue, daemon=True)
        self._helpers.append(helper)  # Before it starts, so that Ctrl-C cannot serve a queue twice.
        with needs_host_memory("a thread of the CPU kernels"):
            helper.start()

    def close(self) -> None:
        """Stops the helpers, which must not outlive the board and the code that they run."""
        if self._helpers:
            _native(_close, 1, 1)(self._address, len(self._helpers) + 1)
        for helper in filter(threading.Thread.is_alive, self._helpers):
            helper.join()


def _start_afresh() -> None:
    global _team
    _team = _Team()


def run(program: bytes) -> None:
    """Runs a program on `torch.get_num_threads()` threads, and returns when it is done."""
    _team.run(program)


_team = _Team()
atexit.register(lambda: _team.close())
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)  # A child inherits no threads.
