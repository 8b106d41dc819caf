"""The families beyond Llama's kin against transformers, each with all of the engine, and as they are released."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import warploom
from tests.engine.helpers import greedy, prompt_of
from tests.models.harness import ABSENT, IDS, assert_refused, assert_same_logits, edit_config, edit_tensors, logits_of
from tests.models.test_families import ORIGINAL, SLIDING_FIRST, rope
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import KEPT, save_fp8
from tests.parallel.test_shards import assert_one_ranks_logits
from warploom.quant.formats import MXFP4

FAMILIES = {
    "gpt_oss": {},
    "gemma2": {},
    "gemma3_text": {"num_key_value_heads": 1, "rms_norm_eps": 0.01},
    "glm4_moe": {"attention_bias": True, "use_qk_norm": True},
    "hunyuan_v1_dense": rope("dynamic", alpha=50.0, factor=1.0),
    "hy_v3": {},
    "phi3": {"partial_rotary_factor": 0.75, "sliding_window": 20},
    "olmo2": {"num_key_value_heads": 1},
    "smollm3": {"no_rope_layers": [1, 0]},
    "qwen2_moe": {},
    "granitemoehybrid": {"position_embedding_type": "nope"},
}


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny(folder, request.param, **FAMILIES[request.param])


def test_logits_and_batched_turns_that_share_a_start(saved, device):
    folder, model = saved
    llm = warploom.LLM(folder, device)
    torch.testing.assert_close(llm.logits(IDS).cpu(), logits_of(model), atol=5e-5, rtol=0)
    prompts = [IDS[:70], IDS[:66] + prompt_of(3), prompt_of(2)]
    for _ in range(2):
        answers = [answer.token_ids for answer in llm.generate(prompts, greedy(6))]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer == logits_of(model, prompt + answer)[len(prompt) - 1:-1].argmax(1).tolist()
        prompts = [prompt + answer + prompt_of(2, 1) for prompt, answer in zip(prompts, answers, strict=True)]


def test_int8_loses_little_and_two_ranks_give_the_logits_of_one(saved):
    """The median token is judged, since rounding may swap two experts."""
    folder, model = saved
    exact, rounded = logits_of(model), warploom.LLM(folder, "cpu", quantize="int8").logits(IDS)
    assert 1e-3 < (rounded - exact).std(1).median() / exact.std() < 0.1
    assert_one_ranks_logits(folder, 2)


def test_gpt_oss_keeps_its_experts_in_mxfp4(device, tmp_path):
    model, changes = save_tiny(tmp_path, "gpt_oss"), {}
    for name, matrices in model.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            shape = (len(matrices), matrices.shape[2], matrices.shape[1] // 32)
            blocks, scales = torch.randint(256, (*shape, 16)).byte(), torch.randint(120, 123, shape).byte()
            matrices.copy_(convert_moe_packed_tensors(blocks, scales))
            changes |= {name: ABSENT, f"{name}_blocks": blocks, f"{name}_scales": scales}
    edit_tensors(tmp_path, changes)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert warploom.LLM(tmp_path, device).core.runner.decoder.blocks[0].mlp.gate_up.format is MXFP4
    assert_same_logits(tmp_path, model, device)
    assert_one_ranks_logits(tmp_path, 2)
    name = "model.layers.1.mlp.experts.down_proj_scales"
    edit_tensors(tmp_path, {name: changes[name][..., 1:].contiguous()})
    assert_refused(tmp_path, f"{name}: expected shape")


def test_gemma_3_in_its_vision_model_with_the_old_spelling_of_rope(tmp_path):
    model = save_tiny(tmp_path, "gemma3_text", final_logit_softcapping=3.0)
    ropes = {"rope_theta": 900.0, "rope_local_base_freq": 40.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    edit_config(tmp_path, rope_parameters=ABSENT, layer_types=ABSENT, sliding_window_pattern=2, **ropes)
    model, path = AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path / "config.json"
    assert model.config.layer_types == SLIDING_FIRST
    path.write_text(json.dumps({"model_type": "gemma3", "text_config": json.loads(path.read_text())}))
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    edit_tensors(
        tmp_path,
        dict.fromkeys(tensors, ABSENT) | {f"language_model.{name}": t
                                          for name, t in tensors.items()}
    )
    assert_same_logits(tmp_path, model)


def test_phi_4_mini_s_config(tmp_path):
    save_tiny(tmp_path, "phi3")
    scaling = {"type": "longrope", "short_factor": [1.0] * 6, "long_factor": [1.0 + at for at in range(6)]}
    edit_config(tmp_path, rope_parameters=ABSENT, rope_scaling=scaling, partial_rotary_factor=0.75, **ORIGINAL)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"})
    assert_same_logits(tmp_path, model, max_context=128)


@pytest.mark.parametrize("family", ["glm4_moe", "hy_v3"])
def test_layers_of_multi_token_prediction_are_skipped(family, tmp_path):
    model = save_tiny(tmp_path, family)
    edit_config(tmp_path, num_nextn_predict_layers=1)
    edit_tensors(tmp_path, {"model.layers.2.eh_proj.weight": torch.ones(2)})
    assert_same_logits(tmp_path, model)
    edit_tensors(tmp_path, {"model.layers.3.eh_proj.weight": torch.ones(2)})
    assert_refused(tmp_path, "model.layers.3.eh_proj.weight")


def test_hy3_s_fp8_release_with_scales_for_its_cache(tmp_path):
    model = save_fp8(tmp_path, "hy_v3", kept=(*KEPT, "mlp."))
    edit_tensors(
        tmp_path, {f"model.layers.0.self_attn.{name}.scale": torch.ones(1)
                   for name in ("q", "k_cache", "v_cache")}
    )
    edit_config(tmp_path, expert_hidden_dim=32, moe_intermediate_size=64)
    assert_same_logits(tmp_path, model)


def test_granite_4_without_experts(tmp_path):
    dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "rope"}
    assert_same_logits(tmp_path, save_tiny(tmp_path, "granitemoehybrid", **dense))


@pytest.mark.parametrize(
    ("family", "name", "value"), [
        ("gpt_oss", "swiglu_limit", 5.0),
        ("gemma2", "hidden_activation", "relu"),
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("glm4_moe", "n_group", 5),
        ("glm4_moe", "topk_group", 4),
        ("hunyuan_v1_dense", "use_cla", True),
        ("hy_v3", "route_norm", False),
        ("phi3", "auto_map", {"AutoModelForCausalLM": "other.Model"}),
        ("smollm3", "no_rope_layers", [1]),
        ("granitemoehybrid", "layer_types", ["mamba", "attention"]),
    ]
)
def test_refused_by_name(family, name, value, tmp_path):
    save_tiny(tmp_path, family)
    edit_config(tmp_path, **{name: value})
    assert_refused(tmp_path, f"config.json: {name} = ")
