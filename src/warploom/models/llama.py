"""Llama. Most other families are this with another attention or MLP."""

from collections.abc import Callable
from dataclasses import dataclass

from warploom.layers.attention import Attention
from warploom.layers.cache import Batch
from warploom.layers.delta_net import DeltaNet
from warploom.layers.embedding import embedding_and_head
from warploom.layers.latent_attention import LatentAttention
from warploom.layers.mlp import MLP, MoE
from warploom.layers.norm import Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.decoder import Decoder


@dataclass
class Block:
    attention_norm: RMSNorm
    attention: Attention | LatentAttention | DeltaNet
    mlp_norm: RMSNorm
    mlp: MLP | MoE

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.attention(self.attention_norm(x), batch)
        x += self.mlp(self.mlp_norm(x))


class Llama(Decoder, model_type="llama"):
    norm_offset = 0.0  # Added to every norm's stored weights.

    def __init__(self, config: Config, at: Scope, embedding_gain: float = 1.0, logits_gain: float = 1.0) -> None:
        super().__init__(config, at)
        self.embedding, self.head = embedding_and_head(
            at / "model.embed_tokens", at / "lm_head", config.vocabulary, config.width, tied=config.tied_head,
            gain=embedding_gain
        )
        self.blocks = [self.block(at / "model.layers" / layer, layer) for layer in range(len(config.windows))]
        self.norm = self.rms_norm(at / "model.norm", logits_gain)

    def rms_norm(self, at: Scope, gain: float = 1.0) -> RMSNorm:
        """One that reads the residual stream."""
        return RMSNorm(at, self.config.width, self.config.norm_eps, gain, self.norm_offset)

    def qk_norms(self, at: Scope, names: tuple[str, str] = ("q_norm", "k_norm")) -> list[RMSNorm]:
        dim, eps = self.config.heads.dim, self.config.hf.rms_norm_eps
        return [RMSNorm(at / name, dim, eps, offset=self.norm_offset) for name in names]

    def block(self, at: Scope, layer: int) -> Callable[[Residual, Batch], None]:
        config = self.config
        return Block(
            self.rms_norm(at / "input_layernorm"),
            self.attention(at / "self_attn", config, layer),
            self.rms_norm(at / "post_attention_layernorm"),
            self.mlp(at, config, layer),
        )

    def attention(self, at: Scope, config: Config, layer: int) -> Attention | LatentAttention:
        bias = config.hf.attention_bias
        return Attention(at, config.width, config.heads, qkv_bias=bias, o_bias=bias)

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return MLP(at / "mlp", config.width, config.mlp_width, bias=config.hf.mlp_bias)
