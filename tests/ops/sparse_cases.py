"""Graphs and inputs for `sparse_attention`, and its comparison with float64."""

from typing import NamedTuple

import torch

import warploom
from tests.ops.harness import assert_close
from warploom import SparseMask

TRAINED = ("q", "k", "v", "edge_bias")


class Edges(NamedTuple):
    index: torch.Tensor  # As in PyG: columns, then rows.
    shape: tuple[int, int]

    def mask(self, target):
        return target(SparseMask.from_edge_index, self.index.to(target.device), self.shape[::-1])


def scattered(rows, columns, count):
    """Edges in no order. Some repeat, and some rows and columns have none."""
    index = torch.stack([torch.randint(max(size, 1), (count,)) for size in (columns, rows)])
    return Edges(index, (rows, columns))


def with_hubs(rows, columns, count, degree):
    """Also the last row and one column with `degree` more edges, shuffled among the others."""
    index = scattered(rows, columns, count + 2 * degree).index
    index[1, :degree], index[0, degree:2 * degree] = rows - 1, columns // 2
    return Edges(index[:, torch.randperm(index.shape[1])], (rows, columns))


def graphs_of_all_kinds():
    """With a head count each. The first has nothing to cut, and the last needs 64-bit keys."""
    return [
        (scattered(5, 7, 9), 2), (scattered(1, 1, 1), 1), (scattered(16, 32, 0), 16), (with_hubs(48, 64, 16, 1024), 3),
        (scattered(70_000, 70_000, 512), 1)
    ]


def inputs(t, edges, heads=2, head_dim=32, value_dim=None, bias=None, **options):
    """k and v are views of one projection. `heads=None` leaves that axis out; `bias` is a dtype."""
    (rows, columns), middle = edges.shape, () if heads is None else (heads,)
    value_dim = value_dim or head_dim
    k, v = t.randn(columns, *middle, head_dim + value_dim).split([head_dim, value_dim], -1)
    kwargs = {"q": t.randn(rows, *middle, head_dim), "k": k, "v": v, **options}
    if bias is not None:
        wider = t.randn(edges.index.shape[1], 2, *middle, dtype=bias)
        kwargs["edge_bias"] = wider[:, 0] if middle else wider[:, 0].contiguous()
    return kwargs


def train(call, kwargs, upstream):
    """The result of `call(**kwargs)`, and the gradient of each tensor among them."""
    leaves = {name: kwargs[name].detach().requires_grad_() for name in TRAINED if name in kwargs}
    out = call(**kwargs | leaves)
    gradients = torch.autograd.grad(out, [*leaves.values()], upstream)
    return {"out": out.detach(), **dict(zip(leaves, gradients, strict=True))}


def upstream_for(t, kwargs):
    return t.randn(*kwargs["q"].shape[:-1], kwargs["v"].shape[-1])


def step(t, mask, kwargs, upstream=None):
    """`train` on a target, with the same dropout each time."""
    def call(**kwargs):
        torch.manual_seed(1)
        return t(warploom.sparse_attention, mask=mask, **kwargs)

    return train(call, kwargs, upstream_for(t, kwargs) if upstream is None else upstream)


def assert_matches_float64(t, edges, kwargs, *, gradients=True, upstream=None):
    """The reference runs on the same device after the same seed, so it drops the same edges."""
    mask = edges.mask(t)
    upstream = upstream_for(t, kwargs) if upstream is None else upstream

    def outcome(target, kwargs, upstream):
        if gradients:
            return step(target, mask, kwargs, upstream)
        torch.manual_seed(1)
        return {"out": target(warploom.sparse_attention, mask=mask, **kwargs)}

    wide = {name: x.double() if name in TRAINED else x for name, x in kwargs.items()}
    with torch.random.fork_rng([]):
        expected = outcome(t._replace(backend="reference"), wide, upstream.double())
        actual = outcome(t, kwargs, upstream)
    for name, result in actual.items():
        assert result.dtype == kwargs.get(name, kwargs["q"]).dtype, name
        assert_close(result, expected[name])
    return actual
