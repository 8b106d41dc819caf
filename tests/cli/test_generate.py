"""`warploom generate`."""

import io
import re

import pytest

from tests.engine.helpers import save_talker, script, spell, user
from warploom import LLM, SamplingParams
from warploom.engine.model_runner import ModelRunner
from warploom.runtime.notices import report_compiling, report_no_cache

SPEED = r"prefill: \d+ tokens, [\d,]+ tokens/s \| decode: \d+ tokens, [\d,]+ tokens/s"
DEFAULTS = {"temperature": 0.7, "top_p": 0.9, "max_tokens": 30, "seed": 3}


@pytest.mark.parametrize(
    ("flags", "prompt", "settings"), [
        ([], user("Hi"), {}),
        (["--raw"], "Hi", {}),
        (["--system", "Be brief"], [{"role": "system", "content": "Be brief"}, *user("Hi")], {}),
        ([], user("Hi"), {"temperature": 2, "top_p": 0.5, "top_k": 9, "repetition_penalty": 2}),
    ]
)
def test_text_goes_to_stdout_and_the_rest_to_stderr(cli, model, device, flags, prompt, settings):
    given = {"max_tokens": 30, "seed": 3, "model": model, "device": device, **settings}
    options = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    status, out, err = cli("generate", "Hi", *flags, *options)
    stream = LLM(model, device).stream(prompt, SamplingParams(**DEFAULTS | settings))
    assert (status, out) == (0, "".join(piece.text for piece in stream) + "\n")
    assert err.startswith(f"Loading {model}\nRunning on {device}")
    assert re.fullmatch(rf"{SPEED} \| stopped at the length limit", err.splitlines()[-1])


def test_a_tokenizer_with_no_chat_template_continues_the_text(cli, model, tmp_path, monkeypatch):
    prompts = script(monkeypatch, spell("one, two; three"))
    options = ["--model", model, "--tokenizer", save_talker(tmp_path, chat_template=None)]
    status, out, err = cli("generate", "Hi", *options, "--stop", "three", "--stop", ";")
    assert (status, out, prompts[-1][1:]) == (0, "one, two\n", spell("Hi"))
    assert re.fullmatch(SPEED, err.splitlines()[-1])


def test_the_smallest_context_and_another_dtype(cli, model):
    options = ["--model", model, "--max-context", 3, "--dtype", "bfloat16"]
    status, _, err = cli("generate", "x", "--raw", *options)
    assert status == 0
    assert "in bfloat16, with a context of 3 tokens" in err


def test_characters_that_stdout_cannot_encode_are_replaced(cli, model, monkeypatch):
    script(monkeypatch, spell("a语b"))
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert cli("generate", "Hi", "--model", model, "--max-tokens", 5).status == 0
    assert stdout.buffer.getvalue() == b"a?b\n"


@pytest.mark.parametrize(("kernels", "saved"), [(0, True), (3, False), (3, True)])
def test_compiling_is_announced_once_and_truly(cli, model, monkeypatch, kernels, saved):
    script(monkeypatch, spell("ok"))
    monkeypatch.setattr(LLM, "generate", lambda *_: [*map(report_compiling, ["k"] * kernels)])
    report_no_cache.cache_clear() if saved else report_no_cache()
    err = cli("generate", "Hi", "--model", model, "--max-tokens", 2).err
    report_no_cache.cache_clear()
    assert err.count("Compiling kernels") == min(kernels, 1)
    assert ("Later runs" in err) == (kernels > 0 and saved)


@pytest.mark.hub
def test_smollm2_knows_einstein(cli, smollm2, device):
    options = ["--model", smollm2, "--device", device, "--temperature", 0, "--max-tokens", 40]
    status, out, _ = cli("generate", "Who is Albert Einstein?", *options)
    assert status == 0
    assert "physicist" in out
    assert "<|" not in out


def test_drafts_come_from_lookup_a_model_or_nowhere(cli, model, monkeypatch):
    drafters, speculate = [], ModelRunner.speculate
    monkeypatch.setattr(
        ModelRunner, "speculate", lambda *args: drafters.append(args[0].limits.drafter) or speculate(*args)
    )
    common = ["generate", "Hi", "--model", model, "--seed=0", "--max-tokens=9", "--max-context=64"]
    results = {cli(*common, *flags)[:2] for flags in ([], ["--draft", model], ["--draft", "none"])}
    assert [status for status, _ in results] == [0]
    assert drafters == ["lookup", "model"]


def test_a_follower_reads_draft_none_as_the_first_rank_does(cli, model, monkeypatch):
    drafts = []
    monkeypatch.setattr("warploom.cli.text.follow_if_told", lambda given: drafts.append(given["draft"]))
    assert cli("generate", "Hi", "--model", model, "--max-tokens=1", "--max-context=64", "--draft=none")[0] == 0
    assert drafts == [None]
