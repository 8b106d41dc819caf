"""DeepSeek-V3 against transformers, in both forms of its attention, and as it is released."""

import pytest
import torch
from transformers import AutoModelForCausalLM

import warploom
from tests.engine.helpers import greedy, prompt_of
from tests.models.harness import ABSENT, IDS, assert_refused, assert_same_logits, edit_config, edit_tensors, logits_of
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import KEPT, save_fp8
from tests.parallel.test_shards import assert_one_ranks_logits, logits_of_ranks_and_of_one
from warploom.engine.limits import STEP_POLICIES
from warploom.layers import latent_attention
from warploom.quant.formats import E4M3

FAMILY = "deepseek_v3"
RELEASED_SIZES = {
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64
}


@pytest.fixture(autouse=True)
def expands_short_chunks(monkeypatch):
    for name, policy in STEP_POLICIES.items():
        monkeypatch.setitem(STEP_POLICIES, name, policy._replace(step_tokens=64, pads=True))
    monkeypatch.setattr(latent_attention, "MOST_ABSORBED_TOKENS", 16)


@pytest.mark.parametrize("settings", [{}, {"q_lora_rank": None, "rope_interleave": False}], ids=["v3", "no_q_rank"])
def test_turns_in_chunks_that_share_a_start_in_a_small_cache(settings, device, tmp_path):
    model = save_tiny(tmp_path, FAMILY, **settings)
    llm = warploom.LLM(tmp_path, device, max_context=192, cache_tokens=192)
    torch.testing.assert_close(llm.logits(IDS[:100]).cpu(), logits_of(model, IDS[:100]), atol=5e-5, rtol=0)
    prompts = [IDS[:70], IDS[:66] + prompt_of(3), prompt_of(60, 2), prompt_of(2)]
    for _ in range(2):
        answers = [answer.token_ids for answer in llm.generate(prompts, greedy(6))]
        for prompt, answer in zip(prompts, answers, strict=True):
            assert answer == logits_of(model, prompt + answer)[len(prompt) - 1:-1].argmax(1).tolist()
        prompts = [prompt + answer + prompt_of(2, 1) for prompt, answer in zip(prompts, answers, strict=True)]
    assert_one_ranks_logits(tmp_path, 2)


def test_preempted_requests_compute_their_latents_again(device, tmp_path, monkeypatch):
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    model, prompts = save_tiny(tmp_path, FAMILY), [prompt_of(60 + seed, seed) for seed in range(3)]
    llm = warploom.LLM(tmp_path, device, max_context=128, cache_tokens=192, max_batch=3)
    for prompt, answer in zip(prompts, llm.generate(prompts, greedy(10)), strict=True):
        assert answer.token_ids == logits_of(model, prompt + answer.token_ids)[len(prompt) - 1:-1].argmax(1).tolist()
    assert llm.core.totals.preemptions


@pytest.mark.parametrize("options", [{}, {"kv_dtype": "fp8"}, {"quantize": "int8"}], ids=["bf16", "fp8_cache", "int8"])
def test_released_sizes_in_16_bits_and_fewer(options, device, tmp_path):
    """The median token is judged, since rounding may swap two experts."""
    exact = logits_of(save_tiny(tmp_path, FAMILY, **RELEASED_SIZES))
    llm = warploom.LLM(tmp_path, device, dtype="bfloat16", **options)
    assert (llm.logits(IDS).cpu() - exact).std(1).median() / exact.std() < 0.1
    cache = llm.core.runner.caches[0]
    assert cache.keys.shape[2:] == (1, 576)
    assert cache.values.data_ptr() == cache.keys.data_ptr()


def test_the_released_config_and_its_layer_of_multi_token_prediction(tmp_path):
    save_tiny(tmp_path, FAMILY)
    yarn = {
        "type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.7,
        "original_max_position_embeddings": 64
    }
    edit_config(
        tmp_path, rope_parameters=ABSENT, head_dim=ABSENT, rope_interleave=ABSENT, rope_theta=10000, rope_scaling=yarn,
        scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1, ep_size=1, num_nextn_predict_layers=1
    )
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    edit_config(tmp_path, auto_map={"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"})
    edit_tensors(tmp_path, {"model.layers.2.eh_proj.weight": torch.ones(2)})
    assert_same_logits(tmp_path, model)


def test_blockwise_fp8(device, tmp_path):
    """Experts in FP8 would round their inputs, so these are not."""
    sizes = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256, "q_lora_rank": 128}
    model = save_fp8(tmp_path, FAMILY, kept=(*KEPT, "mlp.experts"), **RELEASED_SIZES, **sizes)
    assert_same_logits(tmp_path, model, device)
    assert warploom.LLM(tmp_path, device).core.runner.decoder.blocks[0].attention.q_kv.weight.scale.shape == (6, 1)
    assert_one_ranks_logits(tmp_path, 2)


def test_blockwise_fp8_experts_with_scales_that_are_powers_of_two(device, tmp_path, monkeypatch):
    """As in V3.1. Experts round their inputs, so the median token is judged."""
    monkeypatch.setattr("warploom.layers.activation.prefers_fp8", lambda *_: False)  # Dense layers do not.
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1, "first_k_dense_replace": 0}
    exact = logits_of(save_fp8(tmp_path, FAMILY, powers_of_two=True, **RELEASED_SIZES, **sizes))
    llm = warploom.LLM(tmp_path, device, "bfloat16")
    moe = llm.core.runner.decoder.blocks[0].mlp
    assert (moe.gate_up.format, moe.gate_up.scale.shape, moe.down.scale.shape) == (E4M3, (12, 4, 2), (12, 2, 2))
    assert (llm.logits(IDS).cpu() - exact).std(1).median() / exact.std() < 0.03
    assert torch.sub(*logits_of_ranks_and_of_one(tmp_path, 2)).abs().amax(1).median() < 5e-5


@pytest.mark.parametrize(
    ("name", "value"),
    [("attention_bias", True), ("scoring_func", "softmax"), ("kv_lora_rank", 513), ("q_lora_rank", 0)]
)
def test_refused_by_name(name, value, tmp_path):
    save_tiny(tmp_path, FAMILY)
    edit_config(tmp_path, **{name: value})
    assert_refused(tmp_path, f"config.json: {name} = ")
