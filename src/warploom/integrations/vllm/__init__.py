"""A plugin that runs vLLM's attention, quantised linear layers and experts on Warploom's operators.

vLLM calls `register` in each of its processes, through the entry point `vllm.general_plugins`. Unless `WARPLOOM_VLLM`
is set, that imports and changes nothing.
"""

import importlib

from warploom.integrations.vllm.option import VARIABLE, selected_parts
from warploom.runtime.errors import BackendError, DeviceError

VLLM_VERSION = "0.36"  # The hooks are no stable interface, and some are private.


def register() -> None:
    if not (parts := selected_parts()):
        return
    import vllm

    if vllm.__version__.split(".")[:2] != VLLM_VERSION.split("."):
        raise BackendError(f"{VARIABLE}: Warploom's plugin needs vLLM {VLLM_VERSION}, not {vllm.__version__}")
    from vllm.platforms import current_platform

    if not (current_platform.is_cuda() and current_platform.is_device_capability(90)):
        found = current_platform.get_device_name() if current_platform.is_cuda() else current_platform.device_name
        raise DeviceError(f"{VARIABLE}: Warploom's plugin needs a Hopper GPU (sm_90), and found {found or 'none'}")
    install(parts)


def install(parts: list[str]) -> None:
    """Puts these parts ahead of vLLM's own kernels. A second call changes nothing."""
    from vllm import envs

    if VARIABLE in envs.environment_variables:
        return
    # vLLM keys its torch.compile cache by these variables. Without this it would load a graph of other kernels.
    envs.environment_variables[VARIABLE] = lambda: ",".join(parts)
    for part in parts:
        if part != "cascade":  # A setting of attention.
            importlib.import_module(f"{__name__}.{part}").install()
