"""How Gluon kernels lay tensors out: in global memory, in shared memory, and in registers."""

from typing import Any, NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class View(NamedTuple):
    """A tensor in global memory, and the strides of its leading axes."""

    pointer: Any
    strides: Any


def boxes_of(x: Tensor, shape: list[int]) -> TensorDescriptor:
    """For TMA to copy boxes of this shape to and from `allocate_matrices`."""
    layout = gl.NVMMASharedLayout(min(shape[-1] * x.itemsize, 128), 8 * x.itemsize, rank=len(shape))
    return TensorDescriptor.from_tensor(x, shape, layout)


@gluon.jit
def allocate_matrices(
    dtype: gl.constexpr, COUNT: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> gl.shared_memory_descriptor:
    """Shared memory that TMA can fill and tensor cores can read."""
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, WIDTH], dtype)
    return gl.allocate_shared_memory(dtype, [COUNT, ROWS, WIDTH], layout)


@gluon.constexpr_function
def accumulator(width: int, bits: int) -> gl.NVMMADistributedLayout:
    """Of a warpgroup's product of operands with that many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 256 // bits])


@gluon.jit
def as_column(by_row: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """A value a row, for a tile of another width whose rows lie in the same threads."""
    return gl.convert_layout(by_row, gl.SliceLayout(1, layout), assert_trivial=True)[:, None]


@gluon.jit
def store_rows(rows: gl.tensor, values: gl.tensor, is_row: gl.tensor) -> None:
    """A 16-bit accumulator, from registers and in whole 32-byte sectors. `rows` has each one's address."""
    layout: gl.constexpr = gl.DotOperandLayout(0, values.type.layout, 4)
    pointers = as_column(rows, layout) + gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(pointers, gl.convert_layout(values, layout), as_column(is_row, layout))


@gluon.constexpr_function
def _narrowing(dtype: gl.dtype) -> str:
    return f"cvt.rn.{'f16' if dtype.is_fp16() else 'bf16'}x2.f32 $0, $2, $1;"


@gluon.jit
def pack_pairs(x: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounds an accumulator to a 16-bit float, two to an int32, for `as_operand`.

    As 16-bit values, the compiler would unpack and repack them wherever loops meet.
    """
    narrow: gl.constexpr = _narrowing(dtype)
    even, odd = x.reshape([x.shape[0], x.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise(narrow, "=r,r,r", [even, odd], gl.int32, is_pure=True, pack=1)


@gluon.jit
def as_operand(packed: gl.tensor, dtype: gl.constexpr, sums: gl.constexpr) -> gl.tensor:
    """The left one of a product whose accumulator has the layout `sums`."""
    both = gl.join(packed.to(gl.int16), (packed >> 16).to(gl.int16)).reshape([packed.shape[0], 2 * packed.shape[1]])
    return gl.convert_layout(both.to(dtype, bitcast=True), gl.DotOperandLayout(0, sums, 2), True)


@gluon.constexpr_function
def fragment_layout(warps: int, values: int) -> gl.BlockedLayout:
    """Of [warps, rows, 4, values], as `mma.sync` deals operands out: a quad of four threads lies along each row."""
    return gl.BlockedLayout([1, 1, 1, values], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.constexpr_function
def _axis(axis: int, layout: gl.BlockedLayout) -> gl.SliceLayout:
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def along(AXIS: gl.constexpr, COUNT: gl.constexpr, VALUES: gl.constexpr) -> gl.tensor:
    """Counts along one axis of a `fragment_layout`."""
    index = gl.arange(0, COUNT, _axis(AXIS, fragment_layout(gl.num_warps(), VALUES)))
    for other in gl.static_range(4):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index
