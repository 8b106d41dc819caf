"""Facts about devices: which exist, what they can do, and how much memory is free."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from warploom.runtime.errors import DeviceError, InputError
from warploom.runtime.memory import needs_host_memory, shortage, ulimits

_STACK_BYTES = 8 * 2**20  # Of a thread, by Linux's default.


@dataclass(frozen=True)
class Gpu:
    """What the choice of a kernel needs to know about a GPU."""

    capability: int  # 90 for sm_90
    multiprocessors: int


INTERPRETER = Gpu(capability=89, multiprocessors=8)  # Triton's: a small GPU, with FP8 and no PDL.


@functools.cache
def gpu(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return INTERPRETER
    facts = torch.cuda.get_device_properties(device)
    return Gpu(10 * facts.major + facts.minor, facts.multi_processor_count)


def resolve_device(name: str | torch.device | None) -> torch.device:
    """The device that a user named, checked to exist. None means a GPU if there is one."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, colon, index = str(name).partition(":")
    if kind not in ("cpu", "cuda") or (colon and not index.isdecimal()):
        raise InputError(f"device: expected 'cpu', 'cuda' or 'cuda:N', got {name!r}")
    if kind == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        cause = "no CUDA device is visible" if torch.version.cuda else "this torch has no CUDA"
        raise DeviceError(f"device '{name}' is not available: {cause}. Use device 'cpu'.")
    if index and int(index) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise DeviceError(f"device '{name}' is not available: there are {count} CUDA devices")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def free_memory(device: torch.device) -> int:
    """Bytes that this process can still allocate on the device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = min(psutil.virtual_memory().available, room_under_ulimits())
    # A container is killed at its own limit, however much the host has free.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path(limit).read_text()) - psutil.Process().memory_info().rss)
    return free


def room_under_ulimits() -> int:
    """Bytes that this process can still map. Libraries, stacks and untouched pages all count."""
    used = psutil.Process().memory_info()
    rooms = [most - (used.vms if flag == "-v" else used.data) for flag, most in ulimits().items()]
    return max(min(rooms, default=sys.maxsize), 0)


def format_bytes(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


@contextlib.contextmanager
def needs_memory(what: str, device: torch.device, size: int = 0) -> Iterator[None]:
    """Refuses at once if `size` bytes are not free, and names `what` if memory runs out inside."""
    if size and size > (free := free_memory(device)):
        raise shortage(what, f"{format_bytes(size)} needed, {format_bytes(free)} free", str(device))
    try:
        with needs_host_memory(what):
            yield
    except torch.OutOfMemoryError as error:
        raise shortage(what, device=str(device)) from error


def start_torch_threads() -> None:
    """Call it while there is room: OpenMP ends the process if it cannot start a thread."""
    size = _STACK_BYTES * torch.get_num_threads()
    with needs_memory("torch's threads", torch.device("cpu"), size):
        torch.ones(2**16, device="cpu")  # Enough for torch to share the work.
