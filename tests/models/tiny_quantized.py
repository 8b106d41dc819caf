"""Small random checkpoints in GPTQ, AWQ, compressed-tensors and per-tensor FP8.

`test_checkpoint_formats.py` holds these writers to what the formats' own libraries wrote.
"""

import re
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM

from tests.models.harness import ABSENT, edit_config, edit_tensors
from tests.models.tiny import save_tiny

FP8, CT = torch.float8_e4m3fn, "compressed-tensors"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIZES = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 256}


class Scheme(NamedTuple):
    method: str  # "gptq", "gptq_v2", "awq", "compressed-tensors" or "fp8".
    element: str = "int4"
    group: int | str = 32  # Or "channel", "tensor" or "block".
    symmetric: bool = True
    act_order: bool = False
    packed: bool = True  # Of int8 in compressed-tensors.
    scale_dtype: torch.dtype = torch.float16

    @property
    def bits(self):
        return int(self.element[-1])

    def __str__(self):
        traits = {"zeros": not self.symmetric, "act_order": self.act_order, "unpacked": not self.packed}
        return "-".join([self.method, self.element, str(self.group), *filter(traits.get, traits)])


class Matrix(NamedTuple):
    codes: torch.Tensor  # Integers count from their lowest value.
    scale: torch.Tensor
    zero: torch.Tensor
    g_idx: torch.Tensor
    real: torch.Tensor


