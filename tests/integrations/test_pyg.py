"""`TransformerConv` against PyG's own layer in float64."""

import pytest
import torch

from tests.ops.sparse_cases import with_hubs
from warploom import InputError, SparseMask
from warploom.integrations import pyg
from warploom.integrations.pyg import TransformerConv

geometric = pytest.importorskip("torch_geometric")

OPTIONS = {
    "plain": {},
    "heads": {"heads": 3, "aggr": "sum"},
    "averaged": {"heads": 2, "concat": False, "bias": False},
    "gated": {"heads": 2, "beta": True},
    "averaged_gated": {"heads": 2, "concat": False, "beta": True},
    "no_root": {"root_weight": False, "beta": True},
    "dropout_at_rest": {"dropout": 0.5},
}


def outcome(layer, features, edge_index, upstream):
    """The result, and the gradients of the features and of each parameter that has one."""
    like = next(layer.parameters())
    features = [x.to(like).detach().requires_grad_() for x in features]
    out = layer(features[0] if len(features) == 1 else tuple(features), edge_index.to(like.device))
    out.backward(upstream[:, : out.shape[1]].to(like))
    leaves = dict(layer.named_parameters()) | dict(enumerate(features))
    gradients = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}
    return {name: x.detach().cpu().float() for name, x in (gradients | {"out": out}).items()}


@pytest.mark.parametrize("in_channels", [7, (7, 5)])
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_has_the_state_results_and_gradients_of_pyg(options, in_channels, device):
    theirs = geometric.nn.TransformerConv(in_channels, 32, **options).eval()
    ours = TransformerConv(in_channels, 32, **options).eval()
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert repr(ours) == repr(theirs)
    features = [torch.randn(40, 7)] + [torch.randn(23, 5)] * (in_channels != 7)
    edge_index = with_hubs(len(features[-1]), 40, 50, 35).index
    arguments = (features, edge_index, torch.randn(len(features[-1]), 96) / 4)
    actual, expected = outcome(ours.to(device), *arguments), outcome(theirs.double(), *arguments)
    torch.testing.assert_close(actual, expected)


def test_sizes_may_come_from_a_call_or_from_a_state_dict():
    x, edge_index = torch.randn(9, 7), torch.randint(9, (2, 20))
    theirs, ours = geometric.nn.TransformerConv(-1, 8), TransformerConv(-1, 8)
    expected = theirs(x, edge_index)
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x, edge_index), expected)
    assert TransformerConv((-1, -1), 8)(x, edge_index).shape == (9, 8)


def test_every_form_of_the_edges_gives_the_same():
    layer, x, edge_index = TransformerConv(7, 8), torch.randn(9, 7), torch.randint(9, (2, 20))
    expected = layer(x, edge_index)
    for edges in (SparseMask.from_edge_index(edge_index, 9), geometric.EdgeIndex(edge_index)):
        assert torch.equal(layer(x, edges), expected)
    with torch.inference_mode():
        assert torch.equal(layer(x, edge_index.clone()), expected)
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x, edge_index.clone()), expected)


def test_dropout_acts_while_training_and_reset_draws_new_weights():
    layer = TransformerConv(7, 8, dropout=0.5)
    x, edge_index = torch.randn(9, 7), torch.randint(9, (2, 20))
    assert not torch.equal(layer(x, edge_index), layer(x, edge_index))
    before = layer.eval()(x, edge_index)
    layer.reset_parameters()
    assert not torch.equal(layer(x, edge_index), before)


def test_a_mask_is_shared_until_its_edges_change_or_go():
    edge_index, known = torch.randint(9, (2, 20)), len(pyg._masks)
    mask = pyg._mask_of(edge_index, (9, 9))
    assert pyg._mask_of(edge_index, (9, 9)) is mask
    edge_index[0, 0] = 3
    assert pyg._mask_of(edge_index, (9, 9)) is not mask
    assert pyg._mask_of(edge_index, (9, 12)).shape == (12, 9)
    del edge_index
    assert len(pyg._masks) <= known


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("edge_dim", 4), ("aggr", "max"), ("flow", "target_to_source"), ("decomposed_layers", 2),
        ("out_channels", 257), ("heads", 0), ("colour", 1),
    ],
)  # fmt: skip
def test_options_that_it_lacks_are_refused_by_name(name, value):
    with pytest.raises(InputError, match=f"^{name}: expected"):
        TransformerConv(**{"in_channels": 7, "out_channels": 8, name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("edge_attr", torch.zeros(1, 8)), ("return_attention_weights", False),
        ("edge_index", torch.eye(2).to_sparse()), ("edge_index", torch.tensor([[0], [2]])),
    ],
)  # fmt: skip
def test_arguments_that_it_lacks_are_refused_by_name(name, value):
    arguments = {"edge_index": torch.tensor([[0], [1]]), name: value}
    with pytest.raises(InputError, match=f"^{name}: expected"):
        TransformerConv(7, 8)(torch.zeros(2, 7), **arguments)
