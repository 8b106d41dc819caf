"""FP8 results on every backend: the conversion itself, then each operator that makes them."""

import pytest
import torch

import warploom
from tests.ops import cases, fp8_cases
from tests.ops.fp8_cases import FP8, assert_rounds_to, to_fp8
from tests.ops.harness import EXACT, assert_close, in_float64, targets
from warploom.ops.rowwise import rms_norm_fp8, silu_mul_fp8

CODES = torch.arange(256, dtype=torch.uint8).view(FP8)


def assert_same_codes(actual, expected):
    """Bit for bit, but for the sign of a NaN."""
    actual, expected = actual.cpu(), expected.cpu()
    is_nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), is_nan)
    assert torch.equal(actual.view(torch.uint8)[~is_nan], expected.view(torch.uint8)[~is_nan])


def exact_scale(x, limit=448):
    amax = torch.nn.functional.pad(x.abs(), (0, 1)).amax(-1, keepdim=True)
    return (amax / limit).clamp(min=2**-60).float()


def test_the_comparison_forgives_a_code_only_at_a_boundary():
    below, above = to_fp8(torch.tensor([[16.0], [18.0]]))
    assert_rounds_to(below, torch.tensor([17.00001]))
    assert_rounds_to(above, torch.tensor([16.99999]))
    for stored, exact in ((below, 17.001), (above, 16.999), (below, torch.nan)):
        with pytest.raises(AssertionError):
            assert_rounds_to(stored, torch.tensor([exact]))


@targets(torch.float32)
@pytest.mark.parametrize("width", [1, 128])  # The CPU converts single values, and vectors.
def test_every_code_and_every_boundary(target, width):
    values = CODES[:127].float()
    ties = (values[1:] + values[:-1]) / 2
    beyond = torch.tensor([463.9, 464, 480, 1000, 3e38, torch.inf, torch.nan])
    x = torch.cat([values, ties, ties.nextafter(values[1:]), ties.nextafter(values[:-1]), beyond])
    x = torch.cat([x, -x]).view(-1, width)
    stored, _ = target(warploom.quantize_fp8, x.to(target.device), scale=1.0)
    assert_same_codes(stored, to_fp8(x))


@pytest.mark.parametrize("width", [1, 256])
def test_cpu_kernels_read_every_code_exactly(width):
    from warploom.ops.rowwise import cpu

    out = torch.empty(256).view(-1, width)
    cpu.quantize_fp8(CODES.view(-1, width), "tensor", 448.0, torch.ones(1, 1), None, out)
    torch.testing.assert_close(out.flatten(), CODES.float(), rtol=0, atol=0, equal_nan=True)


@targets(torch.bfloat16)
def test_values_past_the_range_saturate(target):
    x, one = target.tensor([[1000, -1000] * 64], target.dtype), target.tensor([1], torch.float32)
    stored, scale = target(warploom.quantize_fp8, x, scale=one)
    assert stored.cpu().float().tolist() == [[448, -448] * 64]
    assert scale is one


@targets(torch.bfloat16, torch.float32)
@pytest.mark.parametrize("case", fp8_cases.QUANTIZE, ids=str)
def test_quantize_fp8(case, target):
    kwargs = case.make(target)
    x, limit = kwargs["x"].cpu().double(), kwargs.get("limit", 448)
    if "scale" in kwargs:
        expected = kwargs["scale"].cpu().clone()
    elif kwargs["granularity"] == "block":
        expected = torch.cat([exact_scale(block, limit) for block in x.split(128, -1)], -1)
    else:
        expected = exact_scale(x.flatten() if kwargs["granularity"] == "tensor" else x, limit)

    stored, scale = target(warploom.quantize_fp8, **kwargs)
    assert stored is kwargs["out"]
    torch.testing.assert_close(scale.cpu(), expected, rtol=2**-23, atol=0)
    if kwargs["granularity"] == "block":
        scale = scale.repeat_interleave(128, -1)[..., :x.shape[-1]]
    assert_rounds_to(stored, x / scale.cpu())


@targets(torch.bfloat16)
def test_ties_fall_as_in_a_float32_division(target):
    x = target.randn(64, 128)
    stored, scale = target(warploom.quantize_fp8, x, "token")
    assert_same_codes(stored, to_fp8(x.cpu().float() / scale.cpu()))


@targets(torch.bfloat16)
@pytest.mark.parametrize("granularity", ["tensor", "token", "block"])
def test_zeros_get_a_positive_scale_and_nan_does_not_count(target, granularity):
    x = target.tensor([[0] * 128] * 2, target.dtype)
    stored, scale = target(warploom.quantize_fp8, x, granularity)
    assert (stored.cpu().float() == 0).all()
    assert (scale == 2**-60).all()

    x[:, 3], x[:, 70] = torch.nan, -896
    stored, scale = target(warploom.quantize_fp8, x, granularity)
    assert (scale == 2).all()
    assert_rounds_to(stored, x / 2)


@pytest.mark.gpu
def test_one_scale_for_over_two_billion_elements():
    x = torch.zeros((2**19 + 1, 4096), dtype=torch.bfloat16, device="cuda")
    x[-1, -1], x[0, 0] = -896, 6
    stored, scale = warploom.quantize_fp8(x)
    assert scale.item() == 2
    assert (stored[-1, -1].float().item(), stored[0, 0].float().item()) == (-448, 3)


@targets(torch.bfloat16, backends=("cpu", "portable"))
def test_rows_over_two_billion_elements_apart(target):
    def far_apart(dtype):  # On the CPU, only the pages that are touched take memory.
        return torch.empty_strided((3, 128), (2**30, 1), dtype=dtype, device=target.device)

    x = target.randn(3, 128)
    expected, _ = target(warploom.quantize_fp8, x, "token")
    source = far_apart(x.dtype).copy_(x)
    stored, _ = target(warploom.quantize_fp8, source, "token", out=far_apart(FP8))
    assert_same_codes(stored, expected)


