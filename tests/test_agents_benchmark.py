"""`benchmarks.agents`, at tiny sizes on the CPU."""

import argparse
import collections
import itertools
import json
import sys
import types

import pytest
import torch
from transformers import SmolLM3Config

import warploom
from benchmarks import agent_traffic, agents, shapes
from benchmarks.side_by_side import chat_models, device_busy, models, schedule


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It stands for a released model."""
    root = tmp_path_factory.mktemp("released")
    models.write(models.MODELS["tiny"], root, "cpu")
    chat_models.small_tokenizer(shapes.TINY.vocab_size).save_pretrained(root / "tiny")
    return root / "tiny"


def jobs_for(*arguments):
    schedule.add_options(parser := argparse.ArgumentParser())
    agents.add_options(parser)
    return agents.jobs(parser.parse_args([*map(str, arguments)]), types.SimpleNamespace(device="cuda"))


def test_the_traffic_has_its_mix_and_shares_only_its_system_prompt(folder):
    traffic = jobs_for("--real-model", folder)[0].traffic
    turns = [*itertools.chain(*traffic.timed)]
    assert collections.Counter(turn.kind for turn in turns) == {"call": 192, "edit": 64, "reply": 64}
    assert traffic.lengths[0] == pytest.approx(8000, rel=0.01)
    assert len({each[0].messages[1]["content"] for each in traffic.timed}) == 32
    for before, after in itertools.chain(*map(itertools.pairwise, traffic.timed)):
        assert after.messages[:len(before.messages) +
                              1] == [*before.messages, {"role": "assistant", "content": before.answer}]
    for turn in filter(lambda turn: turn.tool, turns):
        call = json.loads(turn.answer.splitlines()[1])
        assert agent_traffic.fault_of(call["name"], json.dumps(call["arguments"])) is None

    warming = [*itertools.chain(*traffic.warming)]
    assert {turn.tool for turn in warming} == {turn.tool for turn in turns}
    assert warming[0].messages[0]["content"][:12] != turns[0].messages[0]["content"][:12]
    assert not {turn.messages[1]["content"] for turn in warming} & {turn.messages[1]["content"] for turn in turns}


def test_a_server_is_timed_on_rounded_and_on_random_weights(folder, tmp_path, monkeypatch):
    sizes = "--conversations 2 --turns 2 --system-tokens 0 --engines warploom --agent-models real-gptq tiny"
    places = "--real-model", folder, "--checkpoints", tmp_path, "--out", tmp_path
    machine = "--device", "cpu", "--threads", torch.get_num_threads()
    monkeypatch.setattr(sys, "argv", ["agents", *sizes.split(), *map(str, places + machine)])
    agents.main()
    rows = {row["case"]: row for row in json.loads((tmp_path / "agents-cpu.json").read_text())["rows"]}
    real, random = rows["real-gptq, warploom: agents"], rows["tiny, warploom: agents"]
    assert (real["calls"], real["faults"], random["at their limit"], random["drafted tokens"]) == (4, 0, 4, 0)
    assert real["prompt tokens"] == random["prompt tokens"]
    assert 0.3 < real["cached"] < 0.75  # The first prompt found nothing.


def test_rounded_weights_stay_near_the_real_ones(folder, tmp_path):
    chat_models.write_gptq(folder, tmp_path, "cpu")
    ids = [*range(10, 40)]
    exact, rounded = (
        warploom.LLM(path, "cpu", tokenizer=str(folder)).logits(ids).float() for path in (folder, tmp_path)
    )
    assert 0 < (exact - rounded).norm() / exact.norm() < 0.4


def test_vllm_gets_drafts_only_for_real_weights_and_smollm3_as_granite(folder):
    jobs = jobs_for("--real-model", folder, "--agent-models", "real", "tiny", "--engines", "vllm")
    assert [job.settings for job in jobs] == [*agents.SETTINGS, "defaults", "tuned"]
    assert ["--speculative-config" in job.command() for job in jobs] == [False, False, True, True, False, False]
    assert [job.environment["VLLM_USE_RUST_FRONTEND"] for job in jobs[:2]] == ["0", "auto"]
    overrides = agents.as_granite(SmolLM3Config(num_hidden_layers=4))
    assert (overrides["layer_rope_theta"], overrides["attention_multiplier"]) == ([2e6, 2e6, 2e6, 0], 128**-0.5)
    with pytest.raises(SystemExit, match="8b has 128,256 tokens"):
        jobs_for("--real-model", folder, "--agent-models", "8b")


def answer(*calls, tokens=10, is_cut=False):
    return agents.Answer(0, 1, 2, "", [*calls], is_cut, 100, 50, tokens)


@pytest.mark.parametrize(
    ("given", "fault"), [
        (answer(["run_tests", '{"path": "a"}']), None),
        (answer(["run_tests", '{"path": "a'], is_cut=True), None),
        (answer(["run_tests", '{"path": "a']), "no JSON"),
        (answer(["run_tests", '{"path": 1}']), "do not fit"),
        (answer(["run_tests", "[]"]), "do not fit"),
        (answer(["git_commit", '{"message": "a"}']), "expected a call of run_tests"),
        (answer(), "expected a call of run_tests"),
    ]
)
def test_a_call_must_name_its_tool_and_fit_its_schema(given, fault):
    found = [*agents.faults([agent_traffic.Turn("call", [], "run_tests", "")], [given], is_real=True)]
    assert [fault in each for each in found] == ([True] if fault else [])


def test_servers_agree_only_if_their_answers_are_about_as_long():
    ours, spaced = answer(["f", '{"a":1}']), answer(["f", '{"a": 1}'], tokens=11)
    assert agents.compare([ours], [spaced]) == {"prompt tokens": 1, "tokens": 10 / 11, "same answers": 1, "agrees": 1}
    assert not agents.compare([ours], [answer(tokens=13)])["agrees"]


def test_busy_time_is_the_integral_of_the_samples(monkeypatch):
    shares, clock = collections.deque(), itertools.count()
    monkeypatch.setattr(device_busy, "nvml_utilization", lambda: lambda: shares.popleft() if shares else 0)
    monkeypatch.setattr(device_busy, "time", types.SimpleNamespace(perf_counter=clock.__next__, monotonic=lambda: 0))
    with device_busy.measuring("cuda") as found:
        shares += [0, 1, 1, 0.5, 0]
        while shares:
            pass
    assert found == {"busy seconds": 2.5, "idle before and after": True}
