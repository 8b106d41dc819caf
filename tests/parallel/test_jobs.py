"""Ranks as real processes. Each pays for importing torch, so a job serves several checks."""

import contextlib
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from datetime import timedelta
from unittest.mock import Mock

import psutil
import pytest
import torch

import warploom
import warploom.cli
from tests.cli.conftest import cli  # noqa: F401
from tests.engine.helpers import greedy, prompt_of, save_talker
from tests.engine.test_drafts import draft_at_random
from tests.engine.test_scoring import assert_scores
from tests.models.harness import named_weights
from tests.models.tiny import save_tiny, save_xingling
from tests.parallel.helpers import has_ended, listening, wait_until
from warploom import LLM, RankError, SamplingParams
from warploom.engine.core import EngineCore
from warploom.engine.limits import STEP_POLICIES, EngineArgs
from warploom.engine.parallel import job
from warploom.engine.parallel.leader import lead
from warploom.engine.parallel.rank import RankArgs
from warploom.models.checkpoints import open_checkpoint

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")

IDS = prompt_of(300)  # Two steps.
PROMPTS = [prompt_of(length, seed=length) for length in (1, 7, 70, 40)]
PARAMS = [greedy(9), greedy(5, repetition_penalty=1.5), SamplingParams(max_tokens=7, seed=1)]
PARAMS += [SamplingParams(max_tokens=6, seed=2, min_p=0.01, presence_penalty=1, min_tokens=3, prompt_logprobs=0)]


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Six heads, and a bias on every product. Opening it does not import transformers."""
    save_xingling(path := tmp_path_factory.mktemp("dense") / "model.pth", width=384)
    return path


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 1}
    folder = tmp_path_factory.mktemp("mixture")
    save_tiny(folder, "mixtral", max_position_embeddings=512, **sizes)
    return folder


@pytest.fixture(autouse=True)
def _nothing_is_left(tmp_path_factory, monkeypatch):
    folder, before = tmp_path_factory.mktemp("temporary"), psutil.Process().children()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    yield
    assert set(psutil.Process().children()) <= set(before)
    assert not list(folder.glob("warploom-*"))


def weight_bytes(llm):
    return sum(weight.nbytes for weight in named_weights(llm.core.runner.decoder).values())


def results(llm):
    logits, answers = llm.logits(IDS), llm.generate(PROMPTS, PARAMS)
    assert_scores(llm.logits(PROMPTS[-1]), PROMPTS[-1], answers[-1].prompt_logprobs, 0)
    return logits, [each.token_ids for each in answers]


def assert_results(llm, logits, tokens):
    own_logits, own_tokens = results(llm)
    torch.testing.assert_close(own_logits, logits, atol=5e-5, rtol=0)
    assert own_tokens == tokens


def checked(model, ranks, device="cpu", **options):
    """A shared model that has given one rank's results."""
    sockets, threads = listening(psutil.Process()), torch.get_num_threads()
    one = LLM(model, device, max_batch=4)
    logits, tokens = results(one)  # First, so that the ranks find their kernels compiled.
    llm = LLM(model, device, max_batch=4, tensor_parallel=ranks, **options)
    assert_results(llm, logits, tokens)
    assert weight_bytes(llm) / weight_bytes(one) == pytest.approx(1 / ranks, rel=0.08)

    followers = [psutil.Process(process.pid) for process in llm.job.processes]
    opened = [listening(psutil.Process()) - sockets, *map(listening, followers)]
    assert [{address.ip for address in each} for each in opened] == [{"127.0.0.1"}] * ranks
    assert llm.job.run(torch.get_num_threads) == max(threads // ranks, 1)
    assert torch.get_num_threads() == threads
    return llm, followers


def assert_drafts_change_nothing(llm, model, monkeypatch):
    """Only rank 0 has them. Its steps are processed until `min_tokens`."""
    params = [greedy(40), greedy(30, min_tokens=15, repetition_penalty=1.05)]
    expected = LLM(model, llm.device, max_batch=2, draft=None).generate(PROMPTS[1:3], params)
    with monkeypatch.context() as patch:
        draft_at_random(patch)
        assert llm.generate(PROMPTS[1:3], params) == expected
    assert 0 < llm.core.totals.accepted_tokens < llm.core.totals.drafted_tokens


def test_two_dense_ranks_survive_ctrl_c_and_end_when_dropped(dense, monkeypatch):
    llm, followers = checked(dense, 2)
    assert_drafts_change_nothing(llm, dense, monkeypatch)
    expected = llm.generate(IDS, greedy(4))
    with monkeypatch.context() as patch:  # Ctrl-C, while the caller waits for a step.
        patch.setattr(job, "wait", Mock(side_effect=KeyboardInterrupt))
        with pytest.raises(KeyboardInterrupt):
            llm.generate(PROMPTS, PARAMS)
    with warploom.backend("reference"):
        assert llm.generate(IDS, greedy(4))[0].token_ids == expected[0].token_ids
    del llm, expected
    wait_until(lambda: gc.collect() >= 0 and has_ended(followers[0]))


def test_three_dense_ranks_notice_one_that_hangs(dense):
    llm, followers = checked(dense, 3)
    # Only now: a short limit from the start could run out while a rank compiles.
    link = llm.job.link
    link.settings = link.settings._replace(timeout=1)
    link._gloo._set_default_timeout(timedelta(seconds=1))
    followers[0].suspend()
    with pytest.raises(RankError, match=r"did not answer within 1 s \(WARPLOOM_RANK_TIMEOUT\)"):
        llm.generate(IDS)
    assert all(map(has_ended, followers))


def test_two_ranks_of_experts_paced_as_a_gpu_and_closed(mixture, monkeypatch):
    monkeypatch.setitem(STEP_POLICIES, "cpu", STEP_POLICIES["cpu"]._replace(pads=True, overlaps=True))
    llm, followers = checked(mixture, 2, draft=mixture)
    assert_drafts_change_nothing(llm, mixture, monkeypatch)
    llm.close()
    assert has_ended(followers[0])
    with pytest.raises(RankError, match="has been closed"):
        llm.generate(IDS)


def test_three_ranks_of_experts_notice_one_that_is_killed(mixture):
    llm, followers = checked(mixture, 3)
    stream = llm.stream([1], greedy(100))
    next(stream)
    followers[1].kill()
    for call in (lambda: list(stream), lambda: llm.logits(IDS)):
        with pytest.raises(RankError, match="rank 2 was ended by signal 9"):
            call()
    assert all(map(has_ended, followers))


def test_another_ranks_error_is_named(dense, monkeypatch, tmp_path):
    (path := tmp_path / "model.pth").write_bytes(dense.read_bytes())
    start = job.Job.start
    monkeypatch.setattr(job.Job, "start", lambda *arguments: path.unlink() or start(*arguments))
    with pytest.raises(RankError, match=r"rank 1 failed: cannot find .*model\.pth"):
        LLM(path, "cpu", tensor_parallel=2)


@contextlib.contextmanager
def started(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, *map(str, arguments)], text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.terminate()


SCRIPT = """
import sys, warploom
print("started", flush=True)
llm = warploom.LLM(sys.argv[1], "cpu", tensor_parallel=2)
print(llm.generate([1, 2], warploom.SamplingParams(max_tokens=5, temperature=0))[0].token_ids)
sys.stdout.flush()
"""


def test_a_script_needs_no_guard_and_its_ranks_die_with_it(dense, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT + "input()")
    expected = LLM(dense, "cpu").generate([1, 2], greedy(5))[0].token_ids
    with started(script, dense) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["started\n", f"{expected}\n"]
        (follower,) = psutil.Process(process.pid).children()
        process.kill()
        assert process.communicate(timeout=120) == ("", "")
    wait_until(lambda: has_ended(follower))


def test_under_torchrun(dense, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    expected = LLM(dense, "cpu").generate([1, 2], greedy(5))[0].token_ids
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    with started(*torchrun, "--nproc-per-node=2", script, dense) as process:
        out, err = process.communicate(timeout=300)
    assert (process.returncode, out.count("["), f"{expected}\n" in out) == (0, 1, True), err


def test_the_server_exits_when_a_rank_dies(tmp_path, cli, monkeypatch):  # noqa: F811
    pytest.importorskip("starlette")
    """It is idle then, so no step tells it."""
    answers, before = [], set(psutil.Process().children())

    def call_and_kill(address):
        body = json.dumps({"model": "m", "prompt": "Hi", "max_tokens": 3}).encode()
        request = urllib.request.Request(address, body, {"content-type": "application/json"})
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
                answers.append(json.load(reply)["usage"]["completion_tokens"])
        finally:
            (follower,) = set(psutil.Process().children()) - before
            follower.kill()

    def note(message):
        address = message.rpartition(" ")[2] + "/completions"
        threading.Thread(target=call_and_kill, args=(address,)).start()

    monkeypatch.setattr(sys.modules["warploom.cli.serve"], "note", note)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    for name in ("freeze", "set_threshold"):
        monkeypatch.setattr(gc, name, lambda *_: None)
    options = ["--name=m", "--port=0", "--device=cpu", "--tensor-parallel=2"]
    result = cli("serve", "--model", save_talker(tmp_path), *options)
    assert (answers, result.status) == ([3], 1)
    assert "error: rank 1 was ended by signal 9" in result.err


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(mixture, monkeypatch):
    monkeypatch.setenv("WARPLOOM_COLLECTIVES", "gloo")
    monkeypatch.setenv("WARPLOOM_RANK_TIMEOUT", "120")
    monkeypatch.setattr(job.follower, "__name__", "tests.parallel.quick_follower")
    checked(mixture, 2, "cuda")[0].close()


@pytest.mark.gpu
@pytest.mark.parametrize("collectives", ["nccl", "fused"])
def test_a_job_of_one_rank_in_cuda_graphs(mixture, monkeypatch, collectives):
    """All that one GPU can show of NCCL and of symmetric memory."""
    monkeypatch.setenv("WARPLOOM_COLLECTIVES", collectives)
    monkeypatch.setenv("WARPLOOM_RANK_TIMEOUT", "60")
    llm = LLM(mixture, "cuda", max_batch=4)
    expected = results(llm)
    order = RankArgs(mixture, None, llm.device, None, None, EngineArgs(max_batch=4))
    llm.core = EngineCore(leader := lead(order, open_checkpoint(mixture), 1), prefix_cache=True)
    with contextlib.closing(llm):
        assert (leader.decoder.shard.peers is not None) == (collectives == "fused")
        assert_results(llm, *expected)
