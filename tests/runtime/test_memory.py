"""Too little of the host's memory: defaults fit a ulimit, and running out names its cause."""

import contextlib
import gc
import mmap
import sys
import threading

import psutil
import pytest
import torch

import warploom
from tests.models.harness import IDS, logits_of
from tests.models.tiny import save_tiny
from tests.runtime.test_team import two_threads  # noqa: F401 (Each thread needs room.)
from warploom.runtime.cpu import team
from warploom.runtime.cpu.compiler import compile_native
from warploom.runtime.device import free_memory, needs_memory

resource = pytest.importorskip("resource")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ulimit")

CPU, MIB = torch.device("cpu"), 2**20
flags = pytest.mark.parametrize("flag", ["-v", "-d"])


@contextlib.contextmanager
def ulimit(flag, room):
    gc.collect()  # Or earlier tests' models could make room inside.
    used = psutil.Process().memory_info()
    kind = resource.RLIMIT_AS if flag == "-v" else resource.RLIMIT_DATA
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, ((used.vms if flag == "-v" else used.data) + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


@flags
def test_the_defaults_fit(flag, tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=2**24, head_dim=64)
    with ulimit(flag, 1024 * MIB):
        assert 0 < free_memory(CPU) < 1100 * MIB
        llm = warploom.LLM(tmp_path, "cpu")
        assert free_memory(CPU) > 700 * MIB  # For the tokenizer and the compiler.
        logits = llm.logits(IDS)
    torch.testing.assert_close(logits, logits_of(model), atol=5e-5, rtol=0)


@flags
@pytest.mark.parametrize(
    "allocate", [torch.empty, bytearray, lambda size: mmap.mmap(-1, size, mmap.MAP_PRIVATE)],
    ids=["torch", "python", "mmap"]
)
def test_running_out_names_the_limit(allocate, flag):
    refused = pytest.raises(warploom.DeviceError, match=f"on cpu for a test: .*ulimit {flag} is")
    with refused, ulimit(flag, 256 * MIB), needs_memory("a test", CPU):
        allocate(2**32)


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_a_file_that_cannot_be_mapped_is_not_called_damaged(name, tmp_path):
    state = save_tiny(tmp_path, vocab_size=2**18).state_dict()
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(state, tmp_path / name)
    with pytest.raises(warploom.DeviceError, match="ulimit -v is"), ulimit("-v", 100 * MIB):
        warploom.LLM(tmp_path, "cpu")


def test_the_compiler_does_not_start_without_room():
    with pytest.raises(warploom.DeviceError, match="the kernel compiler"), ulimit("-v", 32 * MIB):
        compile_native(lambda: None, "void()", "nothing")


def test_a_thread_that_cannot_start():
    crew, before = team._Team(), threading.stack_size(2**30)
    try:
        refused = pytest.raises(warploom.DeviceError, match="can't start new thread")
        with refused, ulimit("-v", 900 * MIB):
            crew._add_helper()
    finally:
        threading.stack_size(before)
        crew.close()


def test_other_errors_pass_even_while_a_shortage_is_handled():
    try:
        raise MemoryError
    except MemoryError:
        with pytest.raises(RuntimeError, match=r"^other$"), needs_memory("a test", CPU):
            raise RuntimeError("other") from None
