"""Small random checkpoints in blockwise FP8."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.models.harness import edit_config, edit_tensors
from tests.models.tiny import save_tiny
from warploom.runtime.checks import FP8

CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
KEPT = ("embed_tokens", "lm_head", "mlp.gate.", "moe.gate.", "router")


def quantize(matrix, powers_of_two=False):
    """`(stored, scale, real)`. Scales differ widely, so that one in the wrong place shows."""
    *experts, rows, columns = matrix.shape
    exponents = torch.rand(*experts, -(-rows // 128), -(-columns // 128)) * 4
    scale = (matrix.abs().max() / 400 * 2**exponents).to(matrix.dtype)
    scale = scale.log2().ceil().exp2() if powers_of_two else scale
    each = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)[..., :rows, :columns].float()
    stored = (matrix / each).to(FP8)
    return stored, scale, stored.float() * each


def save_fp8(folder, family="qwen3", dtype=torch.float32, kept=KEPT, fused=False, powers_of_two=False, **settings):
    """Saves an FP8 checkpoint, and in `folder / "real"` the same values without FP8."""
    model, real = save_tiny(folder, family, dtype, **settings), folder / "real"
    for target in (folder, real):
        model.save_pretrained(target, save_original_format=not fused)
    quantised, widened = {}, {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if tensor.ndim > 1 and not any(part in name for part in kept):
            quantised[name], quantised[f"{name}_scale_inv"], widened[name] = quantize(tensor, powers_of_two)
    edit_tensors(folder, quantised)
    edit_tensors(real, widened)
    stated = {"modules_to_not_convert": list(kept)} | ({"scale_fmt": "ue8m0"} if powers_of_two else {})
    edit_config(folder, quantization_config=CONFIG | stated)
    return AutoModelForCausalLM.from_pretrained(real, dtype=torch.float32)