@targets(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("case", fp8_cases.ROWWISE, ids=str)
def test_an_out_scale_gives_fp8(case, target):
    kwargs = case.make(target)
    exact = in_float64(kwargs)
    scale = exact.pop("out_scale")
    if "residual" in exact:  # What gets normalised is the sum as stored.
        exact["x"] = (exact["x"] + exact.pop("residual")).to(target.dtype).double()
    assert_rounds_to(target(case.operator, **kwargs), EXACT(case.operator, **exact) / scale)
    if "residual" in kwargs:
        assert_close(kwargs["residual"], exact["x"])


def assert_blocks_round_to(stored, scale, exact):
    expected = torch.cat([exact_scale(block) for block in exact.split(128, -1)], -1)
    torch.testing.assert_close(scale.cpu(), expected, rtol=4e-6, atol=0)
    assert_rounds_to(stored, exact / scale.cpu().repeat_interleave(128, -1)[..., :exact.shape[-1]])


BLOCK_SHAPES = [(0, 128), (3, 1), (3, 127), (2, 129), (5, 1536), (2, 4096), (2, 8192 + 130)]


@targets(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("shape", BLOCK_SHAPES, ids=str)
def test_rms_norm_computes_block_scales(shape, residual, target):
    kwargs = cases.rms_norm(target, *shape, residual, pad=shape[1] % 2)
    exact = in_float64(kwargs)
    if residual:
        exact["x"] = (exact["x"] + exact.pop("residual")).to(target.dtype).double()
    assert_blocks_round_to(*target(rms_norm_fp8, **kwargs), EXACT(warploom.rms_norm, **exact))
    if residual:
        assert torch.equal(kwargs["residual"].cpu().double(), exact["x"])


@targets(torch.bfloat16, torch.float16)
@pytest.mark.parametrize("shape", BLOCK_SHAPES, ids=str)
def test_silu_mul_computes_block_scales(shape, target):
    gate_up = target.randn(shape[0], 2 * shape[1])
    assert_blocks_round_to(*target(silu_mul_fp8, gate_up), EXACT(warploom.silu_mul, gate_up.cpu().double()))


@targets(torch.bfloat16)
@pytest.mark.parametrize("width", [400, 4096, 8192 + 130])
def test_computed_block_scales_are_those_of_quantize_fp8(width, target):
    """With a block of zeros, a NaN and an infinity. Squares of whole numbers add up alike in any order."""
    x, weight = (4 * target.randn(3, width)).round(), target.randn(width)
    weight[:128], weight[130], weight[260] = 0, torch.nan, torch.inf
    gate_up = torch.cat([x, weight.expand(3, -1)], 1)
    for fused, plain, args in ((rms_norm_fp8, warploom.rms_norm, (x, weight)), (silu_mul_fp8, warploom.silu_mul,
                                                                                (gate_up,))):
        wide = target(plain, *args, out=target.nan(3, width, dtype=torch.float32))
        (stored, scale), expected = target(fused, *args), target(warploom.quantize_fp8, wide, "block")
        assert_same_codes(stored, expected[0])
        assert torch.equal(scale, expected[1])


@targets(torch.bfloat16)
@pytest.mark.parametrize("case", fp8_cases.ROPE, ids=str)
def test_rope_store_kv_into_fp8_caches(case, target):
    kwargs = case.make(target)
    exact = in_float64(kwargs)
    given = {kind: exact.pop(f"{kind}_scale") for kind in "kv"}
    assert_close(target(case.operator, **kwargs), EXACT(case.operator, **exact))

    for kind, scale in given.items():
        cache = exact[f"{kind}_cache"]  # NaN in the slots that no token names, like their scales.
        if scale is not None and scale.ndim == 3:
            scale = kwargs[f"{kind}_scale"].cpu()
            expected = exact_scale(cache)[..., 0]
            torch.testing.assert_close(scale, expected, rtol=1e-6, atol=0, equal_nan=True)
        elif scale is not None:
            assert torch.equal(kwargs[f"{kind}_scale"].cpu().double(), scale)
        divided = cache if scale is None else cache / scale[..., None]
        assert_rounds_to(kwargs[f"{kind}_cache"], divided)


@targets(torch.bfloat16, backends=("cpu", "portable"))
def test_a_float32_out_is_not_rounded_to_the_input_dtype(target):
    calls = [
        (warploom.rms_norm, cases.rms_norm(target, 3, 64), (3, 64)),
        (warploom.silu_mul, cases.silu_mul(target, 3, 64), (3, 64)),
        (warploom.rope_store_kv, cases.rope_store_kv(target, [1, 2], (2, 1), 64), (2, 2, 64)),
    ]
    for operator, kwargs, shape in calls:
        expected = EXACT(operator, **in_float64(kwargs))
        out = target.nan(*shape[:-1], 65, dtype=torch.float32)[..., 1:]
        assert target(operator, **kwargs, out=out) is out
        assert_close(out, expected)


@targets(torch.bfloat16)
def test_round_steps_gives_what_two_torch_calls_give(target):
    gate = torch.arange(-64, 64).div(16).repeat(8, 1).to(target.dtype)
    up = torch.randn(8, 128).to(target.dtype)
    gate_up = torch.cat([gate, up], 1).to(target.device)
    actual = target(warploom.silu_mul, gate_up, round_steps=True)
    assert torch.equal(actual.cpu(), torch.nn.functional.silu(gate) * up)
