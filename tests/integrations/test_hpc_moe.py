"""HPC-Ops' fused MoE calls, against float64 formulas of their contract."""

from functools import partial

import pytest
import torch
from torch.nn.functional import silu

import warploom
from tests.integrations.products import by_block, fp8, padded_block_scales, uniform
from tests.ops.fp8_cases import to_fp8
from tests.ops.harness import Target, assert_close, targets
from warploom.integrations import hpc

# Rank 1 of 3, with four experts each: its own ids, a repeat, other ranks' ids, and -1.
IDS, RANK, TOTAL = [[4, 7, 5], [6, 6, -1], [3, 8, 11], [0, 4, 9], [7, 5, 6]], 1, 12


@pytest.fixture
def operands(t):
    """Small whole numbers, so that the first product is exact in a GPU's FP8 accumulator."""
    x, gate_up = (to_fp8(torch.randn(s).round()).to(t.device) for s in ((5, 256), (4, 256, 256)))
    return x, gate_up, fp8(t, 4, 256, 128)


def mixture(x, gate_up, down, stored, topk_scale, shared, ids=IDS):
    """`stored` takes gate and up, which are bfloat16, and gives the activation as the second product sees it."""
    total = torch.zeros(x.shape, dtype=torch.float64) + (0 if shared is None else shared.cpu())
    for expert in range(4):
        tokens, slots = torch.where(torch.as_tensor(ids).cpu() == expert + 4 * RANK)
        gate, up = (x[tokens] @ gate_up[expert].T).bfloat16().double().chunk(2, 1)
        result = (stored(gate, up) @ down[expert].T).bfloat16().double()
        total.index_add_(0, tokens, result * topk_scale.cpu()[tokens, slots, None])
    return total


def by_multiplier(multiplier, use_bf16_mul, gate, up):
    product = silu(gate).bfloat16() * up.bfloat16() if use_bf16_mul else silu(gate) * up
    return to_fp8(product.double() * multiplier).double()


def by_blocks(gate, up):
    blocks = (silu(gate) * up).unflatten(1, (-1, 128))
    scale = blocks.abs().amax(2, keepdim=True) / 448
    return (to_fp8(blocks / (scale + 1e-8)).double() * scale).flatten(1)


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
    for result, added, use_bf16_mul in ((output, shared, False), (alone, None, True)):
        assert_close(result, mixture(x, *real, partial(by_multiplier, multiplier, use_bf16_mul), routing[1], added))


def test_blockwise(t, no_waiting, operands):
    x, gate_up, down = operands
    x_scale, first, second = uniform(t, 5, 2), *(padded_block_scales(t, w) for w in (gate_up, down))
    routing, shared, output = (t.tensor(IDS), uniform(t, 5, 3)), t.randn(5, 256), t.nan(5, 256)
    arguments = (x, x_scale, gate_up, first, down, second, *routing, RANK, TOTAL)
    with no_waiting():
        assert hpc.fuse_moe_blockwise(*arguments, shared, output) is output
        alone = hpc.fuse_moe_blockwise_fp8(*arguments)

    real = by_block(x, x_scale, rows=1), by_block(gate_up, first), by_block(down, second)
    for result, added in ((output, shared), (alone, None)):
        assert_close(result, mixture(*real, by_blocks, routing[1], added))


def powers_of_two(t, *shape):
    return t.tensor(2.0**-torch.randint(0, 3, shape), torch.float32)


def routed(t, tokens):
    """x, both weights and a routing. With scales that are powers of two, gate and up are exact on any device."""
    x, gate_up = (to_fp8(torch.randn(s).round()).to(t.device) for s in ((tokens, 512), (4, 512, 512)))
    ids = torch.rand(tokens, 4).topk(2).indices + 4 * RANK
    return x, gate_up, fp8(t, 4, 512, 256), t.tensor(ids), uniform(t, tokens, 2) / 2


everywhere = targets(torch.bfloat16, backends=("reference", "cpu", "portable", "hopper"))
each_kernel = pytest.mark.parametrize("tokens", [1, 9, 40, pytest.param(700, marks=pytest.mark.gpu)])


@everywhere
@each_kernel
@pytest.mark.parametrize("use_bf16_mul", [False, True])
def test_pertensor_within_hpc_ops_tolerance(target, tokens, use_bf16_mul):
    x, gate_up, down, ids, weights = routed(target, tokens)
    first, second, multiplier = uniform(target, 4) / 16, uniform(target, 4) / 4, uniform(target, 1)
    actual = target(hpc.fuse_moe, x, gate_up, down, first, second, multiplier, ids, weights, RANK, TOTAL, use_bf16_mul)
    real = [w.cpu().double() * scale.cpu()[:, None, None] for w, scale in ((gate_up, first), (down, second))]
    stored = partial(by_multiplier, multiplier.item(), use_bf16_mul)
    expected = mixture(x.cpu().double(), *real, stored, weights, None, ids)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0.08, atol=0.1)


@everywhere
@each_kernel
@pytest.mark.parametrize("size", [1, 2**-10], ids=["plain", "scales_near_epsilon"])
def test_blockwise_within_hpc_ops_tolerance(target, tokens, size):
    x, gate_up, down, ids, weights = routed(target, tokens)
    x_scale, first = powers_of_two(target, tokens, 4) * size / 4, powers_of_two(target, 4, 4, 4)
    second = padded_block_scales(target, down) / (16 * size**2)
    actual = target(hpc.fuse_moe_blockwise, x, x_scale, gate_up, first, down, second, ids, weights, RANK, TOTAL)
    real = by_block(x, x_scale, rows=1), by_block(gate_up, first), by_block(down, second)
    expected = mixture(*real, by_blocks, weights, None, ids)
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0.01, atol=0.01)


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


@pytest.mark.parametrize(("tokens", "top_k"), [(37, 3), (0, 3), (2, 0)])
def test_reduce_on_the_cpu_kernel_takes_views_and_agrees_with_pytorch(tokens, top_k):
    x, shared = (torch.randn(rows, 140).bfloat16()[:, 3:134] for rows in (50, tokens))
    positions, scale = torch.randint(-1, 50, (tokens, 5))[:, :top_k], torch.rand(tokens, 7)[:, :top_k]
    with warploom.backend("reference"):
        expected = hpc.reduce(x, positions, scale, shared)
    torch.testing.assert_close(hpc.reduce(x, positions, scale, shared), expected)
    assert hpc.reduce(x, positions, scale, shared.requires_grad_()).requires_grad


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
