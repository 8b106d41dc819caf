"""OLMo 2: each block's norm comes after it, and q and k each pass one norm over all their heads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from warploom.layers.activation import QuantizedActivation
from warploom.layers.attention import Attention
from warploom.layers.cache import Batch
from warploom.layers.mlp import MLP
from warploom.layers.norm import Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.layers.shard import Cut, Part
from warploom.models.config import Config
from warploom.models.llama import Llama
from warploom.ops.rowwise import rms_norm
from warploom.runtime.collectives import all_reduce
from warploom.runtime.graph import between_kernels


class NormedAttention(Attention):
    def __init__(self, at: Scope, config: Config) -> None:
        heads, bias = config.heads, config.hf.attention_bias
        super().__init__(at, config.width, heads, qkv_bias=bias, o_bias=bias)
        self.eps, self.shard = config.norm_eps, at.shard
        self.gains = [
            at.parameter({(at / name).name(): Part((count * heads.dim,), Cut(0, (heads.rows(own),)))})
            for name, count, own in zip(("q_norm", "k_norm"), heads[:2], heads.of_rank(at.shard), strict=True)
        ]

    def attend(self, qkv: Tensor, batch: Batch) -> Tensor | QuantizedActivation:
        q, k, _ = (x.flatten(1) for x in qkv.split([self.heads.queries, self.heads.kv, self.heads.kv], dim=1))
        for x, gains in zip((q, k), self.gains, strict=True):
            self._normalize(x, gains.value)
        return super().attend(qkv, batch)

    def _normalize(self, x: Tensor, gains: Tensor) -> None:
        """In place. Every head is on equally many ranks, so the mean of their mean squares is that of all heads."""
        if self.shard.group is None:
            rms_norm(x, gains, self.eps, out=x)
            return
        means = x.new_empty((len(x), 1), dtype=torch.float32)
        between_kernels(lambda: torch.mean(x.float().square(), 1, keepdim=True, out=means))
        all_reduce(means, self.shard.group)
        between_kernels(lambda: x.copy_(x * (means / self.shard.ranks + self.eps).rsqrt() * gains))


@dataclass
class Block:
    attention: Attention
    attention_post_norm: RMSNorm
    mlp: MLP
    mlp_post_norm: RMSNorm

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.attention_post_norm.after(self.attention(x.read(), batch))
        x += self.mlp_post_norm.after(self.mlp(x.read()))


class Olmo2(Llama, model_type="olmo2"):
    def block(self, at: Scope, layer: int) -> Block:
        return Block(
            NormedAttention(at / "self_attn", self.config),
            self.rms_norm(at / "post_attention_layernorm"),
            MLP(at / "mlp", self.config.width, self.config.mlp_width),
            self.rms_norm(at / "post_feedforward_layernorm"),
        )
