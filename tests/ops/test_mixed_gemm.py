"""Each tile of Hopper's mixed-input GEMM, forced, and each format through it."""

import itertools

import pytest
import torch

from tests.ops.fp8_cases import FP8
from tests.ops.harness import assert_close, targets
from tests.ops.integer_cases import FORMATS, check, fitted, real, weight_like
from tests.ops.test_gemm import BLOCKWISE, check_grouped, check_linear
from warploom import QuantizedWeight, fused_moe, grouped_gemm, linear
from warploom.ops.gemm import select
from warploom.ops.gemm.mixed_tiles import WHOLE_TILES, Operands, Runs, mixed_tiles
from warploom.runtime import plans

hopper = targets(torch.bfloat16, backends=("hopper",))
DEPTH = 2880  # Its last step is partial in every tile but those with steps of 64.


def each_tile(groups, x_bits, bits, x_span=0, w_span=0, fast_accum=False, most_rows=256):
    """Groups with a short K have tiles of their own."""
    by_shape = {
        tile[:3] + tile[-1:]: tile
        for depth in (1024, DEPTH)
        for tile in mixed_tiles(Operands(groups, 1, depth, x_bits, bits, x_span, w_span, fast_accum))
        if tile.rows <= most_rows
    }
    return pytest.mark.parametrize("tile", by_shape.values(), ids=lambda tile: "x".join(map(str, tile)))


@pytest.fixture
def force(monkeypatch):
    """All later calls take this tile, and these runs."""
    def force(tile, runs):
        monkeypatch.setattr(select, "fastest_tile", lambda *_: (tile, runs))

    monkeypatch.setattr(select, "_kernels", lambda *_: {torch.inf: select.Sm90MixedGemm})
    monkeypatch.setattr(plans, "_sign", lambda *_: (None, [], []))  # A plan would repeat earlier launches.
    return force


def edges(tile):
    """Counts of rows round the edges of a tile and of its halves."""
    return [1, tile.rows // 2, tile.rows // 2 + 1, tile.rows - 1, tile.rows, tile.rows + 1, 3 * tile.rows - 5]


@pytest.fixture
def sizes(tile, force):
    """Counts of rows for a `linear` of 400 or 401 columns. Calls take whole tiles, and then stream-K of each kind."""
    def counts():
        force(tile, WHOLE_TILES)
        yield from edges(tile)
        across, steps = -(-400 // tile.columns), -(-DEPTH // tile.block_k)
        for blocks in (1, 3):
            # Runs that hold whole tiles, that straddle them, that are more than the steps, and that cut them alike.
            for runs, head_start in ((2, 0), (across + 1, 0), (44, 0), (2 * across, 2 + steps % 2)):
                force(tile, Runs(blocks * runs, head_start))
                yield blocks * tile.rows - 3

    return counts()


@hopper
@each_tile(None, 16, 4, w_span=128)
def test_mxfp4_in_each_tile(tile, sizes, target):
    for rows in sizes:
        check(target, "mxfp4", linear, rows, 401, DEPTH, bias=True)


@hopper
@each_tile(None, 16, 4, w_span=128, most_rows=64)
def test_zero_points_in_each_low_tile(tile, force, target):
    """Up to 32 rows, it is the sums that get the scales."""
    for runs in (WHOLE_TILES, Runs(23)):
        force(tile, runs)
        check(target, "zeros_128", linear, tile.rows - 1, 401, fitted("zeros_128", DEPTH))


@hopper
@each_tile(4, 16, 4, w_span=32)
def test_int4_experts_in_each_tile(tile, force, target):
    for runs, tokens in itertools.product((WHOLE_TILES, Runs(37)), (1, 2, 2 * tile.rows + 3)):
        force(tile, runs)
        check(target, "int4", fused_moe, tokens, 4, 2, 544, 352, hot=0.2)


@hopper
@each_tile(None, 16, 16)
def test_floats_in_each_tile(tile, sizes, target):
    for rows in sizes:
        check_linear(target, rows, 400, DEPTH)


@hopper
@each_tile(None, 8, 8)
def test_fp8_in_each_tile(tile, sizes, target):
    for rows in sizes:
        check_linear(target, rows, 400, DEPTH, "xw", "row", "row")


@hopper
@each_tile(None, 8, 8, fast_accum=True)
def test_fast_accum_is_exact_while_sums_fit_the_accumulator(tile, sizes, target):
    for rows in sizes:
        x, weight = (torch.randint(-1, 2, (height, DEPTH), device=target.device).float() for height in (rows, 400))
        x_scale, w_scale = (torch.randint(1, 9, (height, 1), device=target.device).float() for height in (rows, 400))
        actual = target(
            linear, x.to(FP8), weight.to(FP8), x_scale=x_scale, w_scale=w_scale, fast_accum=True,
            out=target.nan(rows, 400, dtype=torch.float32)
        )
        assert torch.equal(actual, (x * x_scale) @ (weight * w_scale).T)


@hopper
@each_tile(4, 8, 8, 128, 128)
def test_blockwise_groups_in_each_tile(tile, force, target):
    for runs in (WHOLE_TILES, Runs(37)):
        force(tile, runs)
        check_grouped(target, [0, *edges(tile)], 400, DEPTH, "xw", **BLOCKWISE, margin=2)


@hopper
def test_stream_k_never_takes_an_earlier_launchs_sums(target):
    """Launches follow each other closely, in one workspace on each of two streams."""
    weight, xs = weight_like(target.randn(2048, 4096), "int4_128"), target.randn(8, 24, 4096)
    expected = torch.stack([target(linear, x, weight) for x in xs])
    assert_close(expected, xs.double() @ real(weight).T)
    results, streams = target.nan(2, 50, *expected.shape), [torch.cuda.Stream(), torch.cuda.Stream()]
    torch.cuda.synchronize()
    for lap, at, side in itertools.product(range(50), range(8), range(2)):
        with torch.cuda.stream(streams[side]):
            target(linear, xs[at], weight, out=results[side, lap, at])
    torch.cuda.synchronize()
    assert torch.equal(results, expected.expand_as(results))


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
