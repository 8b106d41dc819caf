"""Gemma 4 in each of its forms against transformers, with all of the engine, and as it is released."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import warploom
from tests.engine.helpers import greedy, prompt_of
from tests.models.harness import IDS, assert_refused, assert_same_logits, edit_config, logits_of
from tests.models.tiny import save_tiny
from tests.parallel.test_shards import assert_one_ranks_logits
from warploom.engine.limits import STEP_POLICIES
from warploom.layers.activation import MAX_16_BIT_ROWS

SLIDING, FULL = "sliding_attention", "full_attention"
FORMS = {
    "a4b": {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32},
    "e2b": {
        "num_hidden_layers": 5, "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL], "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 300,
        "attention_k_eq_v": False, "rms_norm_eps": 0.01
    },
}


@pytest.fixture(scope="module", params=FORMS)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_tiny(folder, "gemma4_text", **FORMS[request.param])


def test_turns_in_chunks_that_share_a_start_and_are_preempted(saved, device, monkeypatch):
    folder, model = saved
    monkeypatch.setitem(STEP_POLICIES, device, STEP_POLICIES[device]._replace(step_tokens=64))
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    llm = warploom.LLM(folder, device, max_context=128, cache_tokens=192, max_batch=4)
    torch.testing.assert_close(llm.logits(IDS).cpu(), logits_of(model), atol=5e-5, rtol=0)
    prompts = [IDS[:70], IDS[:66] + prompt_of(3), prompt_of(60, 2), prompt_of(61, 3), prompt_of(62, 4)]
    for _ in range(2):
        answers = [answer.token_ids for answer in llm.generate(prompts, greedy(6))]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer == logits_of(model, prompt + answer)[len(prompt) - 1:-1].argmax(1).tolist()
        prompts = [prompt + answer + prompt_of(2, 1) for prompt, answer in zip(prompts, answers, strict=True)]
    assert llm.core.totals.preemptions
    assert llm.core.totals.reused_tokens


def test_logits_in_the_smallest_cache_come_in_smaller_chunks(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "gemma4_text", max_position_embeddings=1024)
    monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES["cpu"]._replace(step_tokens=512))
    monkeypatch.setattr("warploom.engine.limits._FOR_ONE_CONTEXT", 0)
    monkeypatch.setattr("warploom.engine.limits._FOR_THE_CACHE", 0)
    llm, ids = warploom.LLM(tmp_path, "cpu", max_context=1024), prompt_of(700)
    assert 256 <= llm.core.runner.limits.chunk_tokens < 512
    torch.testing.assert_close(llm.logits(ids), logits_of(model, ids), atol=5e-5, rtol=0)


def test_two_ranks_give_the_logits_of_one(saved):
    assert_one_ranks_logits(saved[0], 2)


@pytest.mark.parametrize(
    ("options", "bound"), [({}, 0.03), ({"kv_dtype": "fp8"}, 0.1), ({"quantize": "fp8"}, 0.25)],
    ids=["bf16", "fp8_cache", "fp8"]
)
def test_released_heads_in_16_bits_and_fewer(options, bound, device, tmp_path, monkeypatch):
    """transformers in bfloat16 is off by 0.027. Every token takes all experts, so that rounding cannot swap two."""
    monkeypatch.setattr("warploom.layers.activation.prefers_fp8", lambda rows, *_: rows > MAX_16_BIT_ROWS)
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, FULL], "num_kv_shared_layers": 1}
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 256}
    settings = FORMS["a4b"] | FORMS["e2b"] | sizes | layers | {"global_head_dim": 512, "attention_k_eq_v": True}
    model = save_tiny(tmp_path, "gemma4_text", **settings | {"top_k_experts": 6})
    llm, exact = warploom.LLM(tmp_path, device, dtype="bfloat16", **options), logits_of(model)
    assert (llm.logits(IDS).cpu() - exact).std(1).median() / exact.std() < bound
    answer = llm.generate(IDS[:70], greedy(9))[0].token_ids
    exact = logits_of(model, IDS[:70] + answer)[69:-1]
    assert (exact.amax(1) - exact[range(9), answer]).median() / exact.std() < bound
    assert [cache.keys.shape[2:] for cache in llm.core.runner.caches] == [(2, 256), (1, 512)]


@pytest.mark.parametrize(("wrapper", "form"), [("gemma4", FORMS["a4b"] | FORMS["e2b"]), ("gemma4_unified", {})])
def test_as_released_beside_vision_and_audio(wrapper, form, tmp_path):
    model = save_tiny(tmp_path, f"{wrapper}_text", **form)
    text = json.loads((tmp_path / "config.json").read_text())
    del text["per_layer_config"], text["architectures"]
    text |= {"global_head_dim": 32, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": wrapper, "text_config": text}))
    tensors = load_file(tmp_path / "model.safetensors")
    unread = ["layers.3.self_attn.k_proj", "layers.4.self_attn.k_norm"] if form else []
    unread = [*(f"language_model.{name}" for name in unread), "audio_tower.a", "embed_audio.a", "embed_vision.a"]
    tensors = {name.replace("model.", "model.language_model.", 1): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors | {f"model.{name}.weight": torch.ones(2) for name in unread}, tmp_path / "model.safetensors")
    assert_same_logits(tmp_path, model)


def test_refused_by_name(tmp_path):
    save_tiny(tmp_path, "gemma4_text", **FORMS["a4b"] | FORMS["e2b"])
    saved = (tmp_path / "config.json").read_text()
    for name, value in [("use_bidirectional_attention", "all"), ("num_kv_shared_layers", 4), ("top_k_experts", 7),
                        ("per_layer_config", {"1": {"intermediate_size": 32}}), ("global_head_dim", 1024),
                        ("vocab_size_per_layer_input", 200), ("attn_logit_softcapping", 50.0)]:
        (tmp_path / "config.json").write_text(saved)
        edit_config(tmp_path, **{name: value})
        assert_refused(tmp_path, f"config.json: {name} = ")
