"""`route` against transformers' routers, and on ties and logits that are not numbers."""

import math

import pytest
import torch
from transformers import AutoConfig, models

import warploom
from tests.ops.harness import Target, assert_close, in_float64, targets
from warploom.runtime.graph import Graph

INF, NAN = math.inf, math.nan
DEEPSEEK = {"n_routed_experts": 24, "n_group": 6, "topk_group": 2, "routed_scaling_factor": 2.5}
GROUPED = {"groups": 6, "top_groups": 2, "scale": 2.5}
SIGMOID = GROUPED | {"scoring": "sigmoid"}
RAW = {"renormalize": False}

# The model type, its router's class, its settings, and the same in `route`'s terms.
ROUTERS = {
    "mixtral": ("mixtral", "MixtralTopKRouter", {"num_local_experts": 24}, {}),
    "granite": ("granitemoe", "GraniteMoeTopKRouter", {"num_local_experts": 24}, {}),
    "qwen3": ("qwen3_moe", "Qwen3MoeTopKRouter", {"num_experts": 24}, RAW),
    "deepseek v2": (
        "deepseek_v2", "DeepseekV2TopkRouter", DEEPSEEK | {"topk_method": "group_limited_greedy"}, GROUPED | RAW
    ),
    "deepseek v3": ("deepseek_v3", "DeepseekV3TopkRouter", DEEPSEEK, SIGMOID),
}


@pytest.mark.parametrize("name", ROUTERS)
@targets(torch.float32)
def test_matches_transformers(target, name):
    family, class_name, settings, options = ROUTERS[name]
    module = getattr(getattr(models, family), f"modeling_{family}")
    config = AutoConfig.for_model(family, hidden_size=128, num_experts_per_tok=5, **settings)
    router = getattr(module, class_name)(config).requires_grad_(False)
    router.weight.normal_(0, 0.1)
    if (bias := getattr(router, "e_score_correction_bias", None)) is not None:
        options = options | {"selection_bias": bias.normal_(-1, 0.3).to(target.device)}
    outputs = router(torch.randn(9, 128))  # Their order differs between versions.
    their_ids, their_weights, logits = sorted(outputs, key=lambda x: (x.is_floating_point(), x.shape[1]))

    ids, weights = target(warploom.route, logits.to(target.device), 5, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    (ids, order), (their_ids, their_order) = ids.sort(), their_ids.sort()
    assert ids.tolist() == their_ids.tolist()
    assert_close(weights.gather(1, order), their_weights.gather(1, their_order))


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "options"), [
        (0, 24, 5, {}), (2, 1, 1, {}), (40, 256, 8, {}),
        (3, 1030, 33, {"groups": 5, "top_groups": 3, "selection_bias": True} | RAW)
    ]
)
@targets(torch.bfloat16, backends=("cpu", "portable"))
def test_matches_the_reference(target, tokens, experts, top_k, options):
    logits = target.nan(tokens, experts + 16)[:, :experts].copy_(target.randn(tokens, experts))
    if "selection_bias" in options:
        options = options | {"selection_bias": target.randn(experts, dtype=torch.float32) / experts}
    with warploom.backend("reference"):
        expected = warploom.route(logits.cpu().double(), top_k, **in_float64(options))
    ids, weights = target(warploom.route, logits, top_k, **options)
    assert torch.equal(ids.cpu(), expected[0])
    assert_close(weights, expected[1])


def rows(target, *changes, rest):
    """24 experts a token, with the logit `rest` where its dict gives no other."""
    return target.tensor([[row.get(at, rest) for at in range(24)] for row in changes], target.dtype)


@targets(torch.float32)
def test_ties_go_to_the_lowest_id(target):
    logits = rows(target, {}, {1: -0.0, 20: 1, 9: 1}, {23: 1, 13: 1, 9: 1}, rest=0.0)
    plain = [[0, 1, 2, 3, 4], [9, 20, 0, 1, 2], [9, 13, 23, 0, 1]]
    assert target(warploom.route, logits, 5)[0].tolist() == plain

    grouped = [[0, 1, 2, 3, 4], [9, 20, 8, 10, 11], [9, 13, 8, 10, 11]]
    assert target(warploom.route, logits, 5, **GROUPED, **RAW)[0].tolist() == grouped
    bias = target.tensor([0] * 24, torch.float32)
    assert target(warploom.route, logits, 5, selection_bias=bias, **SIGMOID)[0].tolist() == grouped


