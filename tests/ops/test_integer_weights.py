"""The products over int8 and 4-bit weights, against the plainest formula."""

import platform

import pytest
import torch

from tests.ops.harness import Target, assert_close, assert_same, targets
from tests.ops.integer_cases import FORMATS, check, fitted, real, weight_like
from tests.runtime.test_installs import python
from warploom import QuantizedWeight, fused_moe, grouped_gemm, linear, quantize_weight


def formats(*names):
    return pytest.mark.parametrize("format", names or FORMATS)


each_kind_of_scale = formats("int8", "int8_128", "int4", "zeros_64", "mxfp4")
everywhere = targets(torch.bfloat16, backends=("reference", "cpu", "portable", "hopper"))
# On the CPU each new set of dtypes and options costs seconds of compiling.
but_the_cpu = targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
on_a_gpu = targets(backends=("portable",))


def by_few_and_many_rows(target, weight, x):
    """`x @ weight.T` from the kernel for one row, and from the one for many. x is a row."""
    weight = QuantizedWeight(*(torch.stack([t, t]) for t in weight))
    results = target(grouped_gemm, x.repeat(6, 1), weight, target.tensor([0, 1, 6]))
    if target.backend in ("reference", "cpu"):
        return results[:1], results[-1:]
    return target(linear, x, QuantizedWeight(*(t[0] for t in weight))), results[-1:]


@everywhere
@formats()
def test_groups_of_few_and_many_rows(format, target):
    check(target, format, grouped_gemm, [1, 0, 4, 19], 67, fitted(format, 416), margin=2)


@targets(torch.float16, torch.float32, backends=("portable",))
@formats()
def test_other_floats(format, target):
    check(target, format, grouped_gemm, [2, 7], 35, fitted(format, 160))


@targets(torch.float32, backends=("cpu",))
@each_kind_of_scale
def test_float32_on_the_cpu(format, target):
    """Processors without bfloat16 products run this code for every x."""
    check(target, format, grouped_gemm, [2, 7], 35, fitted(format, 416))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
@pytest.mark.parametrize(
    ("name", "features", "cases"), [
        (
            "haswell", "+avx2,+fma,+f16c", [
                ("float32", "zeros_128"), ("float32", "mxfp4"), ("bfloat16", "mxfp4"), ("float16", "zeros_128")
            ]
        ),
        ("x86-64", "", [("float32", "mxfp4")]),
    ], ids=["avx2", "baseline"]
)
def test_older_processors(name, features, cases, pytestconfig):
    """Numba chooses its processor once, so this needs another process."""
    root = str(pytestconfig.rootpath)
    program = f"import sys; sys.path.insert(0, {root!r}); import {__name__} as t; t.check_on_the_cpu({cases})"
    assert python("-c", program, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features) == "checked\n"


def check_on_the_cpu(cases):
    torch.manual_seed(0)
    for dtype, format in cases:
        target = Target("cpu", "cpu", getattr(torch, dtype))
        check(target, format, grouped_gemm, [2, 7], 35, fitted(format, 416))
        test_an_x_of_zeros_or_not_finite(format, target)
        if format == "mxfp4":
            test_every_e2m1_value_meets_every_scale(target)
    print("checked")


@but_the_cpu
@each_kind_of_scale
def test_a_deep_linear_with_a_bias_and_a_float32_result(format, target):
    check(target, format, linear, 7, 37, fitted(format, 1056), bias=True, out=torch.float32)


@everywhere
@formats("int4_64", "mxfp4")
def test_a_depth_of_2880(format, target):
    """gpt-oss has it: 45 groups of 64, or 90 scales of MXFP4 and 2 of padding."""
    check(target, format, grouped_gemm, [1, 5], 19, 2880)


@but_the_cpu
@each_kind_of_scale
def test_experts(format, target):
    sizes = (256, 128) if format == "int8_128" else (64, fitted(format, 96))  # 128 looks like a scale a row.
    check(target, format, fused_moe, 5, 2, 2, *sizes, shard=(1, 4))


