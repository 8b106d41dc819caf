"""PyTorch Geometric's attention layers on the kernels of `sparse_attention`.

Each runs on the kernels where it can, and else on PyG's own path. Its `edge_index` may also be a `SparseMask`. The
kernels' dropout has the same distribution as PyG's, but drops other edges.
"""

from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from warploom.ops.sparse_attention.autograd import is_transformed
from warploom.ops.sparse_attention.call import DOT, GAT, GATV2
from warploom.ops.sparse_attention.functional import hides_kernels
from warploom.ops.sparse_attention.graph import check_shape, graph_attention
from warploom.ops.sparse_attention.mask import SparseMask
from warploom.ops.sparse_attention.projected import Projections, project
from warploom.runtime import backends, compat
from warploom.runtime.checks import INDICES, MAX_HEAD_DIM
from warploom.runtime.errors import InputError

try:
    from torch_geometric import EdgeIndex, utils
    from torch_geometric import nn as geometric
    from torch_geometric.utils.loop import compute_loop_attr
    from torch_geometric.utils.sparse import set_sparse_value
except ModuleNotFoundError as error:
    advice = "install it with `pip install 'warploom[graphs]'`"
    message = f"{__name__} needs {error.name}: {advice}"
    raise ModuleNotFoundError(message, name=error.name) from error

__all__ = ["GATConv", "GATv2Conv", "TransformerConv"]

Nodes = Tensor | tuple[Tensor, Any]  # Features, or those of the sources and of the targets.

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


class _Graph(NamedTuple):
    """A call's edges, as `graph_attention` takes them."""

    edges: Tensor | SparseMask
    attr: Tensor | None  # With rows for the self-loops.
    loops: int
    returned: Any  # The `edge_index` that goes with the attention weights.


