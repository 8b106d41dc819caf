"""The int4 KV cache in Triton kernels. Scales and offsets come as `as_words` gives them."""

import triton
import triton.language as tl

from warploom.primitives.gpu.arithmetic import MIN_SCALE, narrow
from warploom.primitives.gpu.hadamard import hadamard
from warploom.quant import kv

CENTER, _TOP = tl.constexpr(kv.CENTER), tl.constexpr(kv.TOP)
_CLIPS, _CANDIDATES = tl.constexpr(kv.CLIPS), tl.constexpr(len(kv.CLIPS))


@triton.jit
def store_int4(x: tl.tensor, rows: tl.tensor, words: tl.tensor, is_stored: tl.tensor) -> None:
    """As `quantize`, for float32 [heads, features]. The other three are [heads, 1]."""
    WIDTH: tl.constexpr = x.shape[1]
    x = hadamard(x)
    low = tl.min(x, 1, keep_dims=True)
    span = tl.maximum(tl.max(x, 1, keep_dims=True) - low, MIN_SCALE)
    exact = (x - low) / span
    mean = _sum(exact) / WIDTH
    for candidate in tl.static_range(_CANDIDATES):
        steps = (exact - _clip(candidate, 0)) * (_TOP / (1 - _clip(candidate, 0) - _clip(candidate, 1)))
        own = tl.clamp(tl.floor(steps + 0.5), 0.0, _TOP * 1.0)
        own_covariance, own_sum = _sum((exact - mean) * own), _sum(own)
        fit = own_covariance * own_covariance / tl.maximum(_sum(own * own) - own_sum * own_sum / WIDTH, MIN_SCALE)
        if candidate == 0:
            best, codes, covariance, code_sum = fit, own, own_covariance, own_sum
        else:
            codes, covariance = tl.where(fit > best, own, codes), tl.where(fit > best, own_covariance, covariance)
            best, code_sum = tl.maximum(best, fit), tl.where(fit > best, own_sum, code_sum)
    scale = span * _sum((exact - mean) * exact) / tl.maximum(covariance, MIN_SCALE)
    offset = low + span * mean + scale * (CENTER - code_sum / WIDTH)
    tl.store(words, _bits(scale) | _bits(offset) << 16, is_stored)
    first, second = codes.to(tl.int32).reshape([x.shape[0], 2, WIDTH // 2]).permute(0, 2, 1).split()
    tl.store(rows + tl.arange(0, WIDTH // 2)[None, :], (first | second << 4).to(tl.uint8), is_stored)


@triton.jit
def load_codes(rows: tl.tensor, is_row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`code - 8` as float16 [rows, features]. A code below the byte 0x64 is the float 1024 + code."""
    stored = tl.load(rows[:, None] + tl.arange(0, WIDTH // 2), is_row[:, None], other=0).to(tl.uint16)
    codes = side_by_side(stored & _TOP, stored >> 4)
    return (codes | 0x6400).to(tl.float16, bitcast=True) - (1024 + CENTER)


@triton.jit
def side_by_side(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """Two halves of heads as one [heads, features]."""
    return tl.join(first, second).permute(0, 2, 1).reshape([first.shape[0], 2 * first.shape[1]])


@triton.jit
def scale_and_offset(words: tl.tensor) -> tl.tuple:
    """In float32. Gluon calls it too."""
    return (words << 16).to(tl.float32, bitcast=True), (words & ~0xFFFF).to(tl.float32, bitcast=True)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return narrow(x, tl.bfloat16).to(tl.uint16, bitcast=True).to(tl.int32)


@triton.constexpr_function
def _clip(candidate: int, end: int) -> float:
    return _CLIPS.value[candidate][end]


@triton.jit
def _sum(x: tl.tensor) -> tl.tensor:
    return tl.sum(x, 1, keep_dims=True)
