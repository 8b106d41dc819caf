"""The CPU's GEMM for a step that verifies drafts."""

import pytest
import torch

import warploom
from tests.ops.harness import Target, assert_close
from tests.ops.integer_cases import real, weight_like
from warploom.ops.gemm.cpu import skinny
from warploom.runtime import modes


@pytest.mark.parametrize(("dtype", "format"), [("bfloat16", None), ("bfloat16", "int8"), ("float32", "int4")])
def test_it_matches_the_plainest_formula(dtype, format, monkeypatch):
    """With ragged tiles of x and of the weights, one slab and several, and NaN beside x."""
    target, launches, launch = Target("cpu", "cpu", getattr(torch, dtype)), [], skinny.launch
    monkeypatch.setattr(skinny, "launch", lambda *args: launches.append(launch(*args)))
    monkeypatch.setattr(skinny, "_LEAST_WEIGHTS", 0)
    for rows, columns, depth in ((3, 1, 32), (5, 37, 96), (16, 6, 4160), (32, 8, 64)):
        x, bias = target.nan(rows + 1, depth + 2)[:rows, :depth].copy_(target.randn(rows, depth)), target.randn(columns)
        weight = weight_like(target.randn(columns, depth), format) if format else target.randn(columns, depth)
        with modes.setting(modes.verifying, True):
            result = target(warploom.linear, x, weight, bias)
        assert_close(result, x.double() @ (real(weight) if format else weight.double()).T + bias.double())
    assert len(launches) == 4
