"""Inputs for `graph_attention`, and its comparison with float64."""

import torch

from tests.ops.harness import assert_close
from warploom.ops.sparse_attention.call import DOT, GAT, GATV2
from warploom.ops.sparse_attention.graph import graph_attention

SCORES = {"dot": DOT, "gat": GAT, "gatv2": GATV2}


def inputs(t, score, edges, heads=2, dim=8, edge_dim=0, loops=False, **options):
    """With `edge_dim`, GAT gets a bias. Parameters and features are float32, as under autocast."""
    (rows, columns), wide = edges.shape, torch.promote_types(t.dtype, torch.float32)
    loops = min(edges.shape) * loops
    kwargs = {"q": t.randn(rows, heads, dim), "k": t.randn(columns, heads, dim), "v": None, "loops": loops}
    if score == DOT:
        kwargs["v"] = t.randn(columns, heads, dim)
    for name in {DOT: (), GAT: ("att", "q_att"), GATV2: ("att",)}[score]:
        kwargs[name] = t.randn(1, heads, dim, dtype=wide) * dim**-0.5
    count = edges.index.shape[1] + loops
    if edge_dim and score == GAT:
        kwargs["bias"] = t.randn(count, heads)
    elif edge_dim:
        kwargs["edge_attr"] = t.randn(count, edge_dim, dtype=wide)
        kwargs["edge_weight"] = t.randn(heads * dim, edge_dim, dtype=wide) * edge_dim**-0.5
    return kwargs | {"score": score, "scale": 0.2, **options}


def step(t, graph, kwargs, upstream=None):
    """The results, and the gradient of each tensor. The upstream gradients and dropout are the same each time."""
    leaves = {name: x.detach().requires_grad_() for name, x in kwargs.items() if torch.is_tensor(x)}
    torch.manual_seed(1)
    out, weights = t(graph_attention, edges=graph, **kwargs | leaves)
    results = {"out": out} | ({"weights": weights[0] * weights[1]} if weights else {})
    upstreams = [torch.arange(x.numel()).view(x.shape).sin().bfloat16().to(x) for x in results.values()]
    upstreams[0] = upstreams[0] if upstream is None else upstream.to(out)
    gradients = torch.autograd.grad([*results.values()], [*leaves.values()], upstreams)
    return {name: x.detach() for name, x in results.items()} | dict(zip(leaves, gradients, strict=True))


def assert_matches_float64(t, graph, kwargs, upstream=None):
    """The reference runs on the same device after the same seed, so it drops the same edges."""
    wide = {name: x.double() if torch.is_tensor(x) else x for name, x in kwargs.items()}
    with torch.random.fork_rng([]):
        expected, actual = step(t._replace(backend="reference"), graph, wide,
                                upstream), step(t, graph, kwargs, upstream)
    for name, result in actual.items():
        assert result.dtype == kwargs.get(name, result).dtype, name
        assert_close(result if name == "weights" else result.to(t.dtype), expected[name])
    return actual
