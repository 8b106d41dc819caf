"""Families with recurrent layers against transformers, and they and windows through all of the engine."""

import contextlib
import functools
import json
import random

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import warploom
from tests.engine.conftest import paced  # noqa: F401
from tests.engine.helpers import ctrl_c_at, greedy, ids_of, pages_held, prompt_of
from tests.engine.test_batching import assert_likely, poison
from tests.models.harness import ABSENT, IDS, assert_refused, assert_same_logits, edit_config, edit_tensors, logits_of
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import KEPT, save_fp8
from warploom import LLM
from warploom.engine.cache_layout import PAGE_SIZE
from warploom.engine.limits import STEP_POLICIES

FAMILIES = {
    "qwen3_5_text": {"attention_bias": True, "rms_norm_eps": 0.01},
    "qwen3_5_moe_text": {"linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    "qwen3_next": {"mlp_only_layers": [1]},
    "qwen3": {
        "use_sliding_window": True, "sliding_window": 70, "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]
    },
}
WIDE = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 64}
HYBRIDS = [*FAMILIES][:3]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A family's folder, and transformers' model."""
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_tiny(folder, family, max_position_embeddings=512, **FAMILIES[family])

    return save


def assert_greedy(model, prompt, drawn, tolerance=1e-4):
    """Each token is transformers' best, up to rounding."""
    logits = logits_of(model, prompt + drawn)[len(prompt) - 1:-1]
    assert (logits.amax(1) - logits[range(len(drawn)), drawn]).max() <= tolerance


@pytest.mark.parametrize("family", HYBRIDS)
def test_logits_match_transformers(saved, family, device):
    assert_same_logits(*saved(family), device, prompt_of(300))


@pytest.mark.parametrize("family", FAMILIES)
def test_batched_turns_that_share_a_start_match_transformers(saved, family, device):
    (folder, model), system = saved(family), prompt_of(140)
    llm, chats = LLM(folder, device), [system + prompt_of(length, length) for length in (40, 3, 110)]
    for _ in range(2):
        before, answers = llm.core.totals.reused_tokens, llm.generate(chats, greedy(20))
        for chat, answer in zip(chats, answers, strict=True):
            assert_greedy(model, chat, answer.token_ids)
            chat += [*answer.token_ids, 7, 8]
    assert llm.core.totals.reused_tokens - before == 192 + 128 + 256


def test_deferred_updates_survive_a_prompt_that_joins_and_a_page_s_end(saved, device, monkeypatch):
    """The CPU's kernels defer nothing, so there the reference runs."""
    monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES["cpu"]._replace(state_period=8))
    folder, model = saved("qwen3_5_text")
    llm, prompts = LLM(folder, device), [prompt_of(50), prompt_of(9, 1)]
    poison(llm)
    with warploom.backend("reference") if device == "cpu" else contextlib.nullcontext():
        stream = llm.stream(prompts[0], greedy(20))
        pieces = [next(stream) for _ in range(4)]
        assert llm.core.scheduler.request_slots.states[2].max() >= 3
        assert_greedy(model, prompts[1], llm.generate(prompts[1], greedy(10))[0].token_ids)
        turn = prompts[0] + ids_of([*pieces, *stream])
        assert_greedy(model, prompts[0], turn[50:])
        answer = llm.generate(turn, greedy(10))[0]
    assert answer.cached_tokens == PAGE_SIZE
    assert_greedy(model, turn, answer.token_ids)


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3"])
def test_requests_mix_in_a_cache_that_is_too_small(saved, family, paced, monkeypatch):  # noqa: F811
    """With chunks, pre-emption, prefixes, cancellations, an interrupt, graphs and int8 weights."""
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    rng, folder = random.Random(0), saved(family)[0]
    llm = LLM(folder, paced, quantize="int8", cache_tokens=6 * PAGE_SIZE, max_batch=4)
    alone = LLM(folder, paced, quantize="int8", max_batch=1, prefix_cache=False)
    poison(llm)
    texts, streams, ended = [prompt_of(130)], {}, []
    while len(ended) < 36 or streams:
        if len(streams) < 6 and len(ended) < 36:
            start = rng.choice(texts[-3:])[:rng.choice([0, 70, 310])]
            prompt = start + rng.choices(range(300), k=-len(start) % PAGE_SIZE + rng.choice([54, 60, 62]))
            streams[llm.stream(prompt, greedy(rng.randint(5, 20), logprobs=1))] = prompt, []
        stream = rng.choice(list(streams))
        prompt, pieces = streams[stream]
        pieces.append(next(stream))
        if pieces[-1].finish_reason or rng.random() < 0.02:
            stream.close()
            ended.append(streams.pop(stream))
            texts.append(prompt + ids_of(pieces))
            if len(ended) == 12:
                with pytest.raises(KeyboardInterrupt), ctrl_c_at(120):
                    llm.generate(prompt, greedy(50))
    for prompt, pieces in ended:
        assert_likely(alone, prompt, pieces, 1e-3)
        if paced == "cpu":
            assert ids_of(pieces) == alone.generate(prompt, greedy(len(pieces)))[0].token_ids
    assert llm.core.totals.preemptions > 2
    assert llm.core.totals.reused_tokens > 5 * PAGE_SIZE
    assert pages_held(llm) == 0


