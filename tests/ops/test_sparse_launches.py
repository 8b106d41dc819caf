"""What `sparse_attention` promises of graphs, streams, torch.compile and memory."""

import functools
import warnings

import pytest
import torch

import warploom
from tests.ops import sparse_cases
from tests.ops.harness import Target, assert_same, traced
from tests.ops.sparse_cases import inputs, step, train, upstream_for, with_hubs
from warploom.runtime.graph import Graph

GPU = Target("portable", "cuda", torch.bfloat16)


@pytest.fixture
def target(device):
    return GPU if device == "cuda" else Target("cpu", "cpu", torch.bfloat16)


@pytest.fixture(params=[2**21, 0], ids=["at_once", "on_first_use"])
def early_and_late_layouts(request, monkeypatch):
    monkeypatch.setattr("warploom.ops.sparse_attention.triton.tuning.ALL_AT_ONCE", request.param)


def problem(t, nodes=70, dropout=0.0):
    """A new mask with cut windows on both sides, the other arguments, and a gradient."""
    edges = with_hubs(nodes, nodes + 9, 4 * nodes, 1100)
    kwargs = inputs(t, edges, 2, 24, 40, bias=t.dtype, dropout=dropout)
    return edges.mask(t), kwargs, upstream_for(t, kwargs)


def test_one_trace_trains_on_any_graph(target):
    def layer(mask, **kwargs):
        return warploom.sparse_attention(mask=mask, **kwargs)

    compiled = traced(layer, target.device)
    for nodes, stance in ((70, "default"), (33, "fail_on_recompile"), (90, "fail_on_recompile")):
        mask, kwargs, upstream = problem(target, nodes)
        kwargs = {name: kwargs[name].clone() for name in sparse_cases.TRAINED}
        with torch.compiler.set_stance(stance):
            actual = train(functools.partial(compiled, mask), kwargs, upstream)
        assert_same(actual, step(target, mask, kwargs, upstream))


@pytest.mark.parametrize("trained", [False, True])
def test_traces_with_dropout_and_one_tensor_as_all_three(target, trained):
    mask = with_hubs(20, 20, 50, 9).mask(target)

    def layer(x):
        return warploom.sparse_attention(x, x, x, mask, dropout=0.2)

    torch.compiler.reset()
    x, results = target.randn(20, 32).requires_grad_(trained), []
    for function in (torch.compile(layer, fullgraph=True, backend="aot_eager"), layer):
        torch.manual_seed(1)
        results.append(function(x))
    assert_same(*results)


def test_a_graph_follows_values_that_change_in_place(target):
    mask, kwargs, _ = problem(target)
    graph = Graph(lambda: warploom.sparse_attention(mask=mask, **kwargs), mask.device)
    for name in ("k", "edge_bias"):
        kwargs[name].normal_()
        assert_same(graph.replay(), warploom.sparse_attention(mask=mask, **kwargs))


def test_every_run_gives_the_same_bits(target):
    """On a GPU each new mask may place its scratch differently."""
    edges = with_hubs(300, 300, 20_000, 2000)
    kwargs = inputs(target, edges, 2, 24, 40, bias=target.dtype, dropout=0.2)
    upstream = upstream_for(target, kwargs)
    first, *others = (step(target, edges.mask(target), kwargs, upstream) for _ in range(4))
    for other in others:
        assert_same(other, first)


@pytest.mark.gpu
@pytest.mark.usefixtures("early_and_late_layouts")
def test_known_kernels_run_on_new_masks_and_tensors():
    for nodes in (70, 16, 33, 400):
        edges = with_hubs(nodes, 79, 4 * nodes, 3 * nodes)
        kwargs = inputs(GPU, edges, 2, 24, 40, bias=GPU.dtype, dropout=0.2)
        sparse_cases.assert_matches_float64(GPU, edges, kwargs)


