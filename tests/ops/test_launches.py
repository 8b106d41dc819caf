"""What every operator promises of graphs, streams and torch.compile."""

import pytest
import torch

import warploom
from tests.ops import attention_cases, cases, fp8_cases, gemm_cases, lengths
from tests.ops.harness import Target, assert_close, traced
from warploom.runtime.graph import Graph

GPU = Target("portable", "cuda", torch.bfloat16)
BY_NAME = cases.BY_NAME | fp8_cases.BY_NAME | gemm_cases.BY_NAME


class Unforced(Target):
    def __call__(self, operator, *args, **kwargs):
        return operator(*args, **kwargs)


@pytest.fixture
def target(device):
    return GPU if device == "cuda" else Target("cpu", "cpu", torch.bfloat16)


def snapshot(results, kwargs):
    """Copies of a call's results and tensor arguments."""
    values = [*(results if isinstance(results, tuple) else [results]), *kwargs.values()]
    return [value.cpu().double() for value in values if isinstance(value, torch.Tensor)]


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


def test_a_graph_follows_groups_that_change_in_place(target):
    kwargs = gemm_cases.grouped_gemm(target, [100, 100, 100], 48, 144)
    graph = Graph(lambda: warploom.grouped_gemm(**kwargs), torch.device(target.device))
    for sizes in ([1, 0, 299], [0, 0, 0], [200, 3, 7]):
        kwargs["offsets"].copy_(cases.offsets(target, sizes))
        kwargs["out"].zero_()
        assert_close(graph.replay(), gemm_cases.exact_grouped_gemm(**kwargs)[0])


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize("fp8", [False, True])
def test_a_graph_follows_routing_that_changes_in_place(target, tokens, fp8):
    kwargs = gemm_cases.fused_moe(target, tokens, 4, 6, 144, 192, fp8, w="block" if fp8 else None)
    kwargs |= {"x": target.randn(tokens, 144), "out": None}
    graph = Graph(lambda: warploom.fused_moe(**kwargs), torch.device(target.device))
    for low, high in ((3, 4), (-1, 0), (-1, 6)):
        kwargs["topk_ids"].random_(low, high), kwargs["x"].normal_()
        assert torch.equal(graph.replay(), warploom.fused_moe(**kwargs))


def test_one_trace_serves_any_number_of_tokens(target):
    """It quantises x inside, adds in place, and works out the default hint."""
    moe = gemm_cases.fused_moe(target, 40, 3, 2, 144, 192, True, w="block")
    weights = {name: moe[name] for name in ("gate_up", "down", "gate_up_scale", "down_scale")}
    weight, offsets = target.randn(1, 144, 144), target.tensor([0, 0])

    def layer(x, topk_ids, topk_weights):
        y = warploom.grouped_gemm(x, weight, offsets)
        routing = {"topk_ids": topk_ids, "topk_weights": topk_weights}
        return warploom.fused_moe(x, **weights, **routing, shared_output=y, out=y)

    compiled = traced(layer, target.device)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile"), (40, "fail_on_recompile")):
        offsets[1] = tokens
        routing = [moe[name][:tokens].clone() for name in ("topk_ids", "topk_weights")]
        x = target.randn(tokens, 144)
        with torch.compiler.set_stance(stance):
            assert torch.equal(compiled(x, *routing), layer(x, *routing))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["linear-router", "grouped_gemm-fp8", "fused_moe-fp8"])
def test_products_run_on_the_current_stream(name):
    case = BY_NAME[name]
    kwargs = case.make(GPU)
    source, expected = kwargs["x"].clone(), case.operator(**kwargs).clone()
    for _ in range(3):  # The last calls run from a plan.
        kwargs["x"].fill_(torch.nan), kwargs["out"].fill_(torch.nan)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # A launch on any other stream would overtake the copy.
            kwargs["x"].copy_(source)
            case.operator(**kwargs)
        torch.cuda.synchronize()
        assert torch.equal(kwargs["out"], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*gemm_cases.BY_NAME, "fused_moe-fp8-of_a_float_x"])
def test_a_product_s_plan_runs_on_new_tensors(name, replays):
    case = BY_NAME[name.removesuffix("-of_a_float_x")]
    calls = [case.make(GPU) for _ in range(4)]
    for kwargs in calls:
        if kwargs["x"].ndim > 2 and kwargs["x_scale"] is not None:  # Else its rows need a copy.
            kwargs["x_scale"] = kwargs["x_scale"].contiguous()
        if case.name != name:
            kwargs |= {"x": GPU.randn(*kwargs["x"].shape), "x_scale": None}
        actual = case.operator(**kwargs).clone()
        assert torch.equal(actual, case.operator.__wrapped__(**kwargs))
    assert len(replays) >= 2


