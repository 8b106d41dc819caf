"""Small random checkpoints, in which every weight, bias and norm gain changes the logits."""

from pathlib import Path

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

SETTINGS = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}

EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2}
GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 6.0,
    "residual_multiplier": 0.3,
    "logits_scaling": 1.7,
}
GEMMA = {"sliding_window": 9, "query_pre_attn_scalar": 24, "tie_word_embeddings": True}
SIGMOID = {"num_experts_per_tok": 3, "moe_intermediate_size": 32}
FAMILY_SETTINGS = {
    "gpt_oss": EXPERTS | {"sliding_window": 9, "max_position_embeddings": 131072},
    "gemma2": GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    "gemma3_text": GEMMA | {"layer_types": ["sliding_attention", "full_attention"]},
    "glm4_moe": SIGMOID | {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5},
    "hy_v3": SIGMOID | {"num_experts": 6},
    "granitemoehybrid": EXPERTS | GRANITE | {"shared_intermediate_size": 64, "layer_types": ["attention"] * 2},
    "mixtral": EXPERTS,
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 96, "intermediate_size": 64},
    "qwen2_moe": {
        "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64
    },
    "granite": GRANITE,
    "granitemoe": EXPERTS | GRANITE,
    "granitemoeshared": EXPERTS | GRANITE | {"shared_intermediate_size": 64},
}
FAMILY_SETTINGS["deepseek_v3"] = FAMILY_SETTINGS["glm4_moe"] | {
    "num_key_value_heads": 4, "first_k_dense_replace": 1, "q_lora_rank": 32, "kv_lora_rank": 48, "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16, "v_head_dim": 32
}
FAMILY_SETTINGS["gemma4_unified_text"] = {
    "sliding_window": 9, "tie_word_embeddings": True, "layer_types": ["sliding_attention", "full_attention"],
    "global_head_dim": 32, "final_logit_softcapping": 2.0, "attention_k_eq_v": True, "num_global_key_value_heads": 1
}
FAMILY_SETTINGS["gemma4_text"] = FAMILY_SETTINGS["gemma4_unified_text"] | {"hidden_size_per_layer_input": 0}
HYBRID = {
    "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 32
}
FAMILY_SETTINGS["qwen3_5_text"] = HYBRID
FAMILY_SETTINGS |= dict.fromkeys(("qwen3_5_moe_text", "qwen3_next"), HYBRID | FAMILY_SETTINGS["qwen2_moe"])


def save_tiny(folder, model_type="llama", dtype=torch.float32, **config_overrides):
    """Saves a transformers model, with no tokenizer and no stop id, and returns it."""
    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    settings = SETTINGS | FAMILY_SETTINGS.get(model_type, {}) | config_overrides
    settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    config = AutoConfig.for_model(model_type, **settings)
    options = {"attn_implementation": "eager"} if model_type == "gemma2" else {}  # The others ignore its cap.
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, **options).eval().requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        has_offset = "norm" in name and not parameter.any()
        parameter.copy_(_random(name, parameter.shape, generator) - int(has_offset))
        if model_type.startswith("gemma4") and "k_norm" in name:  # Nothing else scales its scores.
            parameter /= len(parameter)**0.5
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            buffer.copy_(_random(name, buffer.shape, generator))
    model.save_pretrained(folder)
    return model


def save_xingling(path_or_folder, exported=False, vocabulary=300, width=128, mlp_width=192, layers=2, prefix=""):
    """Saves a `.pth` file, or the exported folder, and returns the state dict without `prefix`."""
    shapes = {"embedding.weight": (vocabulary, width), "norm.weight": (width,)}
    products = {f"attn.{name}": (width, width) for name in "QKVW"}
    products |= {"ffn.W1": (mlp_width, width), "ffn.V": (mlp_width, width)}
    products |= {"ffn.W2": (width, mlp_width)}
    for layer in range(layers):
        shapes |= {f"blocks.{layer}.{norm}.weight": (width,)
                   for norm in ("norm1", "norm2")}
        for name, shape in products.items():
            shapes[f"blocks.{layer}.{name}.weight"] = shape
            shapes[f"blocks.{layer}.{name}.bias"] = shape[:1]
    generator = torch.Generator().manual_seed(0)
    state = {name: _random(name, shape, generator) for name, shape in shapes.items()}

    path = Path(path_or_folder)
    if exported:
        for name, tensor in state.items():
            file = path / f"{name.replace('.', '/')}.bin"
            file.parent.mkdir(parents=True, exist_ok=True)
            tensor.numpy().tofile(file)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save({prefix + name: tensor for name, tensor in state.items()}, path)
    return state


def _random(name, shape, generator):
    """Scaled so that activations, attention scores and logits all stay near 1."""
    noise = torch.randn(shape, generator=generator)
    if name.endswith("A_log"):  # Some heads remember for pages.
        return noise - 4
    if name.endswith("layer_scalar"):
        return 0.6 + 0.1 * noise
    if "norm" in name or name.endswith(("router.scale", "per_expert_scale")):
        return 1 + 0.3 * noise
    if name.endswith(("sinks", "gate_up_proj_bias")):  # Some of the latter reach gpt-oss's limits.
        return 4 * noise
    return 0.3 * noise if name.endswith(".bias") else noise / shape[-1]**0.5
