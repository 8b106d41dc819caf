"""Min-p, the frequency and presence penalties, the bias, `min_tokens` and `stop_token_ids`, through the engine."""

import math
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, RepetitionPenaltyLogitsProcessor

from tests.engine.helpers import EOS, ctrl_c_at, greedy, ids_of, pages_held, prompt_of, spell
from warploom import LLM, InputError, SamplingParams
from warploom.engine.model_runner import ModelRunner
from warploom.ops.sample.reference import gumbel_noise

MIXED = [
    greedy(70, frequency_penalty=0.3, logprobs=1),
    greedy(70),
    greedy(70, presence_penalty=-0.6, frequency_penalty=0.2, repetition_penalty=1.3, logit_bias={3: 1.5, 9: -100}),
    SamplingParams(max_tokens=70, temperature=1.5, min_p=0.5, seed=1),
    SamplingParams(max_tokens=70, seed=2),
    greedy(70, logit_bias={7: 100}, stop_token_ids=[7], min_tokens=40),
]


def assert_follows(llm, prompt, params, drawn):
    """Each token is the best after the processors and its position's noise, up to rounding."""
    noise = gumbel_noise(torch.full((len(drawn),), params.seed or 0),
                         len(prompt) + torch.arange(len(drawn)), 300)
    for count, scores in enumerate(llm.logits(prompt + drawn[:-1])[len(prompt) - 1:, None].cpu()):
        for token, bias in (params.logit_bias or {}).items():
            scores[0, token] += bias
        penalise = RepetitionPenaltyLogitsProcessor(params.repetition_penalty or 1.0)
        scores = penalise(torch.tensor([prompt + drawn[:count]]), scores)
        counts = torch.tensor(drawn[:count], dtype=torch.int64).bincount(minlength=300)
        scores -= counts * (params.frequency_penalty or 0) + (counts > 0) * (params.presence_penalty or 0)
        if count < params.min_tokens:
            scores[0, list(params.stop_token_ids)] = -math.inf
        if params.temperature != 0:
            scores = MinPLogitsWarper(params.min_p or 0)(None, scores / (params.temperature or 1)) + noise[count]
        assert scores.max() - scores[0, drawn[count]] < 1e-3, count


def test_requests_with_and_without_them_share_steps_through_preemption_and_interrupts(tiny, paced, monkeypatch):
    monkeypatch.setattr("warploom.engine.scheduler._will_grow", lambda _: False)
    llm = LLM(tiny, paced, cache_tokens=7 * 64, max_batch=4)
    prompts = [prompt_of(length, length) for length in (60, 3, 50, 1, 100, 30)]
    streams = [*map(llm.stream, prompts, MIXED)]
    pieces = [[next(stream)] for stream in streams[:4]]
    for count in (20, 45, 70, 95):
        with pytest.raises(KeyboardInterrupt), ctrl_c_at(count):
            llm.generate([5], MIXED[0])
    pieces = [[*first, *stream] for first, stream in zip([*pieces, [], []], streams, strict=True)]
    assert llm.core.totals.preemptions
    assert pages_held(llm) == 0
    for prompt, params, answer in zip(prompts, MIXED, pieces, strict=True):
        assert_follows(llm, prompt, params, ids_of(answer))
    assert [len(answer) for answer in pieces] == [70] * 5 + [41]
    # Log-probabilities stay the model's own.
    drawn = ids_of(pieces[0])
    expected = llm.logits(prompts[0] + drawn).log_softmax(1)[range(59, 129), drawn]
    assert [each.logprobs[0][each.token_ids[0]] for each in pieces[0]] == pytest.approx(expected.tolist(), abs=1e-3)


def test_only_steps_that_need_them_launch_the_sampler_again(llm, monkeypatch):
    draws, draw = [], ModelRunner.draw
    monkeypatch.setattr(ModelRunner, "draw", lambda *args: draws.append(1) or draw(*args))
    llm.generate([[5], [6]], [greedy(9, min_p=0, frequency_penalty=0, logit_bias={}), greedy(2, presence_penalty=1)])
    assert len(draws) == 2
    llm.generate([5], greedy(9, min_tokens=3))
    assert len(draws) == 5


@pytest.mark.gpu
def test_a_gpu_s_steps_never_wait_before_their_tokens_are_read(tiny, no_waiting, monkeypatch):
    llm, params = LLM(tiny, "cuda"), [replace(each, max_tokens=41, prompt_logprobs=1) for each in MIXED]
    prompts = [[5, 6, 7]] * len(params)
    expected = ids_of(llm.generate(prompts, params))  # It captures the graphs.
    for name in ("launch", "draw"):
        monkeypatch.setattr(ModelRunner, name, no_waiting()(getattr(ModelRunner, name)))
    assert ids_of(llm.generate(prompts, params)) == expected


def test_stop_tokens_and_min_tokens(talker, device):
    llm, (a, b) = LLM(talker, device), spell("ab")
    settings = {"logit_bias": {EOS: 100, a: 75, b: 50}, "stop_token_ids": [a]}
    each = [greedy(9, **settings), greedy(9, min_tokens=3, **settings), greedy(9, min_tokens=9, **settings)]
    each += [
        greedy(9, ignore_eos=True, **settings),
        greedy(9, logit_bias={a: 100}, stop_token_ids=[a], ignore_eos=True)
    ]
    assert [(answer.token_ids, answer.text, answer.finish_reason) for answer in llm.generate(["Hi"] * 5, each)] == [
        ([EOS], "", "stop"), ([b, b, b, EOS], "bbb", "stop"), ([b] * 9, "b" * 9, "length"), ([EOS] * 9, "", "length"),
        ([a], "", "stop")
    ]


@pytest.mark.parametrize(
    ("settings", "cause"), [
        ({"min_p": 1.5}, "min_p: expected a number from 0 to 1"),
        ({"frequency_penalty": math.nan}, "frequency_penalty: expected a number from -2 to 2"),
        ({"presence_penalty": "1"}, "presence_penalty: expected a number"),
        ({"logit_bias": [1]}, "logit_bias: expected a dict"),
        ({"logit_bias": {"1": 1}}, "logit_bias: token id: expected a whole number"),
        ({"logit_bias": {1: -math.inf}}, "logit_bias: expected a number from -100 to 100"),
        ({"logit_bias": {300: 1}}, "logit_bias: token id 300 is out of range"),
        ({"stop_token_ids": 5}, "stop_token_ids: expected a list"),
        ({"stop_token_ids": [-1]}, "stop_token_ids: expected a whole number from 0"),
        ({"stop_token_ids": [300]}, "stop_token_ids: token id 300 is out of range"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens: expected a whole number from 0 to 4"),
        ({"max_tokens": 0}, "max_tokens: expected a whole number from 1"),
        ({"prompt_logprobs": 101}, "prompt_logprobs: expected a whole number from 0 to 100"),
    ]
)
def test_bad_settings_are_refused_by_name(tiny, settings, cause):
    with pytest.raises(InputError, match=f"^{cause}"):
        LLM(tiny, "cpu").generate([5], SamplingParams(**settings))
