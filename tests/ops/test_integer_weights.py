"""The products over int8 and int4 weights, against the plainest formula."""

import pytest
import torch

from tests.ops.harness import targets
from tests.ops.integer_cases import check
from warploom import fused_moe, grouped_gemm, linear

pytestmark = pytest.mark.parametrize("format", ["int8", "int4"])

everywhere = targets(torch.bfloat16, backends=("reference", "cpu", "portable"))
# On the CPU each new set of dtypes and options costs seconds of compiling.
but_the_cpu = targets(torch.bfloat16, backends=("reference", "portable"))
on_a_gpu = targets(backends=("portable",))


@everywhere
def test_groups_of_few_and_many_rows(format, target):
    check(target, format, grouped_gemm, [1, 0, 4, 19], 67, 416, margin=2)


@targets(torch.float16, torch.float32, backends=("portable",))
def test_other_floats(format, target):
    check(target, format, grouped_gemm, [2, 7], 35, 96)


@targets(torch.float32, backends=("cpu",))
def test_float32_on_the_cpu(format, target):
    """Processors without bfloat16 products run this code for every x."""
    check(target, format, grouped_gemm, [2, 7], 35, 416)


@but_the_cpu
def test_a_deep_linear_with_a_bias_and_a_float32_result(format, target):
    check(target, format, linear, 7, 37, 1056, bias=True, out=torch.float32)


@but_the_cpu
def test_experts(format, target):
    check(target, format, fused_moe, 5, 2, 2, 64, 96, shard=(1, 4))


@everywhere
def test_sizes_of_zero_and_odd_ones(format, target):
    for sizes, columns, depth in [([0, 0], 16, 32), ([2, 6], 0, 32), ([2, 6], 16, 0)]:
        check(target, format, grouped_gemm, sizes, columns, depth)
    check(target, format, grouped_gemm, [1, 6], 3, 32 if format == "int4" else 77, pad=1)


@pytest.mark.gpu
@on_a_gpu
def test_linear_on_both_sides_of_each_tile(format, target):
    for rows in (1, 2, 16, 17, 32, 33, 96, 97, 129, 1000):
        check(target, format, linear, rows, 400, 4128, bias=True)
        check(target, format, linear, rows, 4368, 1056)


@targets(torch.bfloat16, backends=("hopper",))
def test_linear_on_both_sides_of_each_hopper_kernel(format, target, monkeypatch):
    monkeypatch.setattr("warploom.ops.gemm.dispatch._SCRATCH_BYTES", 4 * 2**20)  # Three parts.
    for rows in (1, 8, 9, 128, 129, 256, 257, 1000):
        check(target, format, linear, rows, 401, 4128, bias=True, out=torch.float32)
        check(target, format, linear, rows, 4368, 1056, bias=True)
    check(target, format, linear, 300, 48, 1056, pad=1)  # TMA cannot read this x.


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize("tokens", [1, 100, 250, 900])
def test_experts_in_each_tile(tokens, format, target):
    check(target, format, fused_moe, tokens, 8, 2, 544, 352, hot=0.2)
