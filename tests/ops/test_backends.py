"""Every backend against the float64 reference."""

import pytest
import torch

import warploom
from tests.ops import cases
from tests.ops.harness import assert_close, assert_matches_reference, targets


@targets()
@pytest.mark.parametrize("case", cases.CASES, ids=str)
def test_matches_the_float64_reference(case, target):
    assert_matches_reference(target, case.operator, case.make(target))


@targets(torch.bfloat16)
def test_only_the_given_slots_change(target):
    kwargs = cases.rope_store_kv(target, [3, -1, 7], (2, 1), 64)
    for name in "qkv":
        kwargs[name][1] = torch.nan
    for name in ("k_cache", "v_cache"):
        kwargs[name].zero_()
    target(warploom.rope_store_kv, **kwargs)
    for name in ("k_cache", "v_cache"):
        changed = (kwargs[name] != 0).flatten(2).any(2).flatten().nonzero().flatten()
        assert changed.tolist() == [3, 7]
        assert not kwargs[name].isnan().any()


@targets(torch.bfloat16, torch.float16, backends=("cpu", "portable"))
def test_nan_and_infinity_come_through(target):
    kwargs = cases.linear(target, 7, 40, 64)
    kwargs["x"][1, 3], kwargs["x"][2, 5] = torch.nan, torch.inf
    assert_matches_reference(target, warploom.linear, kwargs)

    kwargs = cases.dense(target, 1, 2, 200, return_lse=False)
    kwargs["q"][0, 1, 2, 3] = torch.nan
    assert_matches_reference(target, warploom.attention, kwargs)


@targets(torch.bfloat16, backends=("cpu", "portable", "hopper"))
def test_a_cache_of_over_two_billion_elements(target):
    page_size, pages = 16, 2**31 // (16 * 2 * 64) + 8
    # On the CPU, only the pages that are touched take memory.
    cache = torch.empty((pages, page_size, 2, 64), dtype=target.dtype, device=target.device)
    kwargs = cases.rope_store_kv(target, range(40), (4, 2), 64)
    writer, results = target._replace(backend=target.backend.replace("hopper", "portable")), []
    for first in (0, pages - 7):
        k_cache, v_cache = cache[:-4], cache[4:]
        kwargs |= {"k_cache": k_cache, "v_cache": v_cache}
        kwargs["slots"] = target.tensor(range(first * page_size, first * page_size + 40))
        q = writer(warploom.rope_store_kv, **kwargs)
        table, length = target.tensor([range(first, first + 3)]), target.tensor([40])
        results.append(target(warploom.paged_attention, q, k_cache, v_cache, table, length))
    assert torch.equal(*results)
    assert_close(cache[-3, 0], kwargs["v"][0])