@pytest.mark.parametrize(
    "name", [
        "embed-wide", "linear-batched", "rms_norm-residual", "silu_mul-ragged", "rope_store_kv-norm_first",
        "attention-causal", "attention-ragged", "paged_attention-mixed", "merge_attention-packed",
        "quantize_fp8-tensor", "quantize_fp8-block_given", "rms_norm-fp8", "silu_mul-fp8", "rope_store_kv-fp8_read",
        "rope_store_kv-fp8_written", "linear-fp8", "grouped_gemm-fp8", "fused_moe-shard", "fused_moe-fp8_static"
    ]
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_traces_as_one_graph(target, name, dynamic):
    case, outcomes = BY_NAME[name], []
    compiled = traced(case.operator, target.device, dynamic)
    for operator in (case.operator, compiled):
        torch.manual_seed(0)
        kwargs = case.make(target)
        # If dynamic, torch cannot trace inputs that alias.
        for cache in {"k_cache", "v_cache"} & kwargs.keys():
            kwargs[cache] = kwargs[cache].clone()
        outcomes.append(snapshot(operator(**kwargs), kwargs))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "changed"), [
        ("quantize_fp8-tensor", "x"), ("quantize_fp8-block", "x"), ("silu_mul-fp8", "out_scale"),
        ("rope_store_kv-fp8_read", "k_scale"), ("rope_store_kv-fp8_written", "v"), ("merge_attention-packed", "lse_a"),
        ("linear-fp8_weights_vector", "w_scale"), ("fused_moe-fp8", "x_scale"), ("fused_moe-fp8_static", "act_scale")
    ]
)
def test_a_graph_follows_values_and_scales_that_change_in_place(target, name, changed):
    case = BY_NAME[name]
    kwargs = case.make(target)
    graph = Graph(lambda: case.operator(**kwargs), torch.device(target.device))
    kwargs[changed].mul_(0.3)
    replayed = snapshot(graph.replay(), kwargs)
    eager = snapshot(case.operator(**kwargs), kwargs)
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0, equal_nan=True)


def test_sample_traces_as_one_graph(target):
    def draw(logits, seeds):
        return warploom.sample(logits, temperature=0.8, top_k=9, top_p=0.9, seeds=seeds, offsets=seeds)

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
def test_a_scale_that_the_kernel_before_writes_is_not_read_early():
    x, gate_up = GPU.randn(4096, 128), GPU.randn(3, 128)
    graph = Graph(lambda: warploom.silu_mul(gate_up, out_scale=warploom.quantize_fp8(x)[1]), x.device)
    gate, up = gate_up.double().chunk(2, dim=1)
    for spread in range(1, 50):
        scale = x.normal_(0, spread).abs().max().double() / 448
        fp8_cases.assert_rounds_to(graph.replay(), gate * gate.sigmoid() * up / scale)


@pytest.mark.gpu
@pytest.mark.parametrize("q_lens", [[1] * 4, [70, 1, 1, 1]])
def test_lengths_and_routing_that_the_kernel_before_writes_are_not_read_early(q_lens):
    batch = attention_cases.paged_with(GPU, q_lens, [256] * 4, page_size=64, return_lse=False)
    moe = gemm_cases.fused_moe(GPU, 4, 256, 1, 128, 128) | {"out": None}
    x, router = GPU.randn(4, 8192), GPU.randn(256, 8192)

    def choose():
        return warploom.route(warploom.linear(x, router), 1)[0]

    def attend(ids):
        return warploom.paged_attention(**batch | {"kv_lens": ids[:, 0], "out": None})

    def mix(ids):
        return warploom.fused_moe(**moe | {"topk_ids": ids})

    graph = Graph(lambda: (attend(choose()), mix(choose())), x.device)
    for _ in range(20):
        x.normal_()
        attended, mixed = graph.replay()
        ids = choose()
        torch.cuda.synchronize()
        assert torch.equal(attended, attend(ids))
        assert torch.equal(mixed, mix(ids))


@pytest.mark.gpu
def test_new_lengths_compile_nothing(monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **k: compiled.append(k["src"]))
    monkeypatch.setattr("warploom.runtime.gpu_kernel.precompiles", True)
    assert lengths.count_late_compilations(Unforced(*GPU), lambda: len(compiled)) == 0


@pytest.mark.gpu
def test_no_call_waits_for_the_device(no_waiting):
    calls = [(case.operator, case.make(GPU)) for case in cases.CASES[::4] + fp8_cases.CASES]
    calls += [(case.operator, case.make(GPU)) for case in gemm_cases.CASES]
    calls.append((warploom.merge_attention, cases.merge_attention(GPU, (7,), 3, 128)))
    calls.append((warploom.quantize_fp8, {"x": GPU.randn(3, 128), "scale": 0.5}))
    calls.append((warploom.route, {"logits": GPU.randn(3, 24, dtype=torch.float32), "top_k": 5}))
    calls.append((warploom.sample, {"logits": GPU.randn(3, 999), "top_k": 5, "top_p": 0.5}))
    with no_waiting():
        assert all(operator(**kwargs) is not None for operator, kwargs in calls)
