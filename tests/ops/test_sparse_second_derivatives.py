"""What `sparse_attention` gives beyond one backward pass: higher orders, forward mode, vmap."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import warploom
from tests.ops.harness import EXACT, Target, assert_close, targets, traced
from tests.ops.sparse_cases import inputs, scattered, step, with_hubs
from warploom.ops.sparse_attention import reference


def leaves(tensors):
    return [x.detach().clone().requires_grad_() for x in tensors]


def penalty_gradients(call, tensors):
    """Of a loss on the gradients. The result's own gradient is a constant."""
    tensors = leaves(tensors)
    gradients = torch.autograd.grad(call(*tensors).sum(), tensors, create_graph=True)
    return torch.autograd.grad(sum(x.square().sum() for x in gradients), tensors)


@pytest.fixture
def pair(device):
    """The operator, the same by dense operations, and their q, k, v and bias in float32."""
    target, edges = Target("", device, torch.float32), with_hubs(5, 5, 9, 3)
    edges.index[1, :5] = torch.arange(5)  # A dense softmax needs an edge in each row.
    columns, rows = index = edges.index.to(device)
    mask = warploom.SparseMask.from_edge_index(index, 5)

    def sparse(q, k, v, bias):
        return warploom.sparse_attention(q, k, v, mask, edge_bias=bias)

    def dense(q, k, v, bias):
        scores = (q[rows] * k[columns]).sum(-1) / 2 + bias
        is_other = rows != torch.arange(5, device=device)[:, None]
        weights = scores.expand(5, -1, -1).masked_fill(is_other[..., None], -torch.inf).softmax(1)
        return (weights[..., None] * v[columns]).sum(1)

    return sparse, dense, tuple(leaves(inputs(target, edges, 2, 4, bias=torch.float32).values()))


@pytest.mark.parametrize(("heads", "dropout"), [(2, 0.4), (None, 0.0)])
def test_derivatives_match_finite_differences(heads, dropout, monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", 8)
    edges = scattered(4, 5, 14)._replace(shape=(5, 5))  # The last row is empty.
    mask, kwargs = edges.mask(EXACT), inputs(EXACT, edges, heads, 3, 2, bias=torch.float64)
    kwargs["edge_bias"][edges.index[1] == 0] = -torch.inf

    def call(q, k, v, edge_bias):
        torch.default_generator.manual_seed(1)
        return warploom.sparse_attention(q, k, v, mask, edge_bias=edge_bias, dropout=dropout)

    tensors = leaves(kwargs.values())
    assert torch.autograd.gradcheck(call, tensors, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, tensors, check_fwd_over_rev=True, fast_mode=True)


@targets(torch.bfloat16, torch.float32, backends=("cpu", "portable"))
def test_gradients_with_a_graph_drop_the_edges_that_the_kernels_dropped(target):
    edges = with_hubs(20, 30, 40, 25)
    mask, kwargs = edges.mask(target), inputs(target, edges, bias=target.dtype)
    upstream, tensors = target.randn(20, 2, 32), leaves(kwargs.values())
    wide = {name: x.double() for name, x in kwargs.items()} | {"dropout": 0.3}
    exact = step(target._replace(backend="reference"), mask, wide, upstream.double())
    torch.manual_seed(1)
    out = target(warploom.sparse_attention, *tensors[:3], mask, edge_bias=tensors[3], dropout=0.3)
    gradients = torch.autograd.grad(out, tensors, upstream, create_graph=True)
    for name, gradient in zip(kwargs, gradients, strict=True):
        assert gradient.requires_grad
        assert_close(gradient.detach(), exact[name])


def shared_inputs(call, q, k, v, bias):
    return penalty_gradients(lambda x: call(x, x, x.sin(), bias.detach()), [q])


def only_the_bias(call, q, k, v, bias):
    return penalty_gradients(lambda x: call(q.detach(), k.detach(), v.detach(), x), [bias])


def checkpointed(call, *tensors):
    return penalty_gradients(lambda *x: checkpoint(call, *x, use_reentrant=False), tensors)


def forward_mode(call, q, k, v, bias):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(call(forward_ad.make_dual(q, k), k, v, bias)).tangent


def a_tangent_on_the_gradient_alone(call, q, k, v, bias):
    out = call(q, k, v, bias)
    with forward_ad.dual_level():
        gradients = torch.autograd.grad(out, [q, k, v, bias], forward_ad.make_dual(q, k))
        return [forward_ad.unpack_dual(x).tangent for x in gradients]


def vmap_over_each(call, *tensors):
    def over(at):
        batch = torch.stack([tensors[at], tensors[at].cos()])
        return torch.vmap(lambda x: call(*tensors[:at], x, *tensors[at + 1:]))(batch)

    return [over(at) for at in range(4)]


USES = {
    "penalty": lambda call, *x: penalty_gradients(call, x),
    "jvp": lambda call, *x: torch.func.jvp(call, x, tuple(each.cos() for each in x)),
    "jacrev": lambda call, *x: torch.func.jacrev(call, (0, 1, 2, 3))(*x),
    "hessian": lambda call, *x: torch.func.hessian(lambda *y: call(*y).sin().sum())(*x),
    "grad": lambda call, *x: torch.func.grad(lambda *y: call(*y).sin().sum(), (0, 1, 2, 3))(*x),
    "vjp": lambda call, *x: torch.func.vjp(call, *x)[1](x[0].cos()),
    "jacrev_of_grad": lambda call, *x: torch.func.jacrev(torch.func.grad(lambda *y: call(*y).sin().sum()), (1, 3))(*x),
    "backward_of_grad": lambda call, *x: torch.autograd.
    grad(torch.func.grad(lambda *y: call(*y).sin().sum())(*x).square().sum(), x),
    "batched": lambda call, *x: torch.autograd.functional.jacobian(call, x, vectorize=True),
    "jit_trace": lambda call, *x: torch.jit.trace(call, x)(*(each.cos() for each in x))
}
USES |= {
    use.__name__: use
    for use in
    (shared_inputs, only_the_bias, checkpointed, forward_mode, a_tangent_on_the_gradient_alone, vmap_over_each)
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit")
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_agrees_with_dense_attention(use, pair):
    sparse, dense, tensors = pair
    expected = use(dense, *leaves(x.double() for x in tensors))
    float32 = {"rtol": 1.3e-6, "atol": 1e-5, "check_dtype": False}  # Torch's own tolerance for it.
    torch.testing.assert_close(use(sparse, *tensors), expected, **float32)


def test_no_edges_have_second_derivatives_of_zero():
    edges = scattered(3, 4, 0)
    mask, tensors = edges.mask(EXACT), inputs(EXACT, edges).values()
    gradients = penalty_gradients(lambda *x: warploom.sparse_attention(*x, mask), tensors)
    assert not any(x.any() for x in gradients)


def test_one_backward_pass_stays_on_the_kernels(pair, monkeypatch):
    sparse, dense, tensors = pair
    monkeypatch.delattr(reference, "softmax")
    actual, expected = (torch.autograd.grad(f(*tensors).sum(), tensors) for f in (sparse, dense))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.func.grad(lambda *x: sparse(*x).sum(), (0, 1, 2, 3))(*tensors), expected)


def test_a_compiled_call_refuses_a_second_backward_pass(pair, device):
    sparse, _, tensors = pair
    with pytest.raises(RuntimeError, match=r"double backward|create_graph"):
        penalty_gradients(traced(sparse, device), tensors)
