"""Pieces of Numba kernels."""

import warploom.runtime.cpu  # noqa: F401 (It loads Numba, and says so if memory is too short.)
