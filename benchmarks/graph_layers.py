"""A training step of each PyG layer against PyG's own, eager and compiled.

A step is one layer's forward and backward pass in float32, and its time includes the host. All get a plain
`edge_index`, except "with a mask". "speedup" is against the quicker PyG. On a GPU, "MiB" is the peak of a step's own
memory, and "memory share" is ours over the smaller of PyG's. Each layer writes a file of its own, whose last row holds
geometric means.

The steps repeat one graph, as full-graph training does, so on a GPU ours are planned by the time they are timed.
"""

import argparse
import functools

import torch
from torch_geometric import nn as geometric

from benchmarks import graphs, timer
from benchmarks.report import Report, check
from warploom import SparseMask
from warploom.integrations import pyg
from warploom.ops.sparse_attention.passes import CALLS_BEFORE_PLANS

TOLERANCE = 0.01  # Rounding moves a few of LeakyReLU's arguments across 0.
WARM_UPS = {"cpu": 2, "cuda": CALLS_BEFORE_PLANS + 5}


def coarse(x, bits):
    """In place. Projections of such values are exact, so all layers give LeakyReLU the same side of its kink."""
    return x.mul_(2**bits).round_().div_(2**bits)


def step(layer, edges, x, edge_attr, upstream):
    out = layer(x, edges, edge_attr)
    return out, *torch.autograd.grad(out, [x, *layer.parameters()], upstream)


class Compiled:
    """A layer under `torch.compile`: once for all graphs, or for each graph if Inductor fails on dynamic shapes."""
    def __init__(self, layer):
        torch.compiler.reset()
        self.layer, self.parameters, self.is_dynamic = layer, layer.parameters, True
        # In torch 2.11 this analysis fails on GAT's backward pass. The transformer layer is a fifth faster with it.
        options = {"triton.coalesce_tiling_analysis": False} if isinstance(layer, geometric.GATConv) else None
        self.call = torch.compile(layer, dynamic=True, options=options)

    def __call__(self, *args):
        return self.call(*args)

    def prepare(self, *inputs):
        """`inputs` are the other arguments of `step`."""
        if self.is_dynamic:
            try:
                step(self, *inputs)
                return
            except RuntimeError as error:  # The compiler's errors have only private classes.
                print(f"PyG compiled takes static shapes, after {type(error).__name__}")
        torch.compiler.reset()
        self.call, self.is_dynamic = torch.compile(self.layer, dynamic=False), False


def peak_mib(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def race(layers, graph, options):
    """`layers` has ours, and then PyG's."""
    device, (ours, *peers) = graph.edge_index.device, layers
    x, upstream = torch.randn(2, graph.nodes, options.heads * options.channels, device=device)
    edge_attr = torch.randn(graph.edge_index.shape[1], options.edge_dim, device=device) if options.edge_dim else None
    inputs = (coarse(x, 6).requires_grad_(), edge_attr, upstream)
    steps = {name: functools.partial(step, layer, graph.edge_index, *inputs) for name, layer in layers.items()}
    if "PyG compiled" in layers:
        layers["PyG compiled"].prepare(graph.edge_index, *inputs)
    mask = SparseMask.from_edge_index(graph.edge_index, graph.nodes)
    steps["with a mask"] = functools.partial(step, layers[ours], mask, *inputs)

    def outcome(name):
        out, x_grad, *others = steps[name]()
        return torch.cat([out, x_grad], 1), torch.cat([each.flatten() for each in others])

    expected = outcome("PyG")
    for name in [*steps] * WARM_UPS[device.type]:
        for actual, wanted in zip(outcome(name), expected, strict=True):
            check(f"{graph.name}: {name}", actual, wanted, TOLERANCE)
    figures = {name: 1e6 * time for name, time in timer.seconds(steps, device.type, options.rounds).items()}
    figures["speedup"] = min(figures[name] for name in peers) / figures[ours]
    if device.type == "cuda":
        figures |= {f"{name} MiB": peak_mib(steps[name]) for name in layers}
        figures["memory share"] = figures[f"{ours} MiB"] / min(figures[f"{name} MiB"] for name in peers)
    return figures


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--layers", nargs="+", choices=pyg.__all__, default=pyg.__all__)
    parser.add_argument("--heads", type=int, default=4)
    parser.add_argument("--channels", type=int, default=32, help="of a head")
    parser.add_argument("--edge-dim", type=int)
    parser.add_argument("--eager", action="store_true", help="leave out compiled PyG, which takes minutes to compile")
    parser.add_argument("--rounds", type=int, default=timer.ROUNDS)
    graphs.add_folder_option(parser)
    options = parser.parse_known_args()[0]

    for name in options.layers:
        report = Report(
            f"{name}{'_edges' * bool(options.edge_dim)}", __doc__, parents=[parser], peers=["torch-geometric"]
        )
        sizes = (options.heads * options.channels, options.channels, options.heads)
        ours, theirs = (getattr(each, name)(*sizes, edge_dim=options.edge_dim) for each in (pyg, geometric))
        for parameter in theirs.parameters():
            coarse(parameter.data, 10)
        ours.load_state_dict(theirs.state_dict())
        layers = {"warploom": ours.to(report.device), "PyG": theirs.to(report.device)}
        if not options.eager:
            layers["PyG compiled"] = Compiled(theirs)
        chosen = [graphs.read(file, report.device) for file in options.graphs] or graphs.generated(report.device)
        graphs.add_rows(report, chosen, functools.partial(race, layers, options=options))


if __name__ == "__main__":
    main()
