"""Pieces of Triton kernels."""
