"""The settings of released checkpoints, from published copies of their config.json, in part.

Each must be accepted, and declare the billions of weights that its text model has.
"""

import math

import pytest

from warploom.layers.parameter import Scope
from warploom.models.checkpoints import config_json, quantized, text_model


def released(model_type, vocabulary, layers, width, mlp_width, heads, kv_heads, context, **others):
    return {
        "model_type": model_type, "vocab_size": vocabulary, "num_hidden_layers": layers, "hidden_size": width,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "max_position_embeddings": context
    } | ({"intermediate_size": mlp_width} if mlp_width else {}) | others  # yapf: disable


def wrapped(text, **outer):
    return {"model_type": text["model_type"].removesuffix("_text"), "text_config": text} | outer


def every(period, layers, other="sliding_attention"):
    return ([other] * (period - 1) + ["full_attention"]) * (layers // period)


YARN = {"beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 4096}
DELTA = {
    "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_num_key_heads": 16, "linear_value_head_dim": 128,
    "head_dim": 256, "full_attention_interval": 4, "mlp_only_layers": []
}
HY3 = {
    "enable_lm_head_fp32": True, "first_k_dense_replace": 1, "head_dim": 128, "moe_intermediate_size": 1536,
    "moe_router_enable_expert_bias": True, "moe_router_use_sigmoid": True, "num_experts_per_tok": 8, "qk_norm": True,
    "num_shared_experts": 1, "output_router_logits": True, "route_norm": True, "router_scaling_factor": 2.826,
    "rope_parameters": {"rope_theta": 11158840.0, "rope_type": "default"}, "use_grouped_mm": False
}
GEMMA_4 = {
    "final_logit_softcapping": 30.0, "global_head_dim": 512, "head_dim": 256, "vocab_size_per_layer_input": 262144,
    "rope_parameters": {
        "full_attention": {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        "sliding_attention": {"rope_theta": 10000.0, "rope_type": "default"}
    }
}
LARGE_GEMMA_4 = GEMMA_4 | {
    "attention_k_eq_v": True, "hidden_size_per_layer_input": 0, "sliding_window": 1024,
    "use_bidirectional_attention": "vision"
}
CONFIGS = {
    "gpt-oss-20b": (
        20.9,
        released(
            "gpt_oss", 201088, 24, 2880, 2880, 64, 8, 131072, attention_bias=True, experts_per_token=4, head_dim=64,
            initial_context_length=4096, layer_types=every(2, 24), num_experts_per_tok=4, num_local_experts=32,
            quantization_config={"modules_to_not_convert": ["model.layers.*.self_attn"], "quant_method": "mxfp4"},
            rope_scaling=YARN | {"factor": 32.0, "rope_type": "yarn", "truncate": False}, rope_theta=150000,
            sliding_window=128, swiglu_limit=7.0
        )
    ),
    "DeepSeek-V3.1": (
        671,
        released(
            "deepseek_v3", 129280, 61, 7168, 18432, 128, 128, 163840, ep_size=1, first_k_dense_replace=3,
            auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}, kv_lora_rank=512,
            moe_intermediate_size=2048, moe_layer_freq=1, n_group=8, n_routed_experts=256, n_shared_experts=1,
            norm_topk_prob=True, num_experts_per_tok=8, num_nextn_predict_layers=1, q_lora_rank=1536,
            qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, quantization_config={
                "activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128],
                "scale_fmt": "ue8m0"
            }, rope_scaling=YARN | {"factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "type": "yarn"},
            rope_theta=10000, routed_scaling_factor=2.5, scoring_func="sigmoid", topk_group=4, topk_method="noaux_tc"
        )
    ),
    "Qwen3.5-122B-A10B": (
        122,
        wrapped(
            released(
                "qwen3_5_moe_text", 248320, 48, 3072, None, 32, 2, 262144, **DELTA, attn_output_gate=True,
                layer_types=every(4, 48, "linear_attention"), linear_num_value_heads=64, moe_intermediate_size=1024,
                mtp_num_hidden_layers=1, num_experts=256, num_experts_per_tok=8, shared_expert_intermediate_size=1024,
                mamba_ssm_dtype="float32", rope_parameters={
                    "mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_type": "default",
                    "rope_theta": 10000000, "partial_rotary_factor": 0.25
                }
            ), architectures=["Qwen3_5MoeForConditionalGeneration"], tie_word_embeddings=False
        )
    ),
    "Qwen3-Next-80B-A3B": (
        80,
        released(
            "qwen3_next", 151936, 48, 2048, 5120, 16, 2, 262144, **DELTA, decoder_sparse_step=1, norm_topk_prob=True,
            linear_num_value_heads=32, moe_intermediate_size=512, num_experts=512, num_experts_per_tok=10,
            partial_rotary_factor=0.25, rope_scaling=None, rope_theta=10000000, shared_expert_intermediate_size=512,
            use_sliding_window=False
        )
    ),
    "GLM-4.5-Air": (
        106,
        released(
            "glm4_moe", 151552, 46, 4096, 10944, 96, 8, 131072, attention_bias=True, first_k_dense_replace=1,
            head_dim=128, moe_intermediate_size=1408, n_group=1, n_routed_experts=128, n_shared_experts=1,
            norm_topk_prob=True, num_experts_per_tok=8, num_nextn_predict_layers=1, partial_rotary_factor=0.5,
            rope_scaling=None, rope_theta=1000000, routed_scaling_factor=1.0, topk_group=1, use_qk_norm=False
        )
    ),
    "Hy-MT2-7B": (
        7.5,
        released(
            "hunyuan_v1_dense", 128167, 32, 4096, 14336, 32, 8, 262144, attention_head_dim=128, cla_share_factor=2,
            dense_list=[4096, 0], head_dim=128, rope_theta=10000.0, tie_word_embeddings=True, rope_scaling={
                "alpha": 1000.0, "beta_fast": 32, "beta_slow": 1, "factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0,
                "type": "dynamic"
            }
        )
    ),
    "Hy3-FP8": (
        295,
        released(
            "hy_v3", 120832, 80, 4096, 13312, 64, 8, 262144, **HY3, expert_hidden_dim=1536, num_experts=192,
            num_nextn_predict_layers=1,
            quantization_config={"activation_scheme": "static", "quant_method": "fp8", "kv_cache_scheme": "static"}
        )
    ),
    "Hy-Memory-30B-A3B": (
        30, released("hy_v3", 120832, 48, 2048, 6912, 32, 4, 262144, **HY3, expert_hidden_dim=768, num_experts=128)
    ),
    "Phi-3-mini-4k": (
        3.8,
        released(
            "phi3", 32064, 32, 3072, 8192, 32, 32, 4096, original_max_position_embeddings=4096, rope_scaling=None,
            auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}, sliding_window=2047,
            attention_bias=False
        )
    ),
    "gemma-2-27b": (
        27.2,
        released(
            "gemma2", 256000, 46, 4608, 36864, 32, 16, 8192, attn_logit_softcapping=50.0, cache_implementation="hybrid",
            final_logit_softcapping=30.0, head_dim=128, hidden_act="gelu_pytorch_tanh", query_pre_attn_scalar=144,
            sliding_window=4096, sliding_window_size=4096, _attn_implementation="eager"
        )
    ),
    "gemma-3-27b": (
        27,
        wrapped(
            {
                "head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504, "model_type": "gemma3_text",
                "num_attention_heads": 32, "num_hidden_layers": 62, "num_key_value_heads": 16,
                "query_pre_attn_scalar": 168, "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
                "sliding_window": 1024
            }
        )
    ),
    "gemma-4-31B": (
        30.7,
        wrapped(
            released(
                "gemma4_text", 262144, 60, 5376, 21504, 32, 16, 262144, **LARGE_GEMMA_4, layer_types=every(6, 60),
                enable_moe_block=False, expert_intermediate_size=None, num_experts=None, num_global_key_value_heads=4
            ), architectures=["Gemma4ForConditionalGeneration"], audio_config=None
        )
    ),
    "gemma-4-26B-A4B": (
        25.2,
        wrapped(
            released(
                "gemma4_text", 262144, 30, 2816, 2112, 16, 8, 262144, **LARGE_GEMMA_4, layer_types=every(6, 30),
                enable_moe_block=True, moe_intermediate_size=704, num_experts=128, top_k_experts=8,
                num_global_key_value_heads=2
            )
        )
    ),
    "gemma-4-E2B": (
        4.63,  # Of 5.1, the rest being vision and audio.
        wrapped(
            released(
                "gemma4_text", 262144, 35, 1536, 6144, 8, 1, 131072, **GEMMA_4, layer_types=every(5, 35),
                hidden_size_per_layer_input=256, num_kv_shared_layers=20, use_double_wide_mlp=True, sliding_window=512,
                num_global_key_value_heads=None
            )
        )
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_released_config_declares_its_count_of_weights(name):
    billions, settings = CONFIGS[name]
    settings = text_model.text_settings(settings)
    assert (quantized.reader_for(settings) is not None) == ("quantization_config" in settings)
    family, config = config_json.decoder_config(settings)
    shapes = {
        name: part.whole
        for each in family(config, Scope("", {})).parameters
        for name, part in each.parts.items()
    }
    assert sum(map(math.prod, shapes.values())) / 1e9 == pytest.approx(billions, rel=0.01)
