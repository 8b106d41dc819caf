"""Trains a graph transformer to find communities: python examples/train_graph.py [DEVICE]

A node's own features say little about its community. Most of its neighbours share it.
"""

import sys

import torch

from warploom import SparseMask
from warploom.models.graph_transformer import GraphTransformer

NODES, COMMUNITIES, EDGES = 1200, 4, 24_000
device = sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

labels = torch.arange(NODES) % COMMUNITIES
sources, targets = torch.randint(NODES, (2, EDGES))
is_inside = torch.rand(EDGES) < 0.8
sources = torch.where(is_inside, sources - labels[sources] + labels[targets], sources)
x = torch.eye(COMMUNITIES)[labels] + torch.randn(NODES, COMMUNITIES)
mask = SparseMask.from_edge_index(torch.stack([sources, targets]), NODES).to(device)
x, labels, known = x.to(device), labels.to(device), NODES // 2

model = GraphTransformer(COMMUNITIES, COMMUNITIES, width=64, layers=2, heads=2, dropout=0.1)
optimizer = torch.optim.Adam(model.to(device).parameters(), lr=3e-3)
for step in range(30):
    loss = torch.nn.functional.cross_entropy(model(x, mask)[:known], labels[:known])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

with torch.no_grad():
    for name, scores in (("features alone", x), ("model", model.eval()(x, mask))):
        accuracy = (scores.argmax(1) == labels)[known:].float().mean()
        print(f"accuracy on the other nodes, {name}: {accuracy:.3f}")
