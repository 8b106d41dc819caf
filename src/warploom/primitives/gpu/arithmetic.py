"""Products and rounding that give the same result on a GPU and in Triton's interpreter."""

import math

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from warploom.runtime import checks, gpu_kernel

INTERPRETED = tl.constexpr(gpu_kernel.INTERPRETED)
FP8_MAX = tl.constexpr(checks.FP8_MAX)
MIN_SCALE = tl.constexpr(checks.MIN_SCALE)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b. float32 operands keep all their bits, where the default would use tf32.

    b may be FP8 where a is not.
    """
    if INTERPRETED:  # It would multiply bfloat16 as raw bits.
        a, b = widen(a), widen(b)
    return tl.dot(a, b.to(a.dtype), sums, input_precision="ieee")


@triton.jit
def dot_in_pieces(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b on tensor cores, for a float32 a and a 16-bit b.

    a is cut into three bfloat16 pieces, which hold all its bits. A float16 b is exact in tf32 instead, of which two
    pieces hold 22 bits.
    """
    sums = tl.zeros([a.shape[0], b.shape[1]], tl.float32)
    if b.dtype == tl.bfloat16:
        high, rest = _cut(a, 16)
        middle, low = _cut(rest, 16)
        sums = dot(narrow(low, tl.bfloat16), b, sums)
        sums = dot(narrow(middle, tl.bfloat16), b, sums)
        return dot(narrow(high, tl.bfloat16), b, sums)
    else:
        high, low = _cut(a, 13)
        sums = tl.dot(low, widen(b), sums, input_precision="tf32")
        return tl.dot(high, widen(b), sums, input_precision="tf32")


@triton.jit
def _cut(x: tl.tensor, BITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """x without its last `BITS` bits, and what they are worth."""
    high = (x.to(tl.int32, bitcast=True) & -(1 << BITS)).to(tl.float32, bitcast=True)
    return high, x - high


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Any float to float32, exactly."""
    if INTERPRETED and x.dtype == tl.float8e4nv:  # It would read NaN as 480.
        is_nan = (x.to(tl.uint8, bitcast=True) & 0x7F) == 0x7F
        return tl.where(is_nan, float("nan"), x.to(tl.float32))
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounding to nearest even. FP8 saturates, and keeps NaN."""
    if INTERPRETED and dtype == tl.bfloat16:  # It would truncate.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:  # It would lose carries, ties, NaN and overflow.
        return _fp8_code(x).to(dtype, bitcast=True)
    elif dtype == tl.float8e4nv and not cuda_capability_geq(9, 0):
        # Triton 3.6 passes through float16. Its last bit must tell that more bits were set, or a value just past a tie
        # would become that tie.
        bits = x.to(tl.int32, bitcast=True)
        bits = (bits | ((bits & 0x1FFF) + 0x1FFF)) & ~0x1FFF
        return bits.to(tl.float32, bitcast=True).to(dtype)
    else:
        return x.to(dtype)


@triton.jit
def _fp8_code(x: tl.tensor) -> tl.tensor:
    size = tl.minimum(tl.abs(x), FP8_MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # The last bit of this sum is worth one subnormal step, so the addition does the rounding.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x == x, tl.where(normal < 8, subnormal, normal), 0x7F)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """A float32 x, which the compiler must have finished by this point."""
    return x if INTERPRETED else tl.inline_asm_elementwise("", "=f,0", [x], tl.float32, False, 1)


@triton.jit
def magnitude(x: tl.tensor) -> tl.tensor:
    """|x|, with 0 for NaN: what a value counts for in an FP8 scale."""
    return tl.where(x == x, tl.abs(x), 0.0)


@triton.jit
def scale_for(amax: tl.tensor, limit: float) -> tl.tensor:
    """The FP8 scale that stores `amax` as `limit`."""
    return tl.maximum(tl.div_rn(amax, limit), MIN_SCALE)


@triton.jit
def divide(x: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """x / scale, for a scale that many values share, without moving a tie between two FP8 codes.

    On a GPU `/` may be two units off, and `div_rn` is slow on zeros. This corrects a product with the reciprocal by its
    exact remainder.
    """
    if INTERPRETED:  # Its fma rounds twice.
        return x / scale
    else:
        inverse = tl.div_rn(1.0, scale)
        rough = x * inverse
        corrected = tl.fma(tl.fma(rough, scale, -x), -inverse, rough)
        return tl.where(corrected == corrected, corrected, rough)  # An infinity has no remainder.


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A masked load as float32, with zeros elsewhere."""
    return widen(tl.load(pointers, mask, other=0.0))


@triton.jit
def store_narrow(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """A masked store of float32 values in the pointers' dtype."""
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)


@triton.jit
def order_of(x: tl.tensor) -> tl.tensor:
    """An int32 that compares as the float32 does. Both zeros give 0."""
    bits = x.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