class _Fused(geometric.MessagePassing):
    """What the three layers share. It comes before PyG's class among their bases."""

    # To explain, PyG goes back to the methods that a class started with. Those must not be ones that it generated for a
    # base class, which ignore the explainer's edge mask.
    _orig_propagate = geometric.MessagePassing.propagate
    _orig_edge_updater = geometric.MessagePassing.edge_updater

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.propagate = cls._orig_propagate = vars(cls).get("propagate", cls._orig_propagate)
        cls.edge_updater = cls._orig_edge_updater = vars(cls).get("edge_updater", cls._orig_edge_updater)

    def _is_fused(self, base: Any, x: Tensor, edges: object, edge_attr: Tensor | None) -> bool:
        """Whether the kernels can serve a call. `base` is PyG's class."""
        if hides_kernels() or not _has_kernel(x.device, x.dtype) or not self._is_plain(base):
            return False
        if edge_attr is not None and edge_attr.ndim > 2:
            return False
        if not isinstance(edges, Tensor):
            return isinstance(edges, SparseMask)
        if edges.layout != torch.strided:
            return edges.layout in _SPARSE and edges.ndim <= 2 + (self.lin_edge is not None)
        return edges.dtype in INDICES and not compat.is_exporting()

    def _is_plain(self, base: Any) -> bool:
        """Whether this layer only sums PyG's messages, and nothing needs to see one of them."""
        kind, root, lin_edge, aggregation = type(self), geometric.MessagePassing, self.lin_edge, self.aggr_module
        methods = (
            (self.message, base.message), (self.aggregate, base.aggregate), (self.update, base.update),
            (self.edge_update, base.edge_update), (self.propagate, kind.propagate),
            (self.edge_updater, kind.edge_updater), (self._orig_propagate, root.propagate),
            (self._orig_edge_updater, root.edge_updater)
        )
        for own, plain in methods:
            if not (isinstance(own, MethodType) and own.__func__ is plain):
                return False
        hooks = (
            self._propagate_forward_pre_hooks, self._propagate_forward_hooks, self._message_forward_pre_hooks,
            self._message_forward_hooks, self._aggregate_forward_pre_hooks, self._aggregate_forward_hooks,
            self._edge_update_forward_pre_hooks, self._edge_update_forward_hooks
        )
        return (
            not (any(hooks) or self.explain or self.fuse) and type(aggregation) is geometric.SumAggregation
            and not compat.has_forward_hooks(aggregation) and self.flow == "source_to_target"
            and self.out_channels <= MAX_HEAD_DIM and (lin_edge is None or _is_plain_linear(lin_edge))
        )

    def _for_pyg(self, edges: Any, sources: Tensor, targets: Tensor | None) -> Any:
        if not isinstance(edges, SparseMask):
            return edges
        if targets is not None:
            shape = (targets.shape[0], sources.shape[0])
            check_shape(edges, shape if self.flow == "source_to_target" else (shape[1], shape[0]))
        return edges.to_edge_index()

    def _graph(self, edges: Any, attr: Tensor | None, loops: int = 0, wants_weights: bool = False) -> _Graph:
        """With `loops` self-loops in place of those given. The kernels add them, unless the caller gets to see them."""
        is_matrix = isinstance(edges, Tensor) and edges.layout != torch.strided
        if isinstance(edges, SparseMask) and wants_weights:
            edges = edges.to_edge_index()
        if attr is not None and not is_matrix:
            attr = self._checked_features(attr, edges.num_edges if isinstance(edges, SparseMask) else edges.shape[-1])
        if loops and (wants_weights or is_matrix):
            edges, attr = utils.add_self_loops(*utils.remove_self_loops(edges, attr), self.fill_value, loops)
            loops = 0
        returned = edges
        if is_matrix:
            index, values = utils.to_edge_index(edges)
            edges, attr = index.flip(0), values if attr is None and values.ndim > 1 else attr
            attr = attr if attr is None else self._checked_features(attr, edges.shape[1])
        elif isinstance(edges, EdgeIndex):
            edges = edges.as_tensor()
        if loops and attr is not None:
            attr = torch.cat([attr, self._loop_features(edges, attr, loops)])
        return _Graph(edges, attr, loops, returned)

    def _loop_features(self, edges: Tensor | SparseMask, attr: Tensor, loops: int) -> Tensor:
        if not isinstance(self.fill_value, str):
            return compute_loop_attr(edges, attr, loops, False, self.fill_value)
        sources, targets = edges.to_edge_index() if isinstance(edges, SparseMask) else edges.long()
        # Edges that end at no self-loop, or that one replaces, fill a spare row.
        ends = targets.clamp(0, loops).masked_fill(sources == targets, loops)
        return utils.scatter(attr, ends, 0, loops + 1, self.fill_value)[:loops]

    def _checked_features(self, attr: Tensor, count: int) -> Tensor:
        """As `[edges, edge_dim]`. It also gives a lazy `lin_edge` its size."""
        lin_edge, rows = self.lin_edge, attr[:, None] if attr.ndim == 1 else attr
        if lin_edge is None:
            raise InputError("edge_attr: expected None, since the layer was made without edge_dim")
        if _is_lazy(lin_edge):
            lin_edge(rows[:0])
        if rows.shape != (count, lin_edge.weight.shape[1]):
            raise InputError(f"edge_attr: expected shape {[count, lin_edge.weight.shape[1]]}, got {list(attr.shape)}")
        return rows

    def _project(self, x: Nodes, linears: tuple, shift: Tensor | None, wants_weights: bool) -> Projections | None:
        """In one launch, if nothing needs to see the calls of `linears` and the kernels can stand for them."""
        if torch.compiler.is_compiling() or is_transformed() or wants_weights or not isinstance(x, Tensor):
            return None
        weights, biases = [], []
        for lin in linears:
            if type(lin) is not geometric.Linear or "forward" in vars(lin):
                return None
            weights.append(lin.weight)
            if (bias := lin.bias) is not None:
                biases.append(bias)
        if compat.has_any_hooks(*linears) or len(biases) not in (0, len(weights)):
            return None
        return project(x, tuple(weights), tuple(biases), shift, self.heads, self.heads * self.out_channels)

    def _attend(
        self, score: int, q: Tensor, k: Tensor, v: Tensor | None, graph: _Graph, dtype: torch.dtype, is_added_to: bool,
        **options: Any
    ) -> tuple[Tensor, Any]:
        """The heads' results, joined and in `dtype`, and what `graph_attention` gives of the weights."""
        returned = graph.returned
        if isinstance(returned, Tensor) and returned.layout != torch.strided:
            if returned.shape[:2] != (q.shape[0], k.shape[0]):
                raise InputError(f"edge_index: expected shape {[len(q), len(k)]}, got {list(returned.shape[:2])}")
        if graph.attr is not None and score != GAT:
            options |= {"edge_attr": graph.attr, "edge_weight": self.lin_edge.weight}
        out, weights = graph_attention(
            score, q, k, v, graph.edges, loops=graph.loops, dropout=self.dropout if self.training else 0.0,
            is_private=is_added_to or not self.concat, **options
        )
        out = out if out.dtype == dtype else out.to(dtype)
        if not self.concat:
            return self._heads_of(out).mean(1), weights
        return out if out.ndim == 2 else out.flatten(1), weights

    def _heads_of(self, x: Tensor) -> Tensor:
        return x.view(-1, self.heads, self.out_channels)


