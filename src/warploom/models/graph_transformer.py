"""The graph transformer of Dwivedi and Bresson, with layer norms and without edge features."""

from collections.abc import Callable

from torch import Tensor, nn

from warploom.ops.sparse_attention import SparseMask, sparse_attention
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.errors import InputError


class GraphTransformer(nn.Module):
    """Maps node features `[nodes, in_features]` to `[nodes, out_features]`. It can be trained.

    Args:
        width: Of the layers. Their feed-forward parts are twice as wide.
        heads: Must divide `width`.
        dropout: Of the attention weights, while training.
        attention: Called like `sparse_attention`, with whatever `forward` gets as its mask.
    """
    def __init__(
        self, in_features: int, out_features: int, *, width: int = 128, layers: int = 10, heads: int = 1,
        dropout: float = 0.0, attention: Callable[..., Tensor] = sparse_attention
    ) -> None:
        super().__init__()
        counts = {
            "in_features": in_features, "out_features": out_features, "width": width, "layers": layers, "heads": heads
        }
        for name, count in counts.items():
            if not isinstance(count, int) or count < 1:
                raise InputError(f"{name}: expected an int from 1, got {count!r}")
        if width % heads or width // heads > MAX_HEAD_DIM:
            raise InputError(
                f"heads: expected a divisor of the width {width} that leaves a head "
                f"up to {MAX_HEAD_DIM} wide, got {heads}"
            )
        self.embed = nn.Linear(in_features, width)
        self.layers = nn.ModuleList(_Layer(width, heads, dropout, attention) for _ in range(layers))
        self.readout = nn.Linear(width, out_features)

    def forward(self, x: Tensor, mask: SparseMask) -> Tensor:
        """A batch of graphs is one mask, with no edges between them."""
        if not isinstance(x, Tensor) or x.shape[1:] != (self.embed.in_features,):
            got = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise InputError(f"x: expected shape [nodes, {self.embed.in_features}], got {got}")
        if isinstance(mask, SparseMask) and mask.shape != (x.shape[0], x.shape[0]):
            raise InputError(f"mask: expected shape {(len(x), len(x))}, got {mask.shape}")
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x, mask)
        return self.readout(x)


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, attention: Callable[..., Tensor]) -> None:
        super().__init__()
        self.heads, self.dropout, self.attention = heads, dropout, attention
        self.qkv, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.feed_forward_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: SparseMask) -> Tensor:
        q, k, v = self.qkv(x).unflatten(1, (3, self.heads, -1)).unbind(1)
        attended = self.attention(q, k, v, mask, dropout=self.dropout if self.training else 0.0)
        x = self.attention_norm(x + self.output(attended.flatten(1)))
        return self.feed_forward_norm(x + self.down(self.up(x).relu()))
