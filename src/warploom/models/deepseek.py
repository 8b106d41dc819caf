"""DeepSeek-V3 and R1: latent attention, and the mixture of experts that GLM took over."""

import math

from warploom.layers.latent_attention import LatentAttention, LatentHeads
from warploom.layers.mlp import MLP, MoE
from warploom.layers.parameter import Scope
from warploom.models.config import Config, check_size
from warploom.models.glm import grouped_mlp
from warploom.models.llama import Llama
from warploom.runtime.checks import MAX_HEAD_DIM, MAX_KEY_DIM, MAX_VALUE_DIM


class DeepseekV3(Llama, model_type="deepseek_v3"):
    released_with_code = True

    def attention(self, at: Scope, config: Config, layer: int) -> LatentAttention:
        config.expect("attention_bias", False)
        config.expect("num_key_value_heads", config.heads.queries)
        config.expect("head_dim", config.size("qk_rope_head_dim"))
        # transformers has only V3's routing, and would ignore these.
        config.expect("scoring_func", "sigmoid")
        config.expect("topk_method", "noaux_tc")
        config.expect("moe_layer_freq", 1)
        hf, rope_dim = config.hf, config.heads.dim
        check_size("kv_lora_rank", hf.kv_lora_rank, min(MAX_VALUE_DIM, MAX_KEY_DIM - rope_dim))
        check_size("qk_nope_head_dim", hf.qk_nope_head_dim, MAX_HEAD_DIM)
        check_size("v_head_dim", hf.v_head_dim, MAX_HEAD_DIM)
        q_rank = None if hf.q_lora_rank is None else config.size("q_lora_rank")
        sizes = LatentHeads(config.heads.queries, q_rank, hf.kv_lora_rank, hf.qk_nope_head_dim, rope_dim, hf.v_head_dim)
        scale = _yarn_gain(config)**2 / math.sqrt(sizes.key_dim)
        return LatentAttention(at, config.width, sizes, scale=scale, interleaved=bool(hf.rope_interleave))

    def mlp(self, at: Scope, config: Config, layer: int) -> MLP | MoE:
        return grouped_mlp(at, config, layer)


def _yarn_gain(config: Config) -> float:
    """Of whole queries and keys, on top of the gain in RoPE's table."""
    rope = config.hf.rope_parameters
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
