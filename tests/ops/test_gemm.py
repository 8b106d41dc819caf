"""`grouped_gemm`, and `linear` with FP8 or float32 weights, against the plainest formula."""

import itertools
import random

import pytest
import torch

import warploom
from tests.ops import gemm_cases as cases
from tests.ops.fp8_cases import FP8, to_fp8
from tests.ops.gemm_cases import BLOCKWISE, W_FORMS, X_FORMS, assert_right
from tests.ops.harness import Target, assert_close, in_float64, targets

KERNELS = ("cpu", "portable", "hopper")
everywhere = targets(torch.bfloat16, backends=("reference", *KERNELS))
on_kernels = targets(torch.bfloat16, backends=KERNELS)
on_a_gpu = targets(torch.bfloat16, backends=("portable", "hopper"))

PRECISIONS = {
    "16_bits": {},
    "blockwise": {"fp8": "xw", **BLOCKWISE},
    "tensorwise": {"fp8": "xw", "x": "one", "w": "expert"},
}
precisions = pytest.mark.parametrize("precision", PRECISIONS.values(), ids=list(PRECISIONS))
SOME_PAIRS = list(zip(itertools.cycle(X_FORMS), W_FORMS))  # Each form at least once.


def is_interpreted(target):
    """Then every program of a launch takes tens of milliseconds."""
    return target.backend == "portable" and target.device == "cpu"


def check_grouped(target, *args, **options):
    assert_right(target, warploom.grouped_gemm, cases.grouped_gemm(target, *args, **options))


def check_linear(target, *args, **options):
    assert_right(target, warploom.linear, cases.linear(target, *args, **options))


@everywhere
@pytest.mark.parametrize("case", [c for c in cases.CASES if "moe" not in c.name], ids=str)
def test_the_shared_cases(case, target):
    assert_right(target, case.operator, case.make(target))


@targets(torch.float16, torch.float32, backends=("reference", "portable", "hopper"))
def test_other_floats(target):
    """On the CPU, `linear`'s cases run the same kernels in them."""
    check_grouped(target, [3, 0, 70], 48, 144)


def test_the_reference_computes_in_float64():
    kwargs = in_float64(cases.BY_NAME["grouped_gemm-plain"].make(Target("", "cpu", torch.float32)))
    expected, _ = cases.exact_grouped_gemm(**kwargs)
    torch.testing.assert_close(warploom.grouped_gemm(**kwargs), expected, rtol=0, atol=1e-12)


@everywhere
def test_every_form_of_scale_meets_every_other(target):
    pairs = itertools.product(X_FORMS, W_FORMS)
    for x, w in SOME_PAIRS if is_interpreted(target) else pairs:
        check_grouped(target, [2, 7], 144, 144, "xw", x, w)


@everywhere
@pytest.mark.parametrize("rows", [1, 7])
def test_linear_takes_every_form_of_scale(rows, target):
    for x, w in SOME_PAIRS:
        check_linear(target, rows, 16 if is_interpreted(target) else 144, 144, "xw", x, w)


@everywhere
@pytest.mark.parametrize(
    "operands", [(), ("w", None, "row"), ("xw", "block", "row"), ("xw", "row", "row_block")], ids=str
)
def test_fast_accum_changes_nothing_without_fp8_on_both_sides_or_with_scales_for_blocks(operands, target):
    kwargs = cases.linear(target, 7, 16, 272, *operands)
    expected = target(warploom.linear, **kwargs).clone()
    assert torch.equal(target(warploom.linear, **kwargs, fast_accum=True), expected)


@everywhere
@pytest.mark.parametrize("rows", [1, 7])
def test_a_float_x_over_fp8_weights_is_not_quantised(rows, target):
    for w in ("one", "row_block"):
        check_linear(target, rows, 16, 272, "w", w=w)


@targets(torch.float16, torch.float32, backends=("reference", "portable"))
@pytest.mark.parametrize("rows", [1, 7])
def test_other_floats_over_fp8_weights(rows, target):
    check_linear(target, rows, 16, 272, "w", w="block")


@targets(torch.bfloat16, backends=("reference", "portable", "hopper"))
def test_fp8_without_scales_into_float16(target):
    check_grouped(target, [2, 7], 48, 144, "xw", out=torch.float16)


