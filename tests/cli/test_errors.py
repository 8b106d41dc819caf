"""A failure is one line on stderr, and a status that is not 0."""

import re
import signal
import time
from pathlib import Path

import pytest
import torch

from tests.models.tiny import save_tiny
from warploom import LLM, CheckpointError


def assert_fails(result, message):
    *progress, last = result.err.splitlines()
    assert result[:2] == (1, "")
    assert re.match(f"error: .*{message}", last)
    assert all(line.startswith(("Loading", "Running", "Compiling")) for line in progress)


@pytest.mark.parametrize(
    ("arguments", "message"), [
        ([""], "the prompt is empty"),
        (["x" * 99, "--max-context", 64], "the prompt is too long"),
        (["Hi", "--temperature", -1], "temperature: expected"),
        (["Hi", "--max-tokens", 0], "max_tokens: expected"),
        (["Hi", "--max-batch", 0], "max_batch: expected"),
        (["Hi", "--device", "tpu"], "device: expected"),
        (["Hi", "--device", "cuda"], "'cuda' is not available"),
        (["Hi", "--dtype", "int8"], "dtype: expected"),
        (["Hi", "--raw", "--system", "s"], "--system needs the chat template"),
        (["Hi", "--model", Path(__file__).parent], "holds no model"),
        (["Hi", "--tokenizer", Path(__file__).parent], "cannot load a tokenizer"),
    ]
)
def test_bad_arguments(cli, model, monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_fails(cli("generate", "--model", model, *arguments), message)


def test_a_truncated_weight_file(cli, tmp_path):
    save_tiny(tmp_path)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    assert_fails(cli("generate", "Hi", "--model", tmp_path), r"model\.safetensors")


def test_a_cause_of_several_lines(cli, monkeypatch):
    def fail(*_, **__):
        raise CheckpointError("cannot download:\nthe server said no")

    monkeypatch.setattr(LLM, "__init__", fail)
    assert_fails(cli("generate", "Hi"), "cannot download: the server said no")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk(cli, model, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr("sys.stdout", full)
        result = cli("generate", "Hi", "--model", model)
    assert_fails(result, "cannot write the answer: No space left")


def test_ctrl_c_that_lands_in_a_finaliser(cli, monkeypatch):
    class Interrupted:
        def __del__(self):
            raise KeyboardInterrupt

    def load(*_, **__):
        Interrupted()
        for _step in range(3000):
            time.sleep(0.01)
        pytest.fail("the interrupt was lost")

    monkeypatch.setattr(LLM, "__init__", load)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # It may be ignored.
    try:
        status, _, err = cli("generate", "Hi")
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (status, err.splitlines()[1:]) == (130, ["", "Interrupted."])


def test_an_unknown_option(cli):
    status, out, err = cli("generate", "Hi", "--colour")
    assert (status, out) == (2, "")
    assert "No such option" in err
