"""SmolLM3: a Llama in which some layers have no RoPE."""

from warploom.layers.attention import ALL_OF_THE_TABLE, NO_ROPE, Attention
from warploom.layers.parameter import Scope
from warploom.models.config import Config, unsupported
from warploom.models.llama import Llama


class SmolLM3(Llama, model_type="smollm3"):
    windows = "by layer"

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        has_rope, bias, window = config.hf.no_rope_layers, config.hf.attention_bias, config.windows[layer]
        if len(has_rope) < len(config.windows):
            raise unsupported("no_rope_layers", has_rope, "for each layer, 1 if it has RoPE and else 0")
        rope = ALL_OF_THE_TABLE if has_rope[layer] else NO_ROPE
        return Attention(at, config.width, config.heads, window=window, qkv_bias=bias, o_bias=bias, rope=rope)
