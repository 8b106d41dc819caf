"""The graph transformer against torch's own encoder layers under a dense mask."""

import pytest
import torch
from torch import nn

from warploom import InputError, SparseMask
from warploom.models.graph_transformer import GraphTransformer

NAMES = {
    "qkv.": "self_attn.in_proj_", "output.": "self_attn.out_proj.", "up.": "linear1.", "down.": "linear2.",
    "attention_norm.": "norm1.", "feed_forward_norm.": "norm2."
}


def as_encoder_layer(layer):
    dense = nn.TransformerEncoderLayer(64, 2, 128, dropout=0.0)
    own = layer.state_dict()
    kinds = ("weight", "bias")
    dense.load_state_dict({new + k: own[old + k] for old, new in NAMES.items() for k in kinds})
    return dense.double()


def test_it_is_an_encoder_whose_attention_follows_the_edges(device):
    model, x = GraphTransformer(5, 3, width=64, heads=2, dropout=0.5).eval(), torch.randn(21, 5)
    allowed = (torch.rand(21, 21) < 0.2) | torch.eye(21, dtype=torch.bool)
    expected = model.embed(x).double()
    for layer in model.layers:
        expected = as_encoder_layer(layer)(expected, ~allowed)
    expected = model.readout(expected.float())
    mask = SparseMask.from_edge_index(allowed.T.nonzero().T, 21).to(device)
    torch.testing.assert_close(model.to(device)(x.to(device), mask).cpu(), expected)
    assert len(model.layers) == 10


def test_bad_arguments_are_named():
    with pytest.raises(InputError, match=r"^heads: .*width 64.*got 3"):
        GraphTransformer(5, 3, width=64, heads=3)
    with pytest.raises(InputError, match=r"^layers: .*got 0"):
        GraphTransformer(5, 3, layers=0)
    model = GraphTransformer(5, 3, layers=1)
    mask = SparseMask.from_edge_index(torch.tensor([[0], [1]]), 2)
    with pytest.raises(InputError, match=r"^x: .*\[nodes, 5\], got \[2, 4\]"):
        model(torch.zeros(2, 4), mask)
    with pytest.raises(InputError, match=r"^mask: .*\(3, 3\), got \(2, 2\)"):
        model(torch.zeros(3, 5), mask)
