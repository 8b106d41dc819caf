"""The text model in a checkpoint that also holds a vision or audio model, or layers of multi-token prediction (MTP)."""

import re
from collections.abc import Mapping
from typing import Any

from warploom.layers.parameter import StoredTensor
from warploom.models.config import unsupported
from warploom.models.decoder import families

_WRAPPED = re.compile(r"^(?:model\.language_model\.|language_model\.(?:model\.)?)(?=(lm_head)?)")
_OTHER_MODALITIES = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio)\."
)
_LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")
_OUTER_SETTINGS = ("auto_map", "eos_token_id", "quantization_config", "tie_word_embeddings")


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """config.json's content, or for a vision model what its text model's would be."""
    wrappers = {family.wrapped_in: name for name, family in families().items() if family.wrapped_in}
    if (model_type := wrappers.get(str(settings.get("model_type")))) is None:
        return settings
    if not isinstance(text := settings.get("text_config"), dict):
        raise unsupported("text_config", text, "an object")
    architectures = settings.get("architectures")
    if architectures and "ForConditionalGeneration" not in str(architectures):
        raise unsupported("architectures", architectures, "a class that generates")
    if text.get("model_type", model_type) != model_type:
        raise unsupported("text_config.model_type", text["model_type"], model_type)
    outer = {name: settings[name] for name in _OUTER_SETTINGS if settings.get(name) is not None}
    return text | outer | {"model_type": model_type}


def text_tensors(tensors: Mapping[str, StoredTensor], config: Any) -> dict[str, StoredTensor]:
    """Under the names that they have in a text model. `config` is transformers'."""
    layers, extra = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", 0)
    mtp_layers = range(layers, layers + (extra if isinstance(extra, int) else 0))

    def is_read(name: str) -> bool:
        is_mtp = name.startswith("mtp.") or ((layer := _LAYER.match(name)) and int(layer[1]) in mtp_layers)
        # Old checkpoints store RoPE's frequencies, which follow from the config.
        return not (is_mtp or _OTHER_MODALITIES.match(name) or name.endswith("rotary_emb.inv_freq"))

    renamed = {_WRAPPED.sub(lambda found: "" if found[1] else "model.", name): each for name, each in tensors.items()}
    return {name: tensor for name, tensor in renamed.items() if is_read(name)}