@pytest.mark.gpu
@pytest.mark.usefixtures("early_and_late_layouts")
def test_a_mask_in_steady_use_gets_plans_of_its_own(replays, monkeypatch):
    """The two masks have the same sizes."""
    monkeypatch.setattr("warploom.ops.sparse_attention.passes.CALLS_BEFORE_PLANS", 0)
    graphs = [with_hubs(70, 79, 280, 1100) for _ in range(2)]
    masks = [edges.mask(GPU) for edges in graphs]
    for _ in range(5):
        for edges, mask in zip(graphs, masks, strict=True):
            kwargs = inputs(GPU, edges, 2, 24, 40, bias=GPU.dtype, dropout=0.2)
            upstream = upstream_for(GPU, kwargs)
            assert_same(step(GPU, mask, kwargs, upstream), step(GPU, edges.mask(GPU), kwargs, upstream))
    assert (len(replays), len(set(replays))) == (8, 4)


@pytest.mark.gpu
@pytest.mark.usefixtures("early_and_late_layouts")
def test_a_mask_s_first_training_step_can_be_captured():
    step(GPU, *problem(GPU))  # Compiles.
    (mask, kwargs, upstream), graph = problem(GPU), torch.cuda.CUDAGraph()
    call = functools.partial(warploom.sparse_attention, mask=mask)
    with torch.cuda.graph(graph):
        replayed = train(call, kwargs, upstream)
    for _ in range(2):  # The first eager step comes before anything captured has run.
        kwargs["q"].normal_()
        expected = train(call, kwargs, upstream)
        graph.replay()
        assert_same(replayed, expected)


@pytest.mark.gpu
def test_replays_drop_other_edges():
    mask, kwargs, _ = problem(GPU, dropout=0.5)
    graph = Graph(lambda: warploom.sparse_attention(mask=mask, **kwargs), mask.device)
    assert not torch.equal(graph.replay().clone(), graph.replay())


@pytest.mark.gpu
@pytest.mark.usefixtures("early_and_late_layouts")
def test_runs_on_the_current_stream_and_waits_for_a_layout_from_another():
    edges = with_hubs(70, 79, 280, 1100)
    kwargs = inputs(GPU, edges, 2, 24, 40, bias=GPU.dtype)
    upstream, mask, late = upstream_for(GPU, kwargs), edges.mask(GPU), GPU.nan(70, 2, 24)
    expected = step(GPU, edges.mask(GPU), kwargs, upstream)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A launch on any other stream would overtake the copy.
        first = step(GPU, mask, kwargs | {"q": late.copy_(kwargs["q"])}, upstream)
    second = step(GPU, mask, kwargs, upstream)
    torch.cuda.synchronize()
    assert_same([first, second], [expected, expected])


@pytest.mark.gpu
@pytest.mark.usefixtures("early_and_late_layouts")
def test_making_a_mask_waits_once_and_no_call_waits():
    edges = with_hubs(70, 79, 280, 1100)
    edges = edges._replace(index=edges.index.cuda())
    kwargs = inputs(GPU, edges, 2, 24, 40, bias=GPU.dtype, dropout=0.1)
    upstream = upstream_for(GPU, kwargs)
    try:
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mask = edges.mask(GPU)
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(3):
            expected = step(GPU, mask, kwargs, upstream)
        unawaited = warploom.SparseMask.from_edge_index(edges.index, edges.shape[::-1], wait=False)
        actual = step(GPU, unawaited, kwargs, upstream)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_same(actual, expected)
    assert sum("synchronizing" in str(warning.message) for warning in caught) == 1


@pytest.mark.gpu
def test_new_graphs_compile_nothing(monkeypatch):
    import triton

    compiled, counts = [], []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **k: compiled.append(k["src"]))
    monkeypatch.setattr("warploom.runtime.gpu_kernel.precompiles", True)
    for edges, heads in sparse_cases.graphs_of_all_kinds():
        step(GPU, edges.mask(GPU), inputs(GPU, edges, heads))
        counts.append(len(compiled))
    assert counts[-1] == counts[0]


@pytest.mark.gpu
def test_memory_does_not_grow_with_edges_times_head_dim():
    t, count = GPU._replace(dtype=torch.float16), 30_000_000
    edges = sparse_cases.Edges(torch.randint(50_000, (2, count), device="cuda"), (50_000, 50_000))
    kwargs = inputs(t, edges, None, 128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(t, edges.mask(t), kwargs)
    assert torch.cuda.max_memory_allocated() - before < 96 * count  # A gathered row has 256 bytes.
