"""The GEMV that holds a layer's norm, activation and residual sum."""

from unittest import mock

import pytest
import torch

import warploom
from tests.ops.gemm_cases import ACTIVATIONS
from tests.ops.harness import Target, assert_close, targets
from tests.ops.integer_cases import FORMATS, fitted, real, weight_like
from warploom.ops.gemm import fused_gemv


def weights_in(target, form, height, depth):
    weight = target.randn(height, depth) * depth**-0.5
    if form == "plain":
        return weight, None
    if form == "blocks":
        scale = target.tensor(0.5 + torch.rand(-(-height // 128), -(-depth // 128)), torch.float32)
        return weight.to(torch.float8_e4m3fn), scale
    return warploom.quantize_weight(weight, form) if form == "fp8" else weight_like(weight, form)


FORMS = pytest.mark.parametrize("form", ["plain", "fp8", "blocks", *FORMATS])
INTEGERS = [form for form in FORMATS if form != "int8_128"]
GATED = pytest.mark.parametrize("gated", [False, True])


@targets(torch.bfloat16, torch.float32, backends=("portable",))
@FORMS
@GATED
def test_it_equals_the_separate_operators(target, form, gated):
    check(target, form, gated, *((14, 96) if target.dtype == torch.float32 else (6, 5024)))


@pytest.mark.gpu
@targets(torch.bfloat16, backends=("portable", "hopper"))
@FORMS
@GATED
@pytest.mark.parametrize(
    ("height", "depth"),  # On Hopper, int4 needs a multiple of four groups.
    [(38, 32), (4100, 4096), (70, 20_000), (70, 20_096), (8200, 1056), (40_002, 1152), (4100, 4608)]
)
def test_many_programs_and_rounds(target, form, gated, height, depth):
    check(target, form, gated, height, depth)


@targets(torch.bfloat16, backends=("portable", "hopper"))
@pytest.mark.parametrize(("form", "activation"), [("plain", "gelu_tanh"), ("int4", "swiglu_oai")])
def test_other_activations_under_a_float32_norm(target, form, activation):
    """x and the norm are small whole numbers, whose products the Hopper kernel need not round."""
    size = 4096 if target.backend == "hopper" else 32
    weight, scale = weights_in(target, form, size, size)
    x, norm = target.randn(1, size).mul(2).round(), target.randn(size, dtype=torch.float32).mul(4).round()
    real_weight = weight.double() if scale is None else real((weight, scale))
    gate_up = torch.rms_norm(x.double(), (size,), norm.double(), 0.1) @ real_weight.T
    actual = target(fused_gemv, x, weight, w_scale=scale, norm=norm, eps=0.1, gated=True, activation=activation)
    assert_close(actual, ACTIVATIONS[activation](*gate_up.chunk(2, 1)))


@targets(torch.float16, backends=("hopper",))
@pytest.mark.parametrize("form", INTEGERS)
@GATED
def test_float16_over_integers(target, form, gated):
    check(target, form, gated, 4100, 4096)


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("form", ["int8", "int4"])
@pytest.mark.parametrize(("of_x", "of_scale"), [(1, 2.0**60), (1, 2.0**-40), (2.0**-40, 1)])
def test_large_and_small_values_keep_their_precision(target, form, of_x, of_scale):
    weight, scale = weights_in(target, form, 48, 4096)
    x, scale = target.randn(1, 4096) * of_x, scale * of_scale
    expected = x.double() @ real((weight, scale)).T
    assert_close(target(fused_gemv, x, weight, w_scale=scale), expected)
    assert_close(target(warploom.linear, x, weight, w_scale=scale), expected)


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("form", INTEGERS)
def test_x_as_integers_follows_outliers_zeros_and_nan(target, form):
    weight, scale = weights_in(target, form, 4100, 4096)
    x = target.randn(4, 4096)
    x[0, ::37] *= 1000
    x[1, 40:] = 0
    x[2] = x[2].sign() * 2.0**100  # The quantised x's extremes, near the top of float32's range.
    x[3, 2077] = torch.nan
    for row in (*x[:, None], torch.zeros_like(x[:1])):
        expected = row.double() @ real((weight, scale)).T
        assert_close(target(fused_gemv, row, weight, w_scale=scale), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMATS)
def test_a_float32_result_has_float32_s_precision(form):
    target = Target("portable", "cuda", torch.bfloat16)
    (weight, scale), x = weights_in(target, form, 4100, 4096), target.randn(1, 4096)
    actual = fused_gemv(x, weight, w_scale=scale, out=target.nan(1, 4100, dtype=torch.float32))
    assert_close(actual, x.double() @ real((weight, scale)).T)


def check(target, form, gated, height, depth):
    """The norm's weights are powers of two, so that a product with them is exact in 16 bits."""
    depth = fitted(form, depth)
    weight, scale = weights_in(target, form, height, depth)
    x, bias = 3 * target.randn(1, depth), target.randn(height)
    norm = target.randn(depth).sign() * 2**target.randn(depth).round()
    before = target.randn(1, height)

    def product(x):
        if form in FORMATS:
            return x @ real((weight, scale)).T + bias
        return warploom.linear(x, weight.double() if form == "plain" else weight, bias.double(), w_scale=scale)

    with warploom.backend("reference"):
        if gated:
            expected = warploom.silu_mul(product(warploom.rms_norm(x.double(), norm.double(), 0.1)))
        else:
            expected = before + product(x.double())
    options = {"norm": norm, "eps": 0.1, "gated": True} if gated else {"accumulate": True, "out": before}
    with mock.patch("warploom.ops.gemm.select._LEAST_GEMV_SIDE", 1):  # bfloat16 of any size.
        assert_close(target(fused_gemv, x, weight, bias, w_scale=scale, **options), expected)


def test_bad_arguments_are_named():
    x, weight = torch.ones(1, 8), torch.ones(3, 8)
    for message, options in [
        ("weight: expected as many gate rows", {"gated": True}),
        ("out: expected a tensor to add to", {"accumulate": True}),
        ("norm: expected shape", {"norm": torch.ones(3)}),
    ]:
        with pytest.raises(warploom.InputError, match=message):
            fused_gemv(x, weight, **options)
