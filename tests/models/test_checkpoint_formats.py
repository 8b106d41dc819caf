"""The readers of quantised checkpoints: against the formats' own libraries, and on what they must refuse."""

import lzma

import pytest
import torch
from safetensors.torch import load

from tests.models.library_samples import SCHEMES, matrix_of, path_of
from tests.models.tiny_quantized import CT, FP8, Scheme, config_of, draw, tensors_of
from warploom import CheckpointError
from warploom.layers.parameter import StoredTensor
from warploom.layers.shard import Part
from warploom.models.checkpoints.quantized import join_tensors, reader_for
from warploom.models.repacking import real_rows

GPTQ, AWQ, PACKED = Scheme("gptq", act_order=True), Scheme("awq", symmetric=False), Scheme(CT, symmetric=False)
INT8, AUTO_FP8 = Scheme(CT, "int8", "channel", packed=False), Scheme("fp8", "fp8", "tensor")
SHAPE = (16, 64)


def real_values(config, tensors):
    stored = {f"up.{name}": StoredTensor(tuple(t.shape), t.dtype, t.detach) for name, t in tensors.items()}
    ((name, matrix),) = join_tensors(reader_for({"quantization_config": config}), "model", stored).items()
    assert name == "up.weight"
    return torch.cat([*real_rows(matrix, Part(matrix.shape), torch.device("cpu"))])


@pytest.mark.parametrize(("release", "scheme"), [(name, each) for name in SCHEMES for each in SCHEMES[name]], ids=str)
def test_reader_and_writer_agree_with_the_library(release, scheme):
    samples = load(lzma.decompress(path_of(release).read_bytes()))
    theirs = {name.split(".")[1]: tensor for name, tensor in samples.items() if name.startswith(f"{scheme}.")}
    real, matrix = theirs.pop("real"), matrix_of(release, scheme)
    assert torch.equal(real_values(config_of(scheme), theirs), real)
    assert torch.equal(matrix.real, real)
    ours = tensors_of(scheme, matrix)
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        assert (tensor.dtype, tensor.tolist()) == (theirs[name].dtype, theirs[name].tolist()), name


@pytest.mark.parametrize(("stored", "label"), [("gptq", "gptq_v2"), ("gptq_v2", "gptq")])
def test_symmetric_gptq_may_be_mislabelled(stored, label):
    matrix = draw(Scheme(stored), SHAPE)
    assert torch.equal(real_values(config_of(Scheme(label)), tensors_of(Scheme(stored), matrix)), matrix.real)


def test_older_checkpoints():
    """GPTQ had no g_idx. compressed-tensors stored zero points unpacked, also those of symmetric weights."""
    for scheme, changes in (
        (Scheme("gptq"), lambda _: {"g_idx": None}),
        (Scheme(CT), lambda _: {"weight_g_idx": torch.full((64,), -1)}),
        (PACKED, lambda matrix: {"weight_zero_point": (matrix.zero - 8).to(torch.int8)}),
        (INT8, lambda _: {"weight_zero_point": torch.zeros(16, 1, dtype=torch.int8)}),
    ):
        matrix = draw(scheme, SHAPE)
        tensors = {name: t for name, t in (tensors_of(scheme, matrix) | changes(matrix)).items() if t is not None}
        assert torch.equal(real_values(config_of(scheme), tensors), matrix.real), scheme


