"""The row-wise operators that only a model's layers call."""

import pytest
import torch

from tests.ops.harness import assert_close, targets
from warploom.ops.rowwise import activation_mul, post_norm, scale_by_expert


@targets(torch.bfloat16)
@pytest.mark.parametrize(("has_next", "factor"), [(False, None), (True, None), (True, 0.3)])
def test_a_norm_of_a_result_is_added_to_the_stream(target, has_next, factor):
    x, stream = target.randn(3, 340)[:, 7:], target.randn(3, 335)[:, :333]
    weight, next_norm = target.randn(2, 333, dtype=torch.float32)
    expected = (stream + torch.rms_norm(x.double(), (333,), weight.double(), 0.1)) * (factor or 1)
    scale = factor and target.tensor([factor], torch.float32)
    out = target(
        post_norm, x, weight, 0.1, residual=stream, next_norm=next_norm if has_next else None, next_eps=0.5, scale=scale
    )
    assert_close(stream, expected)
    assert_close(out,
                 torch.rms_norm(stream.double(), (333,), next_norm.double(), 0.5) if has_next else expected)


@targets(torch.bfloat16)
def test_a_sigmoid_gate(target):
    gate, x = 5 * target.randn(3, 1200)[:, :1100], target.randn(3, 1110)[:, 10:]
    assert_close(target(activation_mul, gate, x, "sigmoid"), gate.double().sigmoid() * x)


@targets(torch.float32)
def test_routing_weights_get_their_experts_scales(target):
    weights, ids, scales = target.randn(150, 7), target.tensor(torch.randint(9, (150, 7))), target.randn(9)
    expected = weights * scales[ids]
    target(scale_by_expert, weights, ids, scales)
    assert torch.equal(weights, expected)
