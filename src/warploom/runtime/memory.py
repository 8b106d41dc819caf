"""The host's memory: this process's limits, and the many errors that mean it has run out.

It does not import torch, because that import is one of the things that run out.
"""

import contextlib
import re
import sys
from collections.abc import Iterator

from warploom.runtime.errors import DeviceError, WarploomError

# What ENOMEM, torch's allocator, C++, the dynamic loader and `Thread.start` say.
_SHORTAGE = re.compile(
    "cannot allocate memory|can't allocate memory|std::bad_alloc|cannot map zero-fill pages|"
    "failed to map segment from shared object|can't start new thread", re.IGNORECASE
)


def ulimits() -> dict[str, int]:
    """The limits that are set, in bytes: "-v" on the address space, and "-d" on private data."""
    if sys.platform != "linux":
        return {}
    import resource

    kinds = {"-v": resource.RLIMIT_AS, "-d": resource.RLIMIT_DATA}
    limits = {flag: resource.getrlimit(kind)[0] for flag, kind in kinds.items()}
    return {flag: limit for flag, limit in limits.items() if limit != resource.RLIM_INFINITY}


def shortage(what: str, cause: str = "", device: str = "cpu") -> DeviceError:
    limits = ulimits() if device == "cpu" else {}
    notes = [cause, *(f"ulimit {flag} is {limit // 1024}" for flag, limit in limits.items())]
    detail = "; ".join(filter(None, notes))
    return DeviceError(f"not enough memory on {device} for {what}" + (detail and f": {detail}"))


@contextlib.contextmanager
def needs_host_memory(what: str) -> Iterator[None]:
    """Names `what` if memory runs out inside, even if a library has wrapped that error."""
    earlier = sys.exception()  # What the caller is handling is no cause of ours.
    try:
        yield
    except Exception as error:
        link: BaseException | None = error
        while link not in (None, earlier) and not isinstance(link, DeviceError):
            said = None if isinstance(link, WarploomError) else _SHORTAGE.search(str(link))
            if said or isinstance(link, MemoryError):
                raise shortage(what, said[0] if said else "") from error
            link = link and (link.__cause__ or link.__context__)
        raise
