"""The row-wise operators that only a model's layers call."""

import pytest
import torch

from tests.ops.harness import assert_close, targets
from warploom.ops.rowwise import post_norm, sigmoid_mul


@targets(torch.bfloat16)
@pytest.mark.parametrize("has_next", [False, True])
def test_a_norm_of_a_result_is_added_to_the_stream(target, has_next):
    x, stream = target.randn(3, 340)[:, 7:], target.randn(3, 335)[:, :333]
    weight, next_norm = target.randn(2, 333, dtype=torch.float32)
    expected = stream + torch.rms_norm(x.double(), (333,), weight.double(), 0.1)
    out = target(post_norm, x, weight, 0.1, residual=stream, next_norm=next_norm if has_next else None, next_eps=0.5)
    assert_close(stream, expected)
    assert_close(out,
                 torch.rms_norm(stream.double(), (333,), next_norm.double(), 0.5) if has_next else expected)


@targets(torch.bfloat16)
def test_a_sigmoid_gate(target):
    gate, x = 5 * target.randn(3, 1200)[:, :1100], target.randn(3, 1110)[:, 10:]
    assert_close(target(sigmoid_mul, gate, x), gate.double().sigmoid() * x)
