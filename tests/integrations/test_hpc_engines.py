"""Whole models in SGLang and vLLM through the `hpc` alias, under CUDA graphs, chunked prefill and the prefix cache."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.integrations import sglang_runner
from tests.integrations.vllm import test_engine as vllm
from tests.integrations.vllm.runner import SHARED_TOKENS
from tests.models.harness import edit_config, edit_tensors
from tests.models.tiny import save_tiny
from tests.models.tiny_fp8 import CONFIG, KEPT, save_fp8
from warploom.integrations import hpc
from warploom.runtime.checks import FP8

pytestmark = pytest.mark.hopper

PAGE = 64
SIZES = vllm.SIZES | {"head_dim": 128, "num_attention_heads": 8, "num_key_value_heads": 2}
UNQUANTIZED = [
    f"model.layers.{at}.{name}" for at in (0, 1) for name in ("mlp.gate", *(f"self_attn.{x}_proj" for x in "qkvo"))
]


def dense(folder):
    return save_tiny(folder, "qwen3", **SIZES)


def hunyuan(folder):
    """The one family for which SGLang hands RoPE and an FP8 cache to these calls."""
    model = save_tiny(folder, "hy_v3", **SIZES | {"num_key_value_heads": 1}, mlp_layer_types=["dense"] * 2)
    edit_config(folder, qk_norm=True, first_k_dense_replace=2)  # SGLang's names for the same.
    return model


def experts_in_blocks(folder):
    model = save_fp8(folder, "qwen3_moe", kept=(*KEPT, "self_attn"), **SIZES | vllm.EXPERTS)
    edit_config(folder, quantization_config=CONFIG | {"modules_to_not_convert": UNQUANTIZED})
    return model


def experts_per_tensor(folder):
    save_tiny(folder, "qwen3_moe", **SIZES | vllm.EXPERTS)
    weights = {name: x for name, x in load_file(folder / "model.safetensors").items() if ".experts." in name}
    scale = max(x.abs().max() for x in weights.values()) / 400
    stored = {name: (x / scale).to(FP8) for name, x in weights.items()}
    edit_tensors(folder, {name: x.float() * scale for name, x in stored.items()})
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for name in weights:
        stored[f"{name}_scale"] = scale.clone()
        stored[name.replace(".weight", ".input_scale")] = torch.tensor(0.1 if "down" in name else 0.03)
    edit_tensors(folder, stored)
    static = {"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": UNQUANTIZED}
    edit_config(folder, quantization_config=static)
    return model


BF16_CALLS = {"attention_with_kvcache_prefill_bf16", "captured attention_decode_bf16"}
FP8_CALLS = {"attention_with_kvcache_prefill_fp8", "captured attention_decode_fp8", "captured rope_norm_store_kv_fp8"}
MOE = {"moe_runner_backend": "hpc_ops"}
CASES = {
    "attention": vllm.Case(dense, BF16_CALLS),
    "fp8_cache": vllm.Case(hunyuan, FP8_CALLS, vllm.IN_FP8, {"kv_cache_dtype": "fp8_e4m3"}),
    "moe_blocks": vllm.Case(experts_in_blocks, BF16_CALLS | {"captured fuse_moe_blockwise"}, vllm.IN_FP8, MOE),
    "moe_tensor": vllm.Case(experts_per_tensor, BF16_CALLS | {"captured fuse_moe"}, vllm.IN_FP8, MOE),
}


@pytest.fixture(autouse=True)
def _alias(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(hpc.__file__).with_name("alias")), prepend=os.pathsep)


@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="needs SGLang")
@pytest.mark.parametrize("name", CASES)
def test_sglang_agrees_with_transformers(tmp_path, name):
    case, out = CASES[name], tmp_path / "report.json"
    model, options = case.save(tmp_path), {"attention_backend": "hpc_ops", "page_size": PAGE} | (case.options or {})
    command = [sys.executable, "-m", sglang_runner.__name__, str(tmp_path), json.dumps(options), str(out)]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=900)
    report = json.loads(out.read_text())
    answers = [(tokens, [*map(dict, best)]) for tokens, best in report["answers"]]
    vllm.assert_agrees_with_transformers(model, answers, case.tolerance)
    assert case.kernels | {"replay"} <= set(report["calls"])
    assert report["cached"][1:4] == [SHARED_TOKENS // PAGE * PAGE] * 3


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")
def test_vllm_agrees_with_transformers(tmp_path):
    model = dense(tmp_path)
    report = vllm.run(tmp_path, tmp_path, "0", {"attention_backend": "HPC_ATTN", "block_size": PAGE})
    vllm.assert_agrees_with_transformers(model, report["answers"], vllm.IN_16_BITS)
    assert "HpcAttentionImpl" in report["kernels"]
    assert "FULL" in report["graphs"]
