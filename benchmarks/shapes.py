"""The shapes of the models that benchmarks fill with random weights, and a tokenizer for them."""

from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast, Qwen3Config, Qwen3MoeConfig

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