@everywhere
@pytest.mark.parametrize("rows", [1, 7])
def test_fp8_with_only_x_s_scale_a_bias_and_a_float32_result(rows, target):
    check_linear(target, rows, 16, 144, "xw", "row", bias=True, out=torch.float32)


@everywhere
def test_rows_at_odd_addresses(target):
    check_grouped(target, [3, 9], 35, 131, pad=1)
    check_grouped(target, [3, 9], 35, 131, "xw", **BLOCKWISE, pad=1)
    check_linear(target, 1, 7, 1259, "xw", **BLOCKWISE, pad=1)


@everywhere
@pytest.mark.parametrize(("rows", "fp8"), [(1, "w"), (7, "w"), (7, "xw")])
def test_every_fp8_code_counts_for_its_value(rows, fp8, target):
    scales = {f"{operand}_scale": 1.0 for operand in fp8}
    check_every_fp8_code(target, rows, FP8 if "x" in fp8 else target.dtype, **scales)


def check_every_fp8_code(target, rows, x_dtype, **scales):
    codes = torch.arange(256, dtype=torch.uint8, device=target.device).view(FP8).float()
    weight = torch.zeros(256, 16, device=target.device)
    weight[:, 3] = codes
    x = torch.ones(rows, 16, device=target.device).to(x_dtype)
    actual = target(warploom.linear, x, weight.to(FP8), **scales).float()
    torch.testing.assert_close(actual, codes.expand(rows, -1), rtol=0, atol=0, equal_nan=True)


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("rows", [1, 2, 1000])
def test_fp8_weights_under_a_float_x_on_hopper(rows, target):
    kwargs = cases.linear(target, rows, 1100, 1040, "w", w="row", bias=True)
    assert_right(target, warploom.linear, kwargs)
    check_every_fp8_code(target, rows, target.dtype)


@pytest.mark.gpu
@on_a_gpu
def test_long_fp8_sums_keep_their_small_terms(target):
    """All terms are positive, so an accumulator of 14 bits would soon drop the smallest."""
    kwargs = cases.linear(target, 2200, 2048, 16384, "xw", "one", "one", out=torch.float32)
    kwargs |= {name: to_fp8(kwargs[name].float().abs()) for name in ("x", "weight")}
    assert_right(target, warploom.linear, kwargs)


@everywhere
@pytest.mark.parametrize(
    ("sizes", "columns", "depth"), [([], 16, 16), ([0, 0], 16, 16), ([2, 6], 0, 16), ([2, 6], 16, 0), ([1], 1, 1)]
)
def test_sizes_of_zero_and_one(sizes, columns, depth, target):
    check_grouped(target, sizes, columns, depth, margin=not sizes)
    check_grouped(target, sizes, columns, depth, "xw", **BLOCKWISE)


@everywhere
def test_rows_in_no_group_are_not_written(target):
    check_grouped(target, [64, 0, 128], 48, 16, margin=3)
    check_grouped(target, [64, 0, 128], 48, 144, "xw", **BLOCKWISE, margin=3)


@on_kernels
@pytest.mark.parametrize("expected_rows", [0, 40, 1000])
def test_a_hot_group_among_cold_ones_under_any_hint(expected_rows, target):
    sizes = [1, 0, 4, 70 if is_interpreted(target) else 300, 5]
    check_grouped(target, sizes, 48, 16, expected_rows=expected_rows)
    check_grouped(target, sizes, 48, 16, "xw", "row", "row", expected_rows=expected_rows)


@on_kernels
def test_more_groups_than_one_scan(target):
    sizes = [0] * 600
    sizes[0], sizes[255], sizes[256], sizes[599] = 1, 17, 6, 2
    check_grouped(target, sizes, 16, 16)


@on_kernels
def test_several_bands_of_tiles(target):
    check_grouped(target, [5, 16 * 8 + 1], 80, 16, expected_rows=1)


@pytest.mark.parametrize(
    ("x", "weight", "result"), [
        (FP8, FP8, torch.bfloat16), (torch.float16, FP8, torch.float16), (torch.float64, FP8, torch.float64),
        (torch.float16, torch.float32, torch.float32)
    ]
)
def test_the_dtype_of_a_new_result(x, weight, result):
    x, weight = torch.ones(2, 3).to(x), torch.ones(1, 4, 3).to(weight)
    expected = torch.full((2, 4), 3, dtype=result)
    with warploom.backend("reference"):
        torch.testing.assert_close(warploom.linear(x, weight[0]), expected)
        if weight.dtype == FP8:
            actual = warploom.grouped_gemm(x, weight, torch.tensor([0, 2]))
            torch.testing.assert_close(actual, expected)


