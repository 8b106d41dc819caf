"""The scripts in examples/."""

import os
import runpy
from pathlib import Path

import pytest

from tests.models.tiny import save_xingling


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")


@pytest.mark.hub
def test_stream(smollm2, monkeypatch, capsys):
    run_example(monkeypatch, "stream.py", smollm2)
    assert "Paris" in capsys.readouterr().out


@pytest.mark.granite
def test_agent(monkeypatch, capsys):
    if not (granite := os.environ.get("WARPLOOM_TEST_GRANITE_4")):
        pytest.skip("set WARPLOOM_TEST_GRANITE_4 to ibm-granite/granite-4.0-350m, or to its folder")
    pytest.importorskip("agents")
    from tests.server.helpers import KEY, NAME, serving

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("WARPLOOM_API_KEY", KEY)
    with serving(granite) as (_, endpoint):
        run_example(monkeypatch, "agent.py", f"http://127.0.0.1:{endpoint.port}/v1", NAME)
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("get_stock_price('IBM')", "187.25", "get_stock_price('AAPL')", "231.5"))


def test_next_token(tmp_path, monkeypatch, capsys):
    save_xingling(tmp_path, exported=True)
    run_example(monkeypatch, "next_token.py", tmp_path, 5, 6, 7)
    assert [0 <= int(token) < 300 for token in capsys.readouterr().out.split()] == [True] * 16


def test_train_graph(device, monkeypatch, capsys):
    run_example(monkeypatch, "train_graph.py", device)
    alone, trained = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert alone < 0.7
    assert trained > 0.95


def test_train_gat(device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("torch_geometric")
    sparse = pytest.importorskip("scipy.sparse")
    sparse.save_npz(tmp_path / "cliques.npz", sparse.block_diag([[[1] * 8] * 8] * 40, "csr"))
    run_example(monkeypatch, "train_gat.py", tmp_path / "cliques.npz", "--steps", 20, "--device", device)
    ours, theirs = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert ours > 0.95
    assert abs(ours - theirs) < 0.01
