"""Tensors against the config, dtypes, and memory."""

import pytest
import torch

import warploom
from tests.models.harness import ABSENT, IDS, assert_refused, assert_same_logits, edit_config, edit_tensors
from tests.models.tiny import save_tiny

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"), [
        ({UP: ABSENT}, f"lacks the tensor {UP}"),
        ({HEAD: ABSENT}, f"lacks the tensor {HEAD}"),
        ({UP: torch.ones(64, 96)}, rf"{UP}: expected shape \[96, 64\], got \[64, 96\]"),
        ({EMBEDDING: torch.ones(301, 64)}, rf"{EMBEDDING}: expected shape \[300, 64\]"),
        ({"model.norm.weight": torch.ones(1)}, r"norm.weight: expected shape \[64\], got \[1\]"),
        ({"lm_head.bias": torch.ones(300)}, "holds the tensor lm_head.bias"),
        ({UP: torch.ones(96, 64).to(torch.float8_e4m3fn)}, f"{UP} is stored as F8_E4M3"),
    ]
)
def test_a_tensor_that_does_not_fit_is_named(changes, message, tmp_path):
    save_tiny(tmp_path)
    edit_tensors(tmp_path, changes)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize(
    ("settings", "message"), [
        ({"num_hidden_layers": 1}, r"holds the tensor model\.layers\.1\."),
        ({"num_hidden_layers": 3}, r"lacks the tensor model\.layers\.2\."),
        ({"attention_bias": False}, r"holds the tensor .*_proj\.bias \(and 7 more\)"),
    ]
)
def test_a_config_for_other_weights(settings, message, tmp_path):
    save_tiny(tmp_path, attention_bias=True)
    edit_config(tmp_path, **settings)
    assert_refused(tmp_path, message)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_more_experts_than_tensors_are_refused_before_they_are_named(family, tmp_path):
    save_tiny(tmp_path, family)
    edit_config(tmp_path, num_experts=ABSENT, num_local_experts=10**6)
    assert_refused(tmp_path, "too few for its config's 1,000,000 experts a layer")


def test_stored_rope_frequencies_are_ignored(tmp_path):
    model = save_tiny(tmp_path)
    edit_tensors(tmp_path, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=" and ".join)
def test_a_tied_head_under_either_name(stored, tmp_path):
    model = save_tiny(tmp_path, tie_word_embeddings=True)
    tables = {name: model.lm_head.weight.clone() for name in stored}
    edit_tensors(tmp_path, {EMBEDDING: ABSENT, HEAD: ABSENT} | tables)
    assert_same_logits(tmp_path, model)


def test_a_stored_head_that_differs_is_used_even_if_tied(tmp_path):
    model = save_tiny(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize(
    ("stored", "asked", "expected"), [
        (torch.float32, None, torch.float32),
        (torch.float64, None, torch.float32),
        (torch.float32, "bfloat16", torch.bfloat16),
        (torch.bfloat16, torch.float16, torch.float16),
    ], ids=str
)
def test_dtype(stored, asked, expected, tmp_path):
    model = save_tiny(tmp_path / "stored", dtype=stored)
    model.to(expected).save_pretrained(tmp_path / "converted")
    llm = warploom.LLM(tmp_path / "stored", "cpu", asked)
    assert llm.dtype == expected
    assert torch.equal(llm.logits(IDS), warploom.LLM(tmp_path / "converted", "cpu").logits(IDS))


@pytest.mark.parametrize("dtype", ["int8", torch.float64, 16])
def test_an_unknown_dtype(dtype, tmp_path):
    with pytest.raises(warploom.InputError, match="dtype: expected one of bfloat16"):
        warploom.LLM(tmp_path, "cpu", dtype)


def test_a_weight_that_overflows_float16(tmp_path):
    save_tiny(tmp_path)
    edit_tensors(tmp_path, {UP: torch.eye(96, 64) * -1e5})
    assert_refused(tmp_path, f"{UP} overflows float16", dtype="float16")


def test_a_model_too_large_for_memory(device, monkeypatch, tmp_path):
    size = 4 * save_tiny(tmp_path).num_parameters()
    monkeypatch.setattr("warploom.runtime.device.free_memory", lambda device: size * 3 // 4)
    with pytest.raises(warploom.DeviceError, match=r"weights .* 0\.4 MiB needed, 0\.3 MiB free"):
        warploom.LLM(tmp_path, device)
    assert warploom.LLM(tmp_path, device, "bfloat16").logits(IDS).isfinite().all()
