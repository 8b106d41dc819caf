"""Square graphs for `benchmarks.sparse` and `benchmarks.graph_layers`: read from `.npz` files, or generated."""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch


class Graph(NamedTuple):
    name: str
    nodes: int
    edge_index: torch.Tensor  # int64, sorted by target.


def add_folder_option(parser):
    """`--graphs`, whose value is a list of files."""
    def files(folder):
        if not (found := sorted(Path(folder).glob("*.npz"))):
            raise argparse.ArgumentTypeError(f"no .npz file in {folder}")
        return found

    parser.add_argument("--graphs", type=files, default=[], help="a folder of SciPy's .npz files")


def add_rows(report, graphs, measure):
    """A row of `measure(graph)` for each, and one of geometric means."""
    rows = []
    for graph in graphs:
        rows.append(measure(graph))
        report.add(f"{graph.name}, {graph.edge_index.shape[1]:,} edges", rows[-1])
    shared = [name for name in rows[0] if all(name in row for row in rows)]
    report.add("geometric mean", {name: statistics.geometric_mean(row[name] for row in rows) for name in shared})


def read(path, device):
    import scipy.sparse

    entries = scipy.sparse.load_npz(path).tocsr().tocoo()
    edge_index = torch.from_numpy(np.stack([entries.col, entries.row])).to(device, torch.int64)
    return Graph(path.stem, max(entries.shape), edge_index)


def power_law(name, nodes, pairs, device, offset=80):
    """Node i is drawn with weight `(i + offset) ** -0.6`. Then the ids are shuffled."""
    weights = (torch.arange(nodes, device=device, dtype=torch.float64) + offset)**-0.6
    draws = torch.rand(2, pairs, device=device, dtype=torch.float64) * weights.sum()
    ranks = torch.searchsorted(weights.cumsum(0)[:-1], draws)
    return _symmetric(name, nodes, torch.randperm(nodes, device=device)[ranks])


def batch(name, count, size, pairs_each, device):
    """`count` random graphs of `size` nodes."""
    ends = torch.randint(size, (2, count, pairs_each), device=device)
    ends += torch.arange(count, device=device)[:, None] * size
    return _symmetric(name, count * size, ends.flatten(1))


def _symmetric(name, nodes, ends):
    keys = torch.cat([ends[0] * nodes + ends[1], ends[1] * nodes + ends[0]]).unique()
    return Graph(name, nodes, torch.stack([keys % nodes, keys // nodes]))


def generated(device):
    """Like citation graphs, social graphs and collections. A CPU gets them 32 times smaller."""
    k = 1024 if device == "cuda" else 32
    return [
        power_law("few_edges", 20 * k, 44 * k, device),
        power_law("hubs", 37 * k, 280 * k, device, offset=0.1),
        batch("molecule_batch", 4 * k, 30, 33, device),
        batch("ego_batch", k, 20, 130, device),
    ]


def large(device):
    """233 thousand nodes and about 115 million edges. A CPU gets a small likeness."""
    nodes, pairs = (233_000, 58_000_000) if device == "cuda" else (2330, 58_000)
    return power_law("large", nodes, pairs, device)
