"""Matrices that the formats' own libraries packed, with the real values that they unpacked. `__main__` writes them."""

from pathlib import Path

import torch

from tests.models.tiny_quantized import CT, Scheme, draw

# By the release that wrote them. compressed-tensors has since dropped act order.
SCHEMES = {
    "auto-gptq-0.7.1": [Scheme("gptq", symmetric=False, act_order=True),
                        Scheme("gptq", "int8", "channel")],
    "gptqmodel-7.7.0": [Scheme("gptq", symmetric=False),
                        Scheme("gptq_v2", symmetric=False, act_order=True)],
    "autoawq-0.2.9": [Scheme("awq", symmetric=False)],
    "compressed-tensors-0.12.2": [Scheme(CT, act_order=True)],
    "compressed-tensors-0.21.0": [
        Scheme(CT, scale_dtype=torch.bfloat16),
        Scheme(CT, symmetric=False),
        Scheme(CT, "int8", "channel"),
        Scheme(CT, "int8", "tensor", packed=False),
        Scheme(CT, "fp8", "channel"),
        Scheme(CT, "fp8", "block"),
        Scheme(CT, "mxfp4"),
    ],
}


def path_of(release):
    return Path(__file__).with_name(f"{release}.safetensors.xz")


def matrix_of(release, scheme):
    """AutoGPTQ needs 32 rows, and cannot store a zero point of 0."""
    if release.startswith("auto-gptq"):
        return draw(scheme, (32, 64))
    rows = {"block": 2, "channel": 2, "tensor": 2}.get(scheme.group, 32 if scheme.method != CT else 12)
    return draw(scheme, (rows, 160 if scheme.group == "block" else 64), lowest_zero=0)
