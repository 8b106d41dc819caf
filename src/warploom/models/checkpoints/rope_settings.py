"""RoPE's part of config.json. `features` is a family's `rope_features`, and `config` is transformers' own."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from warploom.models.config import Rope, RopeTable, check_number, check_positive, unsupported
from warploom.runtime.errors import CheckpointError

_TYPES = ("default", "linear", "llama3", "yarn", "longrope")
_NUMBERS = (
    "rope_theta", "factor", "attention_factor", "low_freq_factor", "high_freq_factor", "alpha",
    "original_max_position_embeddings"
)
_YARN_NUMBERS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")  # 0 asks for the default.
_FULL, _SLIDING = "full_attention", "sliding_attention"


def check(settings: dict[str, Any], features: Collection[str]) -> None:
    """Before transformers reads them."""
    for name in ("rope_scaling", "rope_parameters"):
        if not isinstance(stated := settings.get(name), dict):
            continue
        nested = [value for value in stated.values() if isinstance(value, dict)]
        if nested and "by layer type" not in features:
            raise unsupported(name, stated, "one RoPE for all layers")
        for rope in nested or [stated]:
            kind = rope.get("rope_type", rope.get("type", "default"))
            feature = "ntk alpha" if kind == "dynamic" and rope.get("alpha") else kind
            if kind not in _TYPES and not (feature in ("ntk alpha", "proportional") and feature in features):
                raise unsupported(f"{name}.rope_type", kind, ", ".join(_TYPES))
            check_positive(rope, *_NUMBERS, *filter(rope.get, _YARN_NUMBERS))


def check_theta_was_kept(settings: dict[str, Any], config: Any) -> None:
    """transformers lets `rope_scaling` replace all of `rope_parameters`, even its theta."""
    stated = (settings.get("rope_parameters") or {}).get("rope_theta")
    if stated not in (None, config.rope_parameters.get("rope_theta")):
        raise CheckpointError(
            f"rope_scaling hides rope_parameters and its rope_theta of {stated}: "
            "move the scaling settings into rope_parameters"
        )


def by_layer_type(config: Any, features: Collection[str]) -> dict[str | None, Any]:
    """The config as each type of layer sees it, that with no window first. None stands for all types."""
    if "by layer type" not in features:
        return {None: config}
    # transformers completes only the settings of types that some layer has.
    kinds = [kind for kind in (_FULL, _SLIDING) if kind in config.layer_types]
    differ = getattr(config, "is_heterogeneous", False)
    return {kind: config.per_layer_config[kind] if differ else config for kind in kinds}


def table(configs: Mapping[str | None, Any], head_dims: list[int], features: Collection[str]) -> RopeTable:
    """`configs` is from `by_layer_type`, and each has a head dim."""
    return RopeTable(
        *(_rope(config, kind, dim, features) for (kind, config), dim in zip(configs.items(), head_dims, strict=True))
    )


def _rope(config: Any, layer_type: str | None, head_dim: int, features: Collection[str]) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind, theta, share = parameters["rope_type"], parameters["rope_theta"], parameters.get("partial_rotary_factor", 1.0)
    check_number("rope_theta", theta)
    if share != 1.0 and "partial" not in features and kind != "proportional":
        raise unsupported("partial_rotary_factor", share, 1.0)
    check_number("partial_rotary_factor", share)
    dim = int(head_dim * share)
    if dim % 2 or dim > head_dim:
        raise unsupported("partial_rotary_factor", share, f"an even part of a head's {head_dim} features")
    if kind == "default":
        if "factor" in parameters and parameters["factor"] != 1:
            raise unsupported("rope_scaling", parameters, "a factor with a rope_type")
        return Rope.plain(theta, dim)
    if kind == "proportional":  # The first pairs of a RoPE over the whole head.
        first = Rope.plain(theta, head_dim).frequencies[:dim // 2]
        return Rope(tuple(frequency / parameters.get("factor", 1.0) for frequency in first))
    if kind == "dynamic":  # With an alpha it is a fixed change of theta.
        return Rope.plain(theta * parameters["alpha"]**(dim / (dim - 2)), dim)

    def scaled(length: int | None) -> tuple[tuple[float, ...], float]:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length, layer_type=layer_type)
        if not (frequencies.isfinite().all() and math.isfinite(gain)):
            raise unsupported("rope_parameters", parameters, "settings that give finite angles")
        return tuple(frequencies.tolist()), gain

    if kind != "longrope":
        return Rope(*scaled(None))
    short = parameters["original_max_position_embeddings"]
    return Rope(*scaled(short + 1), scaled(short)[0], short)


def context(config: Any) -> int:
    """Linear scaling and YaRN stretch the length that a model was trained on by their factor.

    `max_position_embeddings` is that length, unless the config states another. Llama 3's scaling gives no length: Llama
    3.2 has a factor of 32, and 16 times its original context. Nor do settings by layer type.
    """
    parameters, stated = config.rope_parameters, config.max_position_embeddings
    name = "original_max_position_embeddings"
    original = parameters.get(name) or getattr(config, name, None) or stated
    if parameters.get("rope_type") in ("linear", "yarn") and parameters["factor"]:
        return max(stated, int(parameters["factor"] * original))
    return stated
