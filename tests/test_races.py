"""The benchmarks that race vLLM, at tiny sizes on the CPU, with stand-ins that read each peer's layout."""

import json
import sys
import types

import pytest
import torch

import warploom
from benchmarks import linear_quantized, moe_quantized, race, timer
from benchmarks.publish.__main__ import render


def codes_product(x, codes, scale):
    return (x.float() @ ((codes - 8) * scale.float().repeat_interleave(128, 1)).T).bfloat16()


def marlin_gemm(x, _out, packed, _bias, scales, *_args, **_options):
    places = torch.tensor([column // 8 + column % 8 * 8 for column in range(64)])
    k, n = torch.arange(x.shape[1]), torch.arange(scales.shape[1])[:, None]
    word = n // 64 * 128 + (n % 8 * 4 + k % 8 // 2) * 4 + n % 64 // 16
    codes = packed[k // 16, word] >> 4 * (k % 2 * 4 + n % 16 // 8 * 2 + k % 16 // 8) & 15
    return codes_product(x, codes, scales.view(-1, 64)[:, places].view_as(scales).T)


def machete_mm(x, packed, _kind, b_group_scales, b_group_size, schedule):
    codes = (packed.T[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    return codes_product(x, codes, b_group_scales.T) * (2 if schedule == "wrong" else 1)


def cutlass_scaled_mm(x, weight, x_scale, w_scale, dtype):
    return (x.float() @ weight.float() * x_scale * w_scale).to(dtype)


@pytest.fixture
def ops(monkeypatch):
    """vLLM's dense kernels. Humming and the experts' kernel are missing."""
    ops = types.SimpleNamespace(
        marlin_gemm=marlin_gemm, machete_mm=machete_mm, machete_prepack_B=lambda words, *_: words,
        machete_supported_schedules=lambda *_: ["wrong", "right"], cutlass_scaled_mm=cutlass_scaled_mm
    )
    modules = {
        "vllm": types.SimpleNamespace(_custom_ops=ops), "vllm.config": None, "humming.layer": None,
        "vllm.scalar_type": types.SimpleNamespace(scalar_types=types.SimpleNamespace(uint4b8=None))
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return ops


@pytest.fixture
def run(monkeypatch, tmp_path, ops):
    """Runs a benchmark, and gives the rows of each file by the name of its part."""
    settings = {
        linear_quantized: {
            "LLAMA": [(256, 128)], "OTHERS": [(96, 64)], "ROWS": [1, 300], "FP8_ROWS": [1], "ODD_ROWS": [3]
        },
        moe_quantized: {"EXPERTS": 4, "HIDDEN": 256, "INNER": 128, "TOP_K": 2, "TOKENS": [3]},
        race: {"_ROUNDS": 1, "_MOST_CALLS": 2},
        timer: {"COLD_BYTES": 20_000},
    }
    for module, values in settings.items():
        for name, value in values.items():
            monkeypatch.setattr(module, name, value)

    def run(benchmark, *options):
        common = "--device", "cpu", "--threads", str(torch.get_num_threads()), "--out", str(tmp_path)
        monkeypatch.setattr(sys, "argv", ["benchmark", *common, *options])
        with warploom.backend("reference"):
            benchmark.main()
        files = {path.stem[:-4].rpartition("_")[2]: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
        return {part: {row.pop("case"): row for row in content["rows"]} for part, content in files.items()}

    return run


def test_peers_that_are_right_are_raced_and_published(run, tmp_path, capsys):
    run(moe_quantized)
    parts = run(linear_quantized)
    ours = {"int4-128", *linear_quantized.FORMATS}
    assert {*parts["llama"]["1 x 256 -> 128"]} == {"Marlin", "Machete", *ours, *(f"{name} limit" for name in ours)}
    assert not any("128" in name for name in parts["others"]["3 x 96 -> 64"])
    assert parts["llama"]["best peer's time over ours, 1 to 256 rows"]["cases"] == 1
    assert "CUTLASS" in parts["fp8-llama"]["1 x 256 -> 128"]
    assert all("warploom" in parts[format]["3 tokens"] for format in moe_quantized.FORMATS)
    output = capsys.readouterr().out
    for text in ("Humming is left out", "vLLM is left out", "Machete goes on without 1 of its schedules"):
        assert text in output

    for path in list(tmp_path.iterdir()):
        path.rename(path.with_name(path.name.replace("-cpu", "-cuda")))
    page = render(tmp_path)["docs/performance.md"]
    for text in ("### Quantised weights", "### FP8 on both sides", "## Experts by format", "| Linear, int4 |"):
        assert text in page


def test_a_peer_that_is_wrong_or_raises_is_left_out(run, ops, capsys):
    ops.marlin_gemm = lambda *args, **options: 1.05 * marlin_gemm(*args, **options)
    ops.machete_mm = None
    rows = run(linear_quantized, "--parts", "llama", "--only", "int4-128", "Marlin", "Machete")["llama"]
    assert [[*row] for row in rows.values()] == [["int4-128", "int4-128 limit"]] * 2
    assert "Marlin is wrong" in capsys.readouterr().out


def test_a_wrong_result_of_ours_stops_the_run(run, monkeypatch, tmp_path):
    linear = warploom.linear
    monkeypatch.setattr(warploom, "linear", lambda *args: 1.05 * linear(*args))
    with pytest.raises(SystemExit, match="int4-128 is wrong"):
        run(linear_quantized)
    assert not any(tmp_path.iterdir())


def test_an_error_of_ours_fails_the_run_at_its_end(run, monkeypatch, tmp_path):
    monkeypatch.setattr(warploom, "linear", None)
    with pytest.raises(SystemExit, match="Warploom failed in: 1 x 256 -> 128: int4-128"):
        run(linear_quantized, "--parts", "llama", "fp8-llama")
    assert len([*tmp_path.iterdir()]) == 2


def test_warming_writes_no_results(run):
    assert not run(linear_quantized, "--warm", "--without", "Humming")
