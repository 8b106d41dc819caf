"""Trains a graph attention network to predict a real graph's links, on Warploom's layers and then on PyG's.

The graph is a square SciPy matrix, as `scipy.sparse.save_npz` writes it. A tenth of its links are hidden. The accuracy
is how often one of those scores above a random pair of nodes. It needs `pip install 'warploom[graphs]'`.
"""

import argparse

import scipy.sparse
import torch
import torch_geometric
from torch.nn.functional import elu, softplus

from warploom.integrations import pyg

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("graph", help="an .npz file")
parser.add_argument("--layer", choices=pyg.__all__, default="GATConv")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
options = parser.parse_args()
try:
    matrix = scipy.sparse.load_npz(options.graph)
except (OSError, ValueError) as error:
    parser.error(f"cannot read a SciPy matrix from {options.graph}: {error}")
if matrix.shape[0] != matrix.shape[1]:
    parser.error(f"expected a square matrix, got shape {matrix.shape}")

torch.manual_seed(0)
nodes, upper = matrix.shape[0], scipy.sparse.triu(matrix + matrix.T, 1)
if upper.nnz < 10:
    parser.error(f"expected at least 10 links, got {upper.nnz}")
links = torch.stack([torch.from_numpy(ends) for ends in (upper.row, upper.col)]).long()
links = links[:, torch.randperm(upper.nnz)].to(options.device)
hidden, known = links[:, :upper.nnz // 10], links[:, upper.nnz // 10:]
edge_index = torch.cat([known, known.flip(0)], 1)


class Network(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.x = torch.nn.Parameter(torch.randn(nodes, 32) / 8)
        self.first, self.second = layer(32, 8, heads=4), layer(32, 32)

    def forward(self, links):
        """By how much each link outscores a random pair."""
        z = self.second(elu(self.first(self.x, edge_index)), edge_index)
        pairs = torch.randint_like(links, nodes)
        return (z[links[0]] * z[links[1]]).sum(1) - (z[pairs[0]] * z[pairs[1]]).sum(1)


for name, layers in (("Warploom", pyg), ("PyG", torch_geometric.nn)):
    torch.manual_seed(1)
    model = Network(getattr(layers, options.layer)).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(options.steps):
        optimizer.zero_grad()
        softplus(-model(known)).mean().backward()
        optimizer.step()
    with torch.no_grad():
        print(f"{name}: accuracy {(model(hidden.repeat(1, 10)) > 0).float().mean():.3f}")
