"""Each Hopper kernel on every kind of request, whichever the routing would have chosen."""

import random

import pytest
import torch

import warploom
from tests.ops.attention_cases import dense_with, expanded, packed_with, paged_with
from tests.ops.harness import Target, assert_matches_reference
from warploom.ops.attention import select
from warploom.runtime import plans

pytestmark = pytest.mark.hopper

HOPPER = Target("hopper", "cuda", torch.bfloat16)
# The arguments of `select.with_decode`.
ROUTES = {"narrow": (8,), "medium": (16,), "tall": (64,), "prefill": None, "both": (16, 8)}
FORMS = {
    "bf16": {"page_size": 64},
    "fp16-64": {"page_size": 48, "head_dim": 64, "half": True},
    "bf16-256": {"page_size": 256, "head_dim": 256, "sinks": torch.float32},
    "fp8": {"page_size": 64, "q": "token", "k": "one", "v": "head", "return_lse": False},
    "fp8-lse": {"page_size": 64, "q": "token", "k": "one", "v": "head"},
    "fp8-64": {
        "page_size": 32,
        "head_dim": 64,
        "q": "one",
        "k": "token",
        "v": "head",
        "return_lse": False,
    },
    "fp8-256": {
        "page_size": 16,
        "head_dim": 256,
        "q": "one",
        "k": "head",
        "v": "token",
        "return_lse": False,
    },
    "fp8-cache-256": {"page_size": 64, "head_dim": 256, "k": "one", "v": "one"},
    "fp8-cache": {"k": "token", "v": "token", "softcap": 2.0, "sinks": torch.float32},
}
EDGES = (0, 1, 2, 63, 64, 65, 127, 128, 129, 256)


@pytest.fixture(params=ROUTES, autouse=True)
def forced_route(request, monkeypatch):
    route = ROUTES[request.param]
    monkeypatch.setattr(
        select, "select", lambda call, *_: select.with_decode(call, *route) if route else select.PREFILL
    )
    monkeypatch.setattr(plans, "_sign", lambda *_: (None, [], []))  # A plan would keep its route.


def draw_request_shapes(seed):
    """Query and key counts, and options. Some requests have more queries than keys."""
    draw = random.Random(seed)

    def lengths(count, most):
        return [draw.choice((draw.choice(EDGES), draw.randint(1, most))) for _ in range(count)]

    count = draw.randint(1, 5)
    causal = draw.random() < 0.8
    options = {
        "heads": draw.choice([(4, 1), (3, 3), (14, 2)]),
        "causal": causal,
        "window": draw.choice([None, None, 1, 100, 300]) if causal else None,
    }
    return [*lengths(count, 300), 3], [*lengths(count, 900), 500], options


@pytest.mark.parametrize("form", FORMS)
def test_paged_batches(form):
    for seed in range(6):
        q_lens, kv_lens, options = draw_request_shapes(seed)
        kwargs = paged_with(HOPPER, q_lens, kv_lens, **FORMS[form], **options)
        assert_matches_reference(HOPPER, warploom.paged_attention, kwargs)


def test_packed_batches():
    for seed in range(6, 12):
        q_lens, kv_lens, options = draw_request_shapes(seed)
        kwargs = packed_with(HOPPER, q_lens, kv_lens, **options)
        assert_matches_reference(HOPPER, warploom.attention, kwargs)


def test_dense_batches():
    for seed in range(12, 18):
        q_lens, kv_lens, options = draw_request_shapes(seed)
        kwargs = dense_with(HOPPER, 2, max(q_lens), max(kv_lens), **options)
        assert_matches_reference(HOPPER, warploom.attention, kwargs)


@pytest.mark.parametrize("forced_route", ["prefill"], indirect=True)
@pytest.mark.parametrize("form", ["paged", "small pages", "packed", "dense"])
def test_keys_of_192_with_values_of_128(form):
    for seed in range(6):
        q_lens, kv_lens, options = draw_request_shapes(seed)
        operator, *layout = {
            "paged": (warploom.paged_attention, paged_with, q_lens, kv_lens),
            "small pages": (warploom.paged_attention, paged_with, q_lens, kv_lens),
            "packed": (warploom.attention, packed_with, q_lens, kv_lens),
            "dense": (warploom.attention, dense_with, 2, max(q_lens), 1500),
        }[form]
        options |= {"paged": {"page_size": 128}, "small pages": {"half": True, "sinks": torch.float32}}.get(form, {})
        assert_matches_reference(HOPPER, operator, expanded(HOPPER, *layout, **options))


def test_more_requests_than_one_scan_and_more_tiles_than_programs():
    draw = random.Random(0)
    q_lens = [draw.choice([0, 1, 1, 4, 9]) for _ in range(600)]
    kv_lens = [draw.randint(0, 150) for _ in q_lens]
    kwargs = paged_with(HOPPER, q_lens, kv_lens, page_size=64)
    assert_matches_reference(HOPPER, warploom.paged_attention, kwargs)


@pytest.mark.parametrize("keys", [130, 400, 1000, 2000, 4000, 8000, 40_000])
def test_any_number_of_splits(keys):
    kwargs = paged_with(HOPPER, [2, 1], [keys, 70], heads=(8, 1), page_size=64)
    assert_matches_reference(HOPPER, warploom.paged_attention, kwargs)


@pytest.mark.parametrize("form", ["bf16", "fp16-64", "fp8", "fp8-cache"])
@pytest.mark.parametrize("rise", [0.5, 30])
def test_scores_that_rise_towards_the_first_key(form, rise):
    """`prefill` meets the first key last, and each lazy rescaling fails, soon or at once."""
    kwargs = paged_with(HOPPER, [150], [2000], **FORMS[form] | {"softcap": None})
    q, keys, pages = kwargs["q"].float(), kwargs["k_cache"].float(), kwargs["page_table"][0, :-1]
    keys[pages, ..., 0] = torch.linspace(400, 0, len(pages), device="cuda")[:, None, None]
    q[..., 0] = rise
    kwargs["q"].copy_(q), kwargs["k_cache"].copy_(keys)
    if form == "fp8":  # Such products are too large for the 13 bits of the FP8 tensor cores' sums.
        kwargs["return_lse"] = True
    assert_matches_reference(HOPPER, warploom.paged_attention, kwargs)


def test_a_request_is_not_touched_by_its_neighbour_s_nan():
    kwargs = packed_with(HOPPER, [70, 90], [100, 90], causal=True)
    clean = HOPPER(warploom.attention, **kwargs)[0]
    kwargs["q"][70:], kwargs["k"][100:], kwargs["v"][100:] = torch.nan, torch.nan, torch.nan
    assert torch.equal(HOPPER(warploom.attention, **kwargs)[0][:70], clean[:70])
