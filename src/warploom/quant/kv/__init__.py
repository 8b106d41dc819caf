"""The int4 KV cache, defined in PyTorch. `cpu`, `gpu` and `sm90` have the same for kernels.

A head x of d features is stored as `hadamard(x) = (code - 8) * scale + offset`. Byte j of its d / 2 holds code j in its
low four bits, and code j + d / 2 in its high four. The scale and the offset are two bfloat16, side by side.

The rotation spreads a head's few large features over all. It is orthogonal and its own inverse, so attention rotates
only its queries and its results.
"""

import torch
from torch import Tensor

from warploom.primitives.reference import hadamard
from warploom.runtime.checks import HALVES, MIN_SCALE, Scale, Shape, check_tensor
from warploom.runtime.errors import InputError

INT4, SCALE_DTYPE = torch.uint8, torch.bfloat16
HEAD_DIMS = (64, 128, 256, 512)
CENTER, TOP = 8, 15  # The code of the offset itself, and the largest.
# The shares of a head's range that candidates clip, at its low end and at its high end. The first alone raised
# SmolLM2-135M's KL divergence by a fifth; nine candidates, or random signs before the rotation, did not lower it.
CLIPS = ((0.0, 0.0), (0.04, 0.0), (0.0, 0.04), (0.04, 0.04))


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes `[..., d / 2]` and the scales and offsets `[..., 2]` of heads `[..., d]`.

    Of some candidates, the codes are those that correlate best with the head. Scale and offset are then fitted so that
    the error has no part along the head, as queries tend to have their large features where keys do.
    """
    x = hadamard(x)
    low = x.amin(-1, keepdim=True)
    span = (x.amax(-1, keepdim=True) - low).clamp(min=MIN_SCALE)
    exact = (x - low) / span
    candidates = torch.stack([(exact - below) * (TOP / (1 - below - above)) for below, above in CLIPS])
    candidates = candidates.round().clamp(0, TOP)
    fits = _covariance(exact, candidates).square() / _covariance(candidates, candidates)
    codes = candidates.take_along_dim(fits.nan_to_num().argmax(0, keepdim=True), 0)[0]
    scale = span * _covariance(exact, exact) / _covariance(exact, codes).clamp(min=MIN_SCALE)
    offset = x.mean(-1, keepdim=True) + scale * (CENTER - codes.mean(-1, keepdim=True))
    first, second = codes.nan_to_num().to(INT4).chunk(2, -1)
    return first | second << 4, torch.cat([scale, offset], -1).to(SCALE_DTYPE)


def _covariance(a: Tensor, b: Tensor) -> Tensor:
    return ((a - a.mean(-1, keepdim=True)) * b).sum(-1, keepdim=True)


def dequantize(stored: Tensor, scales: Tensor) -> Tensor:
    codes = torch.cat([stored & TOP, stored >> 4], -1).float()
    return hadamard((codes - CENTER) * scales[..., :1] + scales[..., 1:])


def is_int4(cache: object) -> bool:
    return isinstance(cache, Tensor) and cache.dtype == INT4


def check_cache(name: str, cache: Tensor, shape: Shape, q: Tensor, head_dim: int | None) -> None:
    """`shape` has its first three axes."""
    if q.dtype not in HALVES:
        raise InputError(f"q: expected bfloat16 or float16 beside an int4 cache, got {q.dtype}")
    check_tensor(name, cache, (*shape, "head_dim / 2" if head_dim is None else head_dim // 2), INT4, q.device)
    if (dim := head_dim or 2 * cache.shape[3]) not in HEAD_DIMS:
        raise InputError(f"{name}: expected a head dim out of {HEAD_DIMS} for int4, got {dim}")


def check_scales(name: str, scales: Scale, cache: Tensor) -> Tensor:
    if not isinstance(scales, Tensor):
        raise InputError(f"{name}: expected the scales and offsets of an int4 cache, got {scales!r}")
    check_tensor(name, scales, (*cache.shape[:3], 2), SCALE_DTYPE, cache.device)
    start = 0 if torch.compiler.is_compiling() else scales.storage_offset()
    if any(place % 2 for place in (start, *scales.stride()[:3])):
        raise InputError(
            f"{name}: expected pairs that are aligned to 4 bytes, "
            f"got strides {list(scales.stride())} from element {start}"
        )
    return scales


def as_words(scales: Tensor) -> Tensor:
    """For GPU kernels: an int32 for each head, with its scale in the low half."""
    return scales.view(torch.int32)[..., 0]