class _Additive(_Fused):
    """What GAT and GATv2 share."""
    def _loops(self, q: Tensor, k: Tensor) -> int:
        return min(q.shape[0], k.shape[0]) if self.add_self_loops else 0

    def _finish(
        self, score: int, q: Tensor, k: Tensor, targets: Tensor | None, graph: _Graph, wants_weights: bool, att: Tensor,
        projections: Projections | None, **options: Any
    ) -> Any:
        res, bias = None if targets is None else self.res, None if projections and self.concat else self.bias
        dtype = q.dtype if q.dtype == att.dtype else torch.promote_types(q.dtype, att.dtype)
        out, weights = self._attend(
            score, q, k, None, graph, dtype, res is not None or bias is not None, scale=self.negative_slope, att=att,
            wants_weights=wants_weights, projections=projections, **options
        )
        if res is not None:
            out = out + res(targets)
        if bias is not None:
            out = out + bias
        if not wants_weights:
            return out
        alpha, edges = (weights[0] * weights[1]).to(dtype), graph.returned
        return out, (edges if edges.layout == torch.strided else set_sparse_value(edges, alpha), alpha)


# PyG generates each class's `propagate` and `edge_updater` from the comments on their types. It looks sources up by
# class name, so it would not find those in its own layers.


class GATConv(_Additive, geometric.GATConv):
    """PyG's layer, with its arguments and state dict."""

    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)

    def forward(
        self, x: Nodes, edge_index: Any, edge_attr: Tensor | None = None, size: tuple[int, int] | None = None,
        return_attention_weights: bool | None = None
    ) -> Any:
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        if targets is None and size is None and isinstance(edge_index, SparseMask):
            size = (edge_index.shape[1], edge_index.shape[0])
        sizes = (sources.shape[0], targets.shape[0] if targets is not None else size[1] if size else sources.shape[0])
        # Without the targets' features, PyG would take their number from an `EdgeIndex` or a matrix.
        is_sized = targets is not None or not (isinstance(edge_index, EdgeIndex) or utils.is_sparse(edge_index))
        fits = sources.ndim == 2 and is_sized and (size is None or (tuple(size) == sizes and None not in sizes))
        if not (fits and self._is_fused(geometric.GATConv, sources, edge_index, edge_attr)):
            edge_index = self._for_pyg(edge_index, sources, targets)
            return super().forward(x, edge_index, edge_attr, size, return_attention_weights)

        shared, lin_edge, q_att, wants_weights = self.lin, self.lin_edge, self.att_dst, bool(return_attention_weights)
        linears = (self.lin_dst, self.lin_src) if shared is None else (shared,)
        projections = self._project(x, linears, self.bias if self.concat else None, wants_weights)
        k = projections.outs[-1] if projections else self._heads_of(linears[-1](sources))
        if targets is None:
            q, q_att = k.new_zeros(k.shape[1:]).expand(sizes[1], -1, -1), q_att.detach()
        elif shared is None or not isinstance(x, Tensor):
            q = projections.outs[0] if projections else self._heads_of(linears[0](targets))
        else:
            q = k
        bias = None
        graph = self._graph(edge_index, None if lin_edge is None else edge_attr, self._loops(q, k), wants_weights)
        if graph.attr is not None:  # Only a number for each head is left of an edge's projected features.
            weight = lin_edge.weight.view(self.heads, self.out_channels, -1) * self.att_edge[0, :, :, None]
            bias = linear(graph.attr, weight.sum(1))
        return self._finish(GAT, q, k, targets, graph, wants_weights, self.att_src, projections, q_att=q_att, bias=bias)


