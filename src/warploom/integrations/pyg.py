"""PyTorch Geometric's `TransformerConv` on `sparse_attention`."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from warploom.ops.sparse_attention import SparseMask, is_transformed, sparse_attention
from warploom.runtime import backends, compat
from warploom.runtime.checks import INDICES, MAX_HEAD_DIM
from warploom.runtime.errors import InputError

try:
    from torch_geometric import nn as geometric
except ModuleNotFoundError as error:
    advice = "install it with `pip install 'warploom[graphs]'`"
    message = f"{__name__} needs {error.name}: {advice}"
    raise ModuleNotFoundError(message, name=error.name) from error

# For each live edge_index, the mask of what it held when it was last seen.
_masks = WeakTensorKeyDictionary()


class TransformerConv(geometric.TransformerConv):
    """PyG's layer, which runs on `sparse_attention` where it can, and else on PyG's own path.

    The kernel's dropout has the same distribution as PyG's, but drops other edges.
    """

    # PyG generates each class's `propagate` from this comment. It looks sources up by class name, so it would not find
    # its own layer's.
    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)

    # To explain, PyG goes back to the `propagate` that a class started with. That must not be one that it generated for
    # a base class, which ignores the explainer's edge mask.
    propagate = _orig_propagate = geometric.MessagePassing.propagate

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.propagate = cls._orig_propagate = vars(cls).get("propagate", cls._orig_propagate)

    def forward(
        self, x: Tensor | tuple[Tensor, Tensor], edge_index: Any, edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None
    ) -> Any:
        """As PyG's, and `edge_index` may also be a `SparseMask`.

        Layers share the mask of a tensor. Each call compares the two, which waits for a GPU.
        """
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        is_plain = edge_attr is None and return_attention_weights is None and self._is_plain()
        if is_plain and _kernel_takes(targets, edge_index):
            return self._add_root(self._attend(sources, targets, edge_index), targets)
        if isinstance(edge_index, SparseMask):
            shape = (targets.shape[0], sources.shape[0])
            shape = shape if self.flow == "source_to_target" else shape[::-1]
            if edge_index.shape != shape:
                raise InputError(f"edge_index: expected shape {shape}, got {edge_index.shape}")
            edge_index = edge_index.to_edge_index()
        return super().forward(x, edge_index, edge_attr, return_attention_weights)

    def _is_plain(self) -> bool:
        """Whether this layer only sums PyG's messages, and nothing needs to see one of them."""
        base = geometric.TransformerConv
        methods = (
            (self.message, base.message), (self.aggregate, base.aggregate), (self.update, base.update),
            (self.propagate, type(self).propagate), (self._orig_propagate, geometric.MessagePassing.propagate)
        )
        hooks = (
            self._propagate_forward_pre_hooks, self._propagate_forward_hooks, self._message_forward_pre_hooks,
            self._message_forward_hooks, self._aggregate_forward_pre_hooks, self._aggregate_forward_hooks
        )
        return (
            all(isinstance(own, MethodType) and own.__func__ is plain for own, plain in methods)
            and not (any(hooks) or self.explain or self.fuse) and type(self.aggr_module) is geometric.SumAggregation
            and not compat.has_forward_hooks(self.aggr_module) and self.flow == "source_to_target"
            and self.lin_edge is None and self.out_channels <= MAX_HEAD_DIM
        )

    def _attend(self, sources: Tensor, targets: Tensor, edges: Tensor | SparseMask) -> Tensor:
        shape = (-1, self.heads, self.out_channels)
        q = self.lin_query(targets).view(shape)
        k, v = self.lin_key(sources).view(shape), self.lin_value(sources).view(shape)
        mask = edges if isinstance(edges, SparseMask) else _mask_of(edges, (len(k), len(q)))
        out = sparse_attention(q, k, v, mask, dropout=self.dropout if self.training else 0.0)
        if out.is_cuda and torch.is_autocast_enabled("cuda"):
            out = out.float()  # As PyG's sums are there.
        return out.flatten(1) if self.concat else out.mean(1)

    def _add_root(self, out: Tensor, targets: Tensor) -> Tensor:
        if not self.root_weight:
            return out
        root = self.lin_skip(targets)
        if self.lin_beta is None:
            return out + root
        beta = self.lin_beta(torch.cat([out, root, out - root], -1)).sigmoid()
        return beta * root + (1 - beta) * out


def _kernel_takes(x: Tensor, edges: object) -> bool:
    if is_transformed() or not _has_kernel(x.device, x.dtype):
        return False
    if not isinstance(edges, Tensor):
        return isinstance(edges, SparseMask)
    if edges.layout != torch.strided or edges.dtype not in INDICES:
        return False
    # The host must read the edges to find their mask, which it cannot do from inside a graph.
    if torch.compiler.is_compiling():
        return _may_break_graph()
    return not (edges.is_cuda and torch.cuda.is_current_stream_capturing())


@torch.compiler.assume_constant_result
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return backends.allows("cpu", device, dtype) or backends.allows("portable", device, dtype)


@torch.compiler.assume_constant_result
def _may_break_graph() -> bool:
    return not (torch.compiler.is_exporting() or compat.traces_one_graph())


@torch.compiler.disable
def _mask_of(edge_index: Tensor, size: tuple[int, int]) -> SparseMask:
    """Compares contents, since a write through NumPy or `.data` leaves no other trace."""
    mask = _masks.get(edge_index)
    fits = mask is not None and (mask.shape, mask.device) == (size[::-1], edge_index.device)
    if not (fits and torch.equal(mask._edges, edge_index)):
        mask = _masks[edge_index] = SparseMask.from_edge_index(edge_index, size)
    return mask
