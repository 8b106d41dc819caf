"""Turns the config of a checkpoint in transformers' layout into a family and a `Config`.

transformers fills in defaults, reads old spellings and computes scaled RoPE frequencies. Anything that would change the
model, and that its family does not do, is refused by name.
"""

import copy
import dataclasses
import math
import textwrap
from typing import Any

from warploom.layers.attention import Heads
from warploom.layers.parameter import Scope
from warploom.models.checkpoints import rope_settings
from warploom.models.config import INT32, Config, check_positive, check_size, unsupported
from warploom.models.decoder import Decoder, families
from warploom.runtime.checks import MAX_HEAD_DIM, MAX_VALUE_DIM
from warploom.runtime.errors import CheckpointError
from warploom.runtime.memory import needs_host_memory

# Settings of related architectures. In a family whose config has no such field, transformers would ignore them, and run
# another model.
_FOREIGN_SETTINGS = (
    "alibi", "attention_chunk_size", "attn_logit_softcapping", "clip_qkv", "dual_chunk_attention_config",
    "final_logit_softcapping", "logit_scale", "n_shared_experts", "no_rope_layers", "num_experts", "num_local_experts",
    "per_layer_config", "query_pre_attn_scalar", "rope_interleaved", "shared_expert_intermediate_size",
    "shared_intermediate_size", "use_bidirectional_attention", "attention_multiplier", "embedding_multiplier",
    "logits_scaling", "residual_multiplier"
)

# The most that each size may be. Kernels count in int32, and transformers builds lists of layers.
_SIZES = {
    "vocab_size": INT32, "hidden_size": INT32, "intermediate_size": INT32, "num_attention_heads": INT32,
    "num_key_value_heads": INT32, "num_hidden_layers": 1024, "head_dim": MAX_HEAD_DIM, "qk_rope_head_dim": MAX_HEAD_DIM,
    "max_position_embeddings": math.inf, "global_head_dim": MAX_VALUE_DIM, "num_global_key_value_heads": INT32
}

# Those of a classifier, for which transformers would make up a name for each label; and one of Mamba layers, whose
# infinity it saves in a form of its own.
_UNREAD_SETTINGS = ("id2label", "label2id", "num_labels", "time_step_limit")


@needs_host_memory("reading the config")
def decoder_config(settings: dict[str, Any]) -> tuple[type[Decoder], Config]:
    """`settings` is the content of config.json."""
    from transformers import AutoConfig

    family = _family(settings)
    _check_features(settings, family)
    rope_settings.check(settings, family.rope_features)
    check_positive(settings, "rms_norm_eps", "rope_theta", "original_max_position_embeddings")
    for name, most in _SIZES.items():  # Before transformers divides by them, or counts up to them.
        if settings.get(name) is not None:
            check_size(name, settings[name], most)
    try:
        read = {name: value for name, value in settings.items() if name not in _UNREAD_SETTINGS}
        config = AutoConfig.for_model(**copy.deepcopy(read))
        rope_settings.check_theta_was_kept(settings, config)
        _check_activation(config, family)
        windows, configs = _windows(config, family), rope_settings.by_layer_type(config, family.rope_features)
        heads = [_heads(each, family) for each in configs.values()]
        rope = rope_settings.table(configs, [each.dim for each in heads], family.rope_features)
        # A family with experts in every layer may have no other MLP.
        mlp_width = getattr(config, "intermediate_size", None) or config.moe_intermediate_size
        ours = Config(
            config.vocab_size, config.hidden_size, mlp_width, heads[-1], windows, rope=rope,
            context=rope_settings.context(config), norm_eps=config.rms_norm_eps, tied_head=config.tie_word_embeddings,
            hf=config, full_heads=heads[0] if heads[0] != heads[-1] else None
        )
        family(ours, Scope("", {}))  # It checks the settings that only it reads.
        return family, ours
    except CheckpointError:
        raise
    except Exception as error:  # transformers' validation raises errors of many types.
        cause = textwrap.shorten(str(error)[:1000], 400)
        raise CheckpointError(f"invalid setting: {cause}") from error


