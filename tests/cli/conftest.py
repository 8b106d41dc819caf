import io
import sys
from typing import NamedTuple

import pytest

from tests.engine.helpers import save_talker
from warploom.__main__ import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny chat model that never stops by itself."""
    return save_talker(tmp_path_factory.mktemp("model"), max_position_embeddings=2**17)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process."""
    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["warploom", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        for hook in ("excepthook", "unraisablehook"):  # The command replaces them.
            monkeypatch.setattr(sys, hook, getattr(sys, hook))
        capsys.readouterr()
        with pytest.raises(SystemExit) as caught:
            main()
        status, (out, err) = caught.value.code, capsys.readouterr()
        if isinstance(status, str):  # Python prints such a status, and exits with 1.
            return Result(1, out, f"{err}{status}\n")
        return Result(status, out, err)

    return run
