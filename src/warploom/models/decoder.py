"""The one decoder that serves every family: pre-norm attention and a gated MLP."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from warploom.models.config import DecoderConfig
from warploom.ops.attention import paged_attention
from warploom.ops.embed import embed
from warploom.ops.linear import linear
from warploom.ops.rms_norm import rms_norm
from warploom.ops.rope_store_kv import rope_store_kv
from warploom.ops.silu_mul import silu_mul


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Tensor
    o: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor
    qkv_bias: Tensor | None = None
    o_bias: Tensor | None = None
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None


class Batch(NamedTuple):
    """The new tokens of one step, and where their requests lie in the cache."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    page_table: Tensor
    kv_lens: Tensor


class Cache(NamedTuple):
    """What attention keeps for a context: each layer's pages, and each position's rotation."""

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    cos_sin: Tensor


class Decoder:
    """`weights` holds "embedding", "norm", "head" unless it is tied, and "<layer>.<field>"."""

    def __init__(self, config: DecoderConfig, weights: dict[str, Tensor]) -> None:
        self.config, self.weights = config, weights
        self.embedding, self.norm = weights["embedding"], weights["norm"]
        self.head = weights.get("head", self.embedding)
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.layers = [Layer(**_within(weights, f"{index}.")) for index in range(config.layers)]

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        """Runs the new tokens, storing their keys and values. Returns `[tokens, width]`."""
        eps = self.config.norm_eps
        residual = embed(batch.ids, self.embedding)
        x = rms_norm(residual, self.layers[0].attention_norm, eps)
        # Each norm also adds the block before it into the residual stream.
        next_norms = [layer.attention_norm for layer in self.layers[1:]] + [self.norm]
        for index, (layer, next_norm) in enumerate(zip(self.layers, next_norms, strict=True)):
            x = rms_norm(
                self._attend(index, x, batch, cache), layer.mlp_norm, eps, residual=residual
            )
            x = silu_mul(linear(x, layer.gate_up, layer.gate_up_bias))
            x = rms_norm(linear(x, layer.down, layer.down_bias), next_norm, eps, residual=residual)
        return x

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Fills and returns `out`, float32 `[tokens, vocabulary]`."""
        return linear(hidden, self.head, out=out)

    def _attend(self, index: int, x: Tensor, batch: Batch, cache: Cache) -> Tensor:
        config, layer = self.config, self.layers[index]
        keys, values = cache.keys[index], cache.values[index]
        heads = linear(x, layer.qkv, layer.qkv_bias).view(x.shape[0], -1, config.head_dim)
        q, k, v = heads.split([config.q_heads, config.kv_heads, config.kv_heads], dim=1)
        q = rope_store_kv(
            q, k, v, cache.cos_sin, batch.positions, keys, values, batch.slots,
            q_norm=layer.q_norm, k_norm=layer.k_norm, eps=config.norm_eps,
        )  # fmt: skip
        attended = paged_attention(
            q, keys, values, batch.page_table, batch.kv_lens, window=config.windows[index]
        )
        return linear(attended.flatten(1), layer.o, layer.o_bias)


def _within(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