def _family(settings: dict[str, Any]) -> type[Decoder]:
    family = families().get(str(settings.get("model_type")))
    if family is None:
        raise unsupported("model_type", settings.get("model_type"), ", ".join(families()))
    architectures = settings.get("architectures") or [family.architecture]
    listed = architectures if isinstance(architectures, list) else [architectures]
    if family.architecture.lower() not in [str(name).lower() for name in listed]:
        raise unsupported("architectures", architectures, family.architecture)
    return family


def _check_features(settings: dict[str, Any], family: type[Decoder]) -> None:
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[settings["model_type"]]
    aliases = config_class.attribute_map
    own = {field.name for field in dataclasses.fields(config_class)} | {*aliases, *aliases.values()}
    if family.per_layer_settings:
        own.add("per_layer_config")
        _check_per_layer(settings.get("per_layer_config") or {}, family.per_layer_settings)
    code = settings.get("auto_map") or {}
    if not isinstance(code, dict) or not _runs_as(family, code.get("AutoModelForCausalLM")):
        raise unsupported("auto_map", code, "models without code of their own")
    for name in _FOREIGN_SETTINGS:
        if settings.get(name) and name not in own:
            raise unsupported(name, settings[name])
    if settings.get("is_causal") is False:
        raise unsupported("is_causal", False)
    kinds = settings.get("layer_types") or []
    if not isinstance(kinds, list) or not all(isinstance(kind, str) for kind in kinds):
        raise unsupported("layer_types", kinds, "a list of names")


def _check_per_layer(layers: object, allowed: tuple[str, ...]) -> None:
    if not isinstance(layers, dict) or not all(isinstance(own, dict) and {*own} <= {*allowed}
                                               for own in layers.values()):
        raise unsupported("per_layer_config", layers, " and ".join(allowed))


def _runs_as(family: type[Decoder], own_class: object) -> bool:
    return own_class is None or (family.released_with_code and str(own_class).endswith(f".{family.architecture}"))


def _check_activation(config: Any, family: type[Decoder]) -> None:
    name = "hidden_activation" if hasattr(type(config), "hidden_activation") else "hidden_act"
    if getattr(config, name) not in family.hidden_acts:
        raise unsupported(name, getattr(config, name), family.hidden_acts[0])


def _heads(config: Any, family: type[Decoder]) -> Heads:
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    widest = MAX_VALUE_DIM if "head_dim" in family.per_layer_settings else MAX_HEAD_DIM
    if head_dim % 2 or not 2 <= head_dim <= widest:
        raise unsupported("head_dim", head_dim, f"even, up to {widest}")
    check_size("num_key_value_heads", config.num_key_value_heads)
    if config.num_attention_heads % config.num_key_value_heads:
        supported = f"a divisor of {config.num_attention_heads}"
        raise unsupported("num_key_value_heads", config.num_key_value_heads, supported)
    return Heads(config.num_attention_heads, config.num_key_value_heads, head_dim)


def _windows(config: Any, family: type[Decoder]) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None)
    if window == 0 and not getattr(config, "use_sliding_window", True):  # Qwen2-MoE's word for none.
        window = None
    if window is not None:
        if family.windows == "none":
            raise unsupported("sliding_window", window, "in families with windows")
        check_size("sliding_window", window)
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return (window,) * config.num_hidden_layers
    allowed = ["full_attention"] if window is None else ["full_attention", "sliding_attention"]
    if family.windows == "all layers":
        allowed = allowed[-1:]
    allowed += family.other_layer_types
    if len(kinds) != config.num_hidden_layers or not set(kinds) <= set(allowed):
        raise unsupported("layer_types", kinds, f"{' or '.join(allowed)} for each layer")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)
