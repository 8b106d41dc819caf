"""Decode steps in which norms, activations and RoPE ride in their neighbours, with each kind of model and batch."""

import contextlib
import copy

import pytest
import torch

import warploom
from tests.engine.helpers import prompt_of
from tests.models.harness import logits_of
from tests.models.tiny import save_tiny
from tests.models.tiny_quantized import Scheme, save_quantized
from warploom.layers import activation, attention, mlp, norm, products
from warploom.ops.attention.select import SHORT_CONTEXT
from warploom.runtime import modes

SIZES = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384}
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "window": ("mistral", {"sliding_window": 20}),
    "head norms": ("qwen3", {}),
    "experts": ("qwen3_moe", {"num_experts_per_tok": 6}),  # All of them, so that rounding changes no choice.
    "shared expert": ("granitemoeshared", {"num_experts_per_tok": 6}),
    "sinks": ("gpt_oss", {"num_experts_per_tok": 6}),
    "caps": ("gemma2", {}),
    "two ropes": ("gemma3_text", {}),
    "norms after": ("olmo2", {}),
    "gated shared expert": ("qwen2_moe", {"num_experts_per_tok": 6}),
    "act order": None,
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.hopper)])
def fusing(request, monkeypatch):
    """A device. The CPU takes Hopper's path through the layers, on the reference backend."""
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setattr(activation, "runs_as_gemv", lambda x: len(x) == 1)
    for module, name in ((attention, "has_fused_decode"), (products, "has_fused_gemm"), (mlp, "has_fused_moe_norm"),
                         (norm, "prefers_norm_router")):
        monkeypatch.setattr(module, name, lambda *_: True)
    with warploom.backend("reference"):
        yield "cpu"


def save(kind, folder):
    if MODELS[kind] is None:
        return save_quantized(folder, Scheme("gptq", group=64, symmetric=False, act_order=True), **SIZES).float()
    family, settings = MODELS[kind]
    return save_tiny(folder, family, torch.bfloat16, **SIZES | settings).float()


def assert_loses_what_bfloat16_does(llm, model, prompts):
    narrow, ours, theirs = copy.deepcopy(model), [], []
    for weight in narrow.parameters():  # RoPE's frequencies stay float32.
        weight.data = weight.data.bfloat16()
    answers = llm.generate(prompts, warploom.SamplingParams(max_tokens=5, temperature=0, logprobs=300))
    for prompt, answer in zip(prompts[:5], answers, strict=False):
        exact, lossy = (logits_of(each, prompt + answer.token_ids)[len(prompt) - 1:-1] for each in (model, narrow))
        ours.append((logprobs_of(answer) - exact).std(1)), theirs.append((lossy - exact).std(1))
    assert torch.cat(ours).mean() <= 1.2 * torch.cat(theirs).mean() < exact.std() / 10


def logprobs_of(answer):
    return torch.tensor([[row[token] for token in range(300)] for row in answer.logprobs])


@pytest.mark.parametrize("kind", MODELS)
def test_they_lose_what_bfloat16_does(kind, fusing, tmp_path):
    model = save(kind, tmp_path)
    llm = warploom.LLM(tmp_path, fusing, "bfloat16")
    for batch in (1, 3, 20, 150)[:4 if fusing == "cuda" else 2]:
        assert_loses_what_bfloat16_does(llm, model, [prompt_of(62 - seed % 5 * 15, seed) for seed in range(batch)])


def test_one_request_outgrows_the_short_context(fusing, tmp_path):
    model = save_tiny(tmp_path, "llama", torch.bfloat16, **SIZES, max_position_embeddings=2 * SHORT_CONTEXT).float()
    assert_loses_what_bfloat16_does(warploom.LLM(tmp_path, fusing), model, [prompt_of(SHORT_CONTEXT - 2)])


def test_an_fp8_cache_is_read_as_a_prompt_would_write_it(fusing, tmp_path):
    model = save("head norms", tmp_path)
    llm = warploom.LLM(tmp_path, fusing, "bfloat16", kv_dtype="fp8")
    prompts = [prompt_of(62), prompt_of(2, 1)]
    answers = llm.generate(prompts, warploom.SamplingParams(max_tokens=9, temperature=0, logprobs=300))
    for prompt, answer in zip(prompts, answers, strict=True):
        ids, rows = prompt + answer.token_ids, slice(len(prompt) - 1, -1)
        exact, prefilled = logits_of(model, ids)[rows], llm.logits(ids)[rows].cpu()
        assert (logprobs_of(answer) - exact).std(1).mean() <= 1.5 * (prefilled - exact).std(1).mean() < exact.std() / 5


class Operators(list):
    def operator(self, name, _args):
        self.append(name)
        return contextlib.nullcontext()

    def kernel(self, _name):
        pass


@pytest.mark.parametrize(
    ("kind", "batch", "block"), [
        ("biases", 1, ["fused_gemv", "fused_decode", "fused_gemv", "fused_gemv", "fused_gemv"]),
        ("biases", 3, ["fused_gemm", "fused_decode", "fused_gemm", "fused_gemm", "fused_gemm"]),
        ("caps", 3, ["linear", "fused_decode", "linear", "post_norm", "fused_gemm", "linear", "post_norm"]),
        ("sinks", 3, ["linear", "fused_decode", "linear", "norm_router", "route", "fused_moe_norm"]),
        ("experts", 3, ["linear", "fused_decode", "linear", "norm_router", "route", "fused_moe_norm"]),
    ]
)
def test_a_block_s_operators(kind, batch, block, fusing, tmp_path):
    family, settings = MODELS[kind]
    save_tiny(tmp_path, family, torch.bfloat16, **SIZES | settings, num_hidden_layers=3)
    llm = warploom.LLM(tmp_path, fusing)
    with modes.setting(modes.tracer, Operators()) as names:
        llm.generate([[seed] for seed in range(batch)], warploom.SamplingParams(max_tokens=1))
    second = [at for at, name in enumerate(names) if name == "fused_decode"][1]
    assert names[second - 1:second - 1 + len(block)] == block


def test_float16_holds_a_large_stream_under_large_gains(fusing, tmp_path):
    """Their product is past float16's range, until it is divided by the stream's RMS."""
    model = save_tiny(tmp_path, "llama", torch.float16, **SIZES)
    model.model.embed_tokens.weight[:, 7] = 30_000
    for layer in model.model.layers:
        layer.post_attention_layernorm.weight[7] = 5
    model.save_pretrained(tmp_path)
    prompts, params = [[3], [4, 5]], warploom.SamplingParams(max_tokens=3, temperature=0, logprobs=300)
    for prompt, answer in zip(prompts, warploom.LLM(tmp_path, fusing).generate(prompts, params), strict=True):
        exact = logits_of(model.float(), prompt + answer.token_ids)[len(prompt) - 1:-1]
        assert (logprobs_of(answer) - exact).std(1).max() < exact.std() / 200
