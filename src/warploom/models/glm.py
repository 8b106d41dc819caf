"""GLM-4.5 to 4.7: RoPE on part of each head, and DeepSeek-V3's mixture of experts."""

from warploom.layers.attention import Attention
from warploom.layers.mlp import MLP, MoE, SigmoidRouting
from warploom.layers.parameter import Scope
from warploom.models.config import Config, check_size, unsupported
from warploom.models.llama import Llama
from warploom.models.qwen import SPELLINGS


class Glm4Moe(Llama, model_type="glm4_moe"):
    rope_features = ("partial",)

    def attention(self, at: Scope, config: Config, layer: int) -> Attention:
        norms = self.qk_norms(at) if config.hf.use_qk_norm else ()
        return Attention(at, config.width, config.heads, qkv_bias=config.hf.attention_bias, qk_norms=norms)

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return grouped_mlp(at, config, layer)


def grouped_mlp(at: Scope, config: Config, layer: int) -> MLP | MoE:
    """Dense in the first layers, and then experts that are chosen from the best groups."""
    if (dense_layers := config.hf.first_k_dense_replace) != 0:
        check_size("first_k_dense_replace", dense_layers)
    if layer < dense_layers:
        return MLP(at / "mlp", config.width, config.mlp_width)
    counts, inner = config.routing("n_routed_experts"), config.size("moe_intermediate_size")
    shared = MLP(at / "mlp.shared_experts", config.width, inner * config.size("n_shared_experts"))
    return MoE(
        at, config.width, inner, **counts, spellings=SPELLINGS, renormalize=config.hf.norm_topk_prob, shared=shared,
        sigmoid=_grouped_routing(config, **counts)
    )


def _grouped_routing(config: Config, experts: int, top_k: int) -> SigmoidRouting:
    groups, top_groups = config.size("n_group"), config.size("topk_group")
    if experts % groups or experts < 2 * groups:
        raise unsupported("n_group", groups, f"equal groups of two or more of the {experts} experts")
    if top_groups > groups or experts // groups * top_groups < top_k:
        raise unsupported("topk_group", top_groups, f"up to {groups} groups, with at least {top_k} experts in all")
    return SigmoidRouting(
        "mlp.gate.e_score_correction_bias", config.number("routed_scaling_factor"), groups, top_groups
    )
