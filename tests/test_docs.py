"""The README's code runs, and the generated pages say what the results say."""

import functools
import json
import re
import shutil

import pytest

import warploom
from benchmarks.publish.__main__ import ROOT, render
from tests.conftest import SMOLLM2

RESULTS = ROOT / "benchmarks/results"


def write(folder, name, rows, unit="tokens a second"):
    hardware = "NVIDIA H100 80GB HBM3" if name.endswith("cuda") else "A processor"
    content = {"unit": unit, "hardware": hardware, "versions": {"torch": "9.9"}, "rows": rows}
    (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.mark.hub
def test_the_readme_s_code_runs(smollm2, monkeypatch, capsys):
    brief = functools.partial(warploom.SamplingParams, max_tokens=10)
    monkeypatch.setattr(warploom, "SamplingParams", brief)
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"))
    names = {}
    exec("\n".join(blocks).replace(SMOLLM2, smollm2), names)
    assert names["out"].shape == names["q"].shape
    assert "physicist" in capsys.readouterr().out


def test_generated_files_are_current():
    for name, text in render(RESULTS).items():
        assert (ROOT / name).read_text("utf-8") == text, "run `python -m benchmarks.publish`"


@pytest.mark.parametrize("kept", ["none", "*-cpu", "sparse_forward-*", "[a-f]*"])
def test_missing_results_leave_their_rows_out(tmp_path, kept):
    for path in RESULTS.glob(f"{kept}.json"):
        shutil.copy(path, tmp_path)
    files = render(tmp_path)
    assert not any("FA3 varlen" in text or "varlen call" in text for text in files.values())
    assert ("| cora" in files["docs/performance.md"]) == kept.startswith("sparse")


def test_a_loss_is_listed_with_its_card(tmp_path):
    rows = [
        {"case": "1 x 8 -> 8", "warploom": 8.0, "torch": 2.0},
        {"case": "2 x 8 -> 8", "warploom": 1.0, "torch": 16.0},
    ]
    write(tmp_path, "linear-cuda", rows, unit="us")
    rows = [{"case": "decode, 4 bits", "warploom": 100.0, "llama.cpp": 200.0, "ratio": 0.5}]
    write(tmp_path, "llama_cpp-cpu", rows)
    files = render(tmp_path)
    page = files["docs/performance.md"]
    assert "| Linear | H100 | cuBLAS | 2 | 2.00 | 0.25 to 16.00 |" in page
    assert "| Linear | H100 | cuBLAS | 1 x 8 -> 8 (**0.25**) |" in page
    assert "| Engine | CPU | llama.cpp | decode, 4 bits (**0.50**) |" in page
    assert "100 tokens a second; llama.cpp 200" in files["README.md"]
    assert len(re.findall("<circle", files["docs/plots/peers.svg"])) == 3


def test_engine_and_server_results_are_shown(tmp_path):
    figures = {"warploom": 210.0, "read ceiling": 300.0, "share": 0.7}
    rows = [{"case": "decode", **figures}, {"case": "whole call", **figures, "warploom": 205.0}]
    write(tmp_path, "engine_8b-int4-cuda", rows)
    write(tmp_path, "engine_xingling-cuda", [*rows, {"case": "prefill", "warploom": 54321.0}])
    write(tmp_path, "engine_batch-cuda", [{"case": "output", "warploom": 9876.0}])
    write(tmp_path, "server-cuda", [{"case": "8b", "offline": 800, "server": 600, "share": 0.75}])
    files = render(tmp_path)
    for text in (
            "| 8B in int4 | H100 | 210 | 205 | 300 | 70% |",
            "| Engine's decode, 0.69B | H100 | a plain read | 70% |",
            "54,321 tokens a second",
            "9,876 output tokens a second",
            "| 8b | 800 | 600 | 0.75 |",
    ):
        assert text in files["docs/performance.md"]
    assert "| 210 tokens a second, 70% of what memory allows |" in files["README.md"]


def test_a_race_shows_the_best_peer_and_marks_losses(tmp_path):
    ours = {"int4-128": 10.0, "int4-128 limit": 4.0}
    rows = [
        {"case": "1 x 128 -> 64", **ours, "Marlin": 20.0, "Humming": 12.0},
        {"case": "4 x 128 -> 64", **ours, "Marlin": 20.0, "Machete": 8.0},
        {"case": "8 x 128 -> 64", **ours},
    ]
    write(tmp_path, "linear_quantized_llama-cuda", rows, unit="us")
    page = render(tmp_path)["docs/performance.md"]
    assert "| 1 | 10.0 / 12.0 / 4.00 |\n| 4 | **10.0 / 8.00 / 4.00** |\n| 8 | 10.0 / - / 4.00 |" in page
    assert "| 4 | 40% |" in page
    assert "| Linear, int4 | H100 | Marlin, Machete or Humming | 4 x 128 -> 64 (**0.80**) |" in page
