"""examples/agent.py against granite-4.0-350m's real weights."""

import os
import runpy
from pathlib import Path

import pytest

from tests.server.helpers import KEY, NAME
from warploom import LLM

GRANITE = os.environ.get("WARPLOOM_TEST_GRANITE_4")

_HOW = "set WARPLOOM_TEST_GRANITE_4 to ibm-granite/granite-4.0-350m, or to its folder"
pytestmark = [pytest.mark.granite, pytest.mark.skipif(not GRANITE, reason=_HOW)]


def test_the_agent_example(threaded, device, tmp_path, monkeypatch, capsys):
    pytest.importorskip("agents")
    _, endpoint = threaded(llm=LLM(GRANITE, device, "float32", max_context=1024, max_batch=1))
    program = (Path(__file__).parents[2] / "examples" / "agent.py").read_text()
    program = program.replace('"none"', repr(KEY)).replace('"ibm-granite/granite-4.0-350m"', repr(NAME))
    (tmp_path / "agent.py").write_text(program)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("sys.argv", ["agent.py", f"http://127.0.0.1:{endpoint.port}/v1"])
    runpy.run_path(str(tmp_path / "agent.py"))
    printed = capsys.readouterr().out
    assert all(part in printed for part in ("get_stock_price('IBM')", "187.25", "get_stock_price('AAPL')", "231.5"))
