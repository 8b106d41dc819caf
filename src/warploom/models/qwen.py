"""Qwen2, with a bias on q, k and v; Qwen3, with a norm on each head of q and k; and their mixtures of experts."""

from warploom.layers.attention import Attention
from warploom.layers.mlp import MLP, ExpertNames, MoE
from warploom.layers.parameter import Scope
from warploom.models.config import Config
from warploom.models.mistral import Mistral

SPELLINGS = ExpertNames.one_by_one("mlp", "gate_proj", "up_proj", "down_proj"), ExpertNames.fused("mlp")


def has_experts(config: Config, layer: int) -> bool:
    is_sparse = (layer + 1) % config.size("decoder_sparse_step") == 0
    return is_sparse and layer not in config.hf.mlp_only_layers and config.hf.num_experts != 0


def moe_with_gated_shared_expert(at: Scope, config: Config, renormalize: bool) -> MoE:
    shared = MLP(at / "mlp.shared_expert", config.width, config.size("shared_expert_intermediate_size"))
    return MoE(
        at, config.width, config.size("moe_intermediate_size"), **config.routing("num_experts"), spellings=SPELLINGS,
        renormalize=renormalize, shared=shared, shared_gate="mlp.shared_expert_gate"
    )


class Qwen2(Mistral, model_type="qwen2"):
    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        return Attention(at, config.width, config.heads, window=config.windows[layer], qkv_bias=True)


class Qwen2Moe(Mistral, model_type="qwen2_moe"):
    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        return Attention(at, config.width, config.heads, window=config.windows[layer], qkv_bias=config.hf.qkv_bias)

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        if has_experts(config, layer):
            return moe_with_gated_shared_expert(at, config, config.hf.norm_topk_prob)
        return super().mlp(at, config, layer)


class Qwen3(Mistral, model_type="qwen3"):
    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        bias, window = config.hf.attention_bias, config.windows[layer]
        return Attention(
            at, config.width, config.heads, window=window, qkv_bias=bias, o_bias=bias, qk_norms=self.qk_norms(at)
        )


class Qwen3Moe(Qwen3, model_type="qwen3_moe"):
    windows = "all layers"

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        inner = config.size("moe_intermediate_size")
        if not has_experts(config, layer):
            return super().mlp(at, config, layer)
        return MoE(
            at, config.width, inner, **config.routing(), spellings=SPELLINGS, renormalize=config.hf.norm_topk_prob
        )
