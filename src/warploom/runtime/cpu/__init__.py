"""Compiles Numba kernels and runs them on a team of threads."""
