"""A repeated GPU call runs from a plan, and must be no different for it."""

import pytest
import torch

import warploom
from tests.ops import attention_cases as cases
from tests.ops.cases import BY_NAME
from tests.ops.harness import Target, assert_matches_reference

pytestmark = pytest.mark.gpu

GPU = Target("any", "cuda", torch.bfloat16)


def assert_as_unplanned(operator, kwargs):
    results = [x.clone() for x in operator(**kwargs)]
    torch.testing.assert_close(results, list(operator.__wrapped__(**kwargs)), rtol=0, atol=0)


@pytest.mark.parametrize("q_lens", [1, [1, 200]], ids=["decode", "mixed"])
@pytest.mark.parametrize("inference", [False, True])
def test_a_plan_runs_on_new_tensors(q_lens, inference, replays):
    with torch.inference_mode(inference):
        calls = [cases.paged_with(GPU, q_lens, [700, 300], page_size=64) for _ in range(5)]
        for kwargs in calls:
            assert_as_unplanned(warploom.paged_attention, kwargs)
    assert len(replays) >= 3


def test_a_plan_fills_and_returns_out(replays):
    for _ in range(4):
        kwargs = cases.dense_with(GPU, 2, 70, 90)
        assert warploom.attention(**kwargs)[0] is kwargs["out"]
        assert not kwargs["out"].isnan().any()
    assert replays


@pytest.mark.parametrize("name", ["linear-batched", "rms_norm-residual", "silu_mul-ragged", "rope_store_kv-norm_first"])
def test_the_other_operators_plans_match_the_reference(name, replays):
    target = GPU._replace(backend="portable")
    for _ in range(4):
        assert_matches_reference(target, BY_NAME[name].operator, BY_NAME[name].make(target))
    assert replays


def test_arguments_that_were_one_tensor_may_become_two():
    kwargs = cases.dense_with(GPU, 2, 70, 90)
    kwargs["k"] = kwargs["v"]
    for _ in range(3):
        warploom.attention(**kwargs)
    assert_as_unplanned(warploom.attention, kwargs | {"k": torch.randn_like(kwargs["v"])})


def test_a_call_that_runs_torch_operators_gets_no_plan(replays):
    for _ in range(4):  # A number is written to the device in each call.
        kwargs = cases.paged_with(GPU, 1, [70], k="number", v="head")
        assert_as_unplanned(warploom.paged_attention, kwargs)
    assert not replays


def test_a_plan_does_not_bypass_the_checks_that_are_switched_on_later(monkeypatch):
    kwargs = cases.paged_with(GPU, 1, [70], page_size=64)
    for _ in range(3):
        warploom.paged_attention(**kwargs)
    monkeypatch.setenv("WARPLOOM_CHECK", "1")
    kwargs["kv_lens"].fill_(10**6)
    with pytest.raises(warploom.InputError, match="kv_lens"):
        warploom.paged_attention(**kwargs)


@torch.inference_mode()
def test_every_call_is_checked_in_inference_mode(monkeypatch):
    monkeypatch.setenv("WARPLOOM_CHECK", "1")
    kwargs = cases.paged_with(GPU, 1, [70], page_size=64)
    for _ in range(3):
        warploom.paged_attention(**kwargs)
    kwargs["kv_lens"].fill_(10**6)
    with pytest.raises(warploom.InputError, match="kv_lens"):
        warploom.paged_attention(**kwargs)


def test_a_plan_runs_on_the_current_stream(replays):
    kwargs = cases.paged_with(GPU, 1, [700, 300], page_size=64)
    queries, expected = kwargs["q"].clone(), [warploom.paged_attention(**kwargs) for _ in range(2)]
    kwargs["q"].fill_(torch.nan)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # A launch on any other stream would overtake the copy.
        kwargs["q"].copy_(queries)
        actual = warploom.paged_attention(**kwargs)
    torch.cuda.synchronize()
    assert torch.equal(actual[0], expected[0][0])
    assert replays
