"""How vLLM 0.36 runs a model on Hopper without downloads, and the variants of it that may be faster.

FlashInfer's CUDA kernels are left out: they are downloaded, or take minutes to compile.
"""

from collections.abc import Callable
from typing import NamedTuple

from benchmarks.side_by_side import schemes

_STATE_PADDING = 1.2  # At most: a state is padded to a page of whole blocks of tokens, and ReplaySSM adds its rings.
_OFFLINE = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "HF_HUB_OFFLINE": "1"}
_CUTLASS = {"VLLM_USE_DEEP_GEMM": "0", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"}  # For blockwise FP8.
DRAFTS = {
    "ngram": {"method": "ngram_gpu", "num_speculative_tokens": 7, "prompt_lookup_min": 2, "prompt_lookup_max": 8},
    "suffix": {"method": "suffix", "num_speculative_tokens": 15, "enable_adaptive_verification": True},
}


class Variant(NamedTuple):
    suits: Callable  # Takes a model.
    options: dict
    environment: dict


VARIANTS = {
    "vllm": Variant(lambda model: True, {}, {}),
    # In blockwise FP8 it refuses DeepSeek's matrix of 2,112 rows.
    "vllm-humming": Variant(
        lambda model: model.scheme in (schemes.GPTQ, schemes.MXFP4),
        {"linear_backend": "humming", "moe_backend": "humming"}, {}
    ),
    # It compiles only the sizes of step that the race runs, and keeps the checkpoint's scales.
    "vllm-deepgemm": Variant(
        lambda model: model.scheme is schemes.FP8, {},
        {"VLLM_USE_DEEP_GEMM": "1", "VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_USE_DEEP_GEMM_E8M0": "0"}
    ),
    "vllm-replayssm": Variant(lambda model: model.state_bytes, {"use_replayssm": True}, {}),
}
PEERS = tuple(VARIANTS)
# vLLM on Warploom's kernels is no peer. It runs only if it is named, and its results have files of their own.
PLUGINS = {"vllm-plugin": "1", "vllm-plugin-cascade": "attention,linear,moe,cascade"}
VARIANTS |= {
    name: Variant(lambda model: model.scheme is not schemes.MXFP4, {"moe_backend": "auto"}, {"WARPLOOM_VLLM": parts})
    for name, parts in PLUGINS.items()
}


def as_granite(shape):
    """What makes vLLM's Granite compute SmolLM3, which it has no class for. Nothing for another model."""
    if shape.model_type != "smollm3":
        return None
    return {
        "architectures": ["GraniteForCausalLM"], "attention_sinks": False, "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0, "attention_multiplier": (shape.hidden_size // shape.num_attention_heads)**-0.5,
        "layer_rope_theta": [shape.rope_parameters["rope_theta"] * has_rope for has_rope in shape.no_rope_layers]
    }


def cache_bytes(model, tokens, requests):
    """With recurrent layers, a layer's page is as large as a state, and each request may leave one nearly empty."""
    states, caches = len(model.decoder.states), len(model.decoder.caches)
    page = _STATE_PADDING * model.state_bytes / max(states, 1)
    return tokens * model.token_bytes + int(requests * page * (states + caches))


def options(variant, model, cache):
    """Those that an engine and a server share. With a cache of so many bytes, it takes no more than it needs."""
    found = {"kv_cache_memory_bytes": cache, "gpu_memory_utilization": 0.02, "moe_backend": "triton"}
    return found | ({"quantization": model.quantize} if model.quantize else {}) | VARIANTS[variant].options


def environment(variant, model):
    stock = _OFFLINE | {"WARPLOOM_VLLM": "0"} | (_CUTLASS if model.scheme is schemes.FP8 else {})
    return stock | VARIANTS[variant].environment
