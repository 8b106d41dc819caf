"""`embed` on the CPU. A unit is a token."""

from torch import Tensor

from warploom.primitives.cpu.vector import copy
from warploom.runtime.cpu.kernel import CpuKernel
from warploom.runtime.cpu.pointer import Pointer


def run(table: Tensor, ids: Tensor, out: Tensor) -> None:
    tokens, width = out.shape
    _embed(tokens, width, table, table.stride(0), ids, out, width)


@CpuKernel
def _embed(
    first: int, last: int, table: Pointer, stride: int, ids: Pointer, out: Pointer, width: int
) -> None:
    for token in range(first, last):
        copy(table + ids[token] * stride, out + token * width, width)
