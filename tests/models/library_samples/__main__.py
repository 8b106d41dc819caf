"""Writes one release's samples. Only the libraries' Python is needed, and what it imports:

    pip install --no-deps --target libraries autoawq==0.2.9
    PYTHONPATH=libraries python -m tests.models.library_samples autoawq-0.2.9
"""

import importlib.metadata
import importlib.util
import lzma
import sys

import torch
from safetensors.torch import save

from tests.models.library_samples import SCHEMES, matrix_of, path_of
from tests.models.tiny_quantized import config_of


def skip_init(*packages):
    """Their `__init__` imports every model, for another version of transformers."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def as_linear(matrix):
    linear = torch.nn.Linear(*matrix.real.shape[::-1], bias=False)
    linear.weight.data = matrix.real
    return linear


def gptq_tensors(module):
    return {name: getattr(module, name).clone() for name in ("qweight", "qzeros", "scales", "g_idx")}


def auto_gptq(scheme, matrix):
    skip_init("auto_gptq", "auto_gptq.nn_modules", "auto_gptq.nn_modules.qlinear")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    rows, size_k = matrix.real.shape
    module = QuantLinear(scheme.bits, config_of(scheme)["group_size"], size_k, rows, False)
    module.pack(as_linear(matrix), matrix.scale.float(), matrix.zero.float(), matrix.g_idx.int())
    return gptq_tensors(module) | {"scales": module.scales.half()}, module(torch.eye(size_k)).T


def gptqmodel(scheme, matrix):
    skip_init("gptqmodel", "gptqmodel.models")
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils import model as conversions

    rows, size_k = matrix.real.shape
    module = TorchLinear(
        bits=scheme.bits, group_size=scheme.group, sym=scheme.symmetric, desc_act=scheme.act_order, in_features=size_k,
        out_features=rows, bias=False
    )
    module.pack_original(as_linear(matrix), matrix.scale.float(), matrix.zero.float(), matrix.g_idx.int())
    if scheme.method == "gptq":
        conversions.convert_gptq_v2_to_v1_format_module(module, module)
    tensors = gptq_tensors(module)
    if scheme.method == "gptq":
        conversions.convert_gptq_v1_to_v2_format_module(module, scheme.bits, torch.int32)
    module.scales = module.scales.float()
    return tensors, super(TorchLinear, module).dequantize_weight().T


def autoawq(scheme, matrix):
    skip_init("awq", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    module = WQLinear_GEMM.from_linear(as_linear(matrix), 4, scheme.group, False, matrix.scale.T.float(), matrix.zero.T)
    real = dequantize_gemm(module.qweight, module.qzeros, module.scales.float(), 4, scheme.group).T
    return dict(module.named_buffers()), real


def compressed_tensors(scheme, matrix):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme

    config = config_of(scheme)
    theirs = QuantizationScheme(**config["config_groups"]["group_0"])
    compressor = BaseCompressor.get_value_from_registry(config["format"])
    scale = matrix.scale.float().flatten() if scheme.group == "tensor" else matrix.scale.float()
    if scheme.act_order:
        tensors = compressor().compress_weight(matrix.real, scale, theirs.weights, g_idx=matrix.g_idx.int())
        tensors |= {"weight_scale": scale, "weight_g_idx": matrix.g_idx.int()}
        real = compressor().decompress_weight(tensors, theirs.weights)
    else:
        zero = {} if scheme.symmetric else {"weight_zero_point": (matrix.zero - 8).to(torch.int8)}
        tensors = compressor.compress({"weight": matrix.real, "weight_scale": scale} | zero, theirs)
        real = compressor.decompress(tensors, theirs)["weight"]
    if tensors["weight_scale"].is_floating_point():
        tensors["weight_scale"] = scale.to(scheme.scale_dtype)
    return tensors, real.float()


@torch.no_grad()
def main(release):
    library, version = release.rsplit("-", 1)
    assert importlib.metadata.version(library) == version
    samples = {}
    for scheme in SCHEMES[release]:
        tensors, real = globals()[library.replace("-", "_")](scheme, matrix_of(release, scheme))
        samples |= {f"{scheme}.{name}": tensor.contiguous() for name, tensor in (tensors | {"real": real}).items()}
    path_of(release).write_bytes(lzma.compress(save(samples)))


if __name__ == "__main__":
    main(sys.argv[1])
