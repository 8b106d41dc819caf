"""`warploom bench`."""

import pytest
import torch

from tests.models.tiny import save_tiny
from warploom import LLM
from warploom.engine import benchmark
from warploom.engine.benchmark import random_checkpoint
from warploom.models.checkpoints.huggingface import read_json


@pytest.mark.parametrize("name", ["", "config.json"])
def test_the_figures_follow_from_the_times(cli, model, device, monkeypatch, name):
    times = iter([0.5, 2.5, 1e-6, 2e-6])  # Prefill, the whole call, and two reads.
    monkeypatch.setattr(benchmark, "median_seconds", lambda run, rounds: (run(), next(times))[1])
    monkeypatch.setitem(benchmark._PROBE_BYTES, device, 2**20)
    monkeypatch.setattr(benchmark, "decode_bytes", lambda *_: 2**20 * 1e5)
    sizes = ["--prompt-tokens", 20, "--output-tokens", 5, "--batch", 3]
    status, out, err = cli("bench", model / name, *sizes, "--device", device, "--dtype", "float32")
    assert (status, "random weights" in err) == (0, bool(name))
    assert out.splitlines() == [
        "prefill    120 tokens/s",
        "whole      6.0 output tokens/s, prefill included",
        "decode     6.0 tokens/s, 500 ms a step",
        "bandwidth  209.7 of 1,048.6 GB/s measured: 20%",
    ]


@pytest.mark.parametrize(("family", "tied"), [("qwen2", True), ("mixtral", False)])
def test_random_weights_have_the_models_shapes(tmp_path, family, tied):
    model = save_tiny(tmp_path, family, tie_word_embeddings=tied)
    checkpoint = random_checkpoint(read_json(tmp_path / "config.json"), torch.device("cpu"), "")
    llm, sizes = LLM(checkpoint, "cpu", "float32"), dict(model.named_parameters())
    experts = sum(size.nbytes for name, size in sizes.items() if "experts" in name)
    read = 4 * model.num_parameters() - (0 if tied else 4 * 300 * 64) - experts * 4 / 6
    assert benchmark.decode_bytes(llm, 1, 10) == pytest.approx(read + 10 * 512)


def test_a_config_that_cannot_be_used(cli, model, tmp_path):
    (tmp_path / "list.json").write_text("[]")
    assert "expected a JSON object" in cli("bench", tmp_path / "list.json").err
    assert "error: cannot read" in cli("bench", tmp_path / "gone.json").err


def test_errors_name_its_own_options(cli, model):
    err = cli("bench", "--model", model, "--prompt-tokens", 2**17).err
    assert "error: --prompt-tokens plus --output-tokens: expected at most the model's" in err
    err = cli("bench", model, "--batch", 10**10).err
    assert "tokens (--batch, --prompt-tokens, --output-tokens): " in err
    assert cli("bench", model, "--model", model).status == 2


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_profile_accounts_for_every_operator(cli, device, family, monkeypatch, tmp_path):
    save_tiny(tmp_path, family)
    monkeypatch.setitem(benchmark._PROBE_BYTES, device, 2**20)
    monkeypatch.setitem(benchmark._PROBE_SIDES, device, 64)
    command = ["bench", tmp_path, "--device", device, "--prompt-tokens", 20, "--batch", 3, "--rounds", 1, "--profile"]
    status, out, _ = cli(*command, "--output-tokens", 20)
    _, *rows, step = out.partition("\n\n")[2].splitlines()
    table = [(row[:32].strip(), *(float(cell.replace(",", "")) for cell in row[32:58].split())) for row in rows]
    calls = {label: calls for label, calls, *_ in table}
    assert (status, calls["sample"], calls["linear 64 -> 300"]) == (0, 1, 1)
    experts = "fused_moe_norm" if device == "cuda" else "fused_moe"
    assert calls.get(experts) == (2 if family == "mixtral" else None)
    assert sum(calls * each
               for _, calls, each, _ in table) == pytest.approx(float(step.split()[1].replace(",", "")), abs=3)
    status, _, err = cli(*command, "--output-tokens", 5)
    assert (status, "raise --output-tokens" in err) == (1, True)
