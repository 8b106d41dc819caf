"""What every operator promises of graphs, streams and torch.compile."""

import pytest
import torch

import warploom
from tests.ops import cases, lengths
from tests.ops.harness import Target, assert_close
from warploom.runtime.graph import Graph

GPU = Target("portable", "cuda", torch.bfloat16)


@pytest.fixture
def target(device):
    return GPU if device == "cuda" else Target("cpu", "cpu", torch.bfloat16)


def test_a_graph_follows_lengths_that_change_in_place(target):
    kwargs = cases.paged(target, 1, [3000, 3000], return_lse=False)
    kwargs["kv_lens"].fill_(100)
    graph = Graph(lambda: warploom.paged_attention(**kwargs), torch.device(target.device))
    for new in ([3000, 1], [0, 777]):
        kwargs["kv_lens"].copy_(target.tensor(new))
        assert torch.equal(graph.replay(), warploom.paged_attention(**kwargs))


def test_a_graph_follows_offsets_that_change_in_place(target):
    kwargs = cases.packed(target, [100, 100, 100], causal=True)
    graph = Graph(lambda: warploom.attention(**kwargs), torch.device(target.device))
    kwargs["cu_seqlens_q"].copy_(cases.offsets(target, [1, 0, 299]))
    assert torch.equal(graph.replay(), warploom.attention(**kwargs))


@pytest.mark.parametrize(
    "name",
    [
        "embed-wide", "linear-batched", "rms_norm-residual", "silu_mul-ragged",
        "rope_store_kv-norm_first", "attention-causal", "attention-ragged", "paged_attention-mixed",
    ],
)  # fmt: skip
@pytest.mark.parametrize("dynamic", [False, True])
def test_traces_as_one_graph(target, name, dynamic):
    case, outcomes = cases.BY_NAME[name], []
    compiler = "inductor" if target.device == "cuda" else "aot_eager"
    torch.compiler.reset()
    compiled = torch.compile(case.operator, fullgraph=True, dynamic=dynamic, backend=compiler)
    for operator in (case.operator, compiled):
        torch.manual_seed(0)
        kwargs = case.make(target)
        for cache in {"k_cache", "v_cache"} & kwargs.keys():
            kwargs[cache] = kwargs[
                cache
            ].clone()  # torch cannot trace inputs that alias, if dynamic.
        tensors = [value for value in kwargs.values() if isinstance(value, torch.Tensor)]
        outcomes.append((operator(**kwargs), tensors))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


def test_sample_traces_as_one_graph(target):
    def draw(logits, seeds):
        return warploom.sample(logits, temperature=0.8, top_k=9, top_p=0.9, seeds=seeds)

    arguments = (target.randn(5, 99), target.tensor(range(5)))
    compiled = torch.compile(draw, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*arguments), draw(*arguments))


@pytest.mark.gpu
def test_replays_of_a_captured_draw_differ():
    logits = torch.zeros(1, 10_000, device="cuda")
    graph = Graph(lambda: warploom.sample(logits), logits.device)
    assert len({graph.replay().item() for _ in range(100)}) > 90


@pytest.mark.gpu
def test_runs_on_the_current_stream():
    x, weight, source = GPU.nan(8, 256), GPU.randn(256, 256), GPU.randn(8, 256)
    expected = warploom.linear(source, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A launch on any other stream would overtake the copy.
        actual = warploom.linear(x.copy_(source), weight)
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


@pytest.mark.gpu
def test_weights_that_the_kernel_before_writes_are_not_read_early():
    a, b, x, gain = GPU.randn(512, 8192), GPU.randn(512, 8192), GPU.randn(1, 512), GPU.randn(512)
    weight = GPU.nan(512, 512)

    def step():
        warploom.linear(a, b, out=weight)
        return warploom.linear(warploom.rms_norm(x, gain), weight)

    graph = Graph(step, x.device)
    for _ in range(50):
        a.normal_()
        actual = graph.replay()
        assert_close(actual, warploom.rms_norm(x, gain).double() @ weight.double().T)


@pytest.mark.gpu
def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **k: compiled.append(k["src"]))
    assert lengths.count_late_compilations(GPU, lambda: len(compiled)) == 0


@pytest.mark.gpu
def test_no_call_waits_for_the_device():
    calls = [(case.operator, case.make(GPU)) for case in cases.CASES[::4]]
    calls.append((warploom.sample, {"logits": GPU.randn(3, 999), "top_k": 5, "top_p": 0.5}))
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert all(operator(**kwargs) is not None for operator, kwargs in calls)
    finally:
        torch.cuda.set_sync_debug_mode("default")
