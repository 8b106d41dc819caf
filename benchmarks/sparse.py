"""`sparse_attention` against the operations of PyG's `TransformerConv`, on one head of 128.

Inputs are float16 on a GPU and float32 on a CPU, and caches are warm. On a GPU, times are those of
kernels in a CUDA graph, except that "eager" ones and the parts `build` and `new_mask` include the
host. "warploom" has a mask `for_reuse`, except in eager `training`, in `new_mask` and on the large graph.
Each part writes a file of its own, whose last row holds geometric means.
"""

import argparse
import copy
import functools
from unittest import mock

import torch
from torch_geometric.utils import scatter, softmax

import warploom
from benchmarks import graphs, timer
from benchmarks.report import Report, check
from warploom import SparseMask, sparse_attention
from warploom.models.graph_transformer import GraphTransformer
from warploom.ops.sparse_attention.passes import CALLS_BEFORE_PLANS
from warploom.ops.sparse_attention.triton import tuning

HEAD_DIM = 128
PYG_MAX_EDGES = 20_000_000  # It holds several tensors of edges x head dim.
TOLERANCE = 0.004
WARM_UPS = CALLS_BEFORE_PLANS + 3  # Of an eager call, so that it has its plan, as in a training loop.


def pyg_attention(q, k, v, edge_index, dropout=0.0):
    sources, targets = edge_index
    scores = (q.index_select(0, targets) * k.index_select(0, sources)).sum(-1) / q.shape[-1]**0.5
    weights = softmax(scores, targets, num_nodes=len(q))
    return scatter(v.index_select(0, sources) * weights[..., None], targets, 0, len(q))


def infer(attention, edges, q, k, v, upstream):
    return [attention(q, k, v, edges)]


def train(attention, edges, q, k, v, upstream):
    leaves = [x.detach().requires_grad_() for x in (q, k, v)]
    out = attention(*leaves, edges)
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream)]


class Problem:
    """A graph, its mask, and inputs."""
    def __init__(self, graph, device):
        self.graph, self.device, self.mask = graph, device, self.new_mask(graph)
        self.dtype = torch.float16 if device == "cuda" else torch.float32
        self.inputs = {name: self.randn(1, HEAD_DIM) for name in ("q", "k", "v", "upstream")}
        self.fits_pyg = self.mask.num_edges <= PYG_MAX_EDGES

    @functools.cached_property
    def reused(self):
        return self.mask.for_reuse() if self.fits_pyg else self.mask

    @staticmethod
    def new_mask(graph):
        return SparseMask.from_edge_index(graph.edge_index, graph.nodes)

    def randn(self, *shape):
        return torch.randn(self.graph.nodes, *shape, device=self.device, dtype=self.dtype)

    def contenders(self, step, **masks):
        """`step` on each mask, checked. PyG is checked in float32: its 16-bit sums are rough."""
        wide = {name: x.float() for name, x in self.inputs.items()}
        with warploom.backend("reference"):
            expected = torch.cat(step(sparse_attention, self.mask, **wide), -1)
        steps = {name: functools.partial(step, sparse_attention, m) for name, m in masks.items()}
        if self.fits_pyg:
            steps["PyG"] = functools.partial(step, pyg_attention, self.graph.edge_index)
        for name, function in steps.items():
            results = torch.cat(function(**(wide if name == "PyG" else self.inputs)), -1)
            check(f"{self.graph.name}: {name}", results, expected, TOLERANCE)
        return steps

    def kernel_times(self, contenders, inputs):
        return _with_speedup(timer.microseconds(contenders, [inputs], self.device))

    def eager_times(self, contenders, inputs, prefix=""):
        calls = {name: functools.partial(f, **inputs) for name, f in contenders.items()}
        for call in [*calls.values()] * WARM_UPS:
            call()
        times = {name: 1e6 * time for name, time in timer.seconds(calls, self.device).items()}
        return {prefix + name: value for name, value in _with_speedup(times).items()}


def _with_speedup(times):
    return times | ({"speedup": times["PyG"] / times["warploom"]} if "PyG" in times else {})


def forward(p):
    return p.kernel_times(p.contenders(infer, warploom=p.reused, **{"plain mask": p.mask}), p.inputs)


