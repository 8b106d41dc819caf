"""One row times int8 or int4 weights on the integer tensor cores, which take bytes as they are.

An SM needs about as long to make floats of such weights as to read them, so x is converted instead.
A unit's x becomes 16-bit integers with a scale of their own, and each integer two signed bytes, its
*digits*. Columns 2t and 2t + 1 hold pair t's digits, so that thread t can apply that pair's scales.

An int4 byte is low + 16 high. So low a + high b = byte b/16 + low (a - b/16): one mask in all.

A value of x is off by at most 1/60,000 of the largest in its unit, or 16 times that if it meets a
high nibble. An infinity counts as NaN.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.linear.matvec.hopper import units
from warploom.ops.linear.matvec.hopper.units import Weights, along

_LARGEST = gl.constexpr(30000.0)  # Leaves room for b/16.
_LEAST_BITS = gl.constexpr(16 << 23)  # Of the least float that can be scaled up to it.
# Adding it rounds a float, and leaves 128 plus that integer in the last 16 bits.
_ROUNDER = gl.constexpr(1.5 * 2**23 + 128)
_SIGNED = gl.constexpr("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32")
_UNSIGNED = gl.constexpr("mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32")


class Digits(NamedTuple):
    for_bytes: Any  # Each pair's columns.
    for_low_nibbles: Any
    scale: Any  # Thread t has pair t's,
    total: Any  # and for int4 the sums of its integers.


@gluon.jit
def convert(xs: gl.tuple) -> Digits:
    """From what `units.load_x` gives, in float32."""
    sizes = [gl.abs(x).to(gl.int32, bitcast=True) for x in xs]  # As an integer, NaN is the largest.
    largest = gl.max(gl.max(gl.maximum(sizes[0], sizes[-1]), 3, keep_dims=True), 2, keep_dims=True)
    scale = gl.maximum(largest, _LEAST_BITS).to(gl.float32, bitcast=True) * (1 / _LARGEST)
    factor = 1 / scale
    rounded = xs[0] * factor + _ROUNDER
    if len(xs) == 1:
        return Digits(_columns(rounded), (), _of_pair(scale), ())
    else:
        sixteenths = xs[1] * (factor / 16) + _ROUNDER
        high = sixteenths - _ROUNDER
        total = _of_pair(units.quad_sum(rounded - _ROUNDER + 16 * high))
        return Digits(_columns(sixteenths), _columns(rounded - high), _of_pair(scale), total)


@gluon.jit
def _columns(rounded: gl.tensor) -> gl.tuple:
    """Quad 2t gets the low digits of pair t, and quad 2t + 1 the high ones."""
    a, b, c, d = units.quarters(rounded.to(gl.int32, bitcast=True))
    pair, is_high = along(1, 8) // 2, along(1, 8) % 2 == 1
    lane = (2 * pair + along(3, 2)) * 4 + along(2, 4)
    front, back = _shuffle(_pick(a, b, 0x5140), lane), _shuffle(_pick(c, d, 0x5140), lane)
    # Flipping a low digit's top bit takes the 128 off again.
    word = _pick(front, back, gl.where(is_high, 0x7632, 0x5410)) ^ gl.where(is_high, 0, ~0x7F7F7F7F)
    return [gl.where(pair == own, word, 0) for own in (0, 1, 2, 3)]


@gluon.jit
def _of_pair(of_quad: gl.tensor) -> gl.tensor:
    return _shuffle(of_quad, (2 * along(2, 4) + along(3, 2)) * 4)


@gluon.jit
def _pick(a: gl.tensor, b: gl.tensor, places: gl.tensor) -> gl.tensor:
    """Four of their eight bytes. Each nibble of `places` names one."""
    return gl.inline_asm_elementwise(
        "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, places], gl.int32, True, 1
    )


@gluon.jit
def _shuffle(values: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", [values, lane], values.dtype, False, 1
    )


@gluon.jit
def multiply(weights: Weights, x: Digits) -> gl.tensor:
    sums = (gl.zeros_like(x.for_bytes[0]),) * 4
    if len(weights.words) == 0:
        sums = units.multiply(_SIGNED, weights, -1, x.for_bytes, sums)
    else:
        sums = units.multiply(_UNSIGNED, weights, -1, x.for_bytes, sums)
        sums = units.multiply(_UNSIGNED, weights, 0x0F0F0F0F, x.for_low_nibbles, sums)
    rows: gl.tuple = ()
    for row in gl.static_range(2):
        real = (sums[2 * row] + 256 * sums[2 * row + 1]).to(gl.float32)
        if len(weights.words) > 0:
            scale = (weights.words[row] << 16).to(gl.float32, bitcast=True)
            offset = (weights.words[row] & ~0xFFFF).to(gl.float32, bitcast=True)
            real = real * scale + x.total * offset
        rows += (real * x.scale,)
    return units.by_quad(rows[0], rows[1])