def draw(scheme, shape, seed=0, order_seed=0, lowest_zero=1):
    """A matrix whose products stay near 1. Scales differ widely, so that one in the wrong place shows."""
    (rows, size_k), random = shape, np.random.RandomState(seed)  # numpy keeps this generator's values fixed.

    def integers(low, high, *size):
        return torch.from_numpy(random.randint(low, high, size))

    height, width = {"channel": (1, size_k), "tensor": shape, "block": (128, 128)}.get(scheme.group, (1, scheme.group))
    g_idx, grid = torch.arange(size_k) // width, (-(-rows // height), -(-size_k // width))
    if scheme.act_order:
        g_idx = g_idx[np.random.RandomState(order_seed).permutation(size_k)]
    codes, zero = integers(0, 2**scheme.bits, *shape), torch.full(grid, 2**(scheme.bits - 1))
    if not scheme.symmetric:
        zero = integers(lowest_zero, 16, *grid)

    def spread(values):
        return values[torch.arange(rows) // height][:, g_idx]

    steps = (codes - spread(zero)).float()
    if scheme.element == "fp8":
        steps = codes = steps.to(FP8).float()
    scale = integers(500, 2000, *grid) / 1300 / (2**scheme.bits / 3) / size_k**0.5
    if scheme.element == "mxfp4":
        codes[codes == 8] = 0  # compressed-tensors writes no -0.
        steps, scale = E2M1[codes], 2.0**integers(-7, -4, *grid)
    scale = scale.to(scheme.scale_dtype)
    return Matrix(codes, scale, zero, g_idx, steps * spread(scale).float())


def words(values, bits, order=None):
    """Packs the last axis into int32. `order` lists which of a word's values lie in it, from its low end."""
    count = 32 // bits
    values = pad(values, (0, -values.shape[-1] % count)).unflatten(-1, (-1, count))[..., order or [*range(count)]]
    return (values << torch.arange(0, 32, bits)).sum(-1).int()


def tensors_of(scheme, matrix):
    """By the ends of their names."""
    write = {"awq": _awq, CT: _compressed_tensors, "fp8": _compressed_tensors}.get(scheme.method, _gptq)
    return {name: tensor.contiguous() for name, tensor in write(scheme, matrix).items()}


def _gptq(scheme, matrix):
    zeros = words(matrix.zero.T, scheme.bits)
    if scheme.method == "gptq":
        zeros -= words(torch.ones_like(matrix.zero.T), scheme.bits)
    qweight = words(matrix.codes, scheme.bits).T
    return {"qweight": qweight, "qzeros": zeros, "scales": matrix.scale.T, "g_idx": matrix.g_idx.int()}


def _awq(_scheme, matrix):
    qweight, qzeros = (words(each.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (matrix.codes, matrix.zero))
    return {"qweight": qweight, "qzeros": qzeros, "scales": matrix.scale.T}


def _compressed_tensors(scheme, matrix):
    codes, scale = matrix.codes, matrix.scale.flatten() if scheme.group == "tensor" else matrix.scale
    if scheme.element == "mxfp4":
        return {"weight_packed": words(codes, 4).view(torch.uint8), "weight_scale": (scale.log2() + 127).byte()}
    if scheme.element == "fp8":
        return {"weight": codes.to(FP8), "weight_scale": scale[0] if scheme.method == "fp8" else scale}
    if not scheme.packed:
        return {"weight": (codes - 128).to(torch.int8), "weight_scale": scale}
    tensors = {
        "weight_packed": words(codes, scheme.bits), "weight_scale": scale, "weight_shape": torch.tensor(codes.shape)
    }
    if not scheme.symmetric:
        tensors["weight_zero_point"] = words(matrix.zero.T, 4).T
    return tensors | ({"weight_g_idx": matrix.g_idx.int()} if scheme.act_order else {})


def config_of(scheme):
    """Its `quantization_config`."""
    group_size = scheme.group if isinstance(scheme.group, int) else None
    if scheme.method == "fp8":
        return {"quant_method": "fp8", "activation_scheme": "static"}
    if scheme.method == CT:
        weights = {
            "type": "int" if "int" in scheme.element else "float", "num_bits": scheme.bits,
            "symmetric": scheme.symmetric, "strategy": "group" if group_size else scheme.group,
            "group_size": group_size, "block_structure": [128, 128] if scheme.group == "block" else None,
            "actorder": "group" if scheme.act_order else None
        }
        format = {"fp8": "float", "mxfp4": "mxfp4-pack"}.get(scheme.element, "pack" if scheme.packed else "int")
        groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
        return {"quant_method": CT, "format": f"{format}-quantized", "config_groups": groups}
    sizes = {"bits": scheme.bits, "group_size": group_size or -1}
    if scheme.method == "awq":
        return {"quant_method": "awq", "version": "GEMM", "zero_point": True} | sizes
    return sizes | {
        "quant_method": "gptq", "checkpoint_format": scheme.method, "sym": scheme.symmetric,
        "desc_act": scheme.act_order
    }


def save_quantized(folder, scheme, family="qwen2", kept=r"lm_head|\.gate\.|router", others=None, **settings):
    """Saves a checkpoint, and in `folder / "real"` its real values, whose model it returns.

    Matrices that match `kept` stay floats. `others` maps patterns to the schemes of the matrices that match them.
    """
    model = save_tiny(folder, family, **SIZES | settings)
    model.save_pretrained(folder / "real")
    stored, real, inputs = {}, {}, {}
    for seed, (name, tensor) in enumerate(sorted(load_file(folder / "model.safetensors").items())):
        if tensor.ndim == 2 and not re.search(f"embed_tokens|{kept}", name):
            own = next((each for pattern, each in (others or {}).items() if re.search(pattern, name)), scheme)
            # Matrices with the same input have the same act order.
            order_seed = inputs.setdefault(re.sub(r"([qkv]|gate|up)_proj|w[13]", "", name), seed)
            matrix = draw(own, tensor.shape, seed, order_seed)
            stored[name], real[name] = ABSENT, matrix.real
            stored |= {name.removesuffix("weight") + end: each for end, each in tensors_of(own, matrix).items()}
    edit_tensors(folder, stored)
    edit_tensors(folder / "real", real)
    config = config_of(scheme)
    for pattern, other in (others or {}).items():
        if scheme.method == CT:
            config["config_groups"][pattern] = config_of(other)["config_groups"]["group_0"]
        else:
            config.setdefault("dynamic", {})[f"+:.*{pattern}"] = config_of(other)
    edit_config(folder, quantization_config=config)
    return AutoModelForCausalLM.from_pretrained(folder / "real", dtype=torch.float32)
