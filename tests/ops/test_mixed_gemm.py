"""Each tile of Hopper's mixed-input GEMM, forced, and each format through it."""

import pytest
import torch

from tests.ops.harness import targets
from tests.ops.integer_cases import FORMATS, check, fitted, real, weight_like
from tests.ops.test_gemm import BLOCKWISE, check_grouped, check_linear
from warploom import QuantizedWeight, fused_moe, grouped_gemm, linear
from warploom.ops.gemm import select
from warploom.ops.gemm.mixed_tiles import Operands, mixed_tiles

hopper = targets(torch.bfloat16, backends=("hopper",))
DEPTH = 2880  # Its last step is partial in every tile but those with steps of 64.


def each_tile(groups, x_bits, bits, x_span=0, w_span=0):
    tiles = mixed_tiles(Operands(groups, 1, DEPTH, x_bits, bits, x_span, w_span))
    return pytest.mark.parametrize("tile", tiles, ids=lambda tile: "x".join(map(str, tile)))


@pytest.fixture
def sizes(tile, monkeypatch):
    """Counts of rows round the edges of a tile and of its halves. All calls then take that tile."""
    monkeypatch.setattr(select, "fastest_tile", lambda *_: (tile, 0))
    monkeypatch.setattr(select, "_kernels", lambda *_: {torch.inf: select.Sm90MixedGemm})
    return [1, tile.rows // 2, tile.rows // 2 + 1, tile.rows - 1, tile.rows, tile.rows + 1, 3 * tile.rows - 5]


@hopper
@each_tile(None, 16, 4, w_span=128)
def test_mxfp4_in_each_tile(tile, sizes, target):
    for rows in sizes:
        check(target, "mxfp4", linear, rows, 401, DEPTH, bias=True)


@hopper
@each_tile(4, 16, 4, w_span=32)
def test_int4_experts_in_each_tile(tile, sizes, target):
    for tokens in (2, 2 * tile.rows + 3):
        check(target, "int4", fused_moe, tokens, 4, 2, 544, 352, hot=0.2)


@hopper
@each_tile(None, 16, 16)
def test_floats_in_each_tile(tile, sizes, target):
    for rows in sizes:
        check_linear(target, rows, 400, DEPTH)


@hopper
@each_tile(4, 8, 8, 128, 128)
def test_blockwise_groups_in_each_tile(tile, sizes, target):
    check_grouped(target, [0, *sizes], 400, DEPTH, "xw", **BLOCKWISE, margin=2)


@targets(torch.bfloat16, torch.float16, backends=("hopper",))
@pytest.mark.parametrize("format", FORMATS)
def test_each_format(format, target):
    """K split over few tiles, and several tiles for each program."""
    check(target, format, linear, 23, 400, fitted(format, 4128), bias=True)
    check(target, format, linear, 1500, 4368, fitted(format, 1056))
    check(target, format, grouped_gemm, [3, 0, 1, 9] * 8, 1168, fitted(format, 1056))


@hopper
@pytest.mark.parametrize("format", ["int4_128", "mxfp4"])
def test_one_token_in_a_shard_of_experts(format, target):
    """It is not sorted. Over few experts, K is split."""
    for experts, top_k, shard in ((16, 8, (8, 32)), (2, 4, (0, 2)), (1, 2, (3, 4))):
        check(target, format, fused_moe, 1, experts, top_k, 2048, 768, shard=shard)


@hopper
def test_every_e2m1_value_meets_every_scale_in_its_range(target):
    stored, scale = torch.zeros(120, 64, dtype=torch.uint8), torch.full((120, 4), 127, dtype=torch.uint8)
    stored[:, 32:48], scale[:, 2] = torch.arange(16) * 17, torch.arange(127 - 60, 127 + 60)
    weight, x = QuantizedWeight(stored, scale).to(target.device), torch.eye(128, device=target.device)
    assert torch.equal(target(linear, x.bfloat16(), weight), real(weight).T.bfloat16())


@hopper
@pytest.mark.parametrize("format", ["int4", "zeros_128"])
def test_a_row_is_not_touched_by_its_neighbours_nan(format, target):
    weight, x = weight_like(target.randn(2, 128, 256), format), target.randn(40, 256)
    offsets = target.tensor([0, 21, 40])
    expected = target(grouped_gemm, x, weight, offsets)
    x[20] = torch.nan
    actual = target(grouped_gemm, x, weight, offsets)
    assert actual[20].isnan().all()
    actual[20] = expected[20]
    assert torch.equal(actual, expected)
