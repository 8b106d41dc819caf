"""Phi-3 and Phi-4: a Llama that stores q, k and v as one matrix, and gate and up as another."""

from warploom.layers.attention import Attention
from warploom.layers.mlp import MLP
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.llama import Llama


class Phi3(Llama, model_type="phi3"):
    windows, rope_features, released_with_code = "all layers", ("partial",), True

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        return Attention(at, config.width, config.heads, window=config.windows[layer], names=("qkv_proj", "o_proj"))

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP:
        return MLP(at / "mlp", config.width, config.mlp_width, names=("gate_up_proj", "down_proj"))
