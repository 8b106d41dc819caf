"""Devices, backend choice, and how kernels are compiled, launched and replayed."""
