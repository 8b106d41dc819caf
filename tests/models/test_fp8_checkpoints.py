"""Checkpoints stored in blockwise FP8, against transformers on the values that they stand for."""

import pytest
import torch

import warploom
from tests.models.harness import (
    ABSENT,
    IDS,
    assert_refused,
    assert_same_logits,
    edit_config,
    edit_tensors,
    greedy,
    logits_of,
    named_weights,
)
from tests.models.tiny_fp8 import CONFIG, KEPT, save_fp8
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder, move_decoder

FP8, CPU = torch.float8_e4m3fn, torch.device("cpu")
UP = "model.layers.1.mlp.up_proj.weight"

# Where matrices are joined, each starts a block, or some start inside one.
ALIGNED = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 256}
RAGGED = {"hidden_size": 160, "head_dim": 16, "intermediate_size": 192}
# A dense layer, then one of experts.
MIXED = ALIGNED | {"moe_intermediate_size": 128, "mlp_only_layers": [0]}


def weights_of(folder):
    return named_weights(load_decoder(open_checkpoint(folder), CPU, None))


def real_values(weights, name):
    weight, scale = weights[name].float(), weights.get(f"{name}_scale")
    if scale is None:
        return weight
    *_, rows, columns = weight.shape
    scale = scale.repeat_interleave(1 if scale.shape[-2] == rows else 128, -2)
    return weight * scale.repeat_interleave(128, -1)[..., :rows, :columns]


@pytest.mark.parametrize("sizes", [ALIGNED, RAGGED], ids=["aligned", "ragged"])
def test_a_dense_model_is_exact(sizes, tmp_path):
    model = save_fp8(tmp_path, kept=["embed_tokens"], attention_bias=True, **sizes)
    assert_same_logits(tmp_path, model)
    weights = weights_of(tmp_path)
    assert {weights[name].dtype for name in ("0.qkv", "1.gate_up", "1.down", "head")} == {FP8}
    assert weights["1.gate_up_scale"].shape == ((4, 2) if sizes is ALIGNED else (384, 2))


@pytest.mark.parametrize(
    ("family", "settings", "in_fp8"), [
        ("qwen3_moe", MIXED, True),
        ("qwen3_moe", MIXED | {"fused": True}, True),
        ("mixtral", RAGGED, True),
        ("granitemoeshared", RAGGED, True),
        ("mixtral", RAGGED | {"kept": (*KEPT, "k_proj", "experts.3.w1")}, False),
    ], ids=["qwen3", "fused names", "ragged", "ragged and fused", "partly converted"]
)
def test_every_matrix_keeps_its_values(family, settings, in_fp8, tmp_path):
    save_fp8(tmp_path, family, **settings)
    decoder = load_decoder(open_checkpoint(tmp_path), CPU, None)
    weights = named_weights(move_decoder(decoder, CPU))
    for name in ("1.qkv", "1.experts_gate_up", "1.experts_down"):
        assert (weights[name].dtype == FP8) == in_fp8
    for name, expected in weights_of(tmp_path / "real").items():
        assert torch.equal(real_values(weights, name), expected), name


@pytest.mark.parametrize(("family", "sizes"), [("qwen3_moe", MIXED), ("mixtral", RAGGED)])
def test_a_mixture_is_within_the_precision_of_fp8(family, sizes, device, tmp_path, monkeypatch):
    """Experts round their inputs to FP8, which costs up to 1/16 of each.

    That gives a few tokens another expert in the next layer, so the median token is judged. Dense layers keep their
    16 bits here: `test_fp8_activations` covers their rounding.
    """
    monkeypatch.setattr("warploom.layers.activation.prefers_fp8", lambda *_: False)
    model = save_fp8(tmp_path, family, torch.bfloat16, **sizes)
    llm = warploom.LLM(tmp_path, device)
    assert llm.dtype == torch.bfloat16
    exact = logits_of(model)
    errors = (llm.logits(IDS).cpu() - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.median() <= 1 / 16

    params = warploom.SamplingParams(max_tokens=21, temperature=0, logprobs=300)
    answer = llm.generate(IDS[:50], params)[0]  # From a graph.
    exact = logits_of(model, IDS[:50] + answer.token_ids)[49:-1]
    decoded = torch.tensor([[row[token] for token in range(300)] for row in answer.logprobs])
    assert ((decoded - exact).std(1) / exact.std(1)).median() <= 1 / 16


def test_only_the_stored_bytes_are_needed(monkeypatch, tmp_path):
    save_fp8(tmp_path, "qwen3_moe", torch.bfloat16, **MIXED)
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr("warploom.runtime.device.free_memory", lambda device: size * 1.01)
    assert greedy(warploom.LLM(tmp_path, "cpu"), IDS, 2)


@pytest.mark.parametrize(
    ("changes", "message"), [
        ({f"{UP}_scale_inv": ABSENT}, f"lacks the tensor {UP}_scale_inv"),
        ({f"{UP}_scale_inv": torch.ones(96, 1)}, r"_scale_inv: expected shape \[1, 1\]"),
        ({f"{UP}_scale_inv": torch.ones(1, 1).to(FP8)}, "_scale_inv is stored as F8_E4M3"),
        ({f"{UP}_scale_inv": torch.ones(1, 1, dtype=torch.uint8)}, "_scale_inv is stored as U8"),
        ({UP: torch.ones(96, 64)}, f"holds the tensor {UP}_scale_inv"),
        ({UP: torch.ones(96, 64).to(torch.float8_e5m2)}, f"{UP} is stored as F8_E5M2"),
        ({"model.norm.weight": torch.ones(64).to(FP8)}, "norm.weight is stored as F8_E4M3"),
        ({"lm_head.weight": torch.ones(300, 64).to(FP8)}, "lacks .* lm_head.weight_scale_inv"),
    ]
)
def test_a_tensor_without_its_scale_is_named(changes, message, tmp_path):
    save_fp8(tmp_path)
    edit_tensors(tmp_path, changes)
    assert_refused(tmp_path, message)


def test_an_fp8_embedding_is_refused(tmp_path):
    save_fp8(tmp_path, kept=[], tie_word_embeddings=True)
    assert_refused(tmp_path, "embed_tokens.weight is stored as fp8")


@pytest.mark.parametrize(
    ("config", "message"), [
        (ABSENT, "no quantization_config"),
        ("fp8", "quantization_config = 'fp8'"),
        (CONFIG | {"quant_method": "fbgemm_fp8"}, "quant_method = 'fbgemm_fp8'"),
        (CONFIG | {"weight_block_size": [64, 64]}, r"weight_block_size = \[64, 64\]"),
        (CONFIG | {"activation_scheme": "none"}, "activation_scheme = 'none'"),
        (CONFIG | {"fmt": "e5m2"}, "fmt = 'e5m2'"),
        (CONFIG | {"scale_fmt": "e4m3"}, "scale_fmt = 'e4m3'"),
    ]
)
def test_another_quantisation_is_refused_by_name(config, message, tmp_path):
    save_fp8(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    assert_refused(tmp_path, message)
