"""Triton's two helpers for sizes, for host code that must not import Triton."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
