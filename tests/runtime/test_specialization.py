"""The key of a launch tells apart the arguments that Triton compiles apart, and no others."""

import itertools
from typing import NamedTuple

import pytest
import torch

from warploom.runtime.specialization import FIXED, FREE, VARYING, as_compiled, specialize

pytest.importorskip("triton")


class Pair(NamedTuple):
    first: object
    second: object


def arguments():
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    x = torch.zeros(64, 64, dtype=torch.float16)
    tensors = [x, x[1:], x[:, 1:], x[:, 8:], x[0], x[0, 1:], x[:0], x[:, :3].clone(), x.float()]
    tensors += [x[:, :3].clone()[8:], x.int(), torch.nn.Parameter(x)]
    edges = [0, 16, 2**31, -(2**31), 2**32, 2**63]
    numbers = [edge + step for edge in edges for step in (-16, -1, 0, 1, 2)]
    boxes = [
        TensorDescriptor.from_tensor(base, [rows, 64], gl.NVMMASharedLayout(swizzle, 16, rank=2))
        for base in (x, x[8:], x.bfloat16()) for rows, swizzle in ((8, 128), (16, 128), (8, 64))
    ]
    leaves = [*tensors, *numbers, *boxes, None, True, False, 0.0, 1.0]
    pairs = [*itertools.product([x, x[:, 1:], None], [1, 16, 17, 19, (x, 1), (x, 2)])]
    return leaves + pairs + [(x,), ((x,), 1)] + [Pair(*pair) for pair in pairs]


@pytest.mark.parametrize("role", [FREE, VARYING])
def test_arguments_share_a_key_if_and_only_if_triton_treats_them_alike(role):
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.nvidia.compiler import CUDABackend

    def by_triton(value):
        return repr(native_specialize_impl(CUDABackend, as_compiled(value, role), False, True, True))

    both = {(specialize((value,), [role])[0], by_triton(value))
            for value in arguments()}
    keys, choices = map(set, zip(*both, strict=True))
    assert len(keys) == len(choices) == len(both) > 20


def test_constants_count_by_value_and_tensors_become_addresses():
    x = torch.zeros(4)
    (key, values), (other,
                    _) = (specialize((Pair(x, (x[1:], 7)), None, Pair(n, 0.5)), [FREE, FREE, FIXED]) for n in (5, 7))
    assert key != other
    assert values == ((x.data_ptr(), (x.data_ptr() + 4, 7)), None, (5, 0.5))
