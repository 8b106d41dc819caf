"""`paged_attention(share_prefixes=True)`: the same result, with each shared page read once."""

import itertools

import pytest
import torch

import warploom
from tests.ops import attention_cases
from tests.ops.harness import Target, assert_close, assert_matches_reference, assert_same, in_float64, targets, traced
from warploom.ops.attention import SharedPrefixes
from warploom.ops.attention.call import prefix_tables
from warploom.runtime.graph import Graph

GPU = ("portable", "hopper")
# A request's path through a tree of prefixes, as names with their lengths, and then its own keys.
NESTED = [
    ({"a": 256, "b": 320}, 5), ({}, 300), ({"c": 384}, 70), ({"a": 256, "d": 256}, 64), ({"a": 256, "b": 320}, 130),
    ({}, 0), ({"c": 384}, 9), ({"a": 256}, 17), ({"a": 256, "d": 256}, 8)
]


def sharing(t, q_lens, requests, heads=(4, 1), page_size=64, **options):
    lengths = [sum(path.values()) + own for path, own in requests]
    kwargs = attention_cases.with_options(attention_cases.paged
                                          )(t, q_lens, lengths, heads, page_size=page_size, **options)
    share(kwargs["page_table"], requests, page_size)
    return kwargs | {"share_prefixes": True}


def share(table, requests, page_size):
    firsts = {}
    for row, (path, _) in zip(table, requests, strict=True):
        bounds = [0, *itertools.accumulate(length // page_size for length in path.values())]
        for name, start, end in zip(path, bounds, bounds[1:], strict=False):
            row[start:end] = firsts.setdefault(name, row[start:end].clone())


def first_own_keys(target, kwargs):
    """By the plan that the call makes."""
    prefixes = SharedPrefixes()
    target(warploom.paged_attention, **kwargs | {"share_prefixes": prefixes})
    (plan,) = prefixes._plans.values()
    return plan.split(prefix_tables(len(kwargs["kv_lens"]), kwargs["q"].shape[:-2].numel()))[1].tolist()


@targets(torch.bfloat16, backends=("cpu", *GPU))
def test_nested_groups_in_any_order_among_requests_that_share_nothing(target):
    assert_matches_reference(target, warploom.paged_attention, sharing(target, 1, NESTED, sinks=torch.float32))


@targets(torch.bfloat16, backends=GPU)
def test_only_pages_that_all_queries_see_are_shared(target):
    requests = [({"a": 320}, 3), ({"a": 320}, 2), ({"a": 320}, 40), ({"b": 64, "c": 256}, 9), ({"b": 64}, 500)]
    kwargs = sharing(target, [3, 3, 30, 1, 2, 1], [*requests, requests[3]], max_seqlen_q=3, softcap=5.0)
    assert_matches_reference(target, warploom.paged_attention, kwargs)
    assert first_own_keys(target, kwargs) == [256, 256, 0, 320, 0, 320]


@targets(torch.bfloat16, backends=GPU)
def test_chunks_share_with_decodes_and_leave_their_own_earlier_pages_to_the_cascade(target):
    requests = [({"a": 256}, 300), ({"a": 256}, 370), ({}, 290), ({"a": 256}, 330), ({"a": 256}, 100)]
    kwargs = sharing(target, [1, 45, 20, 5, 37], requests, sinks=torch.float32)
    assert_matches_reference(target, warploom.paged_attention, kwargs)
    assert first_own_keys(target, kwargs) == [256, 576, 256, 256, 256]


@targets(torch.bfloat16, backends=GPU)
def test_blocks_and_splits_over_small_pages_of_fp8(target):
    requests = [({"a": 272, **({"b": 400} if at % 3 else {})}, 2 + at) for at in range(6)]
    kwargs = sharing(target, 2, requests, (14, 1), 16, k="token", v="head", head_dim=64)
    assert_matches_reference(target, warploom.paged_attention, kwargs)


MORE = {
    "200 in a group": (1, [({"a": 2048}, 1 + at) for at in range(200)], {"heads": (32, 8)}),
    "pairs": (1, [({at % 150: 512}, 1 + at) for at in range(300)], {"heads": (8, 2), "page_size": 16}),
    "deeper than the runs": (4, [(dict.fromkeys(range(at), 256), 4) for at in range(7)] * 2, {"heads": (16, 2)}),
    "fp8": (1, NESTED, {"k": "token", "v": "token"}),
    "fp8 queries": (1, NESTED, {"q": "token", "k": "head", "v": "number"}),
    "float16": (1, NESTED, {"half": True, "head_dim": 256, "page_size": 32}),
    "narrow heads": (2, NESTED, {"half": True, "head_dim": 64, "heads": (14, 2), "page_size": 16, "softcap": 5.0}),
    "pages of 48": (1, [({"a": 336, at % 2: 288}, 7 * at) for at in range(40)], {"heads": (8, 2), "page_size": 48}),
    "nothing shared": (1, [({}, 300 + at) for at in range(70)], {}),
    "beside a prompt": ([1, 200, 70, 1, 1, 0, 1, 1, 1], NESTED, {"heads": (8, 2), "max_seqlen_q": 300}),
    "an agent's turns": ([1] * 27 + [229], [({"a": 4096}, 900 + 37 * at) for at in range(28)], {"heads": (32, 8)}),
    "chunks of every length": (
        [1, 520, 2, 17, 0, 300, 8, 70, 3], [(p, n + 600) for p, n in NESTED], {"heads": (14, 2)}
    ),
    "chunks over fp8": (
        [1, 130, 2, 17, 0, 128, 8, 70, 3], [(p, n + 400) for p, n in NESTED], {"k": "head", "v": "head"}
    ),
    "even chunks": (100, [({"a": 512}, 100), ({}, 900), ({"a": 512}, 700)], {"heads": (16, 4)}),
    "a chunk alone": (200, [({}, 5000)], {"heads": (16, 4)}),
    "beside a long prompt": ([1, 1100, 8, 9], [({"a": 512}, 1200)] * 4, {"heads": (8, 2)}),
    "8,192 queries": (8, [({at % 3: 256}, 8 + at % 50) for at in range(1024)], {"heads": (2, 1), "head_dim": 64}),
    "a window": (1, NESTED, {"window": 400}),
    "not causal": (2, NESTED, {"causal": False, "return_lse": False}),
}


@pytest.mark.gpu
@targets(torch.bfloat16, backends=GPU)
@pytest.mark.parametrize("name", MORE)
def test_more_shapes(name, target):
    q_lens, requests, options = MORE[name]
    assert_matches_reference(target, warploom.paged_attention, sharing(target, q_lens, requests, **options))


@pytest.mark.gpu
@targets(torch.bfloat16, backends=GPU)
def test_a_graph_follows_groups_that_change(target):
    kwargs = sharing(target, 1, [({}, 700)] * len(NESTED), return_lse=False)
    graph = Graph(lambda: target(warploom.paged_attention, **kwargs), torch.device("cuda"))
    alone = kwargs["page_table"].clone()
    for requests in (NESTED, NESTED[::-1], [({}, 0)] * len(NESTED)):
        share(kwargs["page_table"].copy_(alone), requests, 64)
        with warploom.backend("reference"):
            expected = warploom.paged_attention(**in_float64(kwargs))
        assert_close(graph.replay(), expected)


def test_it_traces(device):
    kwargs = sharing(Target("", device, torch.bfloat16), 1, NESTED)
    assert_same(traced(warploom.paged_attention, device)(**kwargs), warploom.paged_attention(**kwargs))
