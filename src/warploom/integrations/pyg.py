"""PyTorch Geometric's `TransformerConv` on `sparse_attention`. It does not import PyG."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from warploom.ops.sparse_attention import SparseMask, sparse_attention
from warploom.ops.sparse_attention.mask import untraced
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.errors import InputError

# The options of PyG's `MessagePassing`, and the values that this layer takes for them.
_OPTIONS: dict[str, tuple] = {
    "aggr": ("add", "sum"),
    "aggr_kwargs": (None,),
    "flow": ("source_to_target",),
    "decomposed_layers": (1,),
}

# For each live edge_index: its version and size when it was last seen, and its mask.
_masks = WeakTensorKeyDictionary()


class TransformerConv(nn.Module):
    """Has the arguments, state dict, results and gradients of `torch_geometric.nn.TransformerConv`.

    It lacks edge features and `return_attention_weights`, and `out_channels` may be up to 256.
    Dropout has the same distribution as PyG's, but drops other edges.
    """

    def __init__(
        self, in_channels: int | tuple[int, int], out_channels: int, heads: int = 1,
        concat: bool = True, beta: bool = False, dropout: float = 0.0, edge_dim: int | None = None,
        bias: bool = True, root_weight: bool = True, **options: Any,
    ) -> None:  # fmt: skip
        super().__init__()
        _refuse("edge_dim", edge_dim, "edge features")
        for name, value in options.items():
            if name not in _OPTIONS:
                raise InputError(f"{name}: expected an option of PyG's layer, got an unknown one")
            if value not in _OPTIONS[name]:
                expected = " or ".join(map(repr, _OPTIONS[name]))
                raise InputError(f"{name}: expected {expected}, got {value!r}")
        if not 1 <= out_channels <= MAX_HEAD_DIM:
            raise InputError(f"out_channels: expected 1 to {MAX_HEAD_DIM}, got {out_channels}")
        if heads < 1:
            raise InputError(f"heads: expected 1 or more, got {heads}")
        self.in_channels, self.out_channels, self.heads = in_channels, out_channels, heads
        self.concat, self.beta, self.root_weight = concat, beta and root_weight, root_weight
        self.dropout, self.edge_dim = dropout, None

        sources, targets = (in_channels,) * 2 if isinstance(in_channels, int) else in_channels
        width = heads * out_channels if concat else out_channels
        self.lin_key = _linear(sources, heads * out_channels, bias)
        self.lin_query = _linear(targets, heads * out_channels, bias)
        self.lin_value = _linear(sources, heads * out_channels, bias)
        self.lin_skip = _linear(targets, width, bias)  # PyG has it even without root_weight.
        self.lin_beta = _linear(3 * width, 1, bias=False) if self.beta else None

    def reset_parameters(self) -> None:
        for child in self.children():
            assert isinstance(child, nn.Linear)
            child.reset_parameters()

    def forward(
        self, x: Tensor | tuple[Tensor, Tensor], edge_index: Tensor | SparseMask,
        edge_attr: Tensor | None = None, return_attention_weights: bool | None = None,
    ) -> Tensor:  # fmt: skip
        """`x` is node features, or `(sources, targets)`. `edge_index` is `[2, edges]` or a mask.

        Layers share the mask of an `edge_index` until that tensor is changed in place or freed.
        """
        _refuse("edge_attr", edge_attr, "edge features")
        _refuse("return_attention_weights", return_attention_weights, "stored attention weights")
        sources, targets = (x, x) if isinstance(x, Tensor) else x
        mask = edge_index
        if not isinstance(mask, SparseMask):
            mask = _mask_of(mask, (sources.shape[0], targets.shape[0]))
        shape = (-1, self.heads, self.out_channels)
        q, k, v = self.lin_query(targets), self.lin_key(sources), self.lin_value(sources)
        dropout = self.dropout if self.training else 0.0
        out = sparse_attention(q.view(shape), k.view(shape), v.view(shape), mask, dropout=dropout)
        out = out.flatten(1) if self.concat else out.mean(1)
        if not self.root_weight:
            return out
        root = self.lin_skip(targets)
        if self.lin_beta is None:
            return out + root
        share = self.lin_beta(torch.cat([out, root, out - root], 1)).sigmoid()
        return share * root + (1 - share) * out

    def __repr__(self) -> str:
        return f"TransformerConv({self.in_channels}, {self.out_channels}, heads={self.heads})"


def _linear(inputs: int, outputs: int, bias: bool) -> nn.Linear:
    """As in PyG, -1 inputs are counted in the first call."""
    return nn.Linear(inputs, outputs, bias) if inputs > 0 else nn.LazyLinear(outputs, bias)


def _refuse(name: str, value: object, feature: str) -> None:
    if value is not None:
        got = "a tensor" if isinstance(value, Tensor) else repr(value)
        raise InputError(f"{name}: expected None, since this layer has no {feature}, got {got}")


@untraced
def _mask_of(edge_index: Tensor, size: tuple[int, int]) -> SparseMask:
    if not isinstance(edge_index, Tensor) or edge_index.is_inference():  # Those have no version.
        return SparseMask.from_edge_index(edge_index, size)
    state = (edge_index._version, size)
    seen, mask = _masks.get(edge_index, (None, None))
    if seen != state:
        mask = SparseMask.from_edge_index(edge_index, size)
        _masks[edge_index] = state, mask
    return mask