@targets(torch.bfloat16, torch.float16, backends=("reference", "portable"))
@pytest.mark.parametrize(("rows", "columns", "depth"), [(1, 8, 1024), (2, 40, 300), (65, 70, 200), (130, 16, 64)])
def test_float32_weights_keep_their_precision(rows, columns, depth, target):
    kwargs = cases.router(target, rows, columns, depth, bias=True, pad=depth % 16)
    assert_right(target, warploom.linear, kwargs)


@targets(torch.bfloat16, backends=("cpu", "portable"))
@pytest.mark.parametrize("rows", [2, 7])
def test_a_router_tells_apart_weights_that_differ_in_their_last_bits(rows, target):
    weight = torch.zeros(16, 64, device=target.device)
    weight[:, 5] = 1.2345 + torch.arange(16) * 2.0**-23
    actual = target(warploom.linear, torch.ones_like(target.randn(rows, 64)), weight)
    assert torch.equal(actual, weight[:, 5].expand(rows, 16))


@pytest.mark.gpu
@targets(torch.bfloat16, backends=("portable",))
@pytest.mark.parametrize("rows", [1, 16, 64, 65, 1000, 4200])
def test_a_router_of_a_large_model(rows, target):
    assert_right(target, warploom.linear, cases.router(target, rows, 256, 7168))


@pytest.mark.gpu
@on_a_gpu
@precisions
def test_linear_on_both_sides_of_each_tile(precision, target):
    """From a few tiles over a long depth, to several tiles for each multiprocessor."""
    for rows in (1, 2, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 1000):
        check_linear(target, rows, 400, 4112, **precision)
    for rows in (1, 16, 100, 300, 2900):
        check_linear(target, rows, 4368, 1040, **precision)


@pytest.mark.gpu
@on_a_gpu
@precisions
@pytest.mark.parametrize("mean", [1, 8, 30, 70, 300])
def test_many_ragged_groups(mean, precision, target):
    draw = random.Random(mean)
    edges = (0, 0, 1, 16, 17, 63, 64, 65, 127, 128, 129, 256, 257)
    shapes = ((40, 1168, 656, 0), (40, 1024, 512, 1500), (2, 256, 4096, 0))
    for groups, columns, depth, hot in shapes:
        sizes = [draw.randint(0, 2 * mean) for _ in range(groups)]
        sizes[1:1] = [hot, *draw.sample(edges, groups // 8)]
        check_grouped(target, sizes, columns, depth, **precision, margin=5, expected_rows=mean)


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize("expected_rows", [4, 200])
def test_counts_in_padded_groups(expected_rows, target):
    counts = [0, 256, 1, 64, 65, 129, 0, 200] * 3
    options = {"counts": counts, "index": torch.int64, "expected_rows": expected_rows}
    check_grouped(target, [256] * 24, 1024, 512, "xw", **BLOCKWISE, **options)


@pytest.mark.gpu
@on_a_gpu
@pytest.mark.parametrize("expected_rows", [4, 200])
def test_weights_of_over_two_billion_elements(expected_rows, target):
    kwargs = cases.grouped_gemm(target, [70, 130], 4096, 4096, "xw", **BLOCKWISE)
    weight = torch.empty((130, 4096, 4096), dtype=FP8, device=target.device)
    w_scale = target.nan(130, 32, 32, dtype=torch.float32)
    weight[::129], w_scale[::129] = kwargs["weight"], kwargs["w_scale"]
    large = {"weight": weight, "w_scale": w_scale, "offsets": target.tensor([0, *[70] * 129, 200])}
    actual = target(warploom.grouped_gemm, **kwargs | large, expected_rows=expected_rows)
    assert_close(actual, cases.exact_grouped_gemm(**kwargs)[0])

    for rows in (1, 7):
        x, x_scale = kwargs["x"][70:70 + rows], kwargs["x_scale"][70:70 + rows]
        scales = {"x_scale": x_scale, "w_scale": w_scale.flatten(0, 1)}
        last = target(warploom.linear, x, weight.flatten(0, 1), **scales)[:, -4096:]
        assert_close(last, cases.exact_grouped_gemm(**kwargs)[0][70:70 + rows])