class GATv2Conv(_Additive, geometric.GATv2Conv):
    """PyG's layer, with its arguments and state dict."""

    # propagate_type: (x: PairTensor, alpha: Tensor)
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)

    def forward(
        self, x: Nodes, edge_index: Any, edge_attr: Tensor | None = None, return_attention_weights: bool | None = None
    ) -> Any:
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        if targets is None:
            raise InputError("x: expected features for the targets too, got None")
        if not (sources.ndim == 2 and self._is_fused(geometric.GATv2Conv, sources, edge_index, edge_attr)):
            return super().forward(x, self._for_pyg(edge_index, sources, targets), edge_attr, return_attention_weights)

        wants_weights, is_shared = bool(return_attention_weights), self.share_weights and isinstance(x, Tensor)
        linears = (self.lin_l,) if is_shared else (self.lin_r, self.lin_l)
        if projections := self._project(x, linears, self.bias if self.concat else None, wants_weights):
            q, k = projections.outs[0], projections.outs[-1]
        else:
            k = self._heads_of(linears[-1](sources))
            q = k if is_shared else self._heads_of(linears[0](targets))
        graph = self._graph(edge_index, edge_attr, self._loops(q, k), wants_weights)
        return self._finish(GATV2, q, k, targets, graph, wants_weights, self.att, projections)


class TransformerConv(_Fused, geometric.TransformerConv):
    """PyG's layer, with its arguments and state dict."""

    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    def forward(
        self, x: Nodes, edge_index: Any, edge_attr: Tensor | None = None, return_attention_weights: bool | None = None
    ) -> Any:
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        is_projected = edge_attr is None or self.lin_edge is not None  # If not, PyG adds them to the values.
        if not (is_projected and self._is_fused(geometric.TransformerConv, targets, edge_index, edge_attr)):
            return super().forward(x, self._for_pyg(edge_index, sources, targets), edge_attr, return_attention_weights)

        wants_weights = isinstance(return_attention_weights, bool)
        adds_root = self.root_weight and self.concat and self.lin_beta is None
        linears = (self.lin_query, self.lin_key, self.lin_value, self.lin_skip)[:4 if adds_root else 3]
        if projections := self._project(x, linears, None, wants_weights):
            q, k, v = projections.outs[:3]
        else:
            q = self._heads_of(self.lin_query(targets))
            k, v = self._heads_of(self.lin_key(sources)), self._heads_of(self.lin_value(sources))
        graph = self._graph(edge_index, edge_attr, 0, wants_weights)
        if graph.attr is None and self.lin_edge is not None:
            raise InputError("edge_attr: expected a tensor, since the layer was made with edge_dim, got None")
        dtype = torch.float32 if q.is_cuda and torch.is_autocast_enabled("cuda") else q.dtype  # As PyG's sums are.
        out, weights = self._attend(
            DOT, q, k, v, graph, dtype, self.root_weight, scale=self.out_channels**-0.5, wants_weights=wants_weights,
            projections=projections
        )
        out = out if projections and adds_root else self._add_root(out, targets)
        return (out, (graph.returned, weights[0].to(dtype))) if wants_weights else out

    def _add_root(self, out: Tensor, targets: Tensor) -> Tensor:
        if not self.root_weight:
            return out
        root = self.lin_skip(targets)
        if self.lin_beta is None:
            return out + root
        beta = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
        return beta * root + (1 - beta) * out


def _is_lazy(lin: Any) -> bool:
    return isinstance(lin.weight, torch.nn.UninitializedParameter)


def _is_plain_linear(lin: Any) -> bool:
    """Whether its weight is all that it does. A lazy one has a hook until its first call."""
    return type(lin) is geometric.Linear and lin.bias is None and (not compat.has_forward_hooks(lin) or _is_lazy(lin))


@torch.compiler.assume_constant_result
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return backends.allows("cpu", device, dtype) or backends.allows("portable", device, dtype)
