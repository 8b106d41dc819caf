"""Compiling a CPU kernel: a damaged cache, and Ctrl-C."""

import errno
import signal
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
from numba.core import caching, codegen, event

from warploom.runtime.cpu.compiler import compile_native
from warploom.runtime.notices import report_no_cache


def double(x):
    return 2 * x


def compile_double():
    compiled = compile_native(double, numba.int64(numba.int64), "double")
    assert compiled.ctypes(21) == 42
    return compiled


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    report_no_cache.cache_clear()
    yield
    report_no_cache.cache_clear()


def with_a_hole(data):
    """In the machine code, if there is any. Such a file still unpickles."""
    at = max(data.find(b"\x7fELF"), 0) + 64
    return data[:at] + bytes(8) + data[at + 8:]


DAMAGE = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[:len(data) // 2],
    "garbage": lambda data: data[::-1],
    "another pickle": lambda data: b"K\x05.",
    "a hole": with_a_hole,
}


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_replaced(damage, suffix, tmp_path, caplog):
    compile_double()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(DAMAGE[damage](file.read_bytes()))
    assert [compile_double().cache_hits for _ in range(2)] == [0, 1]
    assert not caplog.text


def test_a_full_disk_is_a_warning(monkeypatch, caplog):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "_save_data", fail)
    compile_double()
    assert "cannot be saved" in caplog.text


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler


def test_ctrl_c_while_llvm_calls_python(ctrl_c, monkeypatch, caplog):
    compile_double()  # Numba compiles its own runtime first.
    engine = numba.core.registry.cpu_target.target_context.codegen()._engine._ee
    notify = engine._object_cache_notify
    assert notify == codegen.JITCodeLibrary._object_compiled_hook
    with monkeypatch.context() as patch:
        patch.setattr(engine, "_object_cache_notify", lambda *a: (ctrl_c(), notify(*a)))
        with pytest.raises(KeyboardInterrupt):
            compile_native(double, numba.int32(numba.int32), "double")
    assert compile_native(double, numba.int32(numba.int32), "double").ctypes(4) == 8
    assert not caplog.text


def test_ctrl_c_does_not_wait_for_the_kernel(ctrl_c):
    class Interrupter(event.RecordingListener):
        def on_end(self, ended):
            super().on_end(ended)
            ctrl_c()

    compile_native(double, numba.int32(numba.int32), "double")
    with event.install_listener("numba:run_pass", Interrupter()), pytest.raises(KeyboardInterrupt):
        compile_double()
    assert compile_double().cache_hits == 0


def test_any_thread_may_compile():
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(compile_double).result().cache_hits == 0
