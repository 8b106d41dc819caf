"""Products and rounding that give the same result on a GPU and in Triton's interpreter."""

import triton
import triton.language as tl

from warploom.runtime import gpu_kernel

INTERPRETED = tl.constexpr(gpu_kernel.INTERPRETED)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor) -> tl.tensor:
    """sums + a @ b. float32 operands keep all their bits, where the default would use tf32."""
    if INTERPRETED:  # It would multiply bfloat16 as raw bits.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, sums, input_precision="ieee")


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 to `dtype`, rounding to nearest even."""
    if INTERPRETED and dtype == tl.bfloat16:  # It would truncate.
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), 0x7FC00000)
        return (bits >> 16).to(tl.uint16).to(dtype, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def load_wide(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A masked load as float32, with zeros elsewhere."""
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def store_narrow(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """A masked store of float32 values in the pointers' dtype."""
    tl.store(pointers, narrow(x, pointers.dtype.element_ty), mask)
