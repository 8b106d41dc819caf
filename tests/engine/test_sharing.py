"""Streams and threads that share one `LLM`, and requests that are cut short."""

import itertools

import pytest

from tests.engine.helpers import ctrl_c_at, greedy, ids_of, in_threads, pages_held, prompt_of
from warploom import LLM, SamplingParams

REQUESTS = [
    (prompt_of(60, 1), greedy(20, repetition_penalty=2)),
    (prompt_of(100, 2), SamplingParams(max_tokens=20, seed=1, top_k=20, repetition_penalty=1.3)),
    (prompt_of(1, 3), SamplingParams(max_tokens=20, seed=2, temperature=0.5, top_p=0.8)),
    (prompt_of(55, 4), greedy(20)),
]
contexts = pytest.mark.parametrize("context", [1024, 192, 128], ids=["roomy", "tight", "for one"])


@contexts
def test_interleaved_streams_give_what_each_gives_alone(tiny, paced, context):
    llm = LLM(tiny, paced, cache_tokens=context)
    alone = [ids_of(llm.stream(*request)) for request in REQUESTS]
    rounds = []
    for pieces in zip(*(llm.stream(*request) for request in REQUESTS), strict=True):
        rounds.append(pieces)
        llm.logits(prompt_of(5))
    assert [ids_of(pieces) for pieces in zip(*rounds, strict=True)] == alone
    assert pages_held(llm) == 0


@contexts
def test_threads_give_what_each_gives_alone(tiny, paced, context):
    shared, other = (LLM(tiny, paced, cache_tokens=context) for _ in range(2))
    alone = [other.generate(*request) for request in REQUESTS]
    assert in_threads(lambda request: shared.generate(*request), REQUESTS * 2) == alone * 2
    assert pages_held(shared) == 0


def test_closing_or_dropping_a_stream_frees_its_pages(llm):
    closed, dropped = llm.stream(prompt_of(100)), llm.stream(prompt_of(10))
    assert pages_held(llm) == 0
    next(closed), next(dropped)
    assert pages_held(llm) == 3
    closed.close()
    assert pages_held(llm) == 1
    del dropped
    assert pages_held(llm) == 0


def test_ctrl_c_anywhere_changes_no_result(tiny, paced):
    llm, params = LLM(tiny, paced, cache_tokens=256), greedy(3, repetition_penalty=2)
    prompt, long = prompt_of(63), greedy(180, repetition_penalty=2)
    expected, expected_bystander = llm.generate(prompt, params), ids_of(llm.stream([7], long))
    bystander, drawn = llm.stream([7], long), []
    for count in itertools.count(1):
        drawn += ids_of(itertools.islice(bystander, 1))
        try:
            with ctrl_c_at(count):
                llm.generate(prompt, params)
            break
        except KeyboardInterrupt:
            assert llm.generate(prompt, params) == expected
    assert count > 30
    assert drawn + ids_of(bystander) == expected_bystander


def test_ctrl_c_while_the_decode_step_is_being_recorded(tiny, device, monkeypatch):
    llm, expected = LLM(tiny, device), LLM(tiny, device).generate([7], greedy(5))
    decoder, calls = llm.core.runner.decoder, itertools.count(1)
    logits, last = decoder.head, 2 if device == "cuda" else 1  # A GPU first runs it eagerly.

    def interrupted(*arguments):
        if next(calls) == last:
            raise KeyboardInterrupt
        return logits(*arguments)

    monkeypatch.setattr(decoder, "head", interrupted)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([7], greedy(5))
    assert llm.generate([7], greedy(5)) == expected
    assert pages_held(llm) == 0
