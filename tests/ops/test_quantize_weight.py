"""`quantize_weight`'s formats, and how the products take them."""

import pytest
import torch

import warploom
from tests.ops import integer_cases
from tests.ops.harness import assert_same
from tests.ops.integer_cases import real
from warploom import InputError, QuantizedWeight, quantize_weight
from warploom.quant.formats import dequantize

FORMATS = {"fp8": {"format": "fp8"}} | integer_cases.FORMATS
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
# Plain rounding of normal values over the range of a group of 32, 64 or 128 loses 0.078, 0.090 or 0.100.
LOSSES = {"fp8": 0.028, "int8": 0.008, "int4": 0.075, "int4_64": 0.087, "int4_128": 0.097}
LOSSES |= {"int8_128": 0.007, "zeros_32": 0.083, "zeros_64": 0.094, "zeros_128": 0.103, "mxfp4": 0.12}


@pytest.mark.parametrize("format", FORMATS)
def test_rows_of_any_size_lose_the_same_share(format, device):
    sizes = torch.logspace(-12, 12, 200)[:, None]
    weight = torch.randn(3, 200, 512) * sizes  # On the CPU, several chunks.
    quantized = quantize_weight(weight.to(device), **FORMATS[format])
    error = (real(quantized).cpu() - weight) / sizes
    assert error.square().mean().sqrt() < LOSSES[format]
    assert error.square().mean(-1).sqrt().max() < 1.5 * LOSSES[format]
    assert_same(dequantize(quantized.stored[0], quantized.scale[0]), real(quantized)[0].float())


@pytest.mark.parametrize("format", FORMATS)
def test_flat_empty_and_broken_rows(format, device):
    weight = torch.randn(6, 128)
    weight[0], weight[1], weight[2], weight[3, 7], weight[4, 40] = 0, -1.5, 0.375, torch.nan, torch.inf
    values = real(quantize_weight(torch.nn.Parameter(weight.to(device)), **FORMATS[format]).to("cpu"))
    rounding = {"rtol": 2**-8, "atol": 0} if "zeros" in format else {}  # Of a fifteenth, to bfloat16.
    torch.testing.assert_close(values[:3].float(), weight[:3], **rounding)
    assert values.isfinite().all(1).tolist() == [True, True, True, False, False, True]
    for shape in [(0, 128), (3, 0), (0, 4, 128)]:
        assert real(quantize_weight(torch.ones(shape, device=device), **FORMATS[format])).shape == shape


@pytest.mark.parametrize("group_size", [32, 64, 128])
def test_zero_points_keep_zeros_and_round_to_the_nearest_step(group_size, device):
    weight = torch.randn(9, 384, device=device) + torch.arange(-4, 5, device=device)[:, None]
    weight[:, ::5] = 0
    quantized = quantize_weight(weight, "int4", group_size=group_size, zero_points=True)
    steps = (quantized.scale & ~15).view(torch.float32).repeat_interleave(group_size, 1)
    assert not real(quantized)[:, ::5].any()
    assert ((real(quantized) - weight).abs() <= steps * (0.5 + 15 * 2**-8)).all()  # A step is rounded to bfloat16.


def test_mxfp4_rounds_as_ocp_specifies(device):
    """The scale is 2 ** (floor(log2(largest)) - 2). Values go to the nearest, ties to even, and saturate."""
    weight = torch.randn(7, 2880) * torch.logspace(-30, 30, 7)[:, None]
    weight[0, :64] = torch.arange(-32, 32) / 4 + (torch.arange(64) == 0) / 8  # Every tie, in both signs.
    quantized = quantize_weight(weight.to(device), "mxfp4").to("cpu")
    groups = weight.double().unflatten(1, (90, 32))
    exponents = groups.abs().amax(2, keepdim=True).log2().floor() - 2
    evens_first = E2M1[[0, 2, 4, 6, 1, 3, 5, 7]]
    nearest = evens_first[((groups.abs() / 2**exponents)[..., None] - evens_first).abs().argmin(-1)]
    assert quantized.scale.shape == (7, 92)
    assert_same(quantized.scale[:, :90], (exponents[..., 0] + 127).byte())
    assert_same(real(quantized), (groups.sign() * nearest * 2**exponents).flatten(1))


def from_hex(text, dtype, *shape):
    return torch.tensor(list(bytes.fromhex(text)), dtype=torch.uint8).view(dtype).view(shape)


@pytest.mark.parametrize(
    ("stored", "scale", "values"), [
        (("38 c4 7e 01", torch.float8_e4m3fn, 1, 4), ("0000003f", torch.float32, 1, 1), [0.5, -1.5, 224, 2**-10]),
        (("01 ff 7f 80", torch.int8, 1, 4), ("0000803e", torch.float32, 1, 1), [0.25, -0.25, 31.75, -32]),
        (
            ("f0e1d2c3b4a5968778695a4b3c2d1e0f" + "21" * 16, torch.uint8, 1, 32),
            ("003f 00c0 0040 803f", torch.bfloat16, 1, 2, 2),
            [n / 2 - 2 for n in (*range(16), *reversed(range(16)))] + [3] * 16 + [5] * 16
        ),
    ], ids=["fp8", "int8", "int4"]
)
def test_saved_bytes_keep_their_meaning(stored, scale, values, device):
    weight = QuantizedWeight(from_hex(*stored), from_hex(*scale)).to(device)
    with warploom.backend("portable" if device == "cuda" else "reference"):
        assert warploom.linear(torch.eye(len(values), device=device), weight)[:, 0].tolist() == values


