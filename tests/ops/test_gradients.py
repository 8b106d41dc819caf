"""A gradient that would pass through an operator without a backward pass is refused."""

import pytest
import torch

import warploom
from tests.ops import attention_cases, cases, delta_cases, gemm_cases
from tests.ops.harness import Target, assert_same, traced

refused = lambda: pytest.raises(warploom.InputError, match="has no backward pass")  # noqa: E731

ALL = [*cases.BY_NAME.values(), *attention_cases.BY_NAME.values(), *gemm_cases.BY_NAME.values()]
CALLS = {case.operator.__name__: (case.operator, case.make)
         for case in reversed(ALL)} | {
             "route": (warploom.route, lambda t: {"logits": t.randn(3, 8), "top_k": 2}),
             "gated_delta_rule": (warploom.gated_delta_rule, lambda t: delta_cases.rule(t, [3, 1])),
             "quantize_fp8": (warploom.quantize_fp8, lambda t: {"x": t.randn(3, 8)}),
             "quantize_weight": (
                 warploom.quantize_weight,
                 lambda t: {"weight": t.randn(3, 32), "format": "int4"},
             ),
         }


def test_every_operator_is_here():
    others = {"all_reduce_rms_norm", "backend", "pick_blocks", "sample", "sparse_attention"}
    assert {name for name in warploom.__all__ if name.islower()} - others == set(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_backward_raises_for_each_input(name, device):
    operator, make = CALLS[name]
    kwargs = {k: v for k, v in make(Target("any", device, torch.bfloat16)).items() if k != "out"}
    floats = [k for k, v in kwargs.items() if isinstance(v, torch.Tensor) and v.is_floating_point()]
    for key in floats:
        leaf = kwargs[key].detach().requires_grad_()
        result = operator(**kwargs | {key: leaf})
        last = result if isinstance(result, torch.Tensor) else result[-1]
        with refused():
            torch.autograd.grad(last.float().sum() + leaf.float().sum(), leaf)
    assert floats


def test_a_forward_call_keeps_working(device):
    x, layer = torch.randn(4, 64, device=device), torch.nn.Linear(64, 64, device=device)
    with torch.no_grad():
        expected = warploom.linear(x, layer.weight)
    for _ in range(4):  # On a GPU, the last ones run as a plan.
        result = warploom.linear(x, layer.weight)
        assert_same(result, expected)
        result += 1
        with refused():
            result.sum().backward()
    layer(warploom.linear(x, layer.weight.detach())).sum().backward()
    assert layer.weight.grad is not None


@pytest.mark.parametrize("keyword", ["out", "residual"])
@pytest.mark.parametrize("part", [lambda t: t, lambda t: t[:]], ids=["whole", "view"])
def test_what_is_written_in_place_refuses_too(keyword, part):
    x, buffer = torch.randn(4, 8, requires_grad=True), torch.zeros(4, 8)
    written = part(buffer)
    result = warploom.rms_norm(x, torch.ones(8), **{keyword: written})
    assert (result is written) == (keyword == "out")
    with refused():
        (buffer + x).sum().backward()


def test_tensors_that_torch_would_not_change_in_place():
    x, weight = torch.randn(4, 8, requires_grad=True), torch.ones(8)
    expected, (half, other) = warploom.rms_norm(x, weight), (x.repeat(2, 1) * 1).split(4)
    with torch.inference_mode():
        frozen = torch.empty(4, 8)
    for out in (half, frozen, torch.empty(4, 8, requires_grad=True)):
        result = warploom.rms_norm(x, weight, out=out)
        assert_same(out, expected)
        with refused():
            result.sum().backward()
    assert_same(other * 1, x)


def test_a_reused_output_keeps_no_earlier_history():
    weight, out = torch.ones(8, requires_grad=True), torch.empty(4, 8)
    for _ in range(3):
        warploom.rms_norm(torch.ones(4, 8), weight, out=out)
    assert [node.variable is weight for node, _ in out.grad_fn.next_functions] == [True]


def test_overwriting_what_a_graph_has_saved_is_noticed():
    x, weight = torch.randn(4, 8), torch.ones(8, requires_grad=True)
    loss = (x * weight).sum()
    warploom.rms_norm(torch.ones(4, 8), torch.ones(8), out=x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_compiled_the_forward_pass_runs_and_the_backward_pass_raises(device):
    def block(x, weight, residual):
        normed = warploom.rms_norm(x, weight[0], residual=residual)
        return warploom.linear(normed, weight) + x @ weight

    x, weight = torch.randn(4, 64, device=device), torch.randn(64, 64, device=device)
    residuals = torch.ones_like(x), torch.ones_like(x)
    expected = block(x, weight, residuals[0])
    result = traced(block, device)(x, weight.requires_grad_(), residuals[1])
    torch.testing.assert_close((result, residuals[1]), (expected, residuals[0]))
    with refused():
        result.sum().backward()


def test_forward_mode_is_refused():
    x = torch.ones(2, 8)
    with torch.autograd.forward_ad.dual_level():
        assert_same(warploom.linear(x, x), torch.full((2, 2), 8.0))
        with refused():
            warploom.linear(torch.autograd.forward_ad.make_dual(x, x), x)
