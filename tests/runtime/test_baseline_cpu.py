"""An x86-64 processor with nothing beyond SSE2: no F16C, no FMA and no AVX.

Numba chooses its processor once, so the test runs `check` in another process.
"""

import platform

import pytest
import torch

import warploom
from tests.runtime.test_installs import python
from warploom.ops.rowwise import cpu
from warploom.runtime.checks import FP8
from warploom.runtime.cpu.compiler import CPU_FEATURES, converts_float16


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_float16_and_fp8_are_right(pytestconfig):
    root = str(pytestconfig.rootpath)
    program = f"import sys; sys.path.insert(0, {root!r}); import {__name__} as t; t.check()"
    assert python("-c", program, NUMBA_CPU_NAME="x86-64", NUMBA_CPU_FEATURES="") == "checked\n"


@pytest.mark.skipif("+f16c" not in CPU_FEATURES, reason="needs F16C")
def test_f16c_is_used_where_it_exists():
    assert converts_float16()


def assert_converts_as_torch_does(x, dtype):
    for width in (1, 64):  # Kernels convert single values, and vectors.
        out = torch.empty(x.shape, dtype=dtype).view(-1, width)
        cpu.quantize_fp8(x.view(-1, width), "tensor", 448.0, torch.ones(1, 1), None, out)
        got, expected = out.flatten().float(), x.to(dtype).float()
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.signbit()[~got.isnan()], expected.signbit()[~got.isnan()])


def check():
    assert not converts_float16()
    halves = torch.arange(2**16).short().view(torch.float16)
    assert_converts_as_torch_does(halves, torch.float32)
    assert_converts_as_torch_does(torch.arange(256).byte().view(FP8), torch.float32)

    values = halves.float()
    ties = (values + values.roll(-1)) / 2
    ties[0x7BFF] = 65520  # Between the largest number and the one that would follow it.
    beside = [ties.nextafter(torch.tensor(side)) for side in (-torch.inf, torch.inf)]
    every = torch.cat([values, ties, *beside, values * 2**20, values / 2**20])
    assert_converts_as_torch_does(every, torch.float16)

    x, weight = torch.randint(-4, 5, (2, 40, 72)).half()  # Their sums are exact.
    assert torch.equal(warploom.linear(x, weight), (x.float() @ weight.float().T).half())
    print("checked")
