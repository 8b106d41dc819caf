"""Llama. Most other families are this with another attention or MLP."""

from dataclasses import dataclass

from warploom.layers.attention import Attention
from warploom.layers.cache import Batch
from warploom.layers.embedding import embedding_and_head
from warploom.layers.mlp import MLP, MoE
from warploom.layers.norm import Residual, RMSNorm
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.decoder import Decoder


@dataclass
class Block:
    attention_norm: RMSNorm
    attention: Attention
    mlp_norm: RMSNorm
    mlp: MLP | MoE

    def __call__(self, x: Residual, batch: Batch) -> None:
        x += self.attention(self.attention_norm(x), batch)
        x += self.mlp(self.mlp_norm(x))


class Llama(Decoder, model_type="llama"):
    def __init__(self, config: Config, at: Scope, embedding_gain: float = 1.0, logits_gain: float = 1.0) -> None:
        super().__init__(config, at)
        self.embedding, self.head = embedding_and_head(
            at / "model.embed_tokens", at / "lm_head", config.vocabulary, config.width, tied=config.tied_head,
            gain=embedding_gain
        )
        self.blocks = [self.block(at / "model.layers" / layer, layer) for layer in range(len(config.windows))]
        self.norm = RMSNorm(at / "model.norm", config.width, config.norm_eps, logits_gain)

    def block(self, at: Scope, layer: int) -> Block:
        config = self.config
        return Block(
            RMSNorm(at / "input_layernorm", config.width, config.norm_eps),
            self.attention(at / "self_attn", config, layer),
            RMSNorm(at / "post_attention_layernorm", config.width, config.norm_eps),
            self.mlp(at, config, layer),
        )

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        bias = config.hf.attention_bias
        return Attention(at, config.width, config.heads, qkv_bias=bias, o_bias=bias)

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return MLP(at / "mlp", config.width, config.mlp_width, bias=config.hf.mlp_bias)