@everywhere
@each_kind_of_scale
def test_sizes_of_zero_and_odd_ones(format, target):
    group = fitted(format, 32)
    for sizes, columns, depth in [([0, 0], 16, group), ([2, 6], 0, group), ([2, 6], 16, 0)]:
        check(target, format, grouped_gemm, sizes, columns, depth)
    check(target, format, grouped_gemm, [1, 6], 3, 77 if format == "int8" else group, pad=1)


@everywhere
@formats("fp8", *FORMATS)
def test_a_row_with_nan_or_an_infinity_is_not_finite(format, target):
    weight = target.randn(6, 256)
    weight[0], weight[1, 7], weight[2, 140], weight[3, 255], weight[4, :128] = 0, torch.nan, torch.inf, -torch.inf, 3
    quantized = quantize_weight(weight, **FORMATS.get(format, {"format": format}))
    for result in by_few_and_many_rows(target, quantized, target.randn(1, 256)):
        assert result[0].isfinite().tolist() == [True, False, False, False, True, True]
        assert result[0, 0] == 0


@targets(torch.bfloat16, backends=("cpu",))
@formats("int4", "mxfp4")
def test_an_x_of_zeros_or_not_finite(format, target):
    weight = weight_like(target.randn(6, 256), format)
    for value in (0, torch.nan, torch.inf, -torch.inf):
        x = torch.zeros(1, 256, dtype=target.dtype)
        x[0, 77] = value
        for result in by_few_and_many_rows(target, weight, x):
            assert not (result.isfinite() if value else result).any()


@targets(torch.float32, torch.bfloat16)
def test_every_e2m1_value_meets_every_scale(target):
    """Row n has the scale n, in its third group. Kernels in bfloat16 may flush subnormal weights."""
    stored, scale = torch.zeros(256, 64, dtype=torch.uint8), torch.full((256, 4), 127, dtype=torch.uint8)
    stored[:, 32:48], scale[:, 2] = torch.arange(16) * 17, torch.arange(256)
    kept = [*range(0 if target.dtype == torch.float32 else 2, 253), 255]  # 6 * 2**126 overflows.
    weight = QuantizedWeight(stored[kept], scale[kept]).to(target.device)
    x = torch.zeros(1, 128)
    x[0, 64:72], x[0, 88:96] = torch.arange(8) / 256, torch.arange(8) / -128  # Their sum is exact in bfloat16.
    for rows, size in ((slice(128), 2.0**40), (slice(128, None), 1.0)):
        part, row = QuantizedWeight(*(t[rows] for t in weight)), target.tensor(x * size, target.dtype)
        expected = (row.double() @ real(part).T).to(target.dtype)
        for result in by_few_and_many_rows(target, part, row):
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


@targets(backends=("portable", "hopper"))
def test_zero_points_cost_no_precision(target):
    """With scales of all 20 bits. The scale and the product round once each, so a weight at its zero point is 0."""
    stored, words = weight_like(target.randn(16, 64), "zeros_32")
    weight = QuantizedWeight(stored, words + 16 * torch.randint_like(words, 2**19))
    x = torch.eye(64, device=target.device, dtype=target.dtype)
    actual, expected = target(linear, x, weight).double(), real(weight).T
    assert ((actual - expected).abs() <= torch.finfo(target.dtype).eps * expected.abs()).all()
    if target.dtype == torch.float32:
        assert_same(actual, expected)
        assert_close(target(linear, x.sum(0, keepdim=True), weight), expected.sum(0, keepdim=True))


@pytest.mark.gpu
@on_a_gpu
@formats()
def test_linear_on_both_sides_of_each_tile(format, target):
    for rows in (1, 2, 16, 17, 32, 33, 96, 97, 129, 1000):
        check(target, format, linear, rows, 400, fitted(format, 4128), bias=True)
        check(target, format, linear, rows, 4368, fitted(format, 1056))


@pytest.mark.gpu
@on_a_gpu
@formats()
@pytest.mark.parametrize("tokens", [1, 100, 250, 900])
def test_experts_in_each_tile(tokens, format, target):
    check(target, format, fused_moe, tokens, 8, 2, fitted(format, 544), fitted(format, 352), hot=0.2)