def test_int4_gives_the_bytes_that_it_always_gave():
    weight = (torch.arange(128)**2 * 37 % 101 - 45).view(2, 64) / 64
    stored, scale = quantize_weight(weight, "int4")
    expected = (
        "c0e6b7458e9253df07fbaa153c1ebd17018ec7cb8b073f22c23c5335c32c22f3"
        "988c4cb8efc271dbe1c351aabf70fd3552cee5d776c0e6b7458e9253df07fbaa"
    )
    assert_same(stored, from_hex(expected, torch.uint8, 2, 32))
    assert_same(scale, from_hex("cb3d32bfcf3d23bfcc3d33bfca3d31bf", torch.bfloat16, 2, 2, 2))


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantized_weight_traces(format, device):
    def products(x, first, second, ids, shares, offsets):
        return (
            warploom.linear(x, QuantizedWeight(first.stored[0], first.scale[0])),
            warploom.grouped_gemm(x, weight=first, offsets=offsets),
            warploom.fused_moe(x, first, second, ids, shares),
        )

    x = torch.randn(3, 128, device=device).bfloat16()
    weights = [quantize_weight(torch.randn(2, n, 128, device=device), **FORMATS[format]) for n in (256, 128)]
    indices = [torch.tensor(values, device=device) for values in ([[0], [1], [0]], [0, 1, 3])]
    arguments = (x, *weights, indices[0], x[:, :1], indices[1])
    torch.compiler.reset()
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
        "down: expected int8, as gate_up is, got int4 in groups of 32$": lambda: warploom.
        fused_moe(x, *experts, *routing),
    }
    for message, call in calls.items():
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("format", "options", "message"), [
        ("int4", {"group_size": 16}, "group_size: expected 32 or 64 or 128 for int4, got 16"),
        ("int4", {"group_size": 64.0}, "group_size: expected .*, got 64.0"),
        ("int4", {"group_size": 128}, "a multiple of 128 for int4, got 192"),
        ("int4", {"zero_points": 1}, "zero_points: expected False or True for int4, got 1"),
        ("int8", {"group_size": 32}, "group_size: expected None or 128 for int8, got 32"),
        ("int8", {"group_size": 128}, "a multiple of 128 for int8, got 192"),
        ("mxfp4", {"group_size": 64}, "group_size: expected 32 for mxfp4, got 64"),
        ("mxfp4", {"zero_points": True}, "zero_points: expected False for mxfp4, got True"),
    ]
)
def test_bad_options_are_named(format, options, message):
    with pytest.raises(InputError, match=message):
        quantize_weight(torch.ones(2, 192), format, **options)


@pytest.mark.parametrize(
    ("depth", "groups", "shapes"),
    [(384, 2, r"1\] for int8, or .* \[4, 3\] for int8 in groups of 128"), (300, 2, r"1\] for int8")]
)
def test_int8_has_a_scale_for_each_row_or_whole_group(depth, groups, shapes):
    with pytest.raises(InputError, match=rf"w_scale: expected torch.float32 of shape \[4, {shapes}, got"):
        warploom.linear(torch.ones(2, depth), torch.ones(4, depth, dtype=torch.int8), w_scale=torch.ones(4, groups))


def test_bad_scales_of_groups_are_named():
    x, weight = torch.randn(2, 192), torch.randn(4, 192)
    stored, exponents = quantize_weight(weight, "mxfp4")
    words = quantize_weight(weight, "int4", zero_points=True).scale
    scales = {
        r"torch.uint8 of shape \[4, 8\] for mxfp4 in groups of 32, got torch.uint8 of shape \[4, 6\]": exponents[:, :6],
        r"torch.int32 of shape \[4, 6\] for .*, or torch.int32 of shape \[4, 3\] for int4 in groups of 64": words[:, :2
                                                                                                                  ],
        r"torch.bfloat16 of shape \[4, 6, 2\] .* for mxfp4 .*, got torch.float32": words.float(),
        "dense rows that are aligned to 4 bytes, got strides .9, 1.": exponents.new_ones(4, 9)[:, :8],
        "dense rows that are aligned to 4 bytes, .* from element 1": exponents.new_ones(4, 12)[:, 1:9],
        ".*stride": words.repeat(1, 2)[:, ::2],
    }
    for message, scale in scales.items():
        with pytest.raises(InputError, match=f"w_scale: expected {message}"):
            warploom.linear(x, stored, w_scale=scale)
    with pytest.raises(InputError, match="weight: expected dense rows that are aligned to 4 bytes"):
        warploom.linear(x, stored.new_ones(4, 98)[:, :96], w_scale=words)


@pytest.mark.parametrize(
    ("format", "name"),
    [("int4_64", "int4 in groups of 64"), ("zeros_32", "int4 in groups of 32 with zero points"), ("mxfp4", "mxfp4")]
)
def test_experts_in_two_formats_are_refused(format, name):
    gate_up = quantize_weight(torch.ones(1, 128, 64), "int4")
    down = quantize_weight(torch.ones(1, 64, 64), **FORMATS[format])
    with pytest.raises(InputError, match=f"down: expected int4 in groups of 32, as gate_up is, got {name}"):
        warploom.fused_moe(torch.ones(2, 64), gate_up, down, torch.zeros(2, 1, dtype=torch.int32), torch.ones(2, 1))
