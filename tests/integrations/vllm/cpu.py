"""Lets vLLM's CUDA build run with no GPU: as its CPU platform, with its model runner's Triton kernels interpreted.

The few C++ kernels that it still calls are written here in PyTorch. Import this before vLLM.
"""

import os

os.environ.update(VLLM_TARGET_DEVICE="cpu", CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1")

import torch
from vllm import _custom_ops
from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

from warploom.integrations.vllm import install
from warploom.integrations.vllm.option import selected_parts

FP8 = torch.float8_e4m3fn
SETTINGS = {
    "block_size": 16, "compilation_config": {"custom_ops": ["none", "-quant_fp8"], "compile_sizes": []},
    "kernel_config": {"enable_jit_warmup": False}
}


def load_plugin():
    """The entry point would refuse this device."""
    os.environ["VLLM_PLUGINS"] = ""
    install(selected_parts())


def _update_config(config, update=current_platform.check_and_update_config):
    """Keeps what the CPU platform turns off: vLLM's own compiler, and for MLA chunked prefill and the prefix cache."""
    mode, tokens = config.compilation_config.mode, config.scheduler_config.max_num_batched_tokens
    update(config)
    config.compilation_config.mode, config.scheduler_config.max_num_batched_tokens = mode, tokens
    config.scheduler_config.enable_chunked_prefill = config.cache_config.enable_prefix_caching = True


def _opaque_moe(runner):
    """As on a GPU, torch.compile does not look inside."""
    return torch.ops.vllm.moe_forward if runner._shared_experts is None else torch.ops.vllm.moe_forward_shared


def _store(cache, rows, slots, dtype, scale):
    rows, slots = rows[:len(slots)][slots >= 0], slots[slots >= 0]
    if dtype.startswith("fp8"):
        rows = (rows.float() / scale.view(-1, 1)).clamp(-448, 448).to(FP8).view(cache.dtype)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def reshape_and_cache_flash(key, value, key_cache, value_cache, slots, dtype, k_scale, v_scale):
    _store(key_cache, key, slots, dtype, k_scale)
    _store(value_cache, value, slots, dtype, v_scale)


def concat_and_cache_mla(latents, k_pe, cache, slots, kv_cache_dtype, scale, **_):
    _store(cache, torch.cat([latents, k_pe], -1), slots, kv_cache_dtype, scale)


def scaled_fp8_quant(x, scale, **_):
    return (x.float() / scale).clamp(-448, 448).to(FP8), scale


_custom_ops.scaled_fp8_quant = scaled_fp8_quant
_custom_ops.reshape_and_cache_flash, _custom_ops.concat_and_cache_mla = reshape_and_cache_flash, concat_and_cache_mla
current_platform.check_and_update_config = _update_config
current_platform.get_device_capability = lambda *_: DeviceCapability(9, 0)
FixFunctionalizationPass.__call__ = lambda *_: None  # It only rewrites calls of those kernels.
MoERunner._select_forward = _opaque_moe
auto_gptq.verify_marlin_supported = lambda **_: None  # On a CPU it refuses int8.
torch.ops._C.init_cpu_memory_env = lambda _nodes: None
