"""`sm90_mla`, whose values are a view of its keys, against the reference."""

import itertools

import pytest
import torch

import warploom
from tests.ops.harness import assert_close, targets
from warploom.runtime.checks import FP8

LENGTHS = [0, 1, 31, 32, 33, 700, 0, 129]


def check(target, lengths, heads=16, queries=1, page_size=64, scales=None, sinks=False, **options):
    """`queries` is one count, or one for each request. What no request holds is NaN."""
    width = -(-max(lengths) // page_size)
    pages, kv_lens = len(lengths) * width, target.tensor(lengths)
    table, key = target.tensor(torch.randperm(pages)).view(-1, width), torch.arange(max(lengths), device=target.device)
    used = (table[:, key // page_size] * page_size + key % page_size)[key < kv_lens[:, None]]
    cache, scale = target.nan(pages * page_size, 1, 576), target.nan(pages * page_size, 1).float()
    cache[used], scale[used] = target.randn(len(used), 1, 576), 0.5 + target.randn(len(used), 1).float().abs() / 2
    cache, scale = (x.unflatten(0, (pages, page_size)) for x in (cache.to(FP8) if scales else cache, scale))
    scale, real = {None: (None, 1), "shared": (0.3, 0.3), "token": (scale, scale[..., None])}[scales]
    counts = [queries] * len(lengths) if isinstance(queries, int) else queries
    q, real = target.randn(sum(counts), heads, 576), cache.double() * real
    if counts is queries:
        options["cu_seqlens_q"] = target.tensor([0, *itertools.accumulate(counts)])
    if sinks:
        options["sinks"] = target.randn(heads)

    actual = target(
        warploom.paged_attention, q, cache, cache[..., :512], table, kv_lens, k_scale=scale, v_scale=scale,
        return_lse=True, **options
    )
    with warploom.backend("reference"):
        expected = warploom.paged_attention(
            q.double(), real, real[..., :512], table, kv_lens, return_lse=True, **options
        )
    for result, wanted in zip(actual, expected, strict=True):
        assert_close(result, wanted)


@targets(torch.bfloat16, torch.float16, backends=("hopper",))
@pytest.mark.parametrize(
    "options", [
        {}, {"heads": 128}, {"heads": 20, "queries": 8}, {"heads": 128, "queries": 3}, {"scales": "token", "heads": 96},
        {"scales": "shared", "page_size": 5}, {"queries": [1, 0, 8, 2, 1, 150, 1, 3]}, {
            "queries": [1, 0, 8, 2, 1, 150, 1, 3], "causal": False, "heads": 128
        }, {"window": 70, "queries": 4, "sinks": True, "softcap": 2.0}
    ], ids=str
)
def test_a_batch(target, options):
    check(target, LENGTHS, **options)


@targets(torch.bfloat16, backends=("hopper",))
@pytest.mark.parametrize("scales", [None, "token"])
@pytest.mark.parametrize("lengths", [[20_000], [9000, 3], [5, 0, 200, 65] * 66], ids=["one", "long", "many"])
def test_splits_within_a_request_and_over_many(target, lengths, scales):
    check(target, lengths, scales=scales)
