"""Whole models in vLLM with the plugin, under torch.compile, chunked prefill and the prefix cache.

On Hopper they run under CUDA graphs too, and must agree with stock vLLM. With no GPU they must agree with transformers.
"""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from benchmarks.side_by_side import agreement
from tests.integrations.vllm import runner
from tests.models.harness import edit_config
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import CONFIG, save_fp8
from tests.models.tiny_quantized import CT, Scheme, config_of, save_quantized

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")

SIZES = {
    "hidden_size": 256, "head_dim": 64, "intermediate_size": 256, "max_position_embeddings": 512, "vocab_size": 320
}
EXPERTS = {
    "moe_intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 4
}  # No rounding changes a route.
LATENTS = {
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 128,
    "num_attention_heads": 16, "num_key_value_heads": 16, "first_k_dense_replace": 2
}
ATTENTION, MLA, MOE = "WarploomImpl", "WarploomMLAImpl", "WarploomExperts"
INTEGERS, FP8, BLOCKS = "WarploomLinearKernel", "WarploomFp8LinearKernel", "WarploomFp8BlockLinearKernel"
IN_16_BITS, IN_FP8 = 0.05, 0.2  # RMS errors of log-probabilities, whose own spread is 1.


class Case(NamedTuple):
    save: Callable  # Writes a checkpoint, and gives its model in float32.
    kernels: set
    tolerance: float = IN_16_BITS
    options: dict | None = None
    parts: str = "1"


def plain(family, **settings):
    return partial(save_tiny, model_type=family, **SIZES | settings)


def quantized(scheme, activations=None):
    def save(folder):
        model, config = save_quantized(folder, scheme, **SIZES), config_of(scheme)
        if scheme.method == CT:
            config["ignore"], config["config_groups"]["group_0"]["input_activations"] = ["lm_head"], activations
        edit_config(
            folder, quantization_config=config | ({"activation_scheme": "dynamic"} if scheme.method == "fp8" else {})
        )
        return model

    return save


def blockwise(folder):
    model, kept = save_fp8(folder, "qwen3_moe", **SIZES | EXPERTS), [f"model.layers.{at}.mlp.gate" for at in (0, 1)]
    edit_config(folder, quantization_config=CONFIG | {"modules_to_not_convert": kept})
    return model


BY_TOKEN = {"type": "float", "num_bits": 8, "strategy": "token", "dynamic": True, "symmetric": True}
CASES = {
    "cascade": Case(plain("qwen3"), {ATTENTION}, parts="attention,cascade"),
    "window_cap_scale": Case(plain("gemma2", sliding_window=40), {ATTENTION}),
    "sinks": Case(plain("gpt_oss", **EXPERTS, sliding_window=40, max_position_embeddings=131072), {ATTENTION}),
    "fp8_cache": Case(plain("qwen3"), {ATTENTION}, IN_FP8, {"kv_cache_dtype": "fp8"}),
    "mla": Case(plain("deepseek_v3", **LATENTS), {MLA}),
    "moe": Case(plain("qwen3_moe", **EXPERTS), {ATTENTION, MOE}),
    "fp8_blocks_moe": Case(blockwise, {ATTENTION, BLOCKS, MOE}, IN_FP8),
    "fp8_tensor": Case(quantized(Scheme("fp8", "fp8", "tensor", scale_dtype=torch.float32)), {ATTENTION, FP8}, IN_FP8),
    "fp8_channel": Case(quantized(Scheme(CT, "fp8", "channel"), BY_TOKEN), {ATTENTION, FP8}, IN_FP8),
    "gptq": Case(quantized(Scheme("gptq", group=128)), {ATTENTION, INTEGERS}),
    "awq": Case(
        quantized(Scheme("awq", group=64, symmetric=False)), {ATTENTION, INTEGERS}, options={"dtype": "float16"}
    ),
    "compressed_int4": Case(quantized(Scheme(CT, symmetric=False)), {ATTENTION, INTEGERS}),
}


def run(model, folder, parts, options=None):
    out, root = folder / f"report_{parts}.json", Path(__file__).parents[3]
    command = [sys.executable, "-m", runner.__name__, str(model), json.dumps(options or {}), str(out)]
    environment = os.environ | {
        "WARPLOOM_VLLM": parts, "VLLM_USE_DEEP_GEMM": "0", "VLLM_BLOCKSCALE_FP8_GEMM_FLASHINFER": "0"
    }
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-8000:]
    report = json.loads(out.read_text())
    page = (options or {}).get("block_size", 16)
    assert report["cached"][1:4] == [runner.SHARED_TOKENS // page * page] * 3
    report["answers"] = [(tokens, [*map(dict, best)]) for tokens, best in report["answers"]]
    report["ours"] = {name for name in report["kernels"] if name.startswith("Warploom")}
    return report


def assert_agree(ours, theirs, tolerance):
    figures = agreement.compare(ours, theirs, tolerance)
    print(figures)
    assert figures["agrees"], figures
    assert figures["positions"] > len(ours)  # Decode steps count too.


def assert_agrees_with_transformers(model, answers, tolerance):
    expected = []
    for prompt, (tokens, _) in zip(runner.prompts(), answers, strict=True):
        logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1:-1].detach()
        expected.append((tokens, [dict(enumerate(row)) for row in logits.log_softmax(1).tolist()]))
    assert_agree(answers, expected, tolerance)


def assert_agrees_with_stock(model, folder, case):
    options = (case.options or {}) | {"moe_backend": "triton"}  # FlashInfer's experts take minutes to compile.
    with ThreadPoolExecutor() as threads:
        started = threads.submit(run, model, folder, "0", options)
        ours, stock = run(model, folder, case.parts, case.options if MOE in case.kernels else options), started.result()
    assert (ours["ours"], stock["ours"]) == (case.kernels, set()), "is Warploom installed, so that vLLM finds it?"
    assert "FULL" in ours["graphs"]
    assert_agree(ours["answers"], stock["answers"], case.tolerance * 2**0.5)  # Both round.


@pytest.mark.hopper
@pytest.mark.parametrize("name", CASES)
def test_agrees_with_stock_vllm(tmp_path, name):
    CASES[name].save(tmp_path)
    assert_agrees_with_stock(tmp_path, tmp_path, CASES[name])


@pytest.mark.hopper
@pytest.mark.hub
def test_real_weights_agree_with_stock_vllm(tmp_path, smollm2):
    """Trained logits are large, so bfloat16 rounds them by up to 1/16."""
    assert_agrees_with_stock(smollm2, tmp_path, Case(None, {ATTENTION}, 0.15, parts="attention,cascade"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="stock vLLM is the reference there")
@pytest.mark.parametrize("name", [name for name in CASES if name != "sinks"])  # gpt-oss's experts need vLLM's C++.
def test_agrees_with_transformers_on_the_cpu(tmp_path, name):
    case = CASES[name]
    model = case.save(tmp_path)
    report = run(tmp_path, tmp_path, case.parts, case.options)
    assert report["ours"] == case.kernels
    assert_agrees_with_transformers(model, report["answers"], case.tolerance)
