"""HPC-Ops' GEMM calls, against float64 formulas of their contract."""

import pytest
import torch

import warploom
from tests.integrations.products import by_block, fp8, padded_block_scales, uniform
from tests.ops.harness import assert_close
from warploom.integrations import hpc
from warploom.runtime.graph import Graph

# A gap before the first group, an empty group, one that fills its room, and rows after the last.
COUNTS, OFFSETS, ROWS = [49, 0, 64, 3], [2, 64, 64, 128, 192], 200
USED = [row for start, n in zip(OFFSETS, COUNTS, strict=False) for row in range(start, start + n)]
GROUP_OF = torch.arange(4).repeat_interleave(torch.tensor(COUNTS))

TILES = {1: 8, 8: 8, 9: 16, 16: 16, 17: 32, 32: 32, 33: 48, 48: 48, 49: 64, 64: 64, 65: 48}
TILES |= {96: 48, 97: 32, 128: 32, 129: 48, 144: 48, 145: 64, 4096: 64}


def products(x, weight):
    """Of the rows in use, from real values."""
    x, weight = x.cpu().double()[USED], weight.cpu().double()
    return torch.cat([x[group == GROUP_OF] @ weight[group].T for group in range(4)])


def in_tiles(scale, tile, padding):
    """`[M, K / 128]` as HPC-Ops' blockwise product reads it."""
    pieces = []
    for start, count in zip(OFFSETS, COUNTS, strict=False):
        pieces += [scale[start:start + count], scale.new_full((-count % tile, 2), padding)]
    return torch.cat(pieces).T.contiguous()


@pytest.fixture
def operands(t):
    return fp8(t, ROWS, 256), fp8(t, 4, 256, 256), t.tensor(COUNTS), t.tensor(OFFSETS)


def test_pertensor(t, no_waiting, operands):
    scale, output = uniform(t, 4), t.nan(ROWS, 256)
    with no_waiting():
        assert hpc.group_gemm_fp8(*operands, scale, 16, output, None, None) is output
    expected = torch.full((ROWS, 256), torch.nan, dtype=torch.float64)
    expected[USED] = products(*operands[:2]) * scale.cpu()[GROUP_OF, None]
    assert_close(output, expected)


def test_the_example_of_their_readme(t):
    x, weight = fp8(t, 1024, 4096), fp8(t, 8, 64, 4096).repeat(1, 64, 1)
    counts, offsets = t.tensor([8] * 8), t.tensor(range(0, 72, 8))
    y = hpc.group_gemm_pertensor_fp8(x, weight, counts, offsets, t.tensor([1] * 8, torch.float32))
    assert (y.shape, y.dtype) == ((1024, 4096), torch.bfloat16)
    expected = x[:64].double().view(8, 8, -1) @ weight[:, :64].double().mT
    assert_close(y[:64], expected.flatten(0, 1).repeat(1, 64))


@pytest.mark.parametrize("hint", TILES)
@pytest.mark.parametrize("device", ["cpu"])  # On a GPU each hint may compile a schedule.
def test_blockwise_reads_the_padding_that_the_hint_chooses(t, operands, hint):
    x, weight, counts, offsets = operands
    x_scale, w_scale = uniform(t, ROWS, 2), padded_block_scales(t, weight)
    by_hand = in_tiles(x_scale, TILES[hint], torch.nan)
    reformatted = hpc.reformat_x_scale(x_scale, counts, offsets, hint)
    assert torch.equal(reformatted[:, :by_hand.shape[1]], by_hand.nan_to_num(0))
    expected = products(by_block(x, x_scale, rows=1), by_block(weight, w_scale))
    for scale in (by_hand, reformatted):
        result = hpc.group_gemm_blockwise_fp8(*operands, scale, w_scale, hint)
        assert_close(result[USED], expected)


def test_reformat_fills_a_given_output(t):
    x_scale, output = uniform(t, ROWS, 2), t.nan(2, 160, dtype=torch.float32)
    assert hpc.reformat_x_scale(x_scale, t.tensor(COUNTS), t.tensor(OFFSETS), 32, output) is output
    assert torch.equal(output, in_tiles(x_scale, 32, 0))


