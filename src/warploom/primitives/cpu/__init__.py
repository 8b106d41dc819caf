"""Pieces of Numba kernels."""
