"""Machines unlike this one, each as a process of its own."""

import os
import platform
import runpy
import subprocess
import sys

import numba
import pytest

from warploom.runtime.cpu.compiler import compile_native, cpu_function
from warploom.runtime.notices import report_no_cache


def python(*arguments, **environment):
    done = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return done.stdout


def test_the_cpu_needs_no_triton_and_importing_needs_no_compiler():
    program = """
import sys
sys.modules["triton"] = None
import torch, warploom
warploom.LLM
assert not {"numba", "transformers", "scipy", "torch_geometric"} & sys.modules.keys()
print(warploom.linear(torch.ones(1, 3), torch.ones(2, 3)).tolist())
"""
    assert python("-c", program).strip() == "[[3.0, 3.0]]"


def test_kernels_that_cannot_be_saved_run_and_say_so_once(tmp_path, monkeypatch, caplog):
    """Files stand where the caches' folders would, which stops root too."""
    (tmp_path / "__pycache__").touch()
    (source := tmp_path / "kernel.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.setenv("XDG_CACHE_HOME", str(source))
    monkeypatch.setenv("HOME", str(source))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    report_no_cache.cache_clear()
    double = runpy.run_path(str(source))["double"]
    for kind in (numba.int32, numba.int64):
        assert compile_native(double, kind(kind), "double").ctypes(21) == 42
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_a_constant_from_another_module_is_not_served_stale(tmp_path):
    (source :=
     tmp_path / "kernel.py").write_text("limit = cpu_function(lambda: LIMIT)\ndef kernel():\n    return limit()\n")
    for limit in (256, 512):
        names = {"__name__": __name__, "cpu_function": cpu_function, "LIMIT": limit}
        exec(compile(source.read_text(), source, "exec"), names)
        assert compile_native(names["kernel"], numba.int64(), "kernel").ctypes() == limit


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_the_avx2_code_is_right(pytestconfig):
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
    lanes = python("-c", "from warploom.primitives.cpu.vector import LANES; print(LANES)", **avx2)
    assert int(lanes) == 16
    files = [pytestconfig.rootpath / f"tests/ops/test_{name}.py" for name in ("backends", "sample")]
    # Each of these would compile attention again, for other addresses around the same vector code.
    chosen = "cpu-bfloat16 and not (attention-ragged or drafts_ragged or two_billion)"
    assert " passed" in python("-m", "pytest", "-q", "-k", chosen, *files, **avx2)
