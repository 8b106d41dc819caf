"""Gluon's calls whose names differ between Triton 3.6 and 3.9, under their newest names."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, tma

from warploom.runtime import compat


def _newest(owner: Any, new: str, old: str) -> Any:
    return getattr(owner, new if hasattr(owner, new) else old)  # Old names linger, and raise.


async_load = _newest(async_copy, "async_load", "async_copy_global_to_shared")
tma_load = _newest(tma, "async_load", "async_copy_global_to_shared")
tma_store = _newest(tma, "async_store", "async_copy_shared_to_global")
barrier = _newest(gl, "barrier", "thread_barrier")
reinterpret = compat.shared_memory_method("reinterpret")
keep_alive = compat.shared_memory_method("keep_alive")