def ints(*shape, value=0):
    return torch.full(shape, value, dtype=torch.int32)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"), [
        *((GPTQ, {name: None}, f"lacks the tensor up.{name}") for name in ("qweight", "qzeros", "scales", "g_idx")),
        (GPTQ, {"g_idx": ints(64, value=2)}, "up.g_idx: expected groups from 0 to 1, got 2"),
        (GPTQ, {"g_idx": ints(64, value=-1)}, "up.g_idx: expected groups from 0 to 1, got -1"),
        (GPTQ, {"g_idx": ints(63)}, r"up.g_idx: expected shape \[64\], got \[63\]"),
        (GPTQ, {"scales": torch.ones(16, 2)}, r"up.scales: expected shape \[2, 16\]"),
        (GPTQ, {"qzeros": ints(1, 2)}, r"up.qzeros: expected shape \[2, 2\]"),
        (GPTQ, {"qweight": ints(128)}, "up.qweight: expected 2 axes"),
        (GPTQ, {"qweight": torch.ones(8, 16)}, "up.qweight is stored as F32, not as I32"),
        (GPTQ, {"weight": torch.ones(SHAPE)}, "up.weight: it is stored both packed and unpacked"),
        (Scheme("gptq", "int8", "channel"), {"qzeros": ints(1, 4)}, "8-bit weights with zero points"),
        (AWQ, {"qzeros": None}, "lacks the tensor up.qzeros"),
        (AWQ, {"scales": torch.ones(1, 16)}, r"up.scales: expected shape \[2, 16\]"),
        *(
            (PACKED, {name: None}, f"lacks the tensor up.{name}")
            for name in ("weight_packed", "weight_scale", "weight_shape", "weight_zero_point")
        ),
        (Scheme(CT, act_order=True), {"weight_g_idx": None}, "lacks the tensor up.weight_g_idx"),
        (PACKED, {"weight_shape": torch.tensor([16, 96])}, r"up.weight_packed: expected shape \[16, 12\]"),
        (PACKED, {"weight_shape": torch.tensor([16, 32])}, "stored as int8, which none of the config_groups has"),
        (PACKED, {"weight_scale": torch.ones(16, 1)}, r"up.weight_scale: expected shape \[16, 2\]"),
        (PACKED, {"weight_zero_point": ints(16, 2)}, r"up.weight_zero_point: expected shape \[2, 2\]"),
        (INT8, {"weight_scale": None}, "lacks the tensor up.weight_scale"),
        (INT8, {"weight": torch.ones(SHAPE)}, "up.weight is stored as F32, not as F8_E4M3 or I8"),
        (INT8, {"weight": torch.ones(SHAPE).to(FP8)}, "stored as fp8, which none of the config_groups has"),
        (INT8, {"weight_zero_point": ints(16, 1, value=1)}, "int8 weights with zero points"),
        (AUTO_FP8, {"weight_scale": None}, "lacks the tensor up.weight_scale"),
        (AUTO_FP8, {"weight_scale": torch.ones(3)}, r"up.weight_scale: expected shape \[1\] or \[\]"),
    ], ids=lambda value: value if isinstance(value, str) else ""
)
def test_a_broken_matrix_is_named(scheme, changes, message):
    tensors = {name: t for name, t in (tensors_of(scheme, draw(scheme, SHAPE)) | changes).items() if t is not None}
    with pytest.raises(CheckpointError, match=message):
        real_values(config_of(scheme), tensors)


@pytest.mark.parametrize(
    ("scheme", "changes", "message"), [
        (GPTQ, {"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes'"),
        (GPTQ, {"bits": 3}, "bits = 3"),
        (GPTQ, {"bits": 8}, "group_size = 32 .*with 8 bits"),
        (GPTQ, {"bits": 8, "group_size": -1, "sym": False}, "sym = False"),
        (GPTQ, {"group_size": 16}, "group_size = 16"),
        (GPTQ, {"group_size": "32"}, "group_size = '32'"),
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        (GPTQ, {"is_marlin_format": True}, "is_marlin_format = True"),
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype = 'int16'"),
        (GPTQ, {"dynamic": {"+:.*up": {"bits": 2}}}, r"dynamic.*up\.bits = 2"),
        (GPTQ, {"dynamic": [1]}, r"dynamic = \[1\]"),
        (AWQ, {"version": "gemv"}, "version = 'gemv'"),
        (AWQ, {"version": "marlin"}, "version = 'marlin'"),
        (AWQ, {"bits": 8}, "bits = 8"),
        (AWQ, {"zero_point": False}, "zero_point = False"),
        (AWQ, {"backend": "llm-awq"}, "backend = 'llm-awq'"),
        (PACKED, {"format": "nvfp4-pack-quantized"}, "format = 'nvfp4-pack-quantized'"),
        (PACKED, {"format": "marlin-24"}, "format = 'marlin-24'"),
        (PACKED, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format = 'sparse-24"),
        (PACKED, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config = "),
        (PACKED, {"config_groups": {"W4A16": ["Linear"]}}, r"W4A16 = \['Linear'\]"),
        (PACKED, {"weights": {"num_bits": 2}}, "group_0.weights.num_bits = 2"),
        (PACKED, {"weights": {"num_bits": 8}}, "weights.group_size = 32 .*with 8 bits, a multiple of 128"),
        (PACKED, {"weights": {"num_bits": 8, "type": "float"}}, "weights.strategy = 'group'"),
        (PACKED, {"weights": {"type": "codebook"}}, "weights.type = 'codebook'"),
        (INT8, {"weights": {"symmetric": False}}, "weights.symmetric = False"),
        (Scheme(CT, "fp8", "block"), {"weights": {"block_structure": [64, 64]}}, r"block_structure = \[64, 64\]"),
    ], ids=lambda value: value if isinstance(value, str) else ""
)
def test_another_variant_is_refused_by_name(scheme, changes, message):
    config = config_of(scheme)
    if "weights" in changes:
        config["config_groups"]["group_0"]["weights"] |= changes["weights"]
    with pytest.raises(CheckpointError, match=f"quantization_config.*{message}"):
        reader_for({"quantization_config": config | changes})
