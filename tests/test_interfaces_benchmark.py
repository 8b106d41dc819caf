"""A few rows of `benchmarks.interfaces`."""

import json
import sys

import pytest
import torch

from benchmarks.interfaces.__main__ import main
from warploom.integrations import hpc


def test_a_wrong_row_is_named_and_loses_no_other(tmp_path, monkeypatch):
    rows = ["reduce, small", "gemm_bf16xfp32, small"]
    options = "--parts", "hpc", "--rows", *rows, "--threads", torch.get_num_threads(), "--out", tmp_path
    monkeypatch.setattr(sys, "argv", ["interfaces", "--device=cpu", *map(str, options)])
    monkeypatch.setattr(hpc, "reduce", lambda x, positions, _: x[positions[:, 0]])
    with pytest.raises(SystemExit, match=r"failed in: hpc: reduce, small$"):
        main()
    (row,) = json.loads((tmp_path / "interfaces_hpc-cpu.json").read_text())["rows"]
    assert [*row] == ["case", "adapter", "direct", "share"]
    assert row["case"] == rows[1]
