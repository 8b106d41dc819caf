"""Mixtures of experts: their tensors' two spellings, their routers, and their configs."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import warploom
from tests.models.harness import (
    ABSENT,
    IDS,
    assert_refused,
    assert_same_logits,
    edit_config,
    edit_tensors,
    logits_of,
    named_weights,
)
from tests.models.tiny import save_tiny
from warploom.models.checkpoints import open_checkpoint
from warploom.models.loading import load_decoder

ON_THE_HUB = {
    "mixtral": "model.layers.1.block_sparse_moe.experts.5.w3.weight",
    "qwen3_moe": "model.layers.1.mlp.experts.5.up_proj.weight",
    "granitemoeshared": "model.layers.1.block_sparse_moe.input_linear.weight",
}


@pytest.mark.parametrize("family", ON_THE_HUB)
def test_fused_names(family, tmp_path):
    model = save_tiny(tmp_path / "hub", family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith(".gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("family", ON_THE_HUB)
def test_a_missing_matrix_is_named_as_on_the_hub(family, tmp_path):
    save_tiny(tmp_path, family)
    edit_tensors(tmp_path, {ON_THE_HUB[family]: ABSENT})
    assert_refused(tmp_path, f"lacks the tensor {ON_THE_HUB[family]}$")


def test_the_expert_count_under_its_name_on_the_hub(tmp_path):
    model = save_tiny(tmp_path, "qwen3_moe")
    edit_config(tmp_path, num_local_experts=ABSENT, num_experts=6)
    assert_same_logits(tmp_path, model)


def test_a_config_with_fewer_experts_than_are_stored(tmp_path):
    save_tiny(tmp_path, "mixtral")
    edit_config(tmp_path, num_local_experts=5)
    assert_refused(tmp_path, r"holds the tensor .*experts\.5\.")


def test_a_router_stored_in_float32_stays_so(tmp_path):
    save_tiny(tmp_path, "qwen3_moe", torch.bfloat16)
    router = torch.randn(6, 64)
    edit_tensors(tmp_path, {"model.layers.1.mlp.gate.weight": router})
    decoder = load_decoder(open_checkpoint(tmp_path), torch.device("cpu"), None)
    assert decoder.dtype == named_weights(decoder)["0.router"].dtype == torch.bfloat16
    torch.testing.assert_close(named_weights(decoder)["1.router"], router, rtol=0, atol=0)
    assert warploom.LLM(tmp_path, "cpu").logits(IDS).isfinite().all()


def test_bfloat16_loses_no_more_than_in_transformers(device, tmp_path):
    """Of the median token: rounding gives a few others another expert, here as there."""
    model = save_tiny(tmp_path, "granitemoe", torch.bfloat16)
    exact = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    ours, theirs = warploom.LLM(tmp_path, device).logits(IDS).cpu(), logits_of(model)
    assert (ours - exact).norm(dim=1).median() <= (theirs - exact).norm(dim=1).median()


@pytest.mark.parametrize(
    ("family", "settings", "named"), [
        ("mixtral", {"num_experts_per_tok": 7}, "num_experts_per_tok = 7"),
        ("mixtral", {"num_experts_per_tok": 0}, "num_experts_per_tok = 0"),
        ("mixtral", {"num_local_experts": -1}, "num_local_experts = -1"),
        ("mixtral", {"logits_scaling": 2.0}, "logits_scaling"),
        ("mixtral", {"sliding_window": 9, "layer_types": ["full_attention"] * 2}, "layer_types"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3_moe", {"moe_intermediate_size": 0}, "moe_intermediate_size"),
        ("qwen3_moe", {"mlp_only_layers": "all"}, "mlp_only_layers"),
        ("qwen3_moe", {"shared_expert_intermediate_size": 64}, "shared_expert_intermediate_size"),
        ("qwen3_moe", {"model_type": "dbrx"}, "model_type = 'dbrx'"),
        ("granitemoe", {"shared_intermediate_size": 64}, "shared_intermediate_size"),
        ("granitemoe", {"residual_multiplier": 0.0}, "residual_multiplier"),
        ("granitemoe", {"attention_multiplier": None}, "attention_multiplier"),
        ("granitemoe", {"position_embedding_type": "nope"}, "position_embedding_type"),
        ("granitemoe", {"sliding_window": 9}, "sliding_window"),
    ], ids=lambda value: value if isinstance(value, str) else ""
)
def test_refused_by_name(family, settings, named, tmp_path):
    save_tiny(tmp_path, family)
    edit_config(tmp_path, **settings)
    assert_refused(tmp_path, f"config.json: .*{named}")
