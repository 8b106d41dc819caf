"""Says in vLLM's log which kernel each kind of layer gets."""

from vllm.logger import init_logger

_logger = init_logger("vllm.plugins.warploom")  # vLLM shows only the loggers under its own.


def verdict(layers: str, reason: str | None) -> tuple[bool, str | None]:
    """Whether Warploom takes these layers, and else why not, in the form that vLLM's kernel selection expects."""
    if reason is None:
        _logger.info_once("Warploom runs %s", layers)
    else:
        _logger.info_once("Warploom leaves %s to vLLM: %s", layers, reason)
    return reason is None, reason
