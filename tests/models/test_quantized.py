"""Quantising a checkpoint as it loads."""

import copy

import pytest
import torch

import warploom
from tests.models.harness import IDS, logits_of, named_weights
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import save_fp8
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder, move_decoder
from warploom.quant.formats import dequantize

CPU = torch.device("cpu")
MATRICES = ("qkv", "o", "gate_up", "down", "experts_gate_up", "experts_down")


def weights_of(folder, quantize=None):
    decoder = load_decoder(open_checkpoint(folder), CPU, None, quantize)
    return named_weights(move_decoder(decoder, CPU))


def assert_quantized(weights, plain, format_of):
    """`format_of(name)` is the format in which a weight should be, or None."""
    expected = {}
    for name, weight in ({"head": plain["embedding"]} | plain).items():
        expected[name] = weight
        if format := format_of(name):
            expected[name], expected[f"{name}_scale"] = warploom.quantize_weight(weight, format)
    assert weights.keys() == expected.keys()
    for name, weight in weights.items():
        assert weight.dtype == expected[name].dtype, name
        assert torch.equal(weight.float(), expected[name].float()), name


def usual_format(format):
    return lambda name: "int8" if name == "head" else name.split(".")[-1] in MATRICES and format


@pytest.mark.parametrize("format", ["fp8", "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen2", "granitemoeshared"])
def test_only_matrices_change(family, format, tmp_path):
    save_tiny(tmp_path, family, torch.bfloat16, tie_word_embeddings=True)
    assert_quantized(weights_of(tmp_path, format), weights_of(tmp_path), usual_format(format))


def test_int8_stands_in_where_int4_does_not_fit(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", intermediate_size=40, moe_intermediate_size=48, mlp_only_layers=[0])
    wider = ("0.down", "1.experts_gate_up", "1.experts_down")
    assert_quantized(
        weights_of(tmp_path, "int4"), weights_of(tmp_path), lambda name: "int8"
        if name in wider else usual_format("int4")(name)
    )


@pytest.mark.parametrize(
    ("quantize", "inner", "groups"), [
        ("int4-g32", 128, (32, 32)), ("int4-g64", 128, (64, 64)), ("int4-g64", 96, (64, 32)),
        ("int4-g128", 192, (128, 64)), ("int4-g128", 96, (128, 32)), ("int4-g128", 40, (128, None))
    ]
)
def test_int4_takes_the_largest_group_that_is_allowed_and_fits(quantize, inner, groups, tmp_path):
    save_tiny(tmp_path, hidden_size=128, intermediate_size=inner, num_hidden_layers=1)
    weights, plain = weights_of(tmp_path, quantize), weights_of(tmp_path)
    for name, group_size in zip(("0.gate_up", "0.down"), groups, strict=True):
        stored, scale = warploom.quantize_weight(plain[name], "int4" if group_size else "int8", group_size=group_size)
        assert torch.equal(weights[name], stored)
        assert torch.equal(weights[f"{name}_scale"], scale)


def test_an_fp8_checkpoint_is_kept_or_rounded_from_its_real_values(tmp_path):
    save_fp8(tmp_path, "mixtral", fused=True)
    real = weights_of(tmp_path / "real")
    assert_quantized(weights_of(tmp_path, "int4"), real, usual_format("int4"))
    assert_quantized(weights_of(tmp_path, "fp8"), weights_of(tmp_path), {"head": "int8"}.get)


@pytest.mark.parametrize("quantize", ["nf4", "int4-g16", "int8-g64", ["int4"]], ids=str)
def test_an_unknown_format_is_refused(quantize, tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(warploom.InputError, match=r"quantize: expected one of fp8, int8, int4, .*int4-g128, got"):
        weights_of(tmp_path, quantize)


@pytest.mark.parametrize(
    ("device", "format"),
    [("cpu", "int4"), *(pytest.param("cuda", f, marks=pytest.mark.gpu) for f in ("int8", "int4"))]
)
def test_a_quantized_model_decodes_as_its_real_values_do(device, format, tmp_path):
    """In float32, with experts whose rows are longer than a register of nibbles, and shorter."""
    save_tiny(tmp_path, "mixtral", hidden_size=160, head_dim=16, num_hidden_layers=1)
    llm = warploom.LLM(tmp_path, device, quantize=format, prefix_cache=False)
    params = warploom.SamplingParams(max_tokens=4, temperature=0, logprobs=0)
    (actual,) = llm.generate([IDS[:3]], params)
    with warploom.backend("reference"):
        expected = llm.logits(IDS[:3] + actual.token_ids)[2:].log_softmax(1)
    for token, logprobs, row in zip(actual.token_ids, actual.logprobs, expected, strict=False):
        assert logprobs[token] == pytest.approx(float(row[token]), abs=5e-5)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_decoding_in_bfloat16_loses_no_more_than_transformers_does(format, device, tmp_path):
    """Against float32 on the weights' real values. One request takes the fused GEMVs, and three the small-M GEMM."""
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384}
    model = save_tiny(tmp_path, "qwen2", torch.bfloat16, **sizes).float()
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            weight = module.weight.data.to(device)  # A GPU's sums differ, and so round a few groups another way.
            quantized = warploom.quantize_weight(weight, "int8" if name == "lm_head" else format)
            module.weight.data = dequantize(*quantized).cpu()
    llm = warploom.LLM(tmp_path, device, quantize=format, prefix_cache=False)
    params = warploom.SamplingParams(max_tokens=12, temperature=0, logprobs=300, ignore_eos=True)
    narrow = copy.deepcopy(model).bfloat16()
    for batch in (1, 3):
        answer = llm.generate([IDS[:20]] * batch, params)[-1]
        decoded = torch.tensor([[row[token] for token in range(300)] for row in answer.logprobs])
        exact, rounded = (logits_of(each, IDS[:20] + answer.token_ids)[19:-1].float() for each in (model, narrow))
        assert llm.dtype == torch.bfloat16
        assert (decoded - exact).std(1).mean() <= 1.5 * (rounded - exact).std(1).mean() < exact.std() / 10
