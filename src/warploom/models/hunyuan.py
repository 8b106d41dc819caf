"""Hunyuan's dense models, whose norms of q and k come after RoPE; and Hy3, with sigmoid routing of experts."""

from collections.abc import Mapping

from warploom.layers.attention import Attention
from warploom.layers.mlp import MLP, MoE, SigmoidRouting
from warploom.layers.parameter import Scope, StoredTensor
from warploom.models.config import Config, unsupported
from warploom.models.llama import Llama
from warploom.models.qwen import SPELLINGS, Qwen3

# From the released names to transformers'.
_RENAMED = {
    "mlp.router.gate.": "mlp.gate.", "mlp.expert_bias": "mlp.e_score_correction_bias",
    "mlp.shared_mlp.": "mlp.shared_experts."
}


class HunYuanDenseV1(Llama, model_type="hunyuan_v1_dense"):
    rope_features, released_with_code = ("ntk alpha",), True

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        config.expect("use_cla", False)
        bias, norms = config.hf.attention_bias, self.qk_norms(at, ("query_layernorm", "key_layernorm"))
        return Attention(at, config.width, config.heads, qkv_bias=bias, o_bias=bias, qk_norms=norms, norm_first=False)

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP:
        return MLP(at / "mlp", config.width, config.mlp_width)


class HYV3(Qwen3, model_type="hy_v3"):
    windows = "none"

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        kinds, bias = config.hf.mlp_layer_types, config.hf.mlp_bias
        if len(kinds) != len(config.windows) or kinds[layer] not in ("dense", "sparse"):
            raise unsupported("mlp_layer_types", kinds, "dense or sparse for each layer")
        if kinds[layer] == "dense":
            return MLP(at / "mlp", config.width, config.mlp_width, bias=bias)
        for name in ("route_norm", "moe_router_use_sigmoid", "moe_router_enable_expert_bias"):
            config.expect(name, True)
        # transformers reads only the latter, which is wrong in Hy-Memory-30B-A3B.
        inner = config.size("expert_hidden_dim" if hasattr(config.hf, "expert_hidden_dim") else "moe_intermediate_size")
        shared = MLP(at / "mlp.shared_experts", config.width, inner * config.size("num_shared_experts"), bias=bias)
        sigmoid = SigmoidRouting("mlp.e_score_correction_bias", config.number("router_scaling_factor"))
        return MoE(
            at, config.width, inner, **config.routing("num_experts"), spellings=SPELLINGS, shared=shared,
            sigmoid=sigmoid
        )

    @classmethod
    def arrange(cls, tensors: Mapping[str, StoredTensor]) -> Mapping[str, StoredTensor]:
        for released, own in _RENAMED.items():
            tensors = {name.replace(released, own): tensor for name, tensor in tensors.items()}
        return tensors
