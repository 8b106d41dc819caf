"""Turns the config of a Llama, Mistral, Qwen2 or Qwen3 checkpoint into a `DecoderConfig`.

transformers fills in defaults, reads old spellings and computes scaled RoPE frequencies. Anything
that would change the model, and that the decoder does not do, is refused by name.
"""

import copy
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from warploom.models.config import DecoderConfig, Rope
from warploom.runtime.checks import MAX_HEAD_DIM
from warploom.runtime.errors import CheckpointError


class Family(NamedTuple):
    architecture: str
    features: Callable[[Any], dict[str, bool]]  # DecoderConfig's flags, from transformers' config.


def _attention_bias(config: Any) -> dict[str, bool]:
    return {"qkv_bias": config.attention_bias, "o_bias": config.attention_bias}


FAMILIES = {
    "llama": Family("LlamaForCausalLM", lambda c: {**_attention_bias(c), "mlp_bias": c.mlp_bias}),
    "mistral": Family("MistralForCausalLM", lambda c: {}),
    "qwen2": Family("Qwen2ForCausalLM", lambda c: {"qkv_bias": True}),
    "qwen3": Family("Qwen3ForCausalLM", lambda c: {**_attention_bias(c), "qk_norm": True}),
}

NAMES = {
    "embedding": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
    "attention_norm": "model.layers.{}.input_layernorm",
    "mlp_norm": "model.layers.{}.post_attention_layernorm",
    **{role: f"model.layers.{{}}.self_attn.{role}_proj" for role in ("q", "k", "v", "o")},
    **{role: f"model.layers.{{}}.self_attn.{role}" for role in ("q_norm", "k_norm")},
    **{role: f"model.layers.{{}}.mlp.{role}_proj" for role in ("gate", "up", "down")},
}

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")

# Settings of related architectures. transformers would ignore them here, and run another model.
_FOREIGN_SETTINGS = (
    "alibi", "attention_chunk_size", "attention_multiplier", "attn_logit_softcapping", "clip_qkv",
    "dual_chunk_attention_config", "embedding_multiplier", "final_logit_softcapping",
    "logit_scale", "logits_scaling", "no_rope_layers", "num_experts", "num_local_experts",
    "quantization_config", "query_pre_attn_scalar", "residual_multiplier", "rope_interleaved",
    "use_bidirectional_attention",
)  # fmt: skip

_SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers",
    "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip


def decoder_config(settings: dict[str, Any]) -> DecoderConfig:
    """`settings` is the content of config.json."""
    from transformers import AutoConfig

    family = _family(settings)
    _check_features(settings)
    _check_positive(settings, *_SIZES, "rms_norm_eps")  # transformers divides by some of them.
    try:
        config = AutoConfig.for_model(**copy.deepcopy(settings))
        head_dim = getattr(config, "head_dim", None) or (
            config.hidden_size // config.num_attention_heads
        )
        _check_shape(config, head_dim)
        _check_theta_was_kept(settings, config)
        rope, context = _rope(config, head_dim)
    except CheckpointError:
        raise
    except Exception as error:  # transformers' validation raises errors of many types.
        raise CheckpointError(f"invalid setting: {' '.join(str(error).split())}") from error
    return DecoderConfig(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        q_heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        context=context,
        rope=rope,
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        **family.features(config),
    )


def _unsupported(name: str, value: object, supported: object = None) -> CheckpointError:
    hint = "" if supported is None else f" (supported: {supported})"
    return CheckpointError(f"{name} = {value!r} is not supported{hint}")


def _family(settings: dict[str, Any]) -> Family:
    family = FAMILIES.get(str(settings.get("model_type")))
    if family is None:
        raise _unsupported("model_type", settings.get("model_type"), ", ".join(FAMILIES))
    architectures = settings.get("architectures") or [family.architecture]
    listed = architectures if isinstance(architectures, list) else [architectures]
    if family.architecture.lower() not in [str(name).lower() for name in listed]:
        raise _unsupported("architectures", architectures, family.architecture)
    return family


