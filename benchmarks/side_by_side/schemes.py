"""Quantised matrices, under the names and in the layouts of released checkpoints.

Random weights have a mean of 0, and scales that differ from group to group and keep activations near 1.
"""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from warploom.primitives.integers import cdiv
from warploom.quant.formats import BLOCK, CHUNK

_GPTQ_GROUP = 128
_GPTQ_RMS, _FP8_RMS = math.sqrt((15**2 - 1) / 12), 64  # Of the codes.
_E2M1_RMS = math.sqrt(sum(value**2 for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)) / 8)


class Scheme(NamedTuple):
    config: dict  # The `quantization_config`.
    names: str  # A pattern for the ends of the names of the matrices that it quantises.
    weight_bytes: float
    tensors: Callable  # From a matrix's name and shape and a generator, to pairs of a name and a tensor.

    def covers(self, name):
        return bool(re.search(f"({self.names})$", name))


def _uniform(shape, generator):
    return torch.rand(shape, generator=generator, device=generator.device)


def _bytes(low, high, shape, generator):
    return torch.randint(low, high, shape, generator=generator, dtype=torch.uint8, device=generator.device)


def _scales(shape, code_rms, columns, generator):
    return (0.75 + _uniform(shape, generator) / 2) / code_rms / columns**0.5


def _gptq(name, shape, generator):
    """Codes are even from 1 to 15."""
    rows, columns = shape
    codes = _bytes(1, 16, (2, columns // 8, rows * 4), generator)
    scales = _scales((columns // _GPTQ_GROUP, rows), _GPTQ_RMS, columns, generator)
    return _gptq_tensors(name, (codes[0] | codes[1] << 4).view(torch.int32), scales.half())


def round_to_gptq(name, weight):
    """A real matrix, with each value rounded to the nearest code of GPTQ's symmetric grid."""
    groups = weight.float().unflatten(1, (-1, _GPTQ_GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).half().clamp_(min=2**-24)
    codes = ((groups / scales).round_() + 8).clamp_(0, 15).byte().flatten(1)
    words = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    return _gptq_tensors(name, words.T.contiguous(), scales[..., 0].T.contiguous())


def _gptq_tensors(name, words, scales):
    module, (groups, rows) = name.removesuffix("weight"), scales.shape
    yield f"{module}qweight", words
    yield f"{module}qzeros", torch.full((groups, rows // 8), 0x77777777, dtype=torch.int32)  # It stores 8 as 7.
    yield f"{module}scales", scales
    yield f"{module}g_idx", torch.arange(groups * _GPTQ_GROUP, dtype=torch.int32) // _GPTQ_GROUP


def _fp8(name, shape, generator):
    """Each expert has matrices of its own."""
    *experts, rows, columns = shape
    if experts:
        module, _, joined = name.removesuffix("_proj").rpartition(".")
        parts = joined.split("_")
        for expert in range(*experts):
            for part in parts:
                yield from _fp8(f"{module}.{expert}.{part}_proj.weight", (rows // len(parts), columns), generator)
        return
    codes = torch.empty(shape, dtype=torch.bfloat16, device=generator.device).normal_(0, _FP8_RMS, generator=generator)
    yield name, codes.clamp_(-448, 448).to(torch.float8_e4m3fn)
    yield f"{name}_scale_inv", _scales((cdiv(rows, BLOCK), cdiv(columns, BLOCK)), _FP8_RMS, columns, generator)


def _mxfp4(name, shape, generator):
    """A scale is one of the two powers of two around the ideal one."""
    groups = (*shape[:-1], shape[-1] // CHUNK)
    yield f"{name}_blocks", _bytes(0, 256, (*groups, CHUNK // 2), generator)
    yield f"{name}_scales", (127 - math.log2(_E2M1_RMS * shape[-1]**0.5) + _uniform(groups, generator)).byte()


GPTQ = Scheme(
    {"quant_method": "gptq", "bits": 4, "group_size": _GPTQ_GROUP, "sym": True, "desc_act": False}, r"proj\.weight",
    0.52, _gptq
)
FP8 = Scheme(
    {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]},
    r"proj(_with_mqa)?\.weight|experts\.\w+_proj", 1, _fp8
)
MXFP4 = Scheme(
    {
        "quant_method": "mxfp4", "modules_to_not_convert": [
            "model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"
        ]
    }, r"experts\.\w+_proj", 17 / 32, _mxfp4
)
