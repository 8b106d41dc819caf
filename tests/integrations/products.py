"""FP8 operands and scales in HPC-Ops' layouts, and the real values that they stand for."""

import torch

from tests.ops.fp8_cases import to_fp8


def fp8(t, *shape):
    return to_fp8(torch.randn(shape)).to(t.device)


def uniform(t, *shape):
    return t.tensor(0.5 + torch.rand(shape), torch.float32)


def padded_block_scales(t, weight):
    """`[E, N / 128, K / 128]`, with NaN in the columns that pad it to a multiple of four."""
    experts, height, depth = weight.shape
    scale = uniform(t, experts, height // 128, depth // 128) / depth**0.5
    return torch.nn.functional.pad(scale, (0, -scale.shape[2] % 4), value=torch.nan)


def by_block(stored, scale, rows=128):
    """In float64 on the CPU. A scale covers `rows` rows and 128 columns."""
    each = scale.cpu().repeat_interleave(rows, -2).repeat_interleave(128, -1)
    return stored.cpu().double() * each[..., :stored.shape[-1]]
