"""HPC-Ops' fused MoE calls, against float64 formulas of their contract."""

import pytest
import torch
from torch.nn.functional import silu

import warploom
from tests.integrations.products import by_block, fp8, padded_block_scales, uniform
from tests.ops.fp8_cases import to_fp8
from tests.ops.harness import Target, assert_close
from warploom.integrations import hpc

# Rank 1 of 3, with four experts each: its own ids, a repeat, other ranks' ids, and -1.
IDS, RANK, TOTAL = [[4, 7, 5], [6, 6, -1], [3, 8, 11], [0, 4, 9], [7, 5, 6]], 1, 12


@pytest.fixture
def operands(t):
    """Small whole numbers, so that the first product is exact in a GPU's FP8 accumulator."""
    x, gate_up = (to_fp8(torch.randn(s).round()).to(t.device) for s in ((5, 256), (4, 256, 256)))
    return x, gate_up, fp8(t, 4, 256, 128)


def mixture(x, gate_up, down, stored, topk_scale, shared):
    """`stored` gives the activation as the second product sees it."""
    total = torch.zeros(x.shape, dtype=torch.float64) + (0 if shared is None else shared.cpu())
    for token, ids in enumerate(IDS):
        for slot, expert in enumerate(number - 4 * RANK for number in ids):
            if 0 <= expert < 4:
                gate, up = (gate_up[expert] @ x[token]).chunk(2)
                result = down[expert] @ stored(silu(gate) * up)
                total[token] += topk_scale[token, slot].item() * result
    return total


@pytest.mark.parametrize("multiplier", [90.0, -3.0], ids=["saturating", "negative"])
def test_pertensor(t, no_waiting, operands, multiplier):
    scales = uniform(t, 4) / 16, uniform(t, 4) / (12 * multiplier)
    routing, shared, output = (t.tensor(IDS), uniform(t, 5, 3)), t.randn(5, 256), t.nan(5, 256)
    arguments = (*operands, *scales, t.tensor([multiplier], torch.float32), *routing, RANK, TOTAL)
    with no_waiting():
        assert hpc.fuse_moe(*arguments, False, shared, output) is output
        alone = hpc.fuse_moe_pertensor_fp8(*arguments)

    x, *weights = (operand.cpu().double() for operand in operands)
    real = [w * scale.cpu()[:, None, None] for w, scale in zip(weights, scales, strict=True)]
    for result, added in ((output, shared), (alone, None)):
        expected = mixture(x, *real, lambda a: to_fp8(a * multiplier).double(), routing[1], added)
        assert_close(result, expected)


def test_blockwise(t, no_waiting, operands):
    x, gate_up, down = operands
    x_scale, first, second = uniform(t, 5, 2), *(padded_block_scales(t, w) for w in (gate_up, down))
    routing, shared, output = (t.tensor(IDS), uniform(t, 5, 3)), t.randn(5, 256), t.nan(5, 256)
    arguments = (x, x_scale, gate_up, first, down, second, *routing, RANK, TOTAL)
    with no_waiting():
        assert hpc.fuse_moe_blockwise(*arguments, shared, output) is output
        alone = hpc.fuse_moe_blockwise_fp8(*arguments)

    def stored(activation):
        scale = activation.abs().max() / 448
        return to_fp8(activation / scale).double() * scale

    real = by_block(x, x_scale, rows=1), by_block(gate_up, first), by_block(down, second)
    for result, added in ((output, shared), (alone, None)):
        assert_close(result, mixture(*real, stored, routing[1], added))


def test_reduce(t, no_waiting):
    x, scale, shared = t.randn(6, 64), uniform(t, 3, 2), t.randn(3, 64)
    x[[0, 5]] = torch.nan
    positions = t.tensor([[4, 1], [-1, 2], [-1, -1]])
    with no_waiting():
        alone, added = hpc.reduce(x, positions, scale), hpc.reduce(x, positions, scale, shared)
    x, expected = x.double(), torch.zeros_like(shared, dtype=torch.float64)
    expected[0], expected[1] = scale[0, 0] * x[4] + scale[0, 1] * x[1], scale[1, 1] * x[2]
    assert alone.dtype == torch.bfloat16
    assert_close(alone, expected)
    assert_close(added, expected + shared)


def test_reduce_checks_positions_on_the_cpu():
    with pytest.raises(warploom.InputError, match="topk_pos: expected values from -1 to 1, got 2"):
        hpc.reduce(torch.ones(2, 8).bfloat16(), torch.tensor([[2]]), torch.ones(1, 1))


def test_count_and_gather_feeds_a_product_and_reduce(t, no_waiting, operands):
    (x, weight, _), ids = operands, t.tensor(IDS)
    y_scale, topk_scale = uniform(t, 4), uniform(t, 5, 3)
    with no_waiting():
        rows, y, positions, *groups, tiles, cu_tiles, tma, _ = hpc.count_and_gather(x, ids, 4, RANK, 256, 8)
        hpc.group_gemm_pertensor_fp8(rows, weight, *groups, y_scale, 8, y, tma)
        total = hpc.reduce(y, positions, topk_scale)
    assert positions.tolist() == [[0, 7, 2], [4, 5, -1], [-1, -1, -1], [-1, 1, -1], [8, 3, 6]]
    counts = [part.tolist() for part in (*groups, tiles, cu_tiles)]
    assert counts == [[2, 2, 3, 2], [0, 2, 4, 7, 9], [1, 1, 1, 1], [0, 1, 2, 3, 4]]
    real = (weight.double() * y_scale[:, None, None])[ids % 4]
    products = torch.einsum("th,tknh->tkn", x.double(), real)
    assert_close(y[positions[positions >= 0]], products[positions >= 0])
    assert total[2].count_nonzero() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [0, 1])
def test_blockwise_with_many_tokens_and_an_eighth_of_the_experts(rank):
    """Most sorted rows are in no group, and many tiles leave one of their two consumers idle."""
    t = Target("", "cuda", torch.bfloat16)
    x, gate_up = (to_fp8(torch.randn(s).round()).cuda() for s in ((4096, 512), (16, 1024, 512)))
    down, ids = fp8(t, 16, 512, 512), torch.rand(4096, 128).topk(8).indices.int().cuda()
    x_scale, first, second = (2.0**-torch.randint(3, 5, s).cuda() for s in ((4096, 4), (16, 8, 4), (16, 4, 4)))
    weights = uniform(t, 4096, 8)
    operands = x, x_scale, gate_up, first, down, second, ids, weights
    with warploom.backend("reference"):
        expected = hpc.fuse_moe_blockwise(*operands, rank, 128).float()
    error = hpc.fuse_moe_blockwise(*operands, rank, 128) - expected  # Some of 2 million activations lie on FP8's ties.
    assert error.norm() <= torch.finfo(torch.bfloat16).eps * expected.norm()


def test_scales_may_have_axes_of_one(t, operands):
    scales, routing = (uniform(t, 4) / 16, uniform(t, 4), uniform(t, 1)), (t.tensor(IDS), uniform(t, 5, 3), RANK, TOTAL)
    expected = hpc.fuse_moe(*operands, *scales, *routing)
    assert torch.equal(hpc.fuse_moe(*operands, *(scale[:, None] for scale in scales), *routing), expected)
