"""Which backend runs a call, and what a refusal says."""

import inspect
import re
import threading

import pytest
import torch

import warploom
from warploom import api
from warploom.runtime import backends
from warploom.runtime.device import Gpu
from warploom.runtime.operator import OPERATORS

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 0)


@pytest.mark.parametrize("name", ["attention", "embed", "linear", "rms_norm", "sample"])
def test_the_cpu_takes_its_kernel_unless_only_the_reference_can(name):
    assert warploom.linear  # Loads the operators.
    assert OPERATORS[name].choose(CPU, torch.bfloat16) == "cpu"
    assert OPERATORS[name].choose(CPU, torch.float64) == "reference"


def test_the_manual_says_what_runs_where(pytestconfig):
    page = (pytestconfig.rootpath / "docs/operators.md").read_text("utf-8")
    on_the_cpu = dict(re.findall(r"(?m)^\| \[`(\w+)`.* \| (.+) \|$", page))
    functions = {name for name in api.__all__ if not inspect.isclass(getattr(api, name))}
    assert on_the_cpu.keys() == functions - {"backend"}
    for name in on_the_cpu.keys() & OPERATORS.keys():
        backend = OPERATORS[name].choose(CPU, torch.bfloat16)
        assert on_the_cpu[name] == {"cpu": "Numba", "reference": "PyTorch"}[backend]


@pytest.mark.parametrize(("capability", "has_reference"), [(75, True), (80, False), (90, False)])
def test_a_gpu_with_kernels_never_falls_to_the_reference(capability, has_reference, monkeypatch):
    monkeypatch.setattr(backends, "gpu", lambda _: Gpu(capability, 100))
    assert ("reference" in backends.candidates(CUDA)) == has_reference


def test_a_forced_backend_that_declines_says_why():
    with warploom.backend("cpu"), pytest.raises(warploom.BackendError, match=r"silu_mul.*float64"):
        warploom.silu_mul(torch.zeros(1, 2, dtype=torch.float64))


def test_an_unknown_backend_is_refused():
    with (
            pytest.raises(warploom.InputError, match=r"portable.*'triton'"),
            warploom.backend("triton"),
    ):
        pass


def test_forcing_nests_and_stays_in_its_thread():
    elsewhere = []
    with warploom.backend("cpu"):
        with warploom.backend("reference"):
            thread = threading.Thread(target=lambda: elsewhere.append(backends.forced_backend()))
            thread.start()
            thread.join()
            assert backends.forced_backend() == "reference"
        assert backends.forced_backend() == "cpu"
    assert backends.forced_backend() is None
    assert elsewhere == [None]
