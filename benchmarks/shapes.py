"""The shapes of the models that benchmarks fill with random weights, and a tokenizer for them."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    DeepseekV3Config,
    GptOssConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

XINGLING = LlamaConfig(
    vocab_size=151_669, hidden_size=1536, intermediate_size=4096, num_hidden_layers=16, num_attention_heads=24,
    max_position_embeddings=1024, attention_bias=True, mlp_bias=True, tie_word_embeddings=True
)
LLAMA_8B = LlamaConfig(
    vocab_size=128_256, hidden_size=4096, intermediate_size=14336, num_hidden_layers=32, num_attention_heads=32,
    num_key_value_heads=8, max_position_embeddings=1024
)
QWEN3_4B = Qwen3Config(
    vocab_size=151_936, hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_attention_heads=32,
    num_key_value_heads=8, head_dim=128, tie_word_embeddings=True
)
# A third of Qwen3-30B-A3B's layers.
QWEN3_MOE = Qwen3MoeConfig(
    vocab_size=151_936, hidden_size=2048, intermediate_size=6144, moe_intermediate_size=768, num_hidden_layers=16,
    num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8,
    norm_topk_prob=True
)
QWEN3_5_4B = Qwen3_5TextConfig(
    vocab_size=248_320, hidden_size=2560, intermediate_size=9216, num_hidden_layers=32, num_attention_heads=16,
    num_key_value_heads=4, head_dim=256, linear_num_key_heads=16, linear_num_value_heads=32, tie_word_embeddings=True,
    mamba_ssm_dtype="float32",
    rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
)
GPT_OSS_20B = GptOssConfig(num_hidden_layers=24, num_local_experts=32)
# Four of its 61 layers, and a quarter of its experts and of its vocabulary. The whole head would be half of a step.
DEEPSEEK_V3 = DeepseekV3Config(
    vocab_size=32_320, num_hidden_layers=4, first_k_dense_replace=1, n_routed_experts=64, num_nextn_predict_layers=0,
    scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, max_position_embeddings=163_840, rope_parameters={
        "rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096,
        "beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0
    }
)
# For trying a benchmark out on the CPU.
TINY = LlamaConfig(
    vocab_size=4096, hidden_size=128, intermediate_size=256, num_hidden_layers=3, num_attention_heads=2,
    num_key_value_heads=1
)

WORDS = ["the", "a", "of", "and", "to", "in", "is", "that", "it", "was", "for", "on", "are", "as"]


def made_up_tokenizer(size):
    """Each token is a word."""
    words = WORDS + [f"w{index}" for index in range(len(WORDS), size)]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "the"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core)
