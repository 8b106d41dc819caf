"""Every family and feature against transformers, on small random models."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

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
)
from tests.models.tiny import save_tiny


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | parameters}


ORIGINAL = {"original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 9}
SLIDING_FIRST = ["sliding_attention", "full_attention"]
SPARSE = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}

CASES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "attention bias": ("llama", {"attention_bias": True}),
    "mlp bias": ("llama", {"mlp_bias": True}),
    "bias before the qk norm": ("qwen3", {"attention_bias": True}),
    "large eps": ("qwen3", {"rms_norm_eps": 0.1}),
    "one kv head": ("llama", {"num_key_value_heads": 1}),
    "no shared kv heads": ("llama", {"num_key_value_heads": 4}),
    "wide heads": ("qwen3", {"head_dim": 64}),
    "narrow heads": ("mistral", {"head_dim": 10}),
    "window in all layers": ("mistral", {"sliding_window": 9}),
    "window in the last layer": ("qwen2", WINDOW | {"max_window_layers": 1}),
    "window in the first layer": ("qwen3", WINDOW | {"layer_types": SLIDING_FIRST}),
    "linear rope": ("llama", rope("linear")),
    "llama3 rope": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "yarn": ("qwen2", rope("yarn", **ORIGINAL)),
    "tuned yarn": ("qwen3", rope("yarn", attention_factor=0.8, beta_fast=4.0, **ORIGINAL)),
    "mixtral": ("mixtral", {}),
    "mixtral with a window": ("mixtral", {"sliding_window": 9}),
    "qwen3 moe": ("qwen3_moe", {}),
    "renormalised qwen3 moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "experts in one layer of four": ("qwen3_moe", SPARSE),
    "qwen3 moe with a window": ("qwen3_moe", WINDOW | {"max_window_layers": 1}),
    "gated shared expert": ("qwen2_moe", WINDOW | {"mlp_only_layers": [1]}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True, "rms_norm_eps": 0.1}),
    "granite moe": ("granitemoe", {"tie_word_embeddings": True}),
    "shared expert": ("granitemoeshared", {}),
    "shared expert of no width": ("granitemoeshared", {"shared_intermediate_size": 0}),
}


@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers(case, device, tmp_path):
    family, settings = CASES[case]
    assert_same_logits(tmp_path, save_tiny(tmp_path, family, **settings), device)


@pytest.mark.parametrize(
    "case", ["llama", "window in the first layer", "yarn", "mixtral", "qwen3 moe", "shared expert"]
)
def test_greedy_decoding_matches_transformers(case, device, tmp_path):
    family, settings = CASES[case]
    model = save_tiny(tmp_path, family, **settings)
    prompt = IDS[:50]  # The answer crosses into a second page.
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=30, do_sample=False)
    assert prompt + greedy(warploom.LLM(tmp_path, device), prompt, 30) == expected[0].tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bits_lose_no_more_than_in_transformers(dtype, device, tmp_path):
    model = save_tiny(tmp_path, "qwen3", dtype, attention_bias=True)
    exact = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    llm = warploom.LLM(tmp_path, device)
    assert llm.dtype == dtype
    assert (llm.logits(IDS).cpu() - exact).norm() <= (logits_of(model) - exact).norm()


@pytest.mark.parametrize(
    ("family", "settings"), [
        ("qwen2", {"sliding_window": 9, "max_window_layers": 0, "layer_types": None}),
        ("mistral", {"sliding_window": 9, "layer_types": SLIDING_FIRST}),
        ("qwen2", {"head_dim": ABSENT} | rope("yarn", **ORIGINAL)),
        ("mistral", {"head_dim": None} | rope("yarn", **ORIGINAL)),
    ], ids=["window switched off", "mistral with layer types", "no head_dim", "null head_dim"]
)
def test_settings_are_read_as_transformers_reads_them(family, settings, device, tmp_path):
    save_tiny(tmp_path, family)
    edit_config(tmp_path, **settings)
    assert_same_logits(tmp_path, AutoModelForCausalLM.from_pretrained(tmp_path), device)


@pytest.mark.parametrize(("context", "length"), [(None, 30), (64, 64), (256, 100)])
def test_longrope_takes_the_factors_of_the_context(context, length, device, tmp_path):
    factors = {"short_factor": [1 + at / 8 for at in range(8)], "long_factor": [1.0 + at for at in range(8)]}
    model = save_tiny(tmp_path, **rope("longrope", **factors, **ORIGINAL))
    logits = warploom.LLM(tmp_path, device, max_context=context).logits(IDS[:length])
    torch.testing.assert_close(logits.cpu(), logits_of(model, IDS[:length]), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("inner", "head"), [("language_model.model.", "language_model.lm_head."), ("model.language_model.", "lm_head.")]
)
def test_a_vision_model_loads_as_its_text_model(inner, head, tmp_path):
    model = save_tiny(tmp_path, "mistral")
    outer = {"model_type": "mistral3", "architectures": ["Mistral3ForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": model.config.to_dict()}))
    tensors = model.state_dict()
    moved = {name.replace("model.", inner).replace("lm_head.", head): each for name, each in tensors.items()}
    others = {name: torch.ones(2) for name in ("vision_tower.a", "model.visual.b", "mtp.fc.weight")}
    edit_tensors(tmp_path, dict.fromkeys(tensors, ABSENT) | moved | others)
    assert_same_logits(tmp_path, model)
    edit_config(tmp_path, text_config={"model_type": "gpt2"})
    assert_refused(tmp_path, "text_config.model_type = 'gpt2'")


def test_yarn_extends_a_context_that_the_config_leaves_unscaled(device, tmp_path):
    model = save_tiny(tmp_path, "qwen3", max_position_embeddings=64, **rope("yarn", **ORIGINAL))
    assert warploom.LLM(tmp_path, device).max_context == 256
    assert_same_logits(tmp_path, model, device)


@pytest.mark.parametrize("case", ["granite", "experts in one layer of four"])
def test_a_gpus_fused_step_gives_the_same_logits(case, tmp_path, monkeypatch):
    family, settings = CASES[case]
    model = save_tiny(tmp_path, family, **settings)
    monkeypatch.setattr("warploom.layers.activation.runs_as_gemv", lambda x: True)
    assert_same_logits(tmp_path, model, ids=IDS[:1])