def _check_features(settings: dict[str, Any]) -> None:
    if "AutoModelForCausalLM" in (settings.get("auto_map") or ()):
        raise _unsupported("auto_map", settings["auto_map"], "models without code of their own")
    for name in _FOREIGN_SETTINGS:
        if settings.get(name):
            raise _unsupported(name, settings[name])
    if settings.get("is_causal") is False:
        raise _unsupported("is_causal", False)
    for name in ("rope_scaling", "rope_parameters"):
        if isinstance(rope := settings.get(name), dict):
            kind = rope.get("rope_type", rope.get("type", "default"))
            if kind not in _ROPE_TYPES:
                raise _unsupported(f"{name}.rope_type", kind, ", ".join(_ROPE_TYPES))
            if any(isinstance(value, dict) for value in rope.values()):
                raise _unsupported(name, rope, "one RoPE for all layers")


def _check_positive(settings: dict[str, Any], *names: str) -> None:
    """Types, and settings that are left out, are for transformers to judge."""
    for name in names:
        if isinstance(value := settings.get(name), int | float) and not 0 < value < math.inf:
            raise _unsupported(name, value, "more than 0")


def _check_theta_was_kept(settings: dict[str, Any], config: Any) -> None:
    """transformers lets `rope_scaling` replace all of `rope_parameters`, even its theta."""
    stated = (settings.get("rope_parameters") or {}).get("rope_theta")
    if stated not in (None, config.rope_parameters["rope_theta"]):
        raise CheckpointError(
            f"rope_scaling hides rope_parameters and its rope_theta of {stated}: "
            "move the scaling settings into rope_parameters"
        )


def _check_shape(config: Any, head_dim: int) -> None:
    if config.hidden_act not in ("silu", "swish"):
        raise _unsupported("hidden_act", config.hidden_act, "silu")
    if head_dim % 2 or not 2 <= head_dim <= MAX_HEAD_DIM:
        raise _unsupported("head_dim", head_dim, f"even, up to {MAX_HEAD_DIM}")
    if config.num_attention_heads % config.num_key_value_heads:
        supported = f"a divisor of {config.num_attention_heads}"
        raise _unsupported("num_key_value_heads", config.num_key_value_heads, supported)


def _rope(config: Any, head_dim: int) -> tuple[Rope, int]:
    """The rotation, and the context that it is good for."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters, context = config.rope_parameters, config.max_position_embeddings
    kind = parameters["rope_type"]
    if not isinstance(parameters["rope_theta"], int | float):
        raise _unsupported("rope_theta", parameters["rope_theta"], "a number")
    _check_positive(parameters, "rope_theta", "factor", "original_max_position_embeddings")
    if parameters.get("partial_rotary_factor", 1.0) != 1.0:
        raise _unsupported("partial_rotary_factor", parameters["partial_rotary_factor"], 1.0)
    if kind == "default":
        if "factor" in parameters and parameters["factor"] != 1:
            raise _unsupported("rope_scaling", parameters, "a factor with a rope_type")
        return Rope.plain(parameters["rope_theta"], head_dim), context
    if kind == "yarn" and parameters["factor"]:  # Qwen's configs keep the unscaled length.
        scaled = parameters["factor"] * parameters["original_max_position_embeddings"]
        context = max(context, int(scaled))
    frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    return Rope(tuple(frequencies.tolist()), gain), context


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window is not None and (config.model_type == "llama" or window < 1):
        raise _unsupported("sliding_window", window, "1 or more, in Mistral and Qwen models")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return (window,) * config.num_hidden_layers
    allowed = ["full_attention"] if window is None else ["full_attention", "sliding_attention"]
    if len(kinds) != config.num_hidden_layers or not set(kinds) <= set(allowed):
        raise _unsupported("layer_types", kinds, f"{' or '.join(allowed)} for each layer")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
