"""Which ids `LLM` draws, and when it ends."""

import json

import pytest
import torch

import warploom
from tests.engine.helpers import best_ids, greedy, ids_of, prompt_of, script
from tests.models.tiny import save_tiny
from warploom import LLM, CheckpointError, InputError, SamplingParams
from warploom.engine.limits import STEP_POLICIES

PROMPT = prompt_of(20)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65])
def test_greedy_follows_the_logits_across_pages(llm, length):
    prompt = prompt_of(length)
    [answer] = llm.generate(prompt, greedy(70))
    assert answer.token_ids == best_ids(llm, prompt, answer.token_ids)
    assert (len(answer.token_ids), answer.finish_reason) == (70, "length")
    assert (answer.prompt_tokens, answer.logprobs) == (length, None)
    assert prompt == prompt_of(length)


@pytest.mark.parametrize("beyond", [0, 1, 70])
def test_a_prompt_longer_than_a_prefill_chunk(tmp_path, paced, beyond):
    chunk = STEP_POLICIES[paced].step_tokens
    model = save_tiny(tmp_path, max_position_embeddings=chunk + 2048)
    llm, prompt = LLM(tmp_path, paced), prompt_of(chunk + beyond)
    drawn = llm.generate(prompt, greedy(4))[0].token_ids
    expected = model(torch.tensor([prompt + drawn])).logits[0]
    assert drawn == expected[-5:-1].argmax(1).tolist()
    torch.testing.assert_close(llm.logits(prompt + drawn).cpu(), expected, atol=1e-3, rtol=0)


def test_prompts_may_be_lists_tuples_arrays_or_tensors(llm):
    rows = torch.tensor([PROMPT, PROMPT[::-1]])
    alone = [llm.generate(row, greedy(5))[0] for row in rows.tolist()]
    for prompts in (rows, rows.numpy(), list(rows), map(tuple, rows.tolist())):
        assert llm.generate(prompts, greedy(5)) == alone
    assert llm.generate(rows[0], greedy(5)) == alone[:1]
    assert llm.generate([]) == []


def test_a_seed_decides_the_draws(llm):
    def draw(seed):
        return llm.generate(PROMPT, SamplingParams(max_tokens=20, seed=seed))[0].token_ids

    seeds = (0, 1, -1, 2**70 + 5)
    first = [draw(seed) for seed in seeds]
    assert [draw(seed) for seed in seeds] == first
    assert len(set(map(tuple, first))) == len(seeds)
    assert ids_of(llm.stream(PROMPT, SamplingParams(max_tokens=20, seed=0))) == first[0]

    torch.manual_seed(5)
    unseeded = draw(None)
    assert draw(None) != unseeded
    torch.manual_seed(5)
    assert draw(None) == unseeded


@pytest.mark.parametrize(
    ("settings", "kept"), [({"top_k": 1}, 1), ({"top_k": 3}, 3), ({"top_p": 1e-6}, 1), ({"temperature": 1e-7}, 1)]
)
def test_settings_reach_the_sampler(llm, settings, kept):
    [answer] = llm.generate(PROMPT, SamplingParams(max_tokens=60, seed=0, **settings))
    logits = llm.logits(PROMPT + answer.token_ids)[len(PROMPT) - 1:-1].cpu()
    ranks = (logits > logits.gather(1, torch.tensor(answer.token_ids)[:, None])).sum(1)
    assert set(ranks.tolist()) == set(range(kept))


def test_the_penalty_covers_the_prompt_and_no_earlier_request(llm):
    for prompt in (prompt_of(150, seed=1), prompt_of(150, seed=2)):
        drawn = llm.generate(prompt, greedy(30, repetition_penalty=3))[0].token_ids
        assert drawn == best_ids(llm, prompt, drawn, 3, penalised=prompt)
        assert drawn != best_ids(llm, prompt, drawn, 3)


@pytest.mark.parametrize("count", [0, 3, 1000])
def test_logprobs_are_the_models_own(llm, count):
    params = SamplingParams(max_tokens=6, temperature=2, repetition_penalty=2, logprobs=count)
    [answer] = llm.generate(PROMPT, params)
    rows = llm.logits(PROMPT + answer.token_ids)[len(PROMPT) - 1:-1].log_softmax(1).cpu()
    for token, got, row in zip(answer.token_ids, answer.logprobs, rows, strict=True):
        ids = [token, *row.argsort(descending=True)[:count].tolist()]
        assert next(iter(got)) == token
        assert got == pytest.approx({index: float(row[index]) for index in ids}, abs=1e-4)


def test_a_forced_backend_serves_decode_too(llm):
    expected = llm.generate(PROMPT, greedy(5))
    with warploom.backend("reference"):
        assert llm.generate(PROMPT, greedy(5)) == expected
    unfit = "hopper" if llm.device.type == "cpu" else "cpu"
    with warploom.backend(unfit), pytest.raises(warploom.BackendError):
        llm.generate([7], greedy(1))
    assert llm.generate(PROMPT, greedy(5)) == expected


@pytest.mark.parametrize(
    ("drawn", "settings", "length", "reason"), [
        ([5, 1, 6], {}, 2, "stop"),
        ([5, 9, 6], {}, 2, "stop"),
        ([5, 6, 9], {}, 3, "stop"),
        ([5, 9, 6], {"ignore_eos": True}, 3, "length"),
    ]
)
def test_stop_ids_come_from_both_configs(tmp_path, monkeypatch, drawn, settings, length, reason):
    save_tiny(tmp_path, eos_token_id=1)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 9]}))
    script(monkeypatch, drawn)
    [answer] = LLM(tmp_path, "cpu").generate([1, 9], greedy(3, **settings))
    assert (answer.token_ids, answer.finish_reason) == (drawn[:length], reason)


def test_the_end_of_the_context(tiny, paced):
    llm = LLM(tiny, paced, max_context=16)
    for length in (16, 17):
        with pytest.raises(InputError, match=f"too long: it has {length} tokens"):
            llm.stream(prompt_of(length), greedy(4))
    for length in (15, 13):
        [answer] = llm.generate(prompt_of(length), greedy(4))
        assert (len(answer.token_ids), answer.finish_reason) == (16 - length, "length")
        assert answer.token_ids == best_ids(llm, prompt_of(length), answer.token_ids)
    assert llm.logits(prompt_of(16)).shape == (16, 300)


def test_ids_need_no_tokenizer(llm):
    [answer] = llm.generate(PROMPT, greedy(3))
    assert ids_of(llm.stream(PROMPT, greedy(3))) == answer.token_ids
    assert "token_ids" in repr(answer)
    with pytest.raises(CheckpointError, match=r"tokenizer.*work with token ids"):
        _ = answer.text
