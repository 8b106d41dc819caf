"""What only a real process shows: signals, pipes, and a first run."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


@contextlib.contextmanager
def generating(model, **environment):
    """A process whose answer outlasts the test."""
    command = [sys.executable, "-m", "warploom", "generate", "Hi", "--model", model]
    # A shell's background job ignores SIGINT, and a child would inherit that. A handler it cannot.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [*command, "--device=cpu", "--max-tokens=130000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | environment,
        bufsize=0,
    )
    signal.signal(signal.SIGINT, previous)
    with process:
        try:
            yield process
        finally:
            process.kill()


def test_ctrl_c_in_mid_answer(model):
    with generating(model) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=120)
    assert process.returncode == 130
    assert err.endswith(b"\nInterrupted.\n")
    assert b"Traceback" not in err


def test_a_reader_that_leaves_ends_it_quietly(model):
    with generating(model) as process:
        assert process.stdout.read(1)
        process.stdout.close()
        assert process.wait(timeout=120) == 1
        lines = process.stderr.read().splitlines()
    assert all(line.startswith((b"Loading", b"Running", b"Compiling")) for line in lines)


def test_a_first_run_says_that_it_compiles(model, tmp_path):
    with generating(model, NUMBA_CACHE_DIR=str(tmp_path)) as process:
        lines = [process.stderr.readline() for _ in range(3)]
    assert [line.split()[0] for line in lines] == [b"Loading", b"Running", b"Compiling"]
