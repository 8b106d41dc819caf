"""What only a real process shows: signals, pipes, and a first run."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from warploom import LLM

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and pipes")


@contextlib.contextmanager
def generating(model, **environment):
    """A process whose answer outlasts the test."""
    command = [sys.executable, "-m", "warploom", "generate", "Hi", "--model", model]
    # A shell's background job ignores SIGINT, and a child would inherit that. A handler it cannot.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen(
        [*command, "--device=cpu", "--max-tokens=130000"], stdout=subprocess.PIPE, stderr=subprocess.PIPE,
        env=os.environ | environment, bufsize=0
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


def test_a_first_run_says_that_it_compiles_and_can_be_interrupted(model, tmp_path):
    with generating(model, NUMBA_CACHE_DIR=str(tmp_path)) as process:
        lines = [process.stderr.readline() for _ in range(3)]
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=120)
    assert [line.split()[0] for line in lines] == [b"Loading", b"Running", b"Compiling"]
    assert (process.returncode, err) == (130, b"\nInterrupted.\n")


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's ulimit")
def test_too_little_memory_to_import_torch():
    command = ["sh", "-c", 'ulimit -v 100000; exec "$0" -m warploom info', sys.executable]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert re.fullmatch("error: not enough memory .*ulimit -v is 100000\n", done.stderr)


@pytest.mark.parametrize(
    ("error", "message"), [
        (EOFError("Ran out of input"), "ended too early: EOFError('Ran out of input')"),
        (RuntimeError("can't start new thread"), "for this command: can't start new thread"),
    ]
)
def test_a_raw_failure_inside_a_command_is_one_line(cli, monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(LLM, "__init__", fail)
    status, _, err = cli("generate", "Hi")
    _loading, line = err.splitlines()
    assert status == 1
    assert line.startswith("error: ")
    assert message in line
