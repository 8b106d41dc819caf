"""With a GPU, Triton kernels run on it. Without one, they run in Triton's interpreter."""

import contextlib
import fcntl
import gc
import importlib.util
import os

# Threads that spin while they wait take the core of another worker. Read when torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.
    if importlib.util.find_spec("triton"):
        from tests import interpreter

        interpreter.speed_up()

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST = ("test_compiling.py", "test_the_avx2_code_is_right")


def pytest_collection_modifyitems(items):
    """The longest tests start first, so that none is left running alone at the end."""
    items.sort(key=lambda item: not any(name in item.nodeid for name in LONGEST))


def pytest_collection_finish():
    """Numba and the interpreter make much garbage. Collecting it need not visit every module."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report leaks at exit.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hopper") and not _has_hopper():
        pytest.skip("needs an sm_90 device")
    if item.get_closest_marker("exhaustive") and not os.environ.get("WARPLOOM_TEST_ALL"):
        pytest.skip("needs WARPLOOM_TEST_ALL=1")
    torch.manual_seed(0)


def _has_hopper():
    return torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)


@pytest.fixture(autouse=True)
def _compile_only_what_runs(monkeypatch):
    """A first call also compiles for other lengths, which would triple the time of the tests."""
    if torch.cuda.is_available():
        monkeypatch.setattr("warploom.runtime.gpu_kernel.precompiles", False)


@pytest.fixture(autouse=True)
def _share_the_gpu(request, tmp_path_factory):
    """Workers share one GPU, so the largest tests take turns, and none keeps what it has freed."""
    with contextlib.ExitStack() as held:
        if torch.cuda.is_available() and "two_billion" in request.node.name:
            lock = held.enter_context((tmp_path_factory.getbasetemp().parent / "gpu").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        if torch.cuda.is_initialized() and torch.cuda.memory_reserved(0) > 2**30:
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_waiting():
    """A context in which waiting for the GPU is an error."""
    @contextlib.contextmanager
    def forbid():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return forbid if torch.cuda.is_available() else contextlib.nullcontext


@pytest.fixture
def replays(monkeypatch):
    """The plans that have run."""
    from warploom.runtime.plans import _Plan

    ran, run = [], _Plan.run
    monkeypatch.setattr(_Plan, "run", lambda plan, *a: (ran.append(plan), run(plan, *a))[1])
    return ran


@pytest.fixture(scope="session")
def smollm2():
    return os.environ.get("WARPLOOM_TEST_MODEL", SMOLLM2)