def test_reformat_has_room_where_padding_outgrows_the_rows(t):
    x_scale = uniform(t, 128, 2)
    result = hpc.reformat_x_scale(x_scale, t.tensor([64, 64]), t.tensor([0, 64, 128]), 80)
    assert torch.equal(result[:, 96:160], x_scale[64:].T)


def test_no_rows(t):
    weight, groups = fp8(t, 4, 256, 256), (t.tensor([0] * 4), t.tensor([0] * 5))
    scales = hpc.reformat_x_scale(uniform(t, 0, 2), *groups, 32), padded_block_scales(t, weight)
    assert hpc.group_gemm_blockwise_fp8(fp8(t, 0, 256), weight, *groups, *scales).shape == (0, 256)


def test_scales_padded_for_a_smaller_hint(t, operands):
    scales = in_tiles(uniform(t, ROWS, 2), 8, 0), padded_block_scales(t, operands[1])
    if t.device == "cpu":
        with pytest.raises(warploom.InputError, match=r"x_scale: expected 131 columns .* got 128"):
            hpc.group_gemm_blockwise_fp8(*operands, *scales, 32)
    else:
        assert hpc.group_gemm_blockwise_fp8(*operands, *scales, 32)[128:131].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_graph_follows_group_sizes_that_change_in_place(t, operands):
    x, weight, counts, offsets = operands
    x_scale, w_scale = uniform(t, ROWS, 2), padded_block_scales(t, weight)

    def step():
        scale = hpc.reformat_x_scale(x_scale, counts, offsets, 32)
        return hpc.group_gemm_blockwise_fp8(*operands, scale, w_scale, 32)

    counts.copy_(t.tensor([1, 0, 5, 60]))
    graph = Graph(step, x.device)
    counts.copy_(t.tensor(COUNTS))
    expected = products(by_block(x, x_scale, rows=1), by_block(weight, w_scale))
    assert_close(graph.replay()[USED], expected)


@pytest.mark.parametrize(
    ("changes", "message"), [
        ({"x_scale": torch.ones(ROWS, 2)}, r"x_scale: expected shape \[2, padded M\]"),
        ({"w_scale": torch.ones(4, 2, 1)}, "w_scale: expected 2 columns or more"),
        ({"num_seq_per_group_avg": -1}, "num_seq_per_group_avg: expected a number"),
    ]
)
@pytest.mark.parametrize("device", ["cpu"])
def test_bad_arguments_are_named(operands, changes, message):
    scales = {"x_scale": torch.ones(2, 256), "w_scale": torch.ones(4, 2, 4)}
    with pytest.raises(warploom.InputError, match=message):
        hpc.group_gemm_blockwise_fp8(*operands, **scales | changes)


@pytest.mark.parametrize("rows", [1, 37])
def test_bf16xfp32_keeps_the_low_half_on_the_cpu(rows):
    x, (high, low) = torch.randn(rows, 136).bfloat16(), torch.randn(2, 51, 136).bfloat16()
    expected = x.double() @ (high.double() + low.double() / 256).T
    torch.testing.assert_close(hpc.gemm_bf16xfp32(x, high, low, 1 / 256, True), expected.float(), rtol=0, atol=1e-4)


def test_bf16xfp32(t, no_waiting):
    x, weight, scale = t.randn(5, 256), t.randn(64, 256, dtype=torch.float32), 1 / 256
    high = weight.bfloat16()
    low = ((weight - high) / scale).bfloat16()
    on_device, flag = t.tensor(scale, torch.float32), hpc.get_gemm_bf16xfp32_workspace(64)
    with no_waiting():
        rounded = hpc.gemm_bf16xfp32(x, high, low, scale)
        wide = hpc.gemm_bf16xfp32(x, high, low, on_device, True, True, flag)
    assert (rounded.dtype, wide.dtype) == (torch.bfloat16, torch.float32)
    for result in (rounded, wide):
        assert_close(result, x.double() @ (high.double() + scale * low.double()).T)
