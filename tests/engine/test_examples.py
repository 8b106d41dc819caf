"""The scripts in examples/."""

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


def test_next_token(tmp_path, monkeypatch, capsys):
    save_xingling(tmp_path, exported=True)
    run_example(monkeypatch, "next_token.py", tmp_path, 5, 6, 7)
    assert [0 <= int(token) < 300 for token in capsys.readouterr().out.split()] == [True] * 16


def test_train_graph(device, monkeypatch, capsys):
    run_example(monkeypatch, "train_graph.py", device)
    alone, trained = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-2:])
    assert alone < 0.7
    assert trained > 0.95
