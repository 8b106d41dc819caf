"""One row times bfloat16 weights. Column q holds the x of unit q, and all columns are added up."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warploom.ops.linear.matvec.hopper import units
from warploom.ops.linear.matvec.hopper.units import Weights, along

_MULTIPLY = gl.constexpr("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32")


@gluon.jit
def convert(xs: gl.tuple) -> gl.tuple:
    """Each pair's columns, from what `units.load_x` gives."""
    bits = xs[0].to(gl.bfloat16).to(gl.uint16, bitcast=True).to(gl.int32)
    word = gl.sum(bits << 16 * along(3, 2), 3, keep_dims=True)
    return [gl.where(along(1, 8) == 2 * pair + along(3, 2), word, 0) for pair in (0, 1, 2, 3)]


@gluon.jit
def multiply(weights: Weights, columns: gl.tuple) -> gl.tensor:
    bits = units.multiply(_MULTIPLY, weights, -1, columns, (gl.zeros_like(columns[0]),) * 4)
    sums = [one.to(gl.float32, bitcast=True) for one in bits]
    return units.by_quad(sums[0] + sums[1], sums[2] + sums[3])
