"""The scores, edge features and self-loops of the graph layers, against float64. `test_pyg` holds them to PyG's."""

import pytest
import torch

from tests.ops.graph_cases import SCORES, assert_matches_float64, inputs, step
from tests.ops.harness import EXACT, Target, assert_same, targets
from tests.ops.sparse_cases import Edges, scattered, with_hubs
from warploom import SparseMask
from warploom.ops.sparse_attention.call import DOT, GAT, GATV2
from warploom.ops.sparse_attention.graph import graph_attention

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
KERNELS = ("cpu", "portable")
each_score = pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)


@pytest.fixture(autouse=True)
def _short_pieces(monkeypatch):
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.PIECE_COLUMNS", 40)
    monkeypatch.setattr("warploom.ops.sparse_attention.cpu.UNIT_LENGTH", 20)


def given(t, edges):
    return edges.index.to(t.device)


@each_score
@pytest.mark.parametrize("option", ["loops", "wants_weights"])
def test_the_reference_matches_finite_differences(score, option):
    edges = scattered(4, 5, 14)
    kwargs = inputs(EXACT, score, edges, 2, 3, edge_dim=2, dropout=0.3, **{option: True})
    names = [name for name, x in kwargs.items() if torch.is_tensor(x)]

    def call(*tensors):
        torch.default_generator.manual_seed(1)
        out, weights = graph_attention(edges=edges.index, **kwargs | dict(zip(names, tensors, strict=True)))
        return (out, weights[0]) if weights else out

    leaves = [kwargs[name].requires_grad_() for name in names]
    assert torch.autograd.gradcheck(call, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, leaves, fast_mode=True)


@each_score
@targets(FP32, backends=KERNELS)
def test_hubs_with_self_loops_features_and_dropout(target, score, monkeypatch):
    """One score's edges are sorted at once, as a large graph's are, and the others' in several chunks."""
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.MOST_RUNS", 999 * (score != GAT))
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.CHUNK_BITS", 5)
    edges = with_hubs(21, 18, 30, 50)
    kwargs = inputs(target, score, edges, edge_dim=19, loops=True, dropout=0.3)
    assert_matches_float64(target, given(target, edges), kwargs)


@each_score
@pytest.mark.parametrize(("heads", "dim", "most_runs"), [(3, 40, 999), (2, 5, 0), (1, 130, 999)])
@targets(FP32, backends=("portable",))
def test_the_row_wise_schedule(target, score, heads, dim, most_runs, monkeypatch):
    """Heads fill programs unevenly, a hub is laid out in several steps, and both ways of sorting run."""
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.MOST_RUNS", most_runs)
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.COMPACT_EDGES", 64)
    edges, options = with_hubs(21, 18, 40, 70), {"loops": True} if most_runs else {"wants_weights": True}
    kwargs = inputs(target, score, edges, heads, dim, edge_dim=int(score == GAT), dropout=0.3, **options)
    assert_matches_float64(target, given(target, edges), kwargs)


@pytest.mark.parametrize(("score", "dtype"), [(DOT, FP16), (GAT, BF16), (GATV2, FP16)])
@targets(FP32, backends=KERNELS)
def test_the_weights_and_their_gradient_on_a_mask_in_16_bits(target, score, dtype):
    t, edges = target._replace(dtype=dtype), with_hubs(13, 19, 20, 45)
    assert_matches_float64(t, edges.mask(t), inputs(t, score, edges, 1, 24, wants_weights=True))


@each_score
@pytest.mark.parametrize(("heads", "dim"), [(35, 3), (3, 250)])
def test_more_heads_than_the_cpu_takes_at_once(score, heads, dim):
    t, edges = Target("cpu", "cpu", FP32), with_hubs(9, 12, 20, 45)
    assert_matches_float64(t, edges.index, inputs(t, score, edges, heads, dim, edge_dim=3, loops=True, dropout=0.2))


@targets(FP32, backends=KERNELS)
@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (3, 3)])
def test_no_edges_give_zeros(target, rows, columns):
    edges = scattered(rows, columns, 0)
    for result in step(target, given(target, edges), inputs(target, GATV2, edges, edge_dim=2, dropout=0.3)).values():
        assert not result.any()


@targets(FP32, backends=KERNELS)
@pytest.mark.parametrize("score", [GAT, GATV2])
def test_a_nan_reaches_only_its_neighbours(target, score):
    """One lies in a self-loop that is left out."""
    edges = Edges(torch.tensor([[0, 1, 2, 3, 3, 5], [1, 2, 2, 4, 0, 4]]), (7, 6))
    kwargs = inputs(target, score, edges, edge_dim=2, loops=True, dropout=0.3)
    kwargs["k"][1, 0, 2] = kwargs["bias" if score == GAT else "edge_attr"][2] = torch.nan
    results = assert_matches_float64(target, given(target, edges), kwargs)
    assert results["out"].isnan().any(2).nonzero().tolist() == [[1, 0], [2, 0]]


@pytest.mark.gpu
@each_score
@pytest.mark.parametrize("edge_dim", [0, 19])
def test_a_large_graph_never_waits_and_gives_the_same_bits(score, edge_dim, no_waiting, monkeypatch):
    monkeypatch.undo()
    t, edges = Target("portable", "cuda", FP32), with_hubs(3001, 2500, 60_000, 5000)
    graph, kwargs = given(t, edges), inputs(t, score, edges, edge_dim=edge_dim, loops=True, dropout=0.3)
    if score == GAT:  # Only the difference of LeakyReLU's slopes reaches q. A small one drowns in float32's rounding.
        kwargs["scale"] = -1.0
    first = assert_matches_float64(t, graph, kwargs)
    assert_same(step(t, graph, kwargs), first)
    kwargs["q"].requires_grad_()
    with no_waiting():
        graph_attention(edges=graph, **kwargs)[0].sum().backward()


def test_an_index_out_of_range_fails_the_kernels_assertion(monkeypatch):
    """On a GPU it would end the process's use of the device."""
    if torch.cuda.is_available():
        pytest.skip("needs Triton's interpreter")
    t, edges = Target("portable", "cpu", FP32), Edges(torch.tensor([[0, 2**32], [1, 1]]), (2, 2))
    with pytest.raises(Exception, match="edge_index: an index is out of range"):
        t(SparseMask.from_edge_index, edges.index, 2, wait=False)
    monkeypatch.setattr("warploom.runtime.operator._should_check_values", lambda _: False)  # As on a GPU.
    with pytest.raises(Exception, match="edge_index: an index is out of range"):
        step(t, edges.index, inputs(t, GAT, edges))
