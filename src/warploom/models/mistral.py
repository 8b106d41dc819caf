"""Mistral, a Llama with sliding windows; and Mixtral, which has experts too."""

from warploom.layers.attention import Attention
from warploom.layers.mlp import MLP, ExpertNames, MoE
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.llama import Llama


class Mistral(Llama, model_type="mistral", wrapped_in="mistral3"):
    windows = "by layer"

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        return Attention(at, config.width, config.heads, window=config.windows[layer])

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return MLP(at / "mlp", config.width, config.mlp_width)


class Mixtral(Mistral, model_type="mixtral"):
    windows = "all layers"

    def mlp(self, at: Scope, config: Config, layer: int) -> MoE:
        spellings = ExpertNames.one_by_one("block_sparse_moe", "w1", "w3", "w2"), ExpertNames.fused("mlp")
        return MoE(at, config.width, config.mlp_width, **config.routing(), spellings=spellings)
