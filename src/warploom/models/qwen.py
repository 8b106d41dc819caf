"""Qwen2, with a bias on q, k and v; Qwen3, with a norm on each head of q and k; and Qwen3's mixture of experts."""

from warploom.layers.attention import Attention
from warploom.layers.mlp import MLP, ExpertNames, MoE
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.mistral import Mistral


class Qwen2(Mistral, model_type="qwen2"):
    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        return Attention(at, config.width, config.heads, window=config.windows[layer], qkv_bias=True)


class Qwen3(Mistral, model_type="qwen3"):
    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        bias, window = config.hf.attention_bias, config.windows[layer]
        return Attention(
            at, config.width, config.heads, window=window, qkv_bias=bias, o_bias=bias, qk_norm_eps=config.norm_eps
        )


class Qwen3Moe(Qwen3, model_type="qwen3_moe"):
    windows = "all layers"

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        step, inner = config.size("decoder_sparse_step"), config.size("moe_intermediate_size")
        if (layer + 1) % step or layer in config.hf.mlp_only_layers or config.hf.num_experts == 0:
            return super().mlp(at, config, layer)
        spellings = ExpertNames.one_by_one("mlp", "gate_proj", "up_proj", "down_proj"), ExpertNames.fused("mlp")
        return MoE(
            at, config.width, inner, **config.routing(), spellings=spellings, renormalize=config.hf.norm_topk_prob
        )
