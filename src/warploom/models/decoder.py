"""The one decoder that serves every family: pre-norm attention, then a gated MLP or experts."""

from typing import NamedTuple

import torch
from torch import Tensor

from warploom.models.config import DecoderConfig, Experts
from warploom.models.residual import Matrix, Residual, Weights, fuses
from warploom.ops.attention import paged_attention
from warploom.ops.attention.one_token import attend_one_token
from warploom.ops.embed import embed
from warploom.ops.fused_moe import fused_moe
from warploom.ops.linear.matvec import matvec
from warploom.ops.rope_store_kv import rope_store_kv
from warploom.ops.route import route
from warploom.ops.silu_mul import silu_mul


class MLP:
    def __init__(self, weights: Weights) -> None:
        self.gate_up, self.down = Matrix.of(weights, "gate_up"), Matrix.of(weights, "down")

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(silu_mul(self.gate_up(x)))

    def add_to(self, residual: Residual, norm: Tensor) -> None:
        residual.add_product(self.down, residual.project(norm, self.gate_up, gated=True))


class Mixture:
    def __init__(self, weights: Weights, experts: Experts) -> None:
        self.experts, self.router = experts, Matrix.of(weights, "router")
        self.gate_up = Matrix.of(weights, "experts_gate_up")
        self.down = Matrix.of(weights, "experts_down")
        self.shared = MLP(weights) if experts.shared else None

    def __call__(self, x: Tensor) -> Tensor:
        logits = self.router(x, x.new_empty((x.shape[0], self.experts.count), dtype=torch.float32))
        ids, shares = route(logits, self.experts.per_token, renormalize=self.experts.renormalize)
        return fused_moe(
            x, self.gate_up.weight, self.down.weight, ids, shares,
            gate_up_scale=self.gate_up.scale, down_scale=self.down.scale,
            first_expert=self.experts.first, num_experts=self.experts.count,
            shared_output=None if self.shared is None else self.shared(x),
        )  # fmt: skip

    def add_to(self, residual: Residual, norm: Tensor) -> None:
        residual.add(self(residual.normed(norm)))


class Layer:
    def __init__(self, weights: Weights, experts: Experts | None) -> None:
        self.attention_norm, self.mlp_norm = weights["attention_norm"], weights["mlp_norm"]
        self.q_norm, self.k_norm = weights.get("q_norm"), weights.get("k_norm")
        self.qkv, self.o = Matrix.of(weights, "qkv"), Matrix.of(weights, "o")
        self.mlp = MLP(weights) if experts is None else Mixture(weights, experts)


class Batch(NamedTuple):
    """The new tokens of one step, and where their requests lie in the cache."""

    ids: Tensor
    positions: Tensor
    slots: Tensor
    page_table: Tensor
    kv_lens: Tensor
    cu_seqlens_q: Tensor | None = None  # Without it, all requests have equally many new tokens.
    max_seqlen_q: int | None = None


class Cache(NamedTuple):
    """What attention keeps for a context: each layer's pages, and each position's rotation."""

    keys: tuple[Tensor, ...]
    values: tuple[Tensor, ...]
    cos_sin: Tensor
    # For FP8 pages: each layer's two `[pages, page_size, kv_heads]`, of its keys and its values.
    scales: tuple[tuple[Tensor, Tensor], ...] | None = None


class Decoder:
    """`weights` holds "embedding", "norm", "head" unless it is tied, and "<layer>.<role>"."""

    def __init__(self, config: DecoderConfig, weights: Weights) -> None:
        self.config, self.weights = config, weights
        self.embedding, self.norm = weights["embedding"], weights["norm"]
        self.head = Matrix.of(weights, "head" if "head" in weights else "embedding")
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.layers = [
            Layer(_within(weights, f"{index}."), config.experts_of(index))
            for index in range(config.layers)
        ]

    def hidden_states(self, batch: Batch, cache: Cache) -> Tensor:
        """Runs the new tokens, storing their keys and values. Returns `[tokens, width]`."""
        residual = self.start(batch.ids)
        for index, layer in enumerate(self.layers):
            heads = residual.project(layer.attention_norm, layer.qkv)
            residual.add_product(layer.o, self._attend(index, heads, batch, cache, residual.fuses))
            layer.mlp.add_to(residual, layer.mlp_norm)
        return residual.normed(self.norm)

    def start(self, ids: Tensor) -> Residual:
        return Residual(embed(ids, self.embedding), self.config.norm_eps)

    def logits(self, hidden: Tensor, out: Tensor) -> Tensor:
        """Fills and returns `out`, float32 `[tokens, vocabulary]`."""
        head = self.head
        if fuses(hidden):
            return matvec(hidden, head.weight, head.bias, w_scale=head.scale, out=out)
        return head(hidden, out)

    def _attend(self, index: int, heads: Tensor, batch: Batch, cache: Cache, fused: bool) -> Tensor:
        config, layer = self.config, self.layers[index]
        keys, values = cache.keys[index], cache.values[index]
        heads = heads.view(heads.shape[0], -1, config.head_dim)
        if fused and cache.scales is None:
            return attend_one_token(
                heads, cache.cos_sin, keys, values, batch.page_table, batch.kv_lens,
                q_norm=layer.q_norm, k_norm=layer.k_norm, eps=config.norm_eps,
                scale=config.attention_scale, window=config.windows[index],
            ).flatten(1)  # fmt: skip
        k_scale, v_scale = (None, None) if cache.scales is None else cache.scales[index]
        q, k, v = heads.split([config.q_heads, config.kv_heads, config.kv_heads], dim=1)
        q = rope_store_kv(
            q, k, v, cache.cos_sin, batch.positions, keys, values, batch.slots,
            q_norm=layer.q_norm, k_norm=layer.k_norm, eps=config.norm_eps,
            k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip
        attended = paged_attention(
            q, keys, values, batch.page_table, batch.kv_lens,
            cu_seqlens_q=batch.cu_seqlens_q, max_seqlen_q=batch.max_seqlen_q,
            scale=config.attention_scale, window=config.windows[index],
            k_scale=k_scale, v_scale=v_scale,
        )  # fmt: skip
        return attended.flatten(1)


def _within(weights: Weights, prefix: str) -> Weights:
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}