def test_a_step_that_fails_leaves_the_inference_engine_s_sequence_as_it_was(saved, device, monkeypatch):
    (folder, model), engine = saved("qwen3_5_text"), warploom.InferenceEngine(device)
    engine.load(folder)
    settings = {"temperature": 0, "repetition_penalty": 1}
    drawn = [engine.next_token(IDS, **settings)]
    with monkeypatch.context() as patch:
        patch.setattr("warploom.engine.sampler.SamplerOutput.read", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            engine.next_token(drawn[-1], **settings)
    for _ in range(8):
        drawn.append(engine.next_token(drawn[-1], **settings))
    assert_greedy(model, IDS, drawn)


def test_16_bits_lose_no_more_than_in_transformers(device, tmp_path):
    model = save_tiny(tmp_path, "qwen3_5_text", torch.bfloat16, **WIDE)
    exact = logits_of(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))
    llm = LLM(tmp_path, device)
    assert (llm.logits(IDS).cpu() - exact).norm() <= (logits_of(model) - exact).norm()


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"kv_dtype": "fp8"}], ids=["plain", "fp8"])
@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3"])
def test_batches_in_16_bits_lose_what_one_pass_on_the_cpu_does(family, options, tmp_path):
    """Only so do a GPU's steps take chunks, checkpoints from them, and Hopper's kernels."""
    if options and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("FP8 needs sm_89")
    save_tiny(tmp_path, family, max_position_embeddings=512, **WIDE, **FAMILIES[family])
    llm, lossy = (LLM(tmp_path, device, "bfloat16", **options) for device in ("cuda", "cpu"))
    exact, errors = LLM(tmp_path, "cpu"), []
    poison(llm)
    for lengths in ([300, 3, 60], [310], range(100, 400, 15)):
        prompts = [prompt_of(length) for length in lengths]
        for prompt, answer in zip(prompts, llm.generate(prompts, greedy(12, logprobs=2)), strict=True):
            passes = [
                each.logits(prompt + answer.token_ids)[len(prompt) - 1:].log_softmax(1) for each in (exact, lossy)
            ]
            for report, wanted, rounded in zip(answer.logprobs, *passes, strict=False):
                errors += [(value - wanted[at], rounded[at] - wanted[at]) for at, value in report.items()]
    ours, theirs = torch.tensor(errors).abs().T
    assert ours.mean() < 1.2 * theirs.mean()
    assert ours.max() < 2 * theirs.max()
    assert llm.core.totals.reused_tokens > 0


def test_the_released_layout_loads(tmp_path):
    """A vision model round it, stacked experts, a layer of multi-token prediction, and settings that go unread."""
    model = save_tiny(tmp_path, "qwen3_5_moe_text")
    text = model.config.to_dict() | {
        "attn_output_gate": True, "output_gate_type": "swish", "mamba_ssm_dtype": "float32", "mlp_only_layers": [],
        "full_attention_interval": 4, "mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False
    }
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    outer = {"model_type": "qwen3_5_moe", "architectures": ["Qwen3_5MoeForConditionalGeneration"], "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(outer | {"text_config": text}))
    tensors = {name.replace("model.", "model.language_model."): each for name, each in model.state_dict().items()}
    tensors |= {name: torch.ones(2) for name in ("model.visual.pos_embed.weight", "mtp.fc.weight")}
    edit_tensors(tmp_path, dict.fromkeys(load_file(tmp_path / "model.safetensors"), ABSENT) | tensors)
    assert_same_logits(tmp_path, model)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next"])
def test_an_fp8_checkpoint_stays_fp8_beside_its_unquantised_gates(family, tmp_path):
    kept = (*KEPT, "conv1d", "in_proj_a", "in_proj_b", "expert")  # FP8 experts would round their inputs.
    model = save_fp8(tmp_path, family, kept=kept, head_dim=128)
    assert_same_logits(tmp_path, model)
    projections = LLM(tmp_path, "cpu").core.runner.decoder.blocks[0].attention.projections
    assert [each.weight.value.itemsize for each in projections] == [1, 4]


@pytest.mark.parametrize(
    ("name", "value"), [
        ("linear_num_value_heads", 5), ("linear_num_key_heads", 0), ("linear_key_head_dim", 512),
        ("linear_conv_kernel_dim", 9), ("attn_output_gate", False), ("output_gate_type", "sigmoid")
    ]
)
def test_what_is_not_implemented_is_refused(saved, name, value, tmp_path):
    saved("qwen3_5_text")[1].config.save_pretrained(tmp_path)
    edit_config(tmp_path, **{name: value})
    assert_refused(tmp_path, f"{name} = {value!r} is not supported")