@targets(torch.float32)
def test_two_equal_leaders_both_count_for_their_group(target):
    logits = rows(target, {0: 2, 1: 0, 4: 2, 5: 0, 22: 1, 23: 1}, rest=-9.0)
    bias = target.tensor([0] * 24, torch.float32)
    ids, _ = target(warploom.route, logits, 5, selection_bias=bias, **SIGMOID)
    assert ids.tolist() == [[0, 22, 23, 1, 2]]


@targets(torch.float32)
def test_scores_that_round_alike_are_ranked_by_logit(target):
    ids, weights = target(warploom.route, rows(target, {7: 900, 5: 200, 6: 300}, rest=0.0), 5)
    assert (ids.tolist(), weights.tolist()) == ([[7, 6, 5, 0, 1]], [[1, 0, 0, 0, 0]])


@pytest.mark.parametrize("options", [{}, SIGMOID])
@targets(torch.float32)
def test_a_nan_reaches_the_weights_of_its_token(target, options):
    logits = rows(target, {}, {23: NAN, 2: 5}, dict.fromkeys(range(24), NAN), rest=0.0)
    ids, weights = target(warploom.route, logits, 5, **options)
    assert weights.isnan().tolist() == [[False] * 5, [True] * 5, [True] * 5]
    assert all(len(set(row) & set(range(24))) == 5 for row in ids.tolist())
    _, weights = target(warploom.route, logits[:1], 5, selection_bias=logits[1], **options)
    assert weights.isnan().all()


@targets(torch.float32)
def test_infinite_logits(target):
    logits = rows(target, {}, {21: -5}, {22: INF, 9: INF, 10: 1}, rest=-INF)
    ids, weights = target(warploom.route, logits, 5)
    assert ids.tolist() == [[0, 1, 2, 3, 4], [21, 0, 1, 2, 3], [9, 22, 10, 0, 1]]
    assert_close(weights, torch.tensor([[0] * 5, [1, 0, 0, 0, 0], [0.5, 0.5, 0, 0, 0]]))

    bias = rows(target, {9: INF, 21: 0, 22: 0}, rest=-INF)[0]
    ids, weights = target(warploom.route, logits, 5, selection_bias=bias, **SIGMOID)
    assert ids.tolist() == [[21, 22, 0, 1, 2], [21, 22, 0, 1, 2], [22, 21, 0, 1, 2]]
    assert_close(weights, torch.tensor([[0] * 5, [2.5, 0, 0, 0, 0], [2.5, 0, 0, 0, 0]]))


def test_a_graph_and_a_plan_follow_new_logits(device):
    logits = Target("", device, torch.float32).randn(3, 24)
    graph = Graph(lambda: warploom.route(logits, 5), logits.device)
    for _ in range(3):
        expected = logits.normal_().topk(5).indices.tolist()
        replayed, eager = graph.replay(), warploom.route(logits, 5)
        assert replayed[0].tolist() == eager[0].tolist() == expected
        assert torch.equal(replayed[1], eager[1])


@pytest.mark.parametrize("dynamic", [False, True])
def test_traces_as_one_graph(device, dynamic):
    t = Target("", device, torch.float32)
    logits, options = t.randn(9, 24), SIGMOID | {"selection_bias": t.randn(24)}
    torch.compiler.reset()
    compiled = torch.compile(warploom.route, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    expected = warploom.route(logits, 5, **options)
    torch.testing.assert_close(compiled(logits, 5, **options), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"), [
        ({"logits": torch.zeros(8)}, r"logits: expected shape \[tokens, experts\]"),
        ({"logits": torch.zeros(2, 0)}, "top_k: expected an int from 1 to 0"),
        ({"top_k": 0}, "top_k: expected an int from 1 to 8"),
        ({"top_k": 9}, "top_k: expected an int from 1 to 8"),
        ({"top_k": 2.0}, "top_k: expected an int"),
        ({"scoring": "tanh"}, "scoring: expected 'softmax' or 'sigmoid', got 'tanh'"),
        ({"selection_bias": torch.zeros(7)}, r"selection_bias: expected shape \[8\]"),
        ({"groups": 0}, "groups: expected an int from 1 to 8"),
        ({"groups": 3}, "groups: expected a divisor of the 8 experts"),
        ({"top_groups": 2}, "top_groups: expected an int from 1 to 1"),
        ({"groups": 4, "top_k": 3}, r"top_k: .* to 2 \(the experts in top_groups\)"),
        ({"groups": 8, "top_groups": 4, "selection_bias": torch.zeros(8)}, "groups of one"),
        ({"scale": NAN}, "scale: expected a number"),
        ({"scale": torch.ones(1)}, "scale: expected a number"),
    ]
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(warploom.InputError, match=message):
        warploom.route(**{"logits": torch.zeros(2, 8), "top_k": 2} | changes)
