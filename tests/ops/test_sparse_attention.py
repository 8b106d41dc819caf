"""`sparse_attention` and its gradients against float64."""

import random

import pytest
import torch

import warploom
from tests.ops.harness import EXACT, Target, assert_close, assert_same, targets
from tests.ops.sparse_cases import (
    Edges,
    assert_matches_float64,
    inputs,
    scattered,
    step,
    train,
    upstream_for,
    with_hubs,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KERNELS = ("cpu", "portable")


@pytest.fixture
def short_pieces(target, monkeypatch):
    """Small graphs then have cut windows and hubs, which keeps the interpreter's time down."""
    if target.backend == "portable":
        monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.PIECE_COLUMNS", 40)
    monkeypatch.setattr("warploom.ops.sparse_attention.cpu.UNIT_LENGTH", 20)


@pytest.fixture
def late_layouts(target, monkeypatch):
    """As for a large mask, the transpose and the numbering wait for their first use."""
    if target.backend == "portable":
        monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.ALL_AT_ONCE", 0)


def test_the_reference_is_dense_attention_with_repeats_counted():
    edges = with_hubs(9, 11, 30, 15)
    kwargs = inputs(EXACT, edges, head_dim=5, value_dim=3, bias=torch.float64, scale=0.7)

    def dense(q, k, v, edge_bias, scale):
        counts = q.new_zeros(9, 11, 2).index_put((*edges.index.flip(0),), edge_bias.exp(), True)
        weights = counts * (torch.einsum("ihd,jhd->ijh", q, k) * scale).exp()
        return torch.einsum("ijh,jhd->ihd", weights / weights.sum(1, True).clamp(min=1e-99), v)

    upstream = upstream_for(EXACT, kwargs)
    actual = step(EXACT, edges.mask(EXACT), kwargs, upstream)
    torch.testing.assert_close(actual, train(dense, kwargs, upstream))


def test_the_reference_s_gradients_hold_under_dropout():
    edges = scattered(4, 5, 14)
    mask, kwargs = edges.mask(EXACT), inputs(EXACT, edges, head_dim=3, bias=torch.float64)

    def call(q, k, v, edge_bias):
        torch.default_generator.manual_seed(1)
        return warploom.sparse_attention(q, k, v, mask, edge_bias=edge_bias, dropout=0.4)

    assert torch.autograd.gradcheck(call, [x.clone().requires_grad_() for x in kwargs.values()])


@targets()
@pytest.mark.usefixtures("short_pieces")
def test_hubs_repeats_and_empty_rows(target):
    edges = with_hubs(37, 50, 60, 70)
    assert_matches_float64(target, edges, inputs(target, edges), gradients=False)
    assert_matches_float64(target, edges, inputs(target, edges, heads=None))


@targets(BF16, backends=KERNELS)
@pytest.mark.usefixtures("short_pieces")
def test_a_mask_made_without_waiting_gives_the_same(target):
    edges = with_hubs(20, 30, 30, 50)
    kwargs = inputs(target, edges, None)
    mask = target(warploom.SparseMask.from_edge_index, edges.index.to(target.device), (30, 20), wait=False)
    assert_same(*(target(warploom.sparse_attention, mask=each, **kwargs) for each in (mask, edges.mask(target))))


@targets(BF16, FP32)
@pytest.mark.usefixtures("short_pieces")
def test_bias_and_dropout(target):
    edges = with_hubs(37, 50, 60, 70)
    kwargs = inputs(target, edges, 2, 24, 40, bias=target.dtype, dropout=0.3, scale=-0.3)
    assert_matches_float64(target, edges, kwargs)


@targets(BF16, backends=KERNELS)
@pytest.mark.usefixtures("short_pieces")
@pytest.mark.parametrize("seed", range(8))
def test_random_masks(target, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    rows, columns = (draw.choice([2, 15, 16, 17, 33, 47]) for _ in range(2))
    edges = with_hubs(rows, columns, draw.randrange(100), draw.choice([8, 31, 32, 33, 81]))
    options = {"bias": BF16, "dropout": draw.choice([0.1, 0.5])}
    kwargs = inputs(target, edges, draw.choice([1, 1, 2]), 24, 40, **options)
    assert_matches_float64(target, edges, kwargs)


@targets(FP16, backends=KERNELS)
@pytest.mark.parametrize(("head_dim", "value_dim"), [(1, 7), (256, 256)])
def test_the_narrowest_and_widest_heads(target, head_dim, value_dim):
    edges = scattered(13, 9, 60)
    assert_matches_float64(target, edges, inputs(target, edges, 1, head_dim, value_dim))


@targets(BF16)
@pytest.mark.parametrize(("rows", "columns"), [(0, 0), (0, 3), (3, 0), (3, 3)])
def test_no_edges_give_zeros(target, rows, columns):
    edges = scattered(rows, columns, 0)
    for result in step(target, edges.mask(target), inputs(target, edges)).values():
        assert not result.any()


@targets(FP16, backends=KERNELS)
@pytest.mark.usefixtures("late_layouts")
def test_over_1024_nodes_with_rows_of_over_32_edges(target):
    rows = torch.tensor([0, 500, 1024, 1025, 1040]).repeat_interleave(45)
    edges = Edges(torch.stack([torch.randint(1041, rows.shape), rows]), (1041, 1041))
    assert_matches_float64(target, edges, inputs(target, edges, None), gradients=False)


@targets(FP32)
def test_scores_of_zero_and_far_below_it(target):
    edges = scattered(19, 21, 80)
    mask, kwargs = edges.mask(target), inputs(target, edges, None)
    counts = torch.zeros(19, 21).index_put((*edges.index.flip(0),), torch.ones(()), True).double()
    means = counts @ kwargs["v"].cpu().double() / counts.sum(1, keepdim=True).clamp(min=1)
    kwargs["q"].zero_()
    assert_close(target(warploom.sparse_attention, mask=mask, **kwargs), means)
    for drop in (20, 200):
        kwargs["q"][:, 0], kwargs["k"][:, 0] = -drop, 1
        assert_close(target(warploom.sparse_attention, mask=mask, **kwargs, scale=1), means)


@targets(BF16)
def test_what_no_edge_uses_is_not_read(target):
    """The inputs end in the middle of a window, and NaN lies around them and in idle nodes."""
    index = torch.randint(1, 18, (2, 60))
    edges, kwargs = Edges(index, (19, 19)), {}
    for name in ("q", "k", "v", "upstream"):
        kwargs[name] = target.nan(51, 32)[16:35]
        kwargs[name][1:18] = target.randn(17, 32)
    upstream = kwargs.pop("upstream")
    for result in assert_matches_float64(target, edges, kwargs, upstream=upstream).values():
        assert not result[[0, 18]].any()


@targets(BF16, backends=KERNELS)
def test_the_order_of_the_edges_does_not_matter(target):
    edges = scattered(19, 21, 80)
    kwargs, order = inputs(target, edges, 1, 24, 40, bias=BF16), edges.index[0].argsort()
    given = assert_matches_float64(target, edges, kwargs, gradients=False)["out"]
    kwargs["edge_bias"] = kwargs["edge_bias"][order]
    mask = edges._replace(index=edges.index[:, order]).mask(target)
    assert_close(target(warploom.sparse_attention, mask=mask, **kwargs), given)


@targets(BF16)
@pytest.mark.usefixtures("short_pieces", "late_layouts")
def test_a_bias_of_minus_infinity_removes_an_edge(target):
    edges = with_hubs(14, 15, 60, 50)
    kwargs = inputs(target, edges, None, 24, 40, bias=FP32)
    kwargs["edge_bias"][(edges.index[1] == 13) | (edges.index[0] < 8)] = -torch.inf
    results = assert_matches_float64(target, edges, kwargs)
    assert not results["out"][13].any()
    assert all(result.isfinite().all() for result in results.values())


@targets(FP16, backends=KERNELS)
@pytest.mark.parametrize(("size", "scale"), [(2.0**-10, 2.0**18), (2.0**10, 0.25)])
def test_score_gradients_outside_float16_s_range(target, size, scale):
    """They are about `size ** 2`. Their products with `scale * q` and `scale * k` are in range."""
    edges = scattered(13, 15, 90)
    kwargs = inputs(target, edges, None, scale=scale)
    for name, factor in (("q", 2**-10), ("k", 2**-10), ("v", size)):
        kwargs[name] *= factor
    assert_matches_float64(target, edges, kwargs, upstream=upstream_for(target, kwargs) * size)


@targets(FP16, backends=KERNELS)
def test_values_with_a_large_mean_do_not_blur_the_gradients(target):
    edges = scattered(13, 15, 90)
    kwargs = inputs(target, edges, None)
    kwargs["v"] += 30
    assert_matches_float64(target, edges, kwargs)


@targets(BF16, backends=("portable",))
def test_a_window_of_more_pieces_than_a_join_takes_at_once(target, monkeypatch):
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.PIECE_COLUMNS", 4)
    edges = Edges(torch.stack([torch.arange(45), torch.randint(3, (45,))]), (3, 45))
    assert_matches_float64(target, edges, inputs(target, edges, None, scale=1.0))


def test_dropout_keeps_its_share_of_each_head_s_edges_and_follows_the_generator(device):
    t, nodes = Target("cpu" if device == "cpu" else "portable", device, FP32), 20_000
    edges = Edges(torch.arange(nodes).expand(2, -1), (nodes, nodes))
    ones, mask = torch.ones(nodes, 2, 32, device=device), edges.mask(t)

    def draw(dropout):
        return warploom.sparse_attention(ones, ones, ones, mask, dropout=dropout)[..., 0].cpu()

    torch.manual_seed(3)
    first, second = draw(0.25), draw(0.25)
    torch.testing.assert_close(first[first != 0], torch.full_like(first[first != 0], 4 / 3))
    both = (first[:, 0] * first[:, 1], first[1:, 0] * first[:-1, 0], first * second)
    assert all(abs(x.mean() - 1) < 0.03 for x in (first, *both))  # Five standard deviations.
    torch.manual_seed(3)
    assert torch.equal(draw(0.25), first)
    assert not draw(1.0).any()


def test_autograd_s_usual_moves(device):
    """One tensor as all three, an expanded gradient, a result changed in place, a fixed bias."""
    t = Target("cpu" if device == "cpu" else "portable", device, FP32)
    mask, x, bias, gradients = scattered(9, 9, 40).mask(t), t.randn(9, 32), t.randn(40), []
    for name, dtype in ((t.backend, FP32), ("reference", torch.float64)):
        leaf = x.to(dtype, copy=True).requires_grad_()
        with warploom.backend(name):
            out = warploom.sparse_attention(leaf, leaf, leaf, mask, edge_bias=bias)
        out.add_(1).sum().backward()
        gradients.append(leaf.grad)
    assert_close(*gradients)


@targets(BF16, backends=KERNELS)
def test_inputs_of_over_two_billion_elements(target):
    # On the CPU, only the pages that are touched take memory.
    far = torch.empty((17, 2**27 + 16), dtype=BF16, device=target.device)[:, :96]
    edges = with_hubs(17, 17, 60, 9)
    q, k, v = far.copy_(target.randn(17, 96)).chunk(3, 1)
    assert_matches_float64(target, edges, {"q": q, "k": k, "v": v})


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_dim"), [(FP16, 128), (FP32, 32)])
def test_a_large_graph_with_64_bit_keys_and_long_pieces(dtype, head_dim):
    t, edges = Target("portable", "cuda", dtype), with_hubs(100_003, 90_001, 3_000_000, 200_000)
    kwargs = inputs(t, edges, None, head_dim)
    assert_matches_float64(t, edges, kwargs, gradients=False)
    assert_matches_float64(t, edges, kwargs)


@pytest.mark.gpu
def test_results_of_over_two_billion_elements():
    t, edges, far = Target("portable", "cuda", FP16), with_hubs(40, 40, 200, 600), 2**24
    kwargs = inputs(t, edges, None, 128)
    expected = t(warploom.sparse_attention, mask=edges.mask(t), **kwargs)
    moved = Edges(edges.index + torch.tensor([[0], [far]]), (far + 40, 40))
    kwargs["q"] = torch.cat([kwargs["q"].new_zeros(far, 128), kwargs["q"]])
    assert torch.equal(t(warploom.sparse_attention, mask=moved.mask(t), **kwargs)[far:], expected)


@pytest.mark.parametrize("name", ["q", "k", "v", "upstream"])
@pytest.mark.usefixtures("short_pieces")
@targets(BF16, backends=KERNELS)
def test_a_nan_reaches_only_its_neighbours(target, name):
    edges = with_hubs(20, 50, 40, 60)
    kwargs = inputs(target, edges, heads=1, head_dim=16, bias=BF16)
    upstream = upstream_for(target, kwargs)
    (kwargs | {"upstream": upstream})[name][int(edges.index[int(name in "q upstream"), 0]), 0, 3] = torch.nan
    exact = {key: value.cpu().double() for key, value in kwargs.items()}
    expected = step(EXACT, edges.mask(EXACT), exact, upstream.cpu().double())
    actual = step(target, edges.mask(target), kwargs, upstream)
    for key, result in actual.items():
        assert_same(result.isnan().cpu(), expected[key].isnan())
        assert_close(result, expected[key])
    assert any(0 < result.isnan().sum() < result.numel() / 2 for result in actual.values())
