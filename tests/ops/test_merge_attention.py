"""`merge_attention` against attention over all the keys, and with empty halves."""

import torch

import warploom
from tests.ops import cases
from tests.ops.harness import EXACT, assert_close, targets


@targets(torch.float32)
def test_two_halves_give_attention_over_all_keys(target):
    q, k, v = EXACT.randn(1, 7, 3, 128), EXACT.randn(1, 40, 1, 128), EXACT.randn(1, 40, 1, 128)
    halves = [
        result.to(target.device, target.dtype) for keys in (slice(9), slice(9, None))
        for result in warploom.attention(q, k[:, keys], v[:, keys], return_lse=True)
    ]
    out, lse = target(warploom.merge_attention, *halves)
    expected_out, expected_lse = warploom.attention(q, k, v, return_lse=True)
    assert_close(out, expected_out)
    assert_close(lse, expected_lse)


@targets(torch.bfloat16)
def test_an_empty_half_adds_nothing_whatever_it_holds(target):
    kwargs = cases.merge_attention(target, (3,), 3, 128)
    for half, rows in (("a", [0, 2]), ("b", [1, 2])):
        kwargs[f"out_{half}"][rows], kwargs[f"lse_{half}"][rows] = torch.nan, -torch.inf
    out, lse = target(warploom.merge_attention, **kwargs)
    for row, half in enumerate("ba"):
        assert torch.equal(out[row], kwargs[f"out_{half}"][row])
        assert torch.equal(lse[row], kwargs[f"lse_{half}"][row])
    assert (out[2] == 0).all()
    assert (lse[2] == -torch.inf).all()


@targets(torch.bfloat16)
def test_a_nan_lse_comes_through(target):
    kwargs = cases.merge_attention(target, (4,), 3, 128)
    kwargs["lse_a"][:2], kwargs["lse_b"][2:] = torch.nan, torch.nan
    kwargs["lse_b"][0], kwargs["lse_a"][3] = -torch.inf, -torch.inf
    out, lse = target(warploom.merge_attention, **kwargs)
    assert out.isnan().all()
    assert lse.isnan().all()
