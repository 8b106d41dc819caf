"""`quantize_weight`'s formats, and how the products take them."""

import pytest
import torch

import warploom
from tests.ops.integer_cases import real
from warploom import InputError, QuantizedWeight, quantize_weight

FORMATS = ("fp8", "int8", "int4")


# Plain rounding of normal values over a pack's whole range loses 0.078.
@pytest.mark.parametrize(("format", "loss"), [("fp8", 0.028), ("int8", 0.008), ("int4", 0.075)])
def test_rows_of_any_size_lose_the_same_share(format, loss, device):
    sizes = torch.logspace(-12, 12, 200)[:, None]
    weight = torch.randn(3, 200, 512) * sizes  # On the CPU, several chunks.
    error = (real(quantize_weight(weight.to(device), format)).cpu() - weight) / sizes
    assert error.square().mean().sqrt() < loss
    assert error.square().mean(-1).sqrt().max() < 1.5 * loss


@pytest.mark.parametrize("format", FORMATS)
def test_flat_empty_and_broken_rows(format, device):
    weight = torch.randn(5, 64)
    weight[0], weight[1], weight[2, 7], weight[3, 40] = 0, -1.5, torch.nan, torch.inf
    values = real(quantize_weight(torch.nn.Parameter(weight.to(device)), format).to("cpu"))
    torch.testing.assert_close(values[:2].float(), weight[:2])
    assert values.isfinite().all(1).tolist() == [True, True, False, False, True]
    for shape in [(0, 32), (3, 0), (0, 4, 32)]:
        assert real(quantize_weight(torch.ones(shape, device=device), format)).shape == shape


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_weight_traces(format, device):
    def products(x, first, second, ids, shares, offsets):
        return (
            warploom.linear(x, QuantizedWeight(first.stored[0], first.scale[0])),
            warploom.grouped_gemm(x, weight=first, offsets=offsets),
            warploom.fused_moe(x, first, second, ids, shares),
        )

    x = torch.randn(3, 64, device=device).bfloat16()
    weights = [quantize_weight(torch.randn(2, 64, k, device=device), format) for k in (64, 32)]
    indices = [torch.tensor(values, device=device) for values in ([[0], [1], [0]], [0, 1, 3])]
    arguments = (x, *weights, indices[0], x[:, :1], indices[1])
    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    with warploom.backend("portable" if x.is_cuda else "reference"):
        torch.testing.assert_close(compiled(*arguments), products(*arguments), rtol=0, atol=0)


def test_bad_arguments_are_named():
    x, weight = torch.randn(2, 64), torch.randn(64, 64)
    int8, int4 = (quantize_weight(weight, format) for format in ("int8", "int4"))
    experts = quantize_weight(weight[None], "int8"), quantize_weight(weight[None, :, :32], "int4")
    routing = torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1)
    spaced = int4._replace(scale=int4.scale.repeat(1, 2, 1)[:, ::2])
    calls = {
        "format: expected one of fp8, int8, int4, mxfp4, got 'q4'": lambda: quantize_weight(weight, "q4"),
        "a multiple of 32 for int4, got 40": lambda: quantize_weight(weight[:, :40], "int4"),
        r"weight: expected shape \[..., N, K\]": lambda: quantize_weight(weight[0], "int8"),
        "weight: expected .*, got torch.int8": lambda: quantize_weight(int8.stored, "int4"),
        "w_scale: expected None, since weight": lambda: warploom.linear(x, int8, w_scale=2.0),
        "weight: expected what quantize_weight returns": lambda: warploom.linear(x, int4.stored),
        "weight: expected rows of 32 weights": lambda: warploom.linear(x[:, :32], int4),
        "fn, got torch.int8": lambda: warploom.linear(warploom.quantize_fp8(x)[0], int8),
        r"shape \[64, 1\]": lambda: warploom.linear(x, int8._replace(scale=int4.scale)),
        "w_scale: expected dense rows": lambda: warploom.linear(x, spaced),
        "down: expected torch.int8": lambda: warploom.fused_moe(x, *experts, *routing),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()
