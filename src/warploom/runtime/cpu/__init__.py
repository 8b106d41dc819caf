"""Compiles Numba kernels and runs them on a team of threads."""

from warploom.runtime.memory import needs_host_memory

with needs_host_memory("the kernel compiler"):
    import numba  # noqa: F401
