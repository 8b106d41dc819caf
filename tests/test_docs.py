"""The README's code runs, links lead somewhere, and the generated pages say what the results say."""

import functools
import json
import re
import shutil
import zlib

import pytest

import warploom
from benchmarks.publish.__main__ import ROOT, current_remarks, render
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


def anchors(path):
    prose = re.sub(r"(?s)```.*?```", "", path.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


@pytest.mark.parametrize("page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda path: path.stem)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert [path.name for path in ROOT.glob("docs/*.md") if f"(docs/{path.name}" not in readme] == []


def test_the_table_of_kernels_names_every_hopper_kernel():
    table = (ROOT / "docs/operators.md").read_text("utf-8").partition("## Which kernel runs")[2]
    kernels = {path.stem for path in ROOT.glob("src/warploom/ops/**/sm90_*.py")} - {"sm90_boxes", "sm90_common"}
    assert {*re.findall(r"`(sm90_\w+)`", table)} == kernels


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
    assert "| CPU | 0.50 times the speed of llama.cpp at the same bits |" in files["README.md"]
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
            "| 0.69B | H100 | 210 | 205 | 300 | 70% |",
            "54,321 tokens a second",
            "9,876 output tokens a second",
            "| 8b | 800 | 600 | 0.75 |",
    ):
        assert text in files["docs/performance.md"]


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


def test_a_rerun_retires_the_remarks_on_a_run(tmp_path, monkeypatch):
    write(tmp_path, "structured-cuda", [{"case": "plain", "warploom": 2.0}])
    run = f"{zlib.crc32((tmp_path / 'structured-cuda.json').read_bytes()):08x}"
    remarks = {"remark": [{"files": {"structured-cuda": run}, "text": "The host was busy."}]}
    monkeypatch.setattr("tomllib.loads", lambda _: remarks)
    assert "The host was busy." in render(tmp_path)["docs/performance.md"]
    write(tmp_path, "structured-cuda", [{"case": "plain", "warploom": 3.0}])
    assert not current_remarks(tmp_path)


def served(model, server, seconds, busy=None, agrees=1, **changes):
    """The rows that `benchmarks.agents` writes for a server that took 320 turns."""
    row = {
        "case": f"{model}, {server}: agents", "seconds": seconds, "turns a second": 320 / seconds, "tokens": 9000,
        "TTFT p50": seconds, "TTFT p99": 500, "turn p50": 10 * seconds, "turn p99": 900, "faults": 0
    }
    row |= {"busy seconds": busy, "idle before and after": 1} if busy else {}
    checks = [] if server == "warploom" or agrees is None else [f"{model}: check against {server}"]
    return [{"case": f"{model}, {server}: start"}, row | changes, *({"case": c, "agrees": agrees} for c in checks)]


def agent_pages(folder, *servers):
    write(folder, "agents-cuda", [row for rows in servers for row in rows], unit="ms")
    files = render(folder)
    return files["README.md"], files["docs/performance.md"]


def test_nothing_is_claimed_of_agents_without_their_results(tmp_path):
    assert not any(re.search("(?i)agent", text) for text in render(tmp_path).values())


def test_each_lead_on_agents_is_over_the_best_setting_by_that_measure(tmp_path):
    readme, page = agent_pages(
        tmp_path, served("real", "warploom", 10, 8), served("real", "vllm+defaults", 40, 24),
        served("real", "vllm+tuned", 25, 12), served("real", "vllm+suffix", 20, 16), served("8b", "warploom", 20, 20),
        served("8b", "vllm+tuned", 16, 10)
    )
    assert "**2.00 times the speed of vLLM at its best (1.50 by device time)**" in readme
    assert "4.00 times the speed of vLLM at its defaults (3.00 by device time)" in readme
    assert "a second 32.0 / 16.0; first token 10.0 / 20.0 ms; turn 100 / 200 ms; device busy 8.00 / 16.0" in readme
    assert "| SmolLM3-3B, bf16 | 320 | 4.00 | 3.00 | 2.00 | 1.50 |" in page
    assert "| vLLM, suffix | 16.0 | 20.0 / 500 | 200 / 900 | 20.0 | 16.0 | 9,000 |" in page
    assert "| vLLM's best | device time (**0.50**); wall time (**0.80**) |" in page


def test_servers_that_did_other_work_or_shared_the_device_do_not_count(tmp_path):
    readme, page = agent_pages(
        tmp_path, served("real", "warploom", 10, 8),
        served("real", "vllm+defaults", 40, 24, **{"idle before and after": 0}),
        served("real", "vllm+tuned", 5, 5, faults=2), served("real", "vllm+ngram", 5, 5, agrees=0),
        served("real", "vllm+suffix", 5, 5, agrees=None), served("real-fp8", "warploom", 1, 1, faults=1),
        served("real-fp8", "vllm+tuned", 9, 9), served("real-gptq", "warploom", 1, 1)
    )
    assert "| 4.00 times the speed of vLLM at its defaults<br>" in readme
    assert not re.search("at its best|by device|device busy|SmolLM3-3B, (FP8|GPTQ)", readme)
    assert page.count("- Left out: ") == 4