def schedules(p):
    """What sorting and cutting windows each gain. The CPU does neither."""
    unsorted = {"LONGEST_FIRST": False}
    uncut = {"PIECE_COLUMNS": 2**31, "MIN_PIECE_COLUMNS": 2**31}
    masks = {"both": p.reused}
    for name, settings in (("cut", unsorted), ("sorted", uncut), ("neither", unsorted | uncut)):
        with mock.patch.multiple(tuning, **settings):
            masks[name] = p.mask.for_reuse()
    contenders = p.contenders(infer, **masks)
    return p.kernel_times({name: contenders[name] for name in masks}, p.inputs)


def build(p):
    """On the CPU this only checks and copies: the first call sorts the edges."""
    sources, targets = p.graph.edge_index
    indptr = torch.searchsorted(targets, torch.arange(p.graph.nodes + 1, device=p.device))
    makers = {
        "from_edge_index": functools.partial(p.new_mask, p.graph),
        "from_csr": functools.partial(SparseMask.from_csr, indptr, sources, p.mask.shape),
    }
    p.contenders(infer, **{name: make() for name, make in makers.items()})
    figures = p.eager_times(makers, {})
    if p.fits_pyg:
        figures["for_reuse"] = 1e6 * timer.seconds({"": p.mask.for_reuse}, p.device, rounds=1)[""]
    return figures


def training(p):
    reused, plain = (p.contenders(train, warploom=mask) for mask in (p.reused, p.mask))
    return p.kernel_times(reused, p.inputs) | p.eager_times(plain, p.inputs, "eager ")


def new_mask(p):
    """Each step gets an edge list of a new length, as with real batches. PyG gets the same ones."""
    checked, count = p.contenders(train, warploom=p.mask), WARM_UPS + timer.ROUNDS + 1
    lists = [p.graph.edge_index[:, step:] for step in range(count)]
    ours, theirs = {wait: iter(lists) for wait in (True, False)}, iter(lists)

    def our_step(wait=True, **inputs):
        mask = SparseMask.from_edge_index(next(ours[wait]), p.graph.nodes, wait=wait)
        return train(sparse_attention, mask, **inputs)

    def their_step(**inputs):
        return train(pyg_attention, next(theirs), **inputs)

    steps = {"warploom": our_step, "PyG": their_step}
    steps = {name: steps[name] for name in checked} | {"no wait": functools.partial(our_step, wait=False)}
    return p.eager_times(steps, p.inputs)


@torch.no_grad()
def transformer(p, width):
    """Inference through ten layers."""
    ours = GraphTransformer(width, width, width=width).to(p.device, p.dtype).eval()
    inputs = {"x": p.randn(width)}
    contenders = {"warploom": functools.partial(ours, mask=p.reused)}
    with warploom.backend("reference"):
        expected = copy.deepcopy(ours).float()(inputs["x"].float(), p.mask)
    check(f"{p.graph.name}: warploom", contenders["warploom"](**inputs), expected, 0.02)
    if p.fits_pyg:
        theirs = GraphTransformer(width, width, width=width, attention=pyg_attention).to(p.device)
        theirs.load_state_dict(ours.state_dict())
        result = theirs.eval()(inputs["x"].float(), p.graph.edge_index)
        check(f"{p.graph.name}: PyG", result, expected, TOLERANCE)
        contenders["PyG"] = functools.partial(theirs.to(p.dtype), mask=p.graph.edge_index)
    return p.kernel_times(contenders, inputs) | p.eager_times(contenders, inputs, "eager ")


PARTS = {part.__name__: part for part in (forward, schedules, build, training, new_mask)}
PARTS |= {f"transformer_{w}": functools.partial(transformer, width=w) for w in (64, 128, 256)}


def main():
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=[*PARTS])
    source = parser.add_mutually_exclusive_group()
    graphs.add_folder_option(source)
    source.add_argument("--large", action="store_true", help="one graph of 115 million edges")
    options = parser.parse_known_args()[0]

    for part in options.parts:
        report = Report(f"sparse_{part}{'_large' * options.large}", __doc__, parents=[parser])
        device = report.device
        chosen = [graphs.large(device)] if options.large else [graphs.read(f, device) for f in options.graphs]
        graphs.add_rows(report, chosen or graphs.generated(device), functools.partial(_measure, part, device))


def _measure(part, device, graph):
    return PARTS[part](Problem(graph, device))


if __name__ == "__main__":
    main()
