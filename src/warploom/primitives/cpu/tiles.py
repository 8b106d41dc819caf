"""The register-blocked matrix products that `grouped_gemm` and `attention` share.

A *panel* holds the right operand for `LANES` output columns in float32, one vector for each
step of the sum. A *tile* is `TILE_ROWS` rows of those columns: 12 accumulator registers, which
leaves AVX2 two for the panel and one for the broadcast left operand.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from warploom.primitives.cpu.vector import (
    LANES,
    REGISTER_LANES,
    fma,
    load,
    prefetch,
    splat,
    store,
    total,
)
from warploom.runtime.cpu.compiler import cpu_function
from warploom.runtime.cpu.pointer import F32, I32, I64, Pointer, widen

TILE_ROWS = 6
_SIDE = REGISTER_LANES
_PREFETCH_AHEAD = 512  # Elements. On two Emerald Rapids cores: 38 GB/s, against 35 without.


@cpu_function
def multiply_tile(
    a: Pointer, a_stride: int, panel: Pointer, panel_stride: int, depth: int,
    c: Pointer, c_stride: int, accumulate: bool,
) -> None:  # fmt: skip
    """c[TILE_ROWS, LANES] = a[TILE_ROWS, depth] @ panel[depth, LANES], added to c if asked."""
    c0 = c1 = c2 = c3 = c4 = c5 = splat(0.0)
    for k in range(depth):
        b = load(panel, k * panel_stride)
        c0 = fma(a[k], b, c0)
        c1 = fma(a[k + a_stride], b, c1)
        c2 = fma(a[k + 2 * a_stride], b, c2)
        c3 = fma(a[k + 3 * a_stride], b, c3)
        c4 = fma(a[k + 4 * a_stride], b, c4)
        c5 = fma(a[k + 5 * a_stride], b, c5)
    if accumulate:
        c0 += load(c, 0)
        c1 += load(c, c_stride)
        c2 += load(c, 2 * c_stride)
        c3 += load(c, 3 * c_stride)
        c4 += load(c, 4 * c_stride)
        c5 += load(c, 5 * c_stride)
    store(c, 0, c0)
    store(c, c_stride, c1)
    store(c, 2 * c_stride, c2)
    store(c, 3 * c_stride, c3)
    store(c, 4 * c_stride, c4)
    store(c, 5 * c_stride, c5)


@cpu_function
def dot4(
    x: Pointer, depth: int, w0: Pointer, w1: Pointer, w2: Pointer, w3: Pointer
) -> tuple[float, float, float, float]:
    """The products of x with four rows that stream from memory."""
    s0 = s1 = s2 = s3 = splat(0.0)
    whole = depth - depth % LANES
    for k in range(0, whole, LANES):
        prefetch(w0, k + _PREFETCH_AHEAD)
        prefetch(w1, k + _PREFETCH_AHEAD)
        prefetch(w2, k + _PREFETCH_AHEAD)
        prefetch(w3, k + _PREFETCH_AHEAD)
        xs = load(x, k)
        s0, s1 = fma(load(w0, k), xs, s0), fma(load(w1, k), xs, s1)
        s2, s3 = fma(load(w2, k), xs, s2), fma(load(w3, k), xs, s3)
    t0, t1, t2, t3 = total(s0), total(s1), total(s2), total(s3)
    for k in range(whole, depth):
        t0, t1, t2, t3 = t0 + w0[k] * x[k], t1 + w1[k] * x[k], t2 + w2[k] * x[k], t3 + w3[k] * x[k]
    return t0, t1, t2, t3


@cpu_function
def pack_panel(source: Pointer, stride: int, rows: int, depth: int, panel: Pointer) -> None:
    """panel[depth, LANES] = source[rows, depth] transposed, with zeros in the other lanes."""
    whole = depth - depth % _SIDE if rows == LANES else 0
    for row in range(0, LANES, _SIDE):
        for k in range(0, whole, _SIDE):
            _transpose(source + (row * stride + k), stride, panel + (k * LANES + row))
    for k in range(whole, depth):
        store(panel, k * LANES, splat(0.0))
        for row in range(rows):
            panel[k * LANES + row] = source[row * stride + k]


@intrinsic
def _transpose(_context: Any, source: Any, stride: Any, panel: Any) -> Any:
    """Transposes a square of registers: zipping its two halves log2(side) times does that."""
    half = _SIDE // 2
    zip_low = [lane + offset for lane in range(half) for offset in (0, _SIDE)]
    masks = [ir.VectorType(I32, _SIDE)([lane + by for lane in zip_low]) for by in (0, half)]

    def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        def address(base: ir.Value, at: ir.Value, element: ir.Type) -> ir.Value:
            register = ir.VectorType(element, _SIDE)
            return builder.bitcast(builder.gep(base, [at]), register.as_pointer())

        starts = [builder.mul(args[1], I64(row)) for row in range(_SIDE)]
        rows = [builder.load(address(args[0], at, source.stored), align=1) for at in starts]
        rows = [widen(builder, row, source.element) for row in rows]
        for _ in range(_SIDE.bit_length() - 1):
            pairs = zip(rows[:half], rows[half:], strict=True)
            rows = [builder.shuffle_vector(a, b, mask) for a, b in pairs for mask in masks]
        for k, column in enumerate(rows):
            builder.store(column, address(args[2], I64(k * LANES), F32), align=4)
        return context.get_dummy_value()

    return types.none(source, types.int64, panel), emit
