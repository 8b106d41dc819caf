"""Random FP8 operands with scales, and the values that they stand for."""

import itertools

import torch

FP8 = torch.float8_e4m3fn


def stored(*shape, dtype=FP8):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).to(dtype)


def scales(*shape, size=1.0):
    return size * (0.5 + torch.rand(shape, device="cuda"))


def blocks(size):
    return -(-size // 128)


def real(matrix, scale):
    """A matrix in float32. Each axis of its scale has one entry, one each, or one for each 128."""
    if scale is None:
        return matrix.float()
    scale = torch.atleast_2d(scale)
    for axis, size in enumerate(matrix.shape):
        if scale.shape[axis] not in (1, size):
            scale = scale.repeat_interleave(128, axis).narrow(axis, 0, size)
    return matrix.float() * scale


def offsets_of(sizes):
    return torch.tensor([0, *itertools.accumulate(sizes)], dtype=torch.int32, device="cuda")
