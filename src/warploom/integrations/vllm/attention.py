"""Chooses between Warploom's attention backends and vLLM's, layer by layer."""

from typing import Any

from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.attention.selector import AttentionSelectorConfig

from warploom.integrations.vllm.log import verdict
from warploom.integrations.vllm.mla import WarploomMLABackend
from warploom.integrations.vllm.paged import WarploomBackend


def install() -> None:
    """vLLM has no hook for a backend that is preferred but not forced, so this wraps the platform's choice."""
    for backend in (WarploomBackend, WarploomMLABackend):
        register_backend(backend.get_name(), ".".join(backend.full_cls_name()))
    choose_stock = current_platform.get_attn_backend_cls

    def choose(
        selected_backend: AttentionBackendEnum | None, attn_selector_config: AttentionSelectorConfig, **options: Any
    ) -> str:
        config = attn_selector_config
        backend = WarploomMLABackend if config.use_mla else WarploomBackend
        reasons = backend.validate_configuration(
            device_capability=current_platform.get_device_capability(), **config._asdict()
        )
        if selected_backend is not None and selected_backend.name != backend.get_name():
            reasons = [f"{selected_backend.name} was selected"]
        layers = f"{'latent' if config.use_mla else config.attn_type} attention with heads of {config.head_size}"
        if verdict(layers, ", ".join(reasons) or None)[0]:
            return ".".join(backend.full_cls_name())
        return choose_stock(selected_backend, attn_selector_config=config, **options)

    current_platform.get_attn_backend_cls = choose
